"""Keeping reduced precision out of the sums that cannot bear it."""

import torch
from torch import Tensor


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def no_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


def matmul_is_reduced(x: Tensor) -> bool:
    """Whether a global switch lets float32 products on this device run in TF32 or bfloat16."""
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    setting = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if setting is None:  # before torch 2.9
        return torch.get_float32_matmul_precision() != "highest"
    return setting not in ("ieee", "none")

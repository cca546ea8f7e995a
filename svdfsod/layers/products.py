"""Large float32 matrix products on a CPU, through oneDNN.

PyTorch sends convolutions to oneDNN but products to MKL, which runs at half the speed on AMD's
processors. Everywhere else, and for small products, these functions are PyTorch's own.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

_LEAST_WORK = 2**25  # multiplications; below this, oneDNN's set-up costs more than it saves
_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX") and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


def _suits(a: Tensor, b: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and a.shape[-2] * a.shape[-1] * b.shape[-1] >= _LEAST_WORK
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    )


def _product(a: Tensor, b: Tensor) -> Tensor:
    # With any other strides than these two kinds, oneDNN takes a very slow path.
    weight = b.T if b.is_contiguous() or b.T.is_contiguous() else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.detach(), weight.detach(), None, "none", [], "")


def batch_product(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """``torch.bmm``, or ``add_to.baddbmm_``, for use where no graph is recorded."""
    if not _suits(a, b):
        return torch.bmm(a, b) if add_to is None else add_to.baddbmm_(a, b)
    if add_to is None and len(a) == 1:
        return _product(a[0], b[0])[None]
    result = a.new_empty(*a.shape[:2], b.shape[2]) if add_to is None else add_to
    for target, x, y in zip(result, a, b, strict=True):
        (target.copy_ if add_to is None else target.add_)(_product(x, y))
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``."""
    if x.dim() != 2 or not _suits(x, weight.T):
        return F.linear(x, weight, bias)
    y = _Linear.apply(x, weight)
    return y if bias is None else y + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return _product(grad, weight) if for_x else None, _product(
            grad.T, x
        ) if for_weight else None


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

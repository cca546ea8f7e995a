"""DeFRCN's gradient decoupling."""

import torch
from torch import Tensor, nn


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """x itself, through which the gradient is multiplied by ``factor``."""
    if factor == 0 or not x.requires_grad:
        return x.detach()
    view = x.view_as(x)
    view.register_hook(lambda grad: grad * factor)
    return view


class Decouple(nn.Module):
    """A per-channel affine map that learns at the full rate and passes on a scaled gradient."""

    def __init__(self, channels: int, gradient_factor: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))
        self.gradient_factor = gradient_factor

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, scale_gradient(x, self.gradient_factor), self.weight)

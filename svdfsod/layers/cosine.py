"""The cosine classifier of TFA and FSCE."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CosineLinear(nn.Linear):
    """w_c . x / (|x| + 1e-5) with rows w_c of length 1, and no bias or scale.

    As in TFA, training puts the rows back on the sphere outside autograd, so their gradient is
    that of a plain linear layer. Normalising inside autograd would change the effective rate.

    Args:
        parts: x is this many equal pieces, each normalised on its own. Zero weights on one
            piece then leave the scores as they would be without it.
    """

    def __init__(self, in_features: int, out_features: int, parts: int = 1) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.parts = parts

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            # Rows that are on the sphere already keep their bits, so the weights do not depend
            # on how many forward passes a step takes.
            lengths = self.weight.norm(dim=1, keepdim=True)
            rows = self.weight / torch.where((lengths - 1).abs() > 1e-6, lengths + 1e-12, 1)
        if self.training:
            self.weight.data.copy_(rows)
            rows = self.weight
        pieces = x.unflatten(-1, (self.parts, -1))
        return F.linear((pieces / (pieces.norm(dim=-1, keepdim=True) + 1e-5)).flatten(-2), rows)

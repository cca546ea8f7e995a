"""The remap of RoI features into the dictionary's space (Eq. 4), and its loss (Eq. 5 and 6)."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from .precision import at_least_float32
from .products import FastLinear, linear

Phi = Callable[[Tensor], Tensor]  # the box head: (z, m, o, o) to (z, d)


class Remap(nn.Module):
    """Rewrites each RoI cell p as a mixture of codewords, weighted by softmax_j(psi(p) . c_j)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.psi = nn.Linear(channels, channels)

    def forward(self, rois: Tensor, codewords: Tensor, phi: Phi) -> Tensor:
        """phi(Rep) for RoI features (z, m, o, o) and codewords (Q, m).

        psi is folded into the Q codewords. If ``phi`` is a ``Sequential`` that starts with
        ``Flatten`` and ``Linear``, that layer is folded with them too: it then reads Q o^2
        mixture weights in place of m o^2 features, and Rep is never formed.
        """
        keys = (codewords @ self.psi.weight).expand(len(rois), -1, -1)
        logits = torch.baddbmm((codewords @ self.psi.bias)[:, None], keys, rois.flatten(2))
        weights = logits.softmax(1)

        layers = list(phi) if isinstance(phi, nn.Sequential) else []
        kinds = [type(layer) for layer in layers[:2]]
        if kinds not in ([nn.Flatten, nn.Linear], [nn.Flatten, FastLinear]):
            return phi((codewords.T @ weights).reshape(rois.shape))
        first = layers[1]
        assert isinstance(first, nn.Linear)
        per_cell = first.weight.unflatten(1, (rois.shape[1], -1))
        folded = torch.bmm(codewords.expand(len(per_cell), -1, -1), per_cell)
        return _apply(layers[2:], linear(weights.flatten(1), folded.flatten(1), first.bias))

    @staticmethod
    def arrange(plain: Tensor, remapped: Tensor) -> tuple[Tensor, Tensor]:
        """The two halves of the classifier's input, from phi(P) and phi(Rep)."""
        return plain, remapped


def _apply(layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def consistency_loss(scores: Tensor, remapped_scores: Tensor) -> Tensor:
    """KL(softmax(y), softmax(y_rep)), as a mean over the RoIs: 0 for none. Both sides learn."""
    log_p, log_q = (at_least_float32(y).log_softmax(1) for y in (scores, remapped_scores))
    return (log_p.exp() * (log_p - log_q)).sum() / max(len(scores), 1)

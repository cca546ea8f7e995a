"""Does this box fit an object of this class, and where should it move?

The verifier sees only cosines and boxes, never a token, so what it learns on base classes serves
any class.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..precision import no_autocast
from .geometry import bins, grown, iou, sides, token_weights
from .likeness import lead
from .proposals import Pairs, Seen, cosines_with

_SIDE = 10  # of a crop, whose middle 6 x 6 cells are the box
_MARGIN = 1 / 3
_CUES = 4 * _SIDE**2 + 2 * _SIDE + 2 * 8 + 2 + 7


class Verifier(nn.Module):
    def __init__(self, width: int = 256, depth: int = 2) -> None:
        super().__init__()
        self.first = nn.Linear(_CUES, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.out = nn.Linear(width, 5)

    def forward(
        self, seen: Seen, prototypes: Tensor, counts: Tensor, pairs: Pairs
    ) -> tuple[Tensor, Tensor]:
        """For each pair, a logit (p,) and a better box (p, 4).

        Args:
            prototypes: (C, m), each of length 1, or 0 for a class that has no example.
            counts: (C,), the examples behind each.
        """
        boxes = seen.boxes[pairs.proposals]
        x = self.first(_cues(seen, prototypes, counts, pairs))
        for block in self.blocks:
            x = x + block(F.gelu(x))
        out = self.out(F.gelu(x)).float()
        return out[:, 0] - 2, boxes + 0.45 * (out[:, 1:] / 2).tanh() * _size(boxes).repeat(1, 2)


@torch.no_grad()
def _cues(seen: Seen, prototypes: Tensor, counts: Tensor, pairs: Pairs) -> Tensor:
    """(p, _CUES): crops of four maps around the box, the tokens' votes, and a few numbers."""
    height, width, _ = seen.unit.shape
    which, classes = pairs
    boxes, flat = seen.boxes[which], seen.unit.flatten(0, 1)
    heat = prototypes @ flat.T
    ahead, peak = lead(heat.T).T, heat.amax(1, keepdim=True).clamp(min=0.1)
    likeness = (heat / peak)[classes]
    quality = (seen.token_quality * 4 - 2).to(heat.dtype).expand_as(likeness)
    maps = torch.stack(
        [seen.vectors[which] @ flat.T * 3, likeness * 2, ahead[classes] * 5, quality], 1
    )
    y, x = bins(grown(boxes, _MARGIN), _SIDE, height, width)
    columns = maps.reshape(-1, 4 * height, width) @ x.transpose(1, 2)
    crops = y[:, None] @ columns.reshape(-1, 4, height, _SIDE)

    overlaps = iou(boxes[:, None], seen.token_boxes)
    inside = token_weights(boxes, height, width, (1.0, 2.0, 1.0))
    say = likeness.float().clamp(min=0.02).square() * seen.token_quality
    cosines = cosines_with(seen, prototypes, counts)
    facts = [
        cosines[which, classes] * 5 - 2,
        lead(cosines)[which, classes] * 8,
        peak[classes, 0].float() * 5 - 2,
        ahead.amax(1).float()[classes] * 5,
        counts.clamp(min=1).rsqrt()[classes] * 2 - 1,
        (overlaps * inside).sum(1) * 4 - 2,
        seen.support[which] * 4 - 2,
    ]
    parts = [
        crops.flatten(1).float(),
        y.sum(2),  # how much of each row and column lies in the image
        x.sum(2),
        _votes(boxes, seen.token_boxes, say * inside),
        _votes(boxes, seen.token_boxes, say * overlaps**3 * seen.token_quality),
        _size(boxes).log() - 2,
        torch.stack(facts, 1),
    ]
    return torch.cat(parts, 1)


def _votes(boxes: Tensor, token_boxes: Tensor, weights: Tensor) -> Tensor:
    """(p, 8): where the tokens' own boxes would put each side, and how much they differ on it."""
    with no_autocast(boxes):
        moments = F.normalize(weights + 1e-12, p=1) @ torch.cat([token_boxes, token_boxes**2], 1)
    mean, square = moments[:, :4], moments[:, 4:]
    spread = ((square - mean.square()).clamp(min=0) + 0.01).sqrt()
    return (torch.cat([mean - boxes, spread], 1) / _size(boxes).repeat(1, 4)).clamp(-1, 1) * 4


def _size(boxes: Tensor) -> Tensor:
    return sides(boxes).clamp(min=0.05)

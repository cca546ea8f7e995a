"""The boxes that the towers propose, and the choice of those that are worth verifying."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from ..precision import no_autocast
from .geometry import clipped, iou, sides
from .likeness import embed, lead
from .towers import Dense, Maps

_SAME_BOX = 0.7  # the IoU above which two tokens are taken to propose the same box
# The general tower proposes this many times the special one's boxes. It ranks a small object low,
# and only a prototype can tell that its box matters.
_BREADTH = 4


class Seen(NamedTuple):
    """One image or tile, as far as it can be worked out with no prototypes."""

    unit: Tensor  # (H, W, m), the tokens in the metric
    token_boxes: Tensor  # (n, 4): the general tower's box for each token
    token_quality: Tensor  # (n,): the IoU that it expects of that box
    boxes: Tensor  # (z, 4): the special tower's proposals, and then the general one's
    vectors: Tensor  # (z, m), in the metric
    support: Tensor  # (z,): how well a good box of the general tower agrees with each
    objectness: Tensor  # (z,)
    taught: Tensor  # (the special tower's proposals, taught classes): its scores


class Pairs(NamedTuple):
    """Questions of the form: is this proposal an object of this class?"""

    proposals: Tensor  # (p,), indices
    classes: Tensor  # (p,)


@torch.no_grad()
def propose(maps: Maps, image: int, is_taught: Tensor, count: int, jitter: float = 0.0) -> Seen:
    """Both towers' boxes, moved at random by ``jitter`` of their sides.

    ``count`` is the most that the special tower proposes.
    """
    general, special = (Dense(*(x[image] for x in d)) for d in (maps.general, maps.special))
    unit, quality, fit = maps.unit[image], general.quality.sigmoid(), special.quality.sigmoid()
    scores = special.logits[:, is_taught].sigmoid() * fit[:, None].sqrt()
    of_taught = F.pad(scores, (0, 1), value=1e-6).amax(1).sqrt() * fit
    of_any = quality * general.logits[:, 0].sigmoid() ** 0.25
    known, kept = _merged(special.boxes, of_taught, count)
    broad, others = _merged(general.boxes, quality, count * _BREADTH)
    boxes = torch.cat([known, broad])
    if jitter:
        noise = torch.randn_like(boxes).clamp(-3, 3)
        boxes = boxes + jitter * sides(boxes).repeat(1, 2) * noise

    boxes = clipped(boxes, unit.shape[0], unit.shape[1])
    return Seen(
        unit,
        general.boxes,
        quality,
        boxes,
        embed(unit, boxes).to(unit.dtype),
        (iou(boxes[:, None], general.boxes) * quality).amax(1),
        torch.cat([of_taught[kept], of_any[others]]),
        scores[kept],
    )


def _merged(boxes: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best boxes after NMS, each a mean of those that it suppresses, and their tokens."""
    scores = scores.clamp(min=1e-6)
    kept = nms(boxes, scores, _SAME_BOX)[:count]
    votes = (iou(boxes[kept, None], boxes) > _SAME_BOX) * (scores / scores[kept, None]) ** 4
    with no_autocast(boxes):
        return votes @ boxes / votes.sum(1, keepdim=True), kept


def cosines_with(seen: Seen, prototypes: Tensor, counts: Tensor) -> Tensor:
    """(z, classes): each proposal's with each prototype. A class with no example gets -2."""
    return (seen.vectors @ prototypes.T).float() - 2 * (counts == 0)


def likeliest(seen: Seen, cosines: Tensor, classes: Tensor, count: int) -> Pairs:
    """The ``count`` pairs of a proposal and one of ``classes`` that are most worth verifying."""
    likeness = F.softplus((cosines + lead(cosines) / 2)[:, classes], beta=30)
    best = (likeness * seen.support[:, None].sqrt()).flatten().argsort(descending=True)[:count]
    return Pairs(best // classes.shape[0], classes[best % classes.shape[0]])

"""From proposals to detections: scores for each class, the merging of tiles, and NMS."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from .geometry import area, intersection, iou, vector
from .head import TokenHead
from .proposals import Pairs, Seen, cosines_with, likeliest
from .tiles import Window

# These were chosen on VOC2007 val, with a detector and shots from train.
_CLASSES_PER_BOX = 2  # of the taught classes
_PAIRS_PER_BOX = 2  # with any other class, for each box that the special tower proposes
_TEMPERATURE, _BACKGROUND = 15.0, 0.5  # of the softmax over a box's cosines with the prototypes
_FEW_SHOTS = 0.3  # a noisy prototype has lower cosines, which this share over its shots makes up
_SOFTMAX_POWER = 0.5
_VERIFIER_POWER = 0.3  # for a taught class
_SAME_OBJECT, _VOTER = 0.45, 0.6  # IoUs
_PART_PENALTY = 0.7  # the share of its score that a box loses for lying inside a better one
_EDGE = 0.5  # tokens: a box this near to where its tile was cut may be part of an object


class Found(NamedTuple):
    boxes: Tensor  # (z, 4)
    scores: Tensor
    classes: Tensor


def candidates(head: TokenHead, seen: Seen) -> Found:
    """The likeliest pairs of a proposal and a class.

    The special tower places and scores a taught class, and the verifier has a small say. Any other
    class is placed by the verifier, and scored by that and by its lead over the other prototypes.
    """
    rows = head.classes
    taught = rows.is_taught.nonzero()[:, 0]
    others = ((rows.counts > 0) & ~rows.is_taught).nonzero()[:, 0]
    count = seen.taught.shape[0]
    dense, columns = seen.taught.topk(min(_CLASSES_PER_BOX, len(taught)))
    own = torch.arange(count, device=columns.device)[:, None].expand_as(columns)
    pairs, scores = Pairs(own.flatten(), taught[columns].flatten()), dense.flatten()
    if len(others):
        cosines = cosines_with(seen, rows.prototypes, rows.counts)
        more = likeliest(seen, cosines, others, count * _PAIRS_PER_BOX)
        cosines = cosines * (1 + _FEW_SHOTS / rows.counts.clamp(min=1))
        shares = (_TEMPERATURE * F.pad(cosines, (0, 1), value=_BACKGROUND)).softmax(1)
        scores = torch.cat([scores, shares[more.proposals, more.classes] ** _SOFTMAX_POWER])
        pairs = Pairs(*map(torch.cat, zip(pairs, more, strict=True)))

    logits, moved = head.verifier(seen, rows.prototypes, rows.counts, pairs)
    is_taught = rows.is_taught[pairs.classes]
    scores = scores * logits.sigmoid() ** torch.where(is_taught, _VERIFIER_POWER, 1.0)
    boxes = torch.where(is_taught[:, None], seen.boxes[pairs.proposals], moved)
    return Found(boxes, scores, pairs.classes)


def on_whole_grid(found: Found, grid: tuple[int, int], tile: Window) -> Found:
    """A tile's boxes as shares of the image's sides. One that the tile may have cut scores less."""
    new = partial(vector, found.boxes)
    limits = new([tile.left, tile.top, tile.left + tile.width, tile.top + tile.height])
    boxes, extent = found.boxes + limits[:2].repeat(2), new(grid[::-1] * 2)
    is_inner = (limits > 0) & (limits < extent)
    is_cut = (((boxes - limits) * new([1, 1, -1, -1]) < _EDGE) & is_inner).any(1)
    scores = found.scores * torch.where(is_cut, 0.1, 1.0)
    return Found((boxes / extent).clamp(0, 1), scores, found.classes)


def suppress(found: Found, least_score: float, most: int) -> Found:
    """The best ``most`` detections. Each box is a mean of those of its class that agree with it."""
    order = found.scores.argsort(descending=True)[: 4 * most]
    order = order[(found.scores[order] > max(least_score, 0)) & (area(found.boxes[order]) > 1e-8)]
    boxes, scores, classes = (x[order] for x in found)
    # Moving each class to a place of its own in float32 would round small boxes away.
    kept = nms(boxes.double() + 2 * classes[:, None], scores.double(), _SAME_OBJECT)[: 2 * most]
    agrees = (iou(boxes[kept, None], boxes) > _VOTER) & (classes[kept, None] == classes)
    votes = agrees * (scores / scores[kept, None]).clamp(max=1).square()
    boxes = (votes.double() @ boxes.double()).float() / votes.sum(1, keepdim=True)
    scores, classes = scores[kept], classes[kept]

    covered = intersection(boxes[:, None], boxes) / area(boxes)[:, None].clamp(min=1e-12)
    by_better = (covered * (classes[:, None] == classes)).tril(-1)
    scores = scores * (1 - _PART_PENALTY * F.pad(by_better, (0, 1)).amax(1).square())
    best = scores.argsort(descending=True)[:most]
    best = best[scores[best] > least_score]
    return Found(boxes[best], scores[best], classes[best])

"""Joining several windows into one view.

A few labelled images often show one large object each, where later photos show many that are
smaller and touch each other. A mosaic shows such a crowd, for one pass of the encoder.
"""

import itertools

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from svdfsod.config.defaults.tokens import PATCH
from svdfsod.layers.tokens.tiles import Window

from ..records import Record

_CUTS = ((1, 0), (0, 1), (1, 1))  # across the height and across the width
_PLACES = (0.3, 0.7)  # where a cut may lie, as a share of the side


def panes_of(tile: Window, rng: np.random.Generator) -> list[Window]:
    """Two or four panes that fill a window of the tile's size, or fewer if it is one token wide."""
    cuts = _CUTS[rng.integers(len(_CUTS))]
    rows, columns = (
        sorted({0, cut * round(side * rng.uniform(*_PLACES)), side})
        for side, cut in zip((tile.height, tile.width), cuts, strict=True)
    )
    return [
        Window(top, left, bottom - top, right - left)
        for top, bottom in itertools.pairwise(rows)
        for left, right in itertools.pairwise(columns)
    ]


def joined(views: list[Record], panes: list[Window]) -> Record:
    """One view, with each of ``views`` in its pane."""
    last = panes[-1]
    size = (PATCH * (last.top + last.height), PATCH * (last.left + last.width))
    image, parts = torch.empty(3, *size, dtype=torch.uint8), []
    for view, pane in zip(views, panes, strict=True):
        top, left, height, width = (PATCH * x for x in pane)
        image[:, top : top + height, left : left + width] = view["image"]
        objects = view["instances"]
        boxes = Boxes(objects.gt_boxes.tensor + torch.tensor([left, top] * 2))
        parts.append(Instances(size, gt_boxes=boxes, gt_classes=objects.gt_classes))
    return views[0] | {"image": image, "instances": Instances.cat(parts)}

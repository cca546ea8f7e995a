"""Views for the token detector: whole photos, or windows around their objects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image, ImageEnhance

from svdfsod.config.defaults.tokens import PATCH
from svdfsod.layers.tokens.tiles import Window, passes_for

from ..records import Record, corners
from .mapping import trainable

# Tokens across an object at the lower quartile of the sizes, and the most that an image may cost
# for that. Tiny objects get less than is best, since the time grows with the tokens.
_SIDES_AND_COSTS = ((4.0, 9216), (1.75, 40_000))
_FEWEST_TOKENS = 400
_FEWEST_PIXELS = 6  # across a token. Enlarging an image further shows nothing new.
_ZOOMS, _STRETCH = (-0.3, 0.35), 0.15  # logarithms of the factor by which objects shrink
_SQUEEZE = 2.0  # how much more one side of an object may shrink than the other, to fit a pane


class Scale(NamedTuple):
    tokens: int  # in a whole image
    tile: int  # the most tokens along a tile's side

    def grid_and_tile(self, height: int, width: int) -> tuple[tuple[int, int], Window]:
        return passes_for(height, width, *self)[0]


def choose_count(records: Sequence[Record]) -> int:
    """The tokens in an image at which the small objects show."""
    rows = [
        ((x2 - x1) * (y2 - y1), record["width"] * record["height"])
        for record in records
        for x1, y1, x2, y2 in map(corners, trainable(record))
    ]
    areas, pixels = np.array(rows or [(1, 1)], dtype=float).T
    share = max(np.quantile(areas / pixels, 0.25), 1e-12)
    wanted = max(min(side**2 / share, cost) for side, cost in _SIDES_AND_COSTS)
    most = np.median(pixels) / _FEWEST_PIXELS**2
    return round(max(min(wanted, most), _FEWEST_TOKENS))


def whole_view(record: Record, photo: Image.Image, with_objects: bool) -> Record:
    """The photo at its own size, which the model resizes."""
    view = {key: x for key, x in record.items() if key not in ("annotations", "ignored")}
    view["image"] = torch.from_numpy(np.array(photo)).permute(2, 0, 1)
    if with_objects:
        objects, ignored = trainable(record), record.get("ignored", [])
        ignored = [*ignored, *(obj for obj in record["annotations"] if obj.get("iscrowd"))]
        boxes = torch.tensor([corners(obj) for obj in (*objects, *ignored)]).float().reshape(-1, 4)
        labels = [obj["category_id"] for obj in objects] + [-1] * len(ignored)
        view["instances"] = Instances(
            (photo.height, photo.width),
            gt_boxes=Boxes(boxes),
            gt_classes=torch.tensor(labels).long(),
        )
    return view


def window_view(
    record: Record,
    photo: Image.Image,
    box: Sequence[float],
    scale: Scale,
    rng: np.random.Generator | None = None,
    pane: Window | None = None,
) -> Record:
    """A window that holds ``box``, already on the grid of tokens. ``rng`` zooms and shifts it.

    It has the shape of a tile in testing, since a token depends on how large its map is, or else
    that of a mosaic's ``pane``. An object that it cuts is ignored, unless nearly all of it shows.
    """
    extent, low, high = np.array(photo.size), np.array(box[:2]), np.array(box[2:])
    grid, tile = scale.grid_and_tile(photo.height, photo.width)
    tile = pane or tile
    tokens, step = np.array([tile.width, tile.height]), extent / grid[::-1]  # pixels in a token
    if rng is not None:
        step = step * np.exp(rng.uniform(*_ZOOMS) + rng.uniform(-_STRETCH, _STRETCH, 2))
    needed = np.maximum(1.1 * (high - low) / step / tokens, 1)
    step = step * np.maximum(needed, needed.max() / (_SQUEEZE if pane else 1))
    size = tokens * step
    shift = 0.5 if rng is None else rng.uniform(0, 1, 2)
    start = low - shift * (size - (high - low))
    start = np.clip(start, np.minimum(extent - size, 0), np.maximum(extent - size, 0))
    pixels = _cut(photo, start, step / PATCH, tokens * PATCH)
    if rng is not None:
        for change in (ImageEnhance.Brightness, ImageEnhance.Contrast):
            pixels = change(pixels).enhance(math.exp(rng.uniform(-0.2, 0.2)))

    view = whole_view(record, pixels, with_objects=True)
    objects = view["instances"]
    boxes = objects.gt_boxes
    boxes.tensor = (boxes.tensor - torch.tensor([*start] * 2)).float()
    boxes.scale(*(PATCH / step))
    before = boxes.area()
    boxes.clip(objects.image_size)
    objects.gt_classes[boxes.area() < 0.7 * before] = -1
    objects.number = torch.arange(len(objects))
    return view | {"instances": objects[boxes.nonempty()], "is_on_grid": True}


def _cut(photo: Image.Image, start: np.ndarray, pitch: np.ndarray, size: np.ndarray) -> Image.Image:
    """``size`` pixels from ``start`` on, each ``pitch`` of the photo's, and plain beyond it."""
    first = np.maximum(np.ceil(-start / pitch - 1e-6), 0).astype(int)
    last = np.minimum(np.floor((photo.size - start) / pitch + 1e-6), size).astype(int)
    area = np.clip([start + first * pitch, start + last * pitch], 0, photo.size)
    part = photo.resize(
        tuple(np.maximum(last - first, 1)), Image.Resampling.BICUBIC, tuple(area.flat)
    )
    window = Image.new(
        "RGB", tuple(size), part.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    )
    window.paste(part, tuple(first))
    return window


def mirrored(view: Record) -> Record:
    objects = view["instances"][:]
    x1, y1, x2, y2 = objects.gt_boxes.tensor.unbind(1)
    width = objects.image_size[1]
    objects.gt_boxes = Boxes(torch.stack([width - x2, y1, width - x1, y2], 1))
    return view | {"image": view["image"].flip(2), "instances": objects}

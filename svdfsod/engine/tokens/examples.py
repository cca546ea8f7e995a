"""Turning labelled objects into the token detector's prototypes, and fitting its metric."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from svdfsod.common.logs import progress
from svdfsod.common.seeding import derive_rng
from svdfsod.data import Dataset
from svdfsod.data.images import read_image
from svdfsod.data.loading.mapping import trainable
from svdfsod.data.loading.windows import Scale, whole_view, window_view
from svdfsod.data.records import Record, corners, is_ignored
from svdfsod.layers.tokens.likeness import describe, embed
from svdfsod.layers.tokens.losses import Truth

_CENTRE_IMAGES = 200
_CLOSE_SIDE, _CLOSE_TILE = 12, 24  # tokens across the object in a close-up, and across its window
_MOST_ZOOM = 3

_Views = Callable[[Record, Any, Scale], Iterator[Record]]


def choose_examples(datasets: list[Dataset], most: int) -> list[Record]:
    """Images with at most ``most`` objects of each class in all. Difficult ones come last."""
    records = [record for dataset in datasets for record in dataset.records]
    order = derive_rng("examples").permutation(len(records)).tolist()
    listed = [(records[i], obj) for i in order for obj in trainable(records[i])]
    taken: Counter[int] = Counter()
    images: dict[str, Record] = {}
    for record, obj in sorted(listed, key=lambda pair: is_ignored(pair[1])):
        if taken[obj["category_id"]] < most:
            taken[obj["category_id"]] += 1
            fresh = record | {"annotations": [], "ignored": []}
            images.setdefault(str(record["file_name"]), fresh)["annotations"].append(obj)
    return list(images.values())


def _views(record: Record, photo: Any, scale: Scale) -> Iterator[Record]:
    """Views that show each object once. A tiled image is encoded only around its objects."""
    grid, tile = scale.grid_and_tile(photo.height, photo.width)
    if grid == (tile.height, tile.width):
        yield whole_view(record, photo, with_objects=True)
        return
    waiting = record["annotations"]
    while waiting:
        view = window_view(record | {"annotations": waiting}, photo, corners(waiting[0]), scale)
        objects = view["instances"]
        shown = {0, *objects.number[objects.gt_classes >= 0].tolist()}
        waiting = [obj for i, obj in enumerate(waiting) if i not in shown]
        yield view


def close_ups(record: Record, photo: Any, scale: Scale) -> Iterator[Record]:
    """A view of each object at one size, however small or large it is in its photo."""
    for obj in record["annotations"]:
        x1, y1, x2, y2 = box = corners(obj)
        count = _CLOSE_SIDE**2 * photo.width * photo.height / max((x2 - x1) * (y2 - y1), 1)
        close = Scale(math.ceil(min(count, _MOST_ZOOM**2 * scale.tokens)), _CLOSE_TILE)
        yield window_view(record | {"annotations": [obj]}, photo, box, close)


class ExampleReader:
    """Goes over the examples' tokens. They are kept, as they are needed several times."""

    def __init__(self, model: Any, records: list[Record]) -> None:
        self.model, self.records = model, records
        self.scale = Scale(model.tokens_per_image, model.settings.TILE)

    def _each(
        self, title: str, records: list[Record], views: _Views = _views
    ) -> Iterator[tuple[Tensor, Truth]]:
        with progress(title, len(records)) as step:
            for record in records:
                photo = read_image(record["file_name"])
                for view in views(record, photo, self.scale):
                    image, truth = self.model.on_grid(view)
                    last = self.model.tokens([image], repeats=True)[1][0]
                    yield last.float(), Truth(*(x[truth.labels >= 0] for x in truth))
                step("")

    def centre(self) -> Tensor:
        """The mean token."""
        maps = self._each("encode", self.records[:_CENTRE_IMAGES])
        return torch.stack([last.mean((0, 1)) for last, _ in maps]).mean(0)

    def moments(self) -> Tensor:
        """How the tokens spread about the metric's centre."""
        each = (self.model.head.metric.moments(x) for x, _ in self._each("spread", self.records))
        return functools.reduce(torch.add, each)

    def described(self) -> tuple[Tensor, Tensor]:
        """Each example's mean token, and its class."""
        return self._vectors("metric", describe)

    def embedded(self, close_up: bool = False) -> tuple[Tensor, Tensor]:
        """Each example's vector in the model's metric, and its class."""
        return self._vectors(
            "close-ups" if close_up else "prototypes",
            lambda x, boxes: embed(self.model.head.metric(x), boxes),
            close_ups if close_up else _views,
        )

    def _vectors(
        self, title: str, of: Callable[[Tensor, Tensor], Tensor], views: _Views = _views
    ) -> tuple[Tensor, Tensor]:
        rows = [(of(last, x.boxes), x.labels) for last, x in self._each(title, self.records, views)]
        vectors, labels = map(torch.cat, zip(*rows, strict=True))
        return vectors, labels

"""The token detector's data mapper."""

from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from svdfsod import extensions
from svdfsod.common.seeding import derive_rng
from svdfsod.config.defaults.tokens import is_token_detector
from svdfsod.layers.tokens.tiles import Window

from ..images import read_image
from ..records import Record, corners
from .mapping import trainable
from .mosaics import joined, panes_of
from .windows import Scale, choose_count, mirrored, whole_view, window_view

_KEPT_BYTES = 2**29  # of finished views


def training_scale(cfg: CfgNode, records: Sequence[Record]) -> tuple[Scale, float]:
    """The scale at which these images are trained on, and the mean of their windows' tokens."""
    settings = cfg.MODEL.TOKENS
    scale = Scale(settings.COUNT or choose_count(records), settings.TILE)
    tiles = [scale.grid_and_tile(x["height"], x["width"])[1] for x in records]
    return scale, sum(tile.height * tile.width for tile in tiles) / max(len(tiles), 1)


class TokenMapper:
    """Training views come round again, so that the encoder runs only once on each.

    With ``MODEL.TOKENS.VIEW_BUDGET``, each image has a fixed number of windows, and a sample is one
    of them. Otherwise a sample is the whole image.
    """

    def __init__(self, cfg: CfgNode, records: Sequence[Record], train: bool) -> None:
        settings = cfg.MODEL.TOKENS
        self.train, self.seed, self.mirrors = train, cfg.SEED, cfg.INPUT.RANDOM_FLIP != "none"
        self.windows, self.mosaics = 0, settings.MOSAICS
        if train and settings.VIEW_BUDGET:
            self.scale, tokens = training_scale(cfg, records)
            self.windows = max(round(settings.VIEW_BUDGET / tokens / len(records)), 1)
        self.kept: dict[str, Record] = {}
        self.room = _KEPT_BYTES

    def __call__(self, record: Record) -> Record:
        if not self.windows:
            view = whole_view(record, _photo(record), self.train)
            return mirrored(view) if self.train and self.mirrors and np.random.randint(2) else view
        name = repr((record["image_id"], [corners(obj) for obj in record["annotations"]]))
        wanted = np.random.randint(self.windows)
        if not (view := self.kept.get(f"{name} {wanted}", {})):
            # Decoding a large photo takes longer than cutting all of its windows.
            photo = _photo(record)
            for number in range(self.windows) if self.room > 0 else [wanted]:
                made = self._window(record, photo, name, number)
                view = made if number == wanted else view
                if self.room > 0:
                    self.kept[f"{name} {number}"] = made
                    self.room -= made["image"].nbytes
        return view | {key: record[key] for key in ("position", "step")}

    def _window(self, record: Record, photo: Image.Image, name: str, number: int) -> Record:
        """The image's objects take turns. Now and then, a window lies anywhere."""
        rng, objects = derive_rng(self.seed, "window", name, number), trainable(record)
        order = derive_rng(self.seed, "objects", name).permutation(len(objects))

        def around(turn: int | None, pane: Window | None = None) -> Record:
            box = (rng.uniform(0, 1, 2) * photo.size).tolist() * 2
            if objects and turn is not None:
                box = corners(objects[order[turn % len(objects)]])
            view = window_view(record, photo, box, self.scale, rng, pane)
            return mirrored(view) if self.mirrors and rng.integers(2) else view

        if objects and rng.uniform() < self.mosaics:
            panes = panes_of(self.scale.grid_and_tile(photo.height, photo.width)[1], rng)
            turns = [number, *rng.integers(len(objects), size=len(panes) - 1).tolist()]
            return joined(list(map(around, turns, panes)), panes)
        return around(number if rng.uniform() > 0.15 else None)


def _photo(record: Record) -> Image.Image:
    return record["photo"] if "photo" in record else read_image(record["file_name"])


@extensions.data_mapper
def _build_mapper(
    cfg: CfgNode, mapper: object, records: Sequence[Record], is_train: bool
) -> TokenMapper | None:
    return TokenMapper(cfg, records, is_train) if is_token_detector(cfg) else None

"""The token detector's steps, traced one by one, in a loop over grids and a loop over tiles."""

from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from detectron2.structures import Boxes
from onnx import TensorProto, helper
from torch import Tensor

from svdfsod import __version__
from svdfsod.config.defaults.tokens import PATCH
from svdfsod.layers.tokens.detection import Found, candidates, on_whole_grid, suppress
from svdfsod.layers.tokens.proposals import propose
from svdfsod.layers.tokens.tiles import Window, grids, tiles
from svdfsod.modeling.tokens.detector import TokenDetector, resized

from .joining import Builder, rows_like
from .tracing import OPSET, trace

LEAST_SCORE = "least_score"  # the name of the constant below which detections are dropped
_NOTHING: list[np.ndarray] = [np.zeros((0, 4), "f"), np.zeros(0, "f"), np.zeros(0, np.int64)]


def detector_graph(model: TokenDetector) -> onnx.ModelProto:
    """``model.inference`` for one image."""
    # The examples are small, to be quick. timm has a short cut for square grids, so none is square.
    image, grid = torch.zeros(30, 40, 3, dtype=torch.uint8), torch.tensor([7, 9])
    pixels, tile = torch.zeros(3, *(PATCH * grid), dtype=torch.uint8), torch.tensor([1, 1, 5, 6])
    found = Found(torch.tensor([[0.0, 0, 1, 1]] * 3), torch.ones(3), torch.arange(3))
    least, most = np.array(model.test_score_thresh, np.float32), model.settings.TILE
    model.tokens([pixels])  # refuses an encoder that has changed since training

    def in_tile(builder: Builder, row: str, given: tuple[str, str]) -> list[str]:
        weights = (model.head, model.encoder.model)
        step = trace(partial(_look, model), (pixels, grid, tile), *weights, varying=(1, 2))
        return builder.call(step, *given, row)

    def on_grid(builder: Builder, row: str) -> list[str]:
        (sized,) = builder.call(trace(_resize, (image, grid), varying=(0, 1)), "image", row)
        (table,) = builder.call(trace(partial(tiles, most=most), (grid,)), row)
        return builder.for_each(table, partial(in_tile, given=(sized, row)), _NOTHING)

    main = Builder()
    size = main.node("Shape", "image", end=2)
    plan = trace(partial(grids, count=model.tokens_per_image, most=most), (grid,))
    (table,) = main.call(plan, size)
    everything = main.for_each(table, on_grid, _NOTHING)
    finish = trace(partial(_finish, model), (*found, grid, torch.tensor(0.0)), varying=(0,))
    best = main.call(finish, *everything, size, main.constant(least, LEAST_SCORE))
    outputs = [
        rows_like(main.node("Identity", value, name=name), example, "detections")
        for name, value, example in zip(Found._fields, best, _NOTHING, strict=True)
    ]
    given = helper.make_tensor_value_info("image", TensorProto.UINT8, ["height", "width", 3])
    return helper.make_model_gen_version(
        main.graph([given], outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="svdfsod",
        producer_version=__version__,
    )


# In a trace, the numbers that vary are tensors. They stand in for ints and floats below.


def _resize(image: Tensor, grid: Any) -> Tensor:
    return resized(image.permute(2, 0, 1), *grid.unbind())


def _look(model: TokenDetector, pixels: Tensor, grid: Any, row: Any) -> Found:
    """One tile's candidates."""
    tile = Window(*row.unbind())
    top, left, height, width = (PATCH * x for x in tile)
    tokens = model.encoder.encode(pixels[None, :, top : top + height, left : left + width])
    counts: Any = torch.tensor([model.proposals_in(n) for n in range(model.settings.TILE**2 + 1)])
    maps, _ = model.maps(*tokens)
    seen = propose(maps, 0, model.head.classes.is_taught, counts[tile.height * tile.width])
    return on_whole_grid(candidates(model.head, seen), grid.unbind(), tile)


def _finish(
    model: TokenDetector, boxes: Tensor, scores: Tensor, classes: Tensor, size: Tensor, least: Any
) -> Found:
    """The detections among all tiles' candidates, in pixels."""
    found = suppress(Found(boxes, scores, classes), least, model.max_detections)
    found = found._replace(boxes=found.boxes * size[[1, 0, 1, 0]].float())
    has_area = Boxes(found.boxes).nonempty()
    return Found(*(x[has_area] for x in found))

"""Pictures of detections, and of the G and D maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from detectron2.data.detection_utils import read_image
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..engine import Predictor
from ..modeling.backbone import MASK, D

_BASE_COLOUR, _NOVEL_COLOUR = "#35c4ff", "#ffb000"
_HEAT = np.array([(0, 0, 20), (90, 20, 110), (200, 60, 80), (250, 160, 30), (255, 255, 190)])


def draw_detections(
    predictor: Predictor, path: Path, height: int, min_score: float = 0.5
) -> Image.Image:
    """The image at this height with its boxes: blue for base classes, and amber for novel ones."""
    photo = Image.fromarray(read_image(str(path), "RGB"))
    scale = height / photo.height
    canvas = photo.resize((round(photo.width * scale), height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(canvas)
    found = predictor(path)
    found = found[found.scores >= min_score]
    for box, label, score in reversed(
        list(zip(found.pred_boxes.tensor * scale, found.pred_classes, found.scores, strict=True))
    ):
        name = predictor.classes[label]
        colour = _NOVEL_COLOUR if name in predictor.novel_classes else _BASE_COLOUR
        x1, y1, x2, y2 = box.tolist()
        draw.rectangle((x1, y1, x2, y2), outline=colour, width=2)
        _caption(draw, (x1 + 2, max(y1 - 16, 0)), f"{name} {score:.2f}", colour)
    return canvas


def draw_maps(predictor: Predictor, path: Path, size: tuple[int, int]) -> list[Image.Image]:
    """The length of G and of D at each cell of the finest split level, each on its own scale."""
    backbone = predictor.model.backbone
    level = backbone.levels[0]
    features = predictor.features(path)
    d = features[level + D][0]
    g = (features[level][0] / backbone.gain - d) / 2  # E = gain * (F + G) = gain * (2 G + D)
    if (mask := features.get(level + MASK)) is not None:
        rows, columns = int(mask[0, :, 0].sum()), int(mask[0, 0].sum())
        g, d = g[:, :rows, :columns], d[:, :rows, :columns]
    return [_heat_map(g, size, f"G ({level})"), _heat_map(d, size, f"D ({level})")]


def _heat_map(features: Tensor, size: tuple[int, int], title: str) -> Image.Image:
    lengths = features.norm(dim=0).cpu().numpy()
    lengths = np.asarray(Image.fromarray(lengths).resize(size, Image.Resampling.BICUBIC))
    stops = np.linspace(lengths.min(), lengths.max() + 1e-12, len(_HEAT))
    colours = np.stack([np.interp(lengths, stops, channel) for channel in _HEAT.T], axis=2)
    image = Image.fromarray(colours.astype(np.uint8))
    _caption(ImageDraw.Draw(image), (6, 4), title, "white")
    return image


def _caption(draw: ImageDraw.ImageDraw, at: tuple[float, float], text: str, colour: str) -> None:
    draw.text(at, text, colour, ImageFont.load_default(14), stroke_width=2, stroke_fill="black")


def grid(rows: Sequence[Sequence[Image.Image]], gap: int = 4) -> Image.Image:
    width = max(image.width for row in rows for image in row) + gap
    height = max(image.height for row in rows for image in row) + gap
    sheet = Image.new("RGB", (width * max(map(len, rows)) - gap, height * len(rows) - gap), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            sheet.paste(image, (x * width, y * height))
    return sheet

"""COCO's box metrics per class, from one pass of pycocotools.

pycocotools treats each class on its own, so the mean over any subset of these figures equals a
run on that subset.
"""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .boxes import Detections, PerClass, Truth


def coco_metrics(detections: Detections, truth: Truth, num_classes: int) -> PerClass:
    """AP, AP50, AP75, APs, APm and APl in percent."""
    images = np.union1d(truth.images, detections.images).tolist()
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _index(truth, images, num_classes, iscrowd=truth.ignored, area=truth.areas),
            _index(detections, images, num_classes, score=detections.scores),
            "bbox",
        )
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0]  # threshold, recall, class, area range
    ap = np.where(precision < 0, np.nan, 100 * precision).mean(1)
    overall = ap.mean(0)
    return {
        "AP": overall[:, 0],
        "AP50": ap[0, :, 0],
        "AP75": ap[5, :, 0],
        "APs": overall[:, 1],
        "APm": overall[:, 2],
        "APl": overall[:, 3],
    }


def _index(
    found: Truth | Detections, images: list[int], num_classes: int, **extra: np.ndarray
) -> COCO:
    sides = (found.boxes[:, 2:] - found.boxes[:, :2]).astype(np.float64)
    columns = {
        "id": np.arange(1, len(sides) + 1),  # an annotation with id 0 never counts as found
        "image_id": found.images,
        "category_id": found.classes,
        "bbox": np.hstack([found.boxes[:, :2], sides]),
        "area": sides.prod(1),
        **extra,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    index = COCO()
    index.dataset = {
        "images": [{"id": i} for i in images],
        "categories": [{"id": c} for c in range(num_classes)],
        "annotations": [dict(zip(columns, row, strict=True)) for row in rows],
    }
    index.createIndex()
    return index

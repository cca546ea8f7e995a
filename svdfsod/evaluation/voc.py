"""PASCAL VOC's average precision, with the arithmetic of Detectron2's evaluator, vectorised.

A detection is always matched to the object that it overlaps most, used or not. That object is
the same at every threshold, so the overlaps are computed once for all classes and thresholds.
"""

import numpy as np

from .boxes import Detections, PerClass, Truth

_THRESHOLDS = np.arange(50, 100, 5) / 100
# As in the reference, three of these floats lie just above 0.3, 0.6 and 0.7.
_RECALL_LEVELS = np.arange(11) * 0.1
_TO_ONE_BASED = (1, 1, 0, 0)


def voc_metrics(
    detections: Detections, truth: Truth, num_classes: int, eleven_point: bool = True
) -> PerClass:
    """AP, AP50 and AP75 in percent, by the 2007 rule or else the 2012 one."""
    # The reference passes detections through a text file, with these many decimals.
    scores = detections.scores.astype(np.float64).round(3)
    boxes = (detections.boxes + np.array(_TO_ONE_BASED, np.float32)).astype(np.float64).round(1)
    # Equal scores go by the data set's order of images.
    order = np.lexsort((detections.images, -scores, detections.classes))
    classes = detections.classes[order]
    match, overlap = _best_matches(
        detections.images[order] * num_classes + classes,
        boxes[order],
        truth.images * num_classes + truth.classes,
        truth.boxes + _TO_ONE_BASED,
    )

    starts = np.searchsorted(classes, np.arange(num_classes + 1))
    positives = np.bincount(truth.classes[~truth.ignored], minlength=num_classes)
    ap = np.full((len(_THRESHOLDS), num_classes), np.nan)
    for row, threshold in zip(ap, _THRESHOLDS, strict=True):
        (hits,) = np.nonzero(overlap > threshold)
        difficult = truth.ignored[match[hits]]
        counted = np.ones(len(order), dtype=bool)
        counted[hits[difficult]] = False
        hits = hits[~difficult]
        true_positives = np.sort(hits[np.unique(match[hits], return_index=True)[1]])
        # Precision peaks at the true positives, so only their ranks are needed.
        counted_before = np.concatenate([[0], counted.cumsum()])
        per_class = np.split(true_positives, np.searchsorted(true_positives, starts[1:-1]))
        for c in np.flatnonzero(positives):
            ranks = counted_before[per_class[c] + 1] - counted_before[starts[c]]
            row[c] = 100 * _average_precision(ranks, positives[c], eleven_point)
    return {"AP": ap.mean(0), "AP50": ap[0], "AP75": ap[5]}


def _best_matches(
    keys: np.ndarray, boxes: np.ndarray, true_keys: np.ndarray, true_boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each box, the first object of equal key with the highest IoU, and that IoU (or 0)."""
    by_key = np.argsort(true_keys, kind="stable")
    first = np.searchsorted(true_keys[by_key], keys, "left")
    counts = np.searchsorted(true_keys[by_key], keys, "right") - first
    match, overlap = np.zeros(len(keys), dtype=np.int64), np.zeros(len(keys))
    active = np.arange(len(keys))
    for nth in range(counts.max(initial=0)):
        active = active[counts[active] > nth]
        candidates = by_key[first[active] + nth]
        iou = _inclusive_iou(boxes[active], true_boxes[candidates])
        better = iou > overlap[active]
        match[active[better]], overlap[active[better]] = candidates[better], iou[better]
    return match, overlap


def _inclusive_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2]) + 1
    shared = sides.clip(min=0).prod(1)
    area_a, area_b = ((x[:, 2:] - x[:, :2] + 1).prod(1) for x in (a, b))
    return shared / (area_a + area_b - shared)


def _average_precision(ranks: np.ndarray, positives: int, eleven_point: bool) -> float:
    """From the ranks, counted from 1, at which the true positives were found."""
    found = np.arange(1, len(ranks) + 1)
    best_from_here = np.maximum.accumulate((found / ranks)[::-1])[::-1]
    if not eleven_point:
        return best_from_here.sum() / positives
    return np.append(best_from_here, 0)[np.searchsorted(found / positives, _RECALL_LEVELS)].mean()

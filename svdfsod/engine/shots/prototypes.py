"""Giving a calibrated detector its class prototypes."""

from typing import Any

from detectron2.config import CfgNode

from svdfsod.data import Dataset
from svdfsod.data.records import Annotation
from svdfsod.weights.checkpoints import Checkpoint
from svdfsod.weights.seen import ObjectKey, as_pairs, as_tensor, box_key, objects_of

from .views import shot_views


def fit_prototypes(
    cfg: CfgNode, model: Any, datasets: list[Dataset], stored: dict[str, Any] | None = None
) -> Checkpoint:
    """Start from the ``stored`` prototypes, and add the objects that those do not count yet.

    Returns:
        The field to add to a checkpoint, or nothing if calibration is off.
    """
    if not cfg.MODEL.CALIBRATION.ENABLED:
        return {}
    calibration, classes = model.calibration, datasets[0].classes
    calibration.start(classes, datasets[0].novel, stored)
    counted = as_pairs(stored["objects"]) if stored else set()
    old = stored["classes"] if stored else []
    fresh = [_without(dataset, counted, old) for dataset in datasets]
    for shots in shot_views(cfg, fresh, classes, "prototypes"):
        calibration.learn(shots.view, shots.boxes, shots.labels, model.device)
    counted.update(*(keys for dataset in datasets for keys in objects_of(dataset).values()))
    return {"prototypes": calibration.stored() | {"objects": as_tensor(counted)}}


def _without(dataset: Dataset, counted: set[ObjectKey], old_classes: list[str]) -> Dataset:
    """An object that was counted under another name still counts for a class that is new."""

    def is_fresh(image: int, obj: Annotation) -> bool:
        is_new_class = dataset.classes[obj["category_id"]] not in old_classes
        return is_new_class or (image, box_key(obj)) not in counted

    return dataset.with_objects(is_fresh)

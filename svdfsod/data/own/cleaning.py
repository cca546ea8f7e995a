"""The cleaning behind every format. Whatever it changes or leaves out is counted."""

import os
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from svdfsod.common.errors import some

from ..formats.common import Labels, batch_of, fold
from ..images import fit_to_image
from ..records import Annotation, Record, image_keys, objects
from .claims import boxes
from .lookalikes import photo_name


def class_key(name: str) -> str:
    """What twin names share. Case does count in the shortest, such as the chess pieces K and k."""
    return fold(name) if len(name) > 2 else name


def clean_classes(labels: Labels) -> dict[str, str]:
    """Merge twin class names, and treat crowds as objects where there is nothing else.

    Returns:
        The class that each spelling in the labels stands for.
    """
    found = [obj for _, obj in objects(labels.records)]
    spellings = defaultdict(list)
    for name in sorted({obj["category"] for obj in found}):
        spellings[class_key(name)].append(name)
    for twins in (twins for twins in spellings.values() if len(twins) > 1):
        labels.warnings.append(("class names that differ only in case are merged", some(twins)))
    classes = {name: twins[-1] for twins in spellings.values() for name in twins}
    for obj in found:
        obj["category"] = classes[obj["category"]]
    if found and all(obj.get("iscrowd") for obj in found):
        action = "every object is marked iscrowd, so the mark is ignored"
        labels.warnings.append((action, str(labels.records[0]["source"])))
        for obj in found:
            obj["iscrowd"] = 0
    return classes


def clean_images(labels: Labels) -> Labels:
    """The labels of the usable images, in upright pixels and within the frame.

    Each record gets the ``key`` of its image's content, and an ``image_id``. Neither these nor the
    order of the records depends on the name of a folder.
    """
    clean = Labels([], [*labels.errors], [*labels.warnings], labels.category_ids)
    for order, record in enumerate(labels.records):
        with clean.noting_errors():
            clean.records.append(_in_upright_pixels(record, clean) | {"order": order})
    batches = defaultdict(list)
    for record in clean.records:
        batches[batch_of(record)].append(record)
    for source, records in batches.items():
        if cause := _wrong_units(records):
            clean.errors.append(f"{source}: {cause}")

    names = Counter(os.path.basename(record["file_name"]) for record in clean.records)
    for record, key in zip(clean.records, image_keys(clean.records), strict=True):
        name = os.path.basename(record["file_name"])
        record["key"], record["image_id"] = key, name if names[name] == 1 else f"{name}#{key:x}"
        record["annotations"] = _fit_boxes(record, clean)
    clean.records.sort(key=lambda record: record["image_id"])
    seen: Counter[str] = Counter()
    for record in clean.records:  # the same file may lie in several folders
        seen[name := record["image_id"]] += 1
        record["image_id"] += f"#{seen[name]}" * (seen[name] > 1)
    return clean


def _in_upright_pixels(original: Record, labels: Labels) -> Record:
    record, path = dict(original), original["file_name"]
    orientation, is_before_turn = fit_to_image(record, may_turn=True)
    width, height = record["width"], record["height"]
    if record.pop("is_relative", False):
        matrix, offset = [[width, 0], [0, height]], [0, 0]
    elif is_before_turn:
        # Orientations 5 to 8 swap the axes, and then mirror neither, x, both or y.
        mirror_x, mirror_y = orientation in (6, 7), orientation in (7, 8)
        matrix = [[0, -1 if mirror_y else 1], [-1 if mirror_x else 1, 0]]
        offset = [width * mirror_x, height * mirror_y]
    else:
        matrix = []
    if is_before_turn:
        labels.warnings.append(("boxes on images labelled before their EXIF turn are turned", path))
    elif orientation != 1:
        labels.warnings.append(("boxes on images with an EXIF turn are read as upright", path))
    if matrix:
        record["annotations"] = [_moved(obj, matrix, offset) for obj in record["annotations"]]
    return record


def _moved(obj: Annotation, matrix: list[list[int]], offset: list[int]) -> Annotation:
    def move(points: Any) -> list[float]:
        return (np.reshape(points, (-1, 2)) @ matrix + offset).round(3).ravel().tolist()

    x1, y1, x2, y2 = move(obj["bbox"])
    moved = obj | {"bbox": [min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)]}
    try:
        moved["segmentation"] = [move(piece) for piece in obj["segmentation"]]
    except (KeyError, TypeError, ValueError):  # a bitmap is not turned, so only its box is kept
        moved.pop("segmentation", None)
    return moved


def _wrong_units(records: list[Record]) -> str:
    """Why the boxes of one file or folder cannot be in pixels, or "" if they can be."""
    rows = [(*obj["bbox"], r["width"], r["height"]) for r, obj in objects(records)]
    table = np.array(rows, dtype=float).reshape(-1, 6)
    table = table[(table[:, 2:4] > table[:, :2]).all(1)]
    if not len(table):
        return ""
    starts, ends, sizes = table[:, :2], table[:, 2:4], table[:, 4:]
    if records[0]["format"] != "YOLO" and ends.max() <= 2 and sizes.min() > 8:
        return "the boxes are fractions of the image's size, from 0 to 1, but must be in pixels"
    is_varied = len(np.unique(ends, axis=0)) >= 10 and (ends % 1).any()
    if is_varied and 80 < ends.max() <= 101 and sizes.min() >= 300:
        return "the boxes seem to be percentages of the image's size, but must be in pixels"
    inside = (ends.clip(0, sizes) - starts.clip(0, sizes)).prod(1) / (ends - starts).prod(1)
    outside = int((inside < 0.9).sum())
    extents = ends - starts
    fit_as_corners = ((extents > starts) & (extents <= sizes + 1)).all()
    if records[0]["format"] == "COCO" and fit_as_corners and outside >= max(3, len(table) / 10):
        return "each bbox seems to hold two corners, but COCO's is x, y, width and height"
    if (outside := int((inside < 0.5).sum())) >= max(4, len(table) / 3):
        return (
            f"{outside} of {len(table)} boxes lie mostly outside their images. They may be in "
            "other units, or the images may have been resized since they were labelled"
        )
    return ""


def _fit_boxes(record: Record, labels: Labels) -> list[Annotation]:
    limits, kept = (record["width"], record["height"]) * 2, {}
    for obj in record["annotations"]:
        box = [min(max(x, 0.0), float(limit)) for x, limit in zip(obj["bbox"], limits, strict=True)]
        action = ""
        if box[2] <= box[0] or box[3] <= box[1]:
            action = "boxes that are empty or outside their image are dropped"
        elif (key := (obj["category"], *box)) in kept:
            action = "repeated boxes are dropped"
        else:
            kept[key] = obj | {"bbox": box}
            if any(abs(a - b) > 1 for a, b in zip(box, obj["bbox"], strict=True)):
                action = "boxes that reach past their image are clipped"
        if action:
            where = f"{obj['category']} at {obj['bbox']} in {record['file_name']}"
            labels.warnings.append((action, where))
    return list(kept.values())


def spare_validation_copies(labels: Labels) -> None:
    """Set aside the validation images that another part has too. Supplied shots all stay."""
    used = {record["key"] for record in labels.records if record["part"] in ("train", "test")}
    what = "are also shots or test images"
    for record in labels.records:
        if record["part"] == "val" and record["key"] in used:
            action = f"validation images that {what} are not used"
            labels.warnings.append((action, record["file_name"]))
            record |= {"part": "spare", "why": f"they {what}"}


def spare_copies(labels: Labels, by_name: bool) -> None:
    """Set aside the images that repeat a held-out image, or another training image and its boxes.

    Args:
        by_name: also those whose names mark them as augmented copies of a held-out photo.
    """

    def spare(record: Record, what: str) -> None:
        kind = "training" if record["part"] == "train" else "validation"
        labels.warnings.append((f"{kind} images that {what} are not used", record["file_name"]))
        record |= {"part": "spare", "why": f"they {what}"}

    parts = defaultdict(list)
    for record in labels.records:
        parts[record["part"]].append((record, *photo_name(record["file_name"])))
    for later, kind, earlier in (
        ("test", "test", ("train", "val")),
        ("val", "validation", ("train",)),
    ):
        keys = {record["key"] for record, _, _ in parts[later]}
        photos = {photo for _, photo, _ in parts[later]}
        plain = {photo for _, photo, is_copy in parts[later] if not is_copy}
        for entries in (parts[part] for part in earlier):
            # Two parts that each have a plain 0001.jpg are numbered apart, and share no photo.
            shared = photos - (plain & {photo for _, photo, is_copy in entries if not is_copy})
            for record, photo, _ in entries:
                if record["part"] != "spare" and record["key"] in keys:
                    spare(record, f"are also {kind} images")
                elif record["part"] != "spare" and by_name and photo in shared:
                    spare(record, f"are augmented copies of {kind} photos")
    seen = set()
    for record in (record for record in labels.records if record["part"] == "train"):
        content = (record["key"], *boxes(record))
        if content in seen:
            spare(record, "repeat another")
        seen.add(content)

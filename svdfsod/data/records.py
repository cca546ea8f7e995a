"""Detectron2's dataset dicts, with each object's class kept by name."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from detectron2.structures import BoxMode

from svdfsod.common.hashing import file_digests

# A record is one image, with its file_name, image_id, width, height and annotations. It may also
# list `ignored` objects, which training takes for neither a class nor background.
Record = dict[str, Any]
Annotation = dict[str, Any]  # one object: see `annotation`
Shot = tuple[Record, Annotation]


@dataclass(frozen=True)
class Dataset:
    """Records, with what training and evaluation need to know about them."""

    name: str
    classes: tuple[str, ...]  # in the order of the classifier's rows
    novel: tuple[str, ...]  # those of `classes` that are novel
    metric: str  # "voc07", "voc12" or "coco"
    shot_origin: str | None = None  # of K shots: "published", "generated", "uniform" or "supplied"
    records: list[Record] = field(default_factory=list, repr=False)
    max_detections: int = 100  # per image, that are scored; more for a user's crowded images
    is_held_out: bool = False  # whether svdfsod chose these test images from the user's export
    max_objects: int = 0  # in the fullest image of a user's data; 0 for benchmarks, or if unknown
    category_ids: tuple[int, ...] = ()  # the id of each class in its COCO file, if it has one

    def counts(self) -> dict[str, int]:
        """The number of objects of each class, crowds aside."""
        found = Counter(a["category_id"] for _, a in objects(self.records) if not a.get("iscrowd"))
        return {name: found[i] for i, name in enumerate(self.classes)}

    def with_objects(self, is_kept: Callable[[int, Annotation], bool]) -> "Dataset":
        """Every image, with only some objects. ``is_kept`` gets the image's key and the object."""
        records = [
            record | {"annotations": [obj for obj in record["annotations"] if is_kept(key, obj)]}
            for key, record in zip(self.image_keys, self.records, strict=True)
        ]
        return replace(self, records=records)

    def digest(self) -> str:
        """A hash of the image ids, classes and boxes, wherever the files lie."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for record in self.records:
            boxes = [
                (int(a["category_id"]), *map(float, a["bbox"]), bool(is_ignored(a)))
                for a in record["annotations"]
            ]
            boxes += [(-1, *map(float, a["bbox"]), True) for a in record.get("ignored", ())]
            digest.update(repr((str(record["image_id"]), boxes)).encode())
        return digest.hexdigest()

    @cached_property
    def image_keys(self) -> list[int]:
        """``image_keys`` of the records."""
        return image_keys(self.records)

    def content_digest(self) -> str:
        """A hash of all that a run reads here: ``digest``, the pixels, and any masks and areas."""
        extras = ("segmentation", "keypoints", "area")
        rest = [[obj.get(key) for key in extras] for _, obj in objects(self.records)]
        content = (self.digest(), self.novel, self.image_keys, rest)
        return hashlib.sha256(repr(content).encode()).hexdigest()


@dataclass(frozen=True)
class Past:
    """The ``image_keys`` that a model has trained on, and those that were held out to test it."""

    trained: frozenset[int] = frozenset()
    held_out: frozenset[int] = frozenset()
    # For a run that release 0.1 began: read a user's export with that release's ids and split.
    by_path: bool = False


def image_keys(records: Sequence[Record]) -> list[int]:
    """For each record, 60 bits of its image file's hash. They name the image wherever it lies."""
    digests = file_digests(record["file_name"] for record in records)
    return [int(digests[str(record["file_name"])][:15], 16) for record in records]


def most_objects(records: Iterable[Record]) -> int:
    return max((len(record.get("annotations", ())) for record in records), default=0)


def with_room_for(dataset: Dataset, objects_in_image: int) -> Dataset:
    """The data set, scored on enough detections: COCO's 100, or 1.5 for each object beyond that."""
    limit = 100 if objects_in_image <= 100 else 100 * math.ceil(1.5 * objects_in_image / 100)
    return replace(dataset, max_objects=objects_in_image, max_detections=limit)


def annotation(category: str, box: Sequence[float], **fields: Any) -> Annotation:
    """An object with corners (x1, y1, x2, y2) in pixels, measured from the image's edges."""
    if not all(map(math.isfinite, box)) or box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"the box of a {category} is reversed or not finite")
    return {"category": category, "bbox": list(box), "bbox_mode": BoxMode.XYXY_ABS, **fields}


def corners(obj: Annotation) -> list[float]:
    """(x1, y1, x2, y2), whichever box mode a registered data set uses."""
    return BoxMode.convert(obj["bbox"], obj["bbox_mode"], BoxMode.XYXY_ABS)


def is_ignored(obj: Annotation) -> bool:
    """Whether evaluation passes over the object: VOC's difficult ones, and COCO's crowds."""
    return obj.get("difficult", False) or obj.get("iscrowd", False)


def objects(records: Iterable[Record]) -> list[Shot]:
    return [(record, obj) for record in records for obj in record["annotations"]]


def keep_classes(records: Iterable[Record], classes: Sequence[str]) -> list[Record]:
    """The records with the objects of these classes only, numbered in this order."""
    ids = {name: i for i, name in enumerate(classes)}
    return [
        record
        | {
            "annotations": [
                obj | {"category_id": ids[obj["category"]]}
                for obj in record["annotations"]
                if obj["category"] in ids
            ]
        }
        for record in records
    ]

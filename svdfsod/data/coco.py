"""The reader for COCO-format JSON files."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ..errors import UserError, some
from ..files import read_json
from .records import Record, annotation


def read_coco(path: Path, locate: Callable[[str], str], classes: Collection[str]) -> list[Record]:
    """One record per image, with classes matched by name. ``locate`` finds a ``file_name``."""
    content = read_json(path)
    try:
        records = _parse(content, locate)
    except KeyError as error:
        raise UserError(f"{path} is not a COCO annotation file: an entry lacks {error}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is not a valid COCO annotation file: {error}") from error
    found = {obj["category"] for record in records for obj in record["annotations"]}
    if unknown := sorted(found - set(classes)):
        raise UserError(f"{path} has classes that are not the data set's: {some(unknown)}")
    return records


def _parse(content: dict[str, Any], locate: Callable[[str], str]) -> list[Record]:
    names = {category["id"]: category["name"].strip() for category in content["categories"]}
    records: dict[Any, Record] = {}
    for image in content["images"]:
        record = {"file_name": locate(image["file_name"]), "image_id": image["id"]}
        record |= {side: int(image[side]) for side in ("width", "height") if image.get(side)}
        known = records.setdefault(image["id"], record | {"annotations": []})
        if known["file_name"] != record["file_name"]:
            raise ValueError(f"two images have the id {image['id']!r}")
    for entry in content["annotations"]:
        label = f"annotation {entry.get('id', 'without an id')}"
        for key, table in (("image_id", records), ("category_id", names)):
            if entry[key] not in table:
                raise ValueError(f"{label} has the {key} {entry[key]!r}, which is not listed")
        try:
            x, y, width, height = map(float, entry["bbox"])
            obj = annotation(
                names[entry["category_id"]],
                (x, y, x + width, y + height),
                iscrowd=int(entry.get("iscrowd") or 0),
                area=float(entry.get("area") or width * height),
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{label}, with the bbox {entry['bbox']}: {error}") from error
        records[entry["image_id"]]["annotations"].append(obj)
    return list(records.values())

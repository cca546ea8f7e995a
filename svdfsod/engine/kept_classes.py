"""Fine-tuning that keeps the classes of the starting model which its own data lack.

With no object of an old class to hold them in place, shared layers would forget that class. So
only the predictor's rows for the new classes learn, and all else stays as it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import nn

from svdfsod import extensions
from svdfsod.common.errors import some
from svdfsod.common.logs import logger
from svdfsod.data import Dataset
from svdfsod.data.own.cleaning import class_key
from svdfsod.data.records import objects
from svdfsod.weights.checkpoints import Checkpoint
from svdfsod.weights.class_rows import rows_by_class

from .shots.imprinting import classifier_inputs
from .shots.stand_ins import StandIns

_CHOICES = ("added", "always", "never")


@extensions.config_check
def _check_choice(cfg: CfgNode) -> Iterator[str]:
    if (choice := cfg.FEWSHOT.KEEP_CLASSES) not in _CHOICES:
        yield f"FEWSHOT.KEEP_CLASSES must be one of {', '.join(_CHOICES)}, not {choice!r}"


def keeps_classes(cfg: CfgNode, start: Checkpoint | None) -> bool:
    """A benchmark fixes its own classes, so by default only own data add to a model's."""
    if start is None or cfg.FEWSHOT.STAGE != "finetune" or cfg.FEWSHOT.KEEP_CLASSES == "never":
        return False
    is_added = start["added"] and bool(cfg.OWN_DATA.TRAIN)
    return is_added or cfg.FEWSHOT.KEEP_CLASSES == "always"


def spelled_as(known: Sequence[str], dataset: Dataset) -> Dataset:
    """A class whose name differs only in case from one of a model's is that class."""
    twins = {class_key(name): name for name in known if name not in dataset.classes}
    classes, novel = (
        tuple(name if name in known else twins.get(class_key(name), name) for name in names)
        for names in (dataset.classes, dataset.novel)
    )
    return replace(dataset, classes=classes, novel=novel)


def with_classes_of(start: Checkpoint, dataset: Dataset) -> Dataset:
    """The data set, numbered by the model's classes and then those that the model lacks."""
    new = [name for name in dataset.classes if name not in start["classes"]]
    classes = (*start["classes"], *new)
    rows = [classes.index(name) for name in dataset.classes]
    records = [
        record
        | {
            "annotations": [
                x | {"category_id": rows[x["category_id"]]} for x in record["annotations"]
            ]
        }
        for record in dataset.records
    ]
    return replace(dataset, classes=classes, novel=(*start["novel_classes"], *new), records=records)


def absent_classes(datasets: list[Dataset]) -> list[str]:
    present = {obj["category_id"] for x in datasets for _, obj in objects(x.records)}
    return [name for i, name in enumerate(datasets[0].classes) if i not in present]


def shared_parts(model: nn.Module, cfg: CfgNode, classes: int) -> list[str]:
    """The largest submodules that have no rows per class, as names for ``FEWSHOT.FREEZE``."""
    with_rows = list(rows_by_class(model.state_dict(), cfg, classes))

    def under(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if any(key.startswith(f"{prefix}{name}.") for key in with_rows):
                yield from under(child, f"{prefix}{name}.")
            elif child.state_dict():
                yield prefix + name

    return list(under(model, ""))


class KeepClasses(HookBase):
    """Lets only the rows of the novel classes that have objects learn, against ``StandIns``.

    The other rows are put back after each step. A zero gradient would not be enough, since weight
    decay moves a row too.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, datasets: list[Dataset]) -> None:
        classes, absent = datasets[0].classes, absent_classes(datasets)
        present = [name for name in classes if name not in absent]
        learning = [name for name in present if name in datasets[0].novel] or present
        logger.info(
            "The training data have no object of %s. To keep these classes as they are, only the "
            "predictor's rows for %s learn.",
            some(absent),
            some(learning),
        )
        is_held = torch.tensor([*(name not in learning for name in classes), True])
        self.held = []
        for rows in rows_by_class(model.state_dict(), cfg, len(classes)).values():
            index = is_held[: len(rows)].nonzero()[:, 0].to(rows.device)
            self.held.append((rows, index, rows[index]))
        inputs, labels = classifier_inputs(cfg, model, datasets, learning)
        is_object = (labels >= 0) & (labels < len(classes))
        self.stand_ins = [StandIns(layers, x[is_object], is_held) for layers, x in inputs.items()]

    def before_train(self) -> None:
        self.trainer.optimizer.register_step_pre_hook(self._add_gradients)

    def before_step(self) -> None:
        self._pending = list(self.stand_ins)

    def _add_gradients(self, *_: object) -> None:
        while self._pending:  # An optimiser that clips may call its hooks twice in a step.
            with torch.enable_grad():
                self._pending.pop().loss().backward()

    def after_step(self) -> None:
        for rows, index, values in self.held:
            rows[index] = values

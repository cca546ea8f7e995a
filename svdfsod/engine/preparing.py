"""Getting a run ready: its data, the checks for leaks, and its model with the starting weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from detectron2.config import CfgNode

from svdfsod.common.devices import require_device
from svdfsod.common.errors import UserError, some
from svdfsod.common.logs import logger
from svdfsod.common.seeding import derive_seed
from svdfsod.config.settings import flatten
from svdfsod.data import Dataset, identify, load_configured, load_unlabelled, unsplit_signatures
from svdfsod.data.benchmarks.classes import OWN
from svdfsod.extensions.importing import import_built_in
from svdfsod.modeling.caching.store import FeatureStore
from svdfsod.weights.checkpoints import Checkpoint
from svdfsod.weights.leaks import check_novel_objects, check_test_images, known_as_base
from svdfsod.weights.loading import load_weights, read_starting_weights
from svdfsod.weights.migration import completed
from svdfsod.weights.resaved import following_resaved, with_signatures
from svdfsod.weights.seen import entry_for, past_of

from .kept_classes import absent_classes, keeps_classes, shared_parts, spelled_as, with_classes_of
from .lineage import check_resumable, training_of, training_record
from .shots.imprinting import imprint
from .shots.prototypes import fit_prototypes
from .shots.threshold import fit_min_score
from .tasks import task_of


def editable(cfg: CfgNode) -> CfgNode:
    """A copy of the config that a run may change."""
    import_built_in()  # a config that was sent from another process brings no parts with it
    cfg = cfg.clone()
    cfg.defrost()
    return cfg


def for_classes(cfg: CfgNode, count: int) -> CfgNode:
    """The config of a model that may have more classes than the config's data sets."""
    cfg = editable(cfg)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = count
    return cfg


def build_seeded(
    cfg: CfgNode, store: FeatureStore | None = None, training_set: Dataset | None = None
) -> Any:
    """The model, with the random weights that ``SEED`` gives in every process."""
    require_device(cfg.MODEL.DEVICE)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    torch.default_generator.manual_seed(derive_seed(cfg.SEED, "weights"))
    return task_of(cfg).build_model(store, training_set)


def with_roles_of(cfg: CfgNode, test: Dataset, novel: tuple[str, ...]) -> Dataset:
    """A test set that does not say which classes are novel takes the model's word for it."""
    name = identify(test.name)
    is_silent = not cfg.OWN_DATA.NOVEL_CLASSES if name and name.benchmark is OWN else False
    if is_silent or (name is None and not test.novel):
        return replace(test, novel=tuple(x for x in test.classes if x in novel))
    return test


@dataclass
class Preparation:
    """A new run, or one that goes on from ``resumed``. Creating it reads and checks the data."""

    cfg: CfgNode
    resumed: Checkpoint | None = None

    def __post_init__(self) -> None:
        cfg, resumed = self.cfg, self.resumed
        require_device(cfg.MODEL.DEVICE)
        self._donors = [] if resumed else read_starting_weights(cfg, training=True)
        stored = [resumed] if resumed else [donor.checkpoint for donor in self._donors]
        sources = [checkpoint and completed(checkpoint, cfg) for checkpoint in stored]
        self.start = sources[0] if sources else None
        seen = [entry for source in sources if source for entry in source["seen"]]

        signatures = unsplit_signatures(cfg)
        seen = following_resaved(seen, signatures)
        past = past_of(seen, same_run=resumed is not None)
        self._keeps = keeps_classes(cfg, self.start)
        kept = self.start["classes"] if self.start and self._keeps else ()

        def load(names: tuple[str, ...], train: bool) -> list[Dataset]:
            loaded = (load_configured(cfg, name, train=train, past=past) for name in names)
            return [spelled_as(kept, dataset) for dataset in loaded]

        self.datasets, self.tests = load(cfg.DATASETS.TRAIN, True), load(cfg.DATASETS.TEST, False)
        self.validation = load(cfg.DATASETS.VAL, False)
        self.unlabelled = load_unlabelled(cfg, self.tests + self.validation)
        if self.start and self._keeps:
            self.datasets = [with_classes_of(self.start, dataset) for dataset in self.datasets]
        elif self.start and (base := known_as_base(cfg, self.start, seen, self.datasets[0])):
            novel = tuple(name for name in self.datasets[0].novel if name not in base)
            self.datasets = [replace(dataset, novel=novel) for dataset in self.datasets]
        self.tests = [with_roles_of(cfg, test, self.datasets[0].novel) for test in self.tests]
        self.classes = self.datasets[0].classes
        self.absent = absent_classes(self.datasets) if self._keeps else []

        if resumed:
            training = training_of(resumed) or {}
            check_resumable(cfg, training, self.datasets, self.unlabelled)
        else:
            check_novel_objects(cfg, seen, self.datasets)
            training = training_record(cfg, self.datasets, self._donors, self.unlabelled)
        if not resumed:
            with_empty = not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
            held_out = self.tests + self.validation
            entries = (entry_for(dataset, held_out, with_empty) for dataset in self.datasets)
            seen += [entry_for(self.unlabelled, with_empty=True)] if self.unlabelled else []
            seen += [with_signatures(entry, signatures) for entry in entries]
        check_test_images(cfg, seen, self.tests + self.validation)
        self._check_validation()
        self.fields: Checkpoint = {
            "classes": list(self.classes),
            "novel_classes": list(self.datasets[0].novel),
            "config": flatten(for_classes(cfg, len(self.classes)) if self._keeps else cfg),
            "training": training,
            "seen": seen,
            "added": bool(self.start and self._keeps and self.start["added"]),
        }

    def _check_validation(self) -> None:
        tested = {key for test in self.tests for key in test.image_keys}
        for dataset in self.validation:
            if shared := tested.intersection(dataset.image_keys):
                raise UserError(
                    f"{len(shared)} images of the validation set {dataset.name} are test images too"
                )

    def build_model(self, store: FeatureStore) -> Any:
        """The model with the weights that the run starts from, and its prototypes if it has any."""
        cfg, first = for_classes(self.cfg, len(self.classes)), self.datasets[0]
        if self.absent and cfg.SOLVER.MAX_ITER:
            unfrozen = build_seeded(cfg, FeatureStore(), first)
            cfg.FEWSHOT.FREEZE = tuple(shared_parts(unfrozen, cfg, len(self.classes)))
        model = build_seeded(cfg, store, first)
        if self.resumed:
            model.load_state_dict(self.resumed["model"])
        else:
            load_weights(model, cfg, first, training=True, donors=self._donors)
            self._start_new_classes(cfg, model)
        task_of(cfg).start_model(model, self.datasets, self.start, self.resumed is not None)
        stored = (self.start or {}).get("prototypes") if self.resumed or self._keeps else None
        shots = [replace(first, records=[])] if self.resumed else self.datasets
        self.fields |= fit_prototypes(cfg, model, shots, stored)
        return model

    def _start_new_classes(self, cfg: CfgNode, model: Any) -> None:
        if cfg.FEWSHOT.STAGE != "finetune":
            return
        new = list(self.datasets[0].novel)
        if self.start:
            new = [name for name in self.classes if name not in self.start["classes"]]
            if dropped := [name for name in self.start["classes"] if name not in self.classes]:
                logger.info(
                    "The new model will not detect %s, which the training data lack. "
                    "FEWSHOT.KEEP_CLASSES always would keep them.",
                    some(dropped),
                )
        if cfg.FEWSHOT.PREDICTOR_INIT == "imprint":
            imprint(cfg, model, self.datasets, new)

    def finish_model(self, model: Any) -> None:
        task_of(self.cfg).finish_model(model, self.datasets[0], self.unlabelled)

    def final_fields(self, model: Any) -> Checkpoint:
        """What only the finished model's checkpoint has: the threshold for predicting."""
        if not task_of(self.cfg).finds_boxes:
            return {}
        scores = [fit_min_score(self.cfg, model, self.datasets, self.validation)]
        if self.start and self.absent:  # the kept classes must still be shown
            scores.append(self.start.get("min_score"))
        known = [score for score in scores if score is not None]
        return {"min_score": min(known)} if known else {}

"""Scoring a stored model, as ``--eval-only`` does, and writing the result."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from svdfsod.common.errors import UserError, some
from svdfsod.common.logs import RunLog
from svdfsod.data import Dataset, identify, load_configured, unsplit_signatures
from svdfsod.recipes.resolving import require_parts
from svdfsod.weights.checkpoints import Checkpoint, state_digest
from svdfsod.weights.files import Weights
from svdfsod.weights.leaks import check_roles, check_test_images
from svdfsod.weights.loading import load_weights, read_starting_weights
from svdfsod.weights.migration import completed
from svdfsod.weights.resaved import following_resaved
from svdfsod.weights.seen import past_of

from .kept_classes import spelled_as
from .lineage import Training, has_same_data, training_of
from .preparing import build_seeded, editable, for_classes, with_roles_of
from .results import Result, write_result
from .run_folder import RESULTS, RunFolder
from .scoring import score
from .shots.prototypes import fit_prototypes
from .tasks import task_of


def evaluate(cfg: CfgNode, resume: bool = False) -> Result | None:
    """Score ``MODEL.WEIGHTS``, or with ``resume`` the newest checkpoint in ``OUTPUT_DIR``.

    The test sets may have any subset of the model's classes. The log and the result go to a new
    ``eval_<number>`` folder in ``OUTPUT_DIR``.
    """
    cfg = editable(cfg)
    if not cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty")
    with RunLog() as log:
        folder, task = RunFolder(cfg.OUTPUT_DIR), task_of(cfg)
        if resume and (newest := comm.all_gather(folder.checkpoints()[-1:])[0]):
            cfg.MODEL.WEIGHTS = str(newest[0])
        (weights,) = read_starting_weights(cfg, training=False)
        if weights.checkpoint:
            require_parts(weights.checkpoint, weights.source)
        checkpoint = completed(weights.checkpoint, cfg) if weights.checkpoint else {"seen": []}
        checkpoint["seen"] = following_resaved(checkpoint["seen"], unsplit_signatures(cfg))
        past = past_of(checkpoint["seen"], same_run=True)
        tests = [load_configured(cfg, name, train=False, past=past) for name in cfg.DATASETS.TEST]
        training = training_of(weights.checkpoint)
        if training and training["settings"].get("TEST.ALLOW_SEEN"):
            cfg.TEST.ALLOW_SEEN = True  # the leak is in the weights, so the mark stays with them
        check_test_images(cfg, checkpoint["seen"], tests)
        known = _classes_of(weights, tests[0]) if task.finds_boxes else tests[0]
        tests = [_checked(cfg, test, known, weights.source) for test in tests]

        model_cfg = for_classes(cfg, len(known.classes))
        model = build_seeded(model_cfg)
        load_weights(model, model_cfg, known, training=False, donors=[weights])
        if cfg.MODEL.CALIBRATION.ENABLED:
            _calibrate(model_cfg, model, known, checkpoint)
        evaluators = [task.evaluator(test, model, known.classes) for test in tests]
        output = folder.path
        if comm.is_main_process():
            output = folder.new_evaluation()
            log.write_to(output / "log.txt")
        return score_into(output, cfg, model, evaluators, training)


def _classes_of(weights: Weights, test: Dataset) -> Dataset:
    """The model's classes, as a data set with no records."""
    classes, novel = test.classes, test.novel
    if weights.checkpoint is not None:
        classes, novel = (tuple(weights.checkpoint[key]) for key in ("classes", "novel_classes"))
    elif name := identify(test.name):
        # Other tools store no names, but their number of rows shows a model of all the classes.
        everything = name.benchmark.subset("all", name.split)
        rows = {len(x) for key, x in weights.state.items() if key.endswith("cls_score.weight")}
        if everything and rows == {len(everything) + 1}:
            classes, novel = everything, name.novel
    return replace(test, classes=classes, novel=novel, records=[])


def _checked(cfg: CfgNode, test: Dataset, known: Dataset, source: str) -> Dataset:
    test = with_roles_of(cfg, spelled_as(known.classes, test), known.novel)
    if not cfg.TEST.ALLOW_SEEN:
        check_roles(source, [x for x in known.classes if x not in known.novel], known.novel, test)
    if missing := [name for name in test.classes if name not in known.classes]:
        raise UserError(
            f"{test.name} has classes that {source} lacks: {some(missing)}. Check FEWSHOT.SPLIT, "
            "and that the checkpoint is from this stage."
        )
    return test


def _calibrate(cfg: CfgNode, model: Any, known: Dataset, checkpoint: Checkpoint) -> None:
    """Use the checkpoint's prototypes, or make new ones from the shots that it was trained on."""
    if (stored := checkpoint.get("prototypes")) and model.calibration.can_use(stored):
        model.calibration.start(known.classes, known.novel, stored)
        return
    past, training = past_of(checkpoint["seen"], same_run=True), checkpoint.get("training")
    datasets = [load_configured(cfg, name, train=True, past=past) for name in cfg.DATASETS.TRAIN]
    fits = datasets and datasets[0].classes == known.classes
    if not fits or (training and not has_same_data(training, datasets)):
        raise UserError(
            f"{cfg.MODEL.WEIGHTS} has no prototypes for this MODEL.CALIBRATION, and DATASETS.TRAIN "
            "is not what it was trained on. Check FEWSHOT.SPLIT, SHOTS and SEED."
        )
    fit_prototypes(cfg, model, datasets)


def score_into(
    folder: Path, cfg: CfgNode, model: Any, evaluators: list[Any], training: Training | None
) -> Result | None:
    """Score the model, and have the main process write the result and the raw detections."""
    start = time.monotonic()
    scores = score(cfg, model, evaluators)
    if not comm.is_main_process():
        return None
    seconds = time.monotonic() - start
    for evaluator in evaluators if task_of(cfg).finds_boxes else ():
        evaluator.save(folder)
    return write_result(
        folder / RESULTS, cfg, scores, training, seconds, state_digest(model.state_dict())
    )

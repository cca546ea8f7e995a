"""Scoring a model on the test sets, and the result file."""

import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from tabulate import tabulate
from torch import nn

from ..data import build_test_loader, family_name
from ..evaluation import FewShotEvaluator
from ..evaluation.retrieval import RetrievalEvaluator
from ..files import write_json
from ..formats import header, read_stored
from ..modeling.folding import fixed_weights
from ..settings import flatten
from .logs import logger, progress
from .trainer import autocast

Scores = dict[str, Any]  # of one test set; docs/formats.md lists the fields
Result = dict[str, Any]
Evaluator = FewShotEvaluator | RetrievalEvaluator


def score(cfg: CfgNode, model: nn.Module, evaluators: list[Evaluator]) -> dict[str, Scores]:
    """Run the model over each test set. Call it on every process; the main one gets the scores."""
    scores = {}
    for evaluator in evaluators:
        dataset = evaluator.dataset
        share = dataset.records[comm.get_rank() :: comm.get_world_size()]
        # In step, two runs would both compute each image's features. The order changes no figure.
        if cfg.FEWSHOT.CACHE_DIR and isinstance(evaluator, FewShotEvaluator):
            random.Random().shuffle(share)
        evaluator.reset()
        with (
            inferring(cfg, model),
            _with_proposals(model),
            progress("test", len(share)) as step,
        ):
            for inputs in build_test_loader(cfg, share):
                evaluator.process(inputs, model(inputs))
                for _ in inputs:
                    step("")
        if figures := evaluator.scores():
            scores[dataset.name] = {
                "metric": dataset.metric,
                "images": len(dataset.records),
                "sha256": dataset.digest(),
                "novel_classes": list(dataset.novel),
                **figures,
            }
            logger.info(format_scores(dataset.name, scores[dataset.name]))
    return scores


@contextmanager
def inferring(cfg: CfgNode, model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with no graph, at the config's precision."""
    with inference_context(model), torch.no_grad(), fixed_weights(model), autocast(cfg):
        yield


@contextmanager
def _with_proposals(model: nn.Module) -> Iterator[None]:
    """Has a two-stage detector put its ``proposals`` beside its ``instances``."""
    rpn = getattr(model, "proposal_generator", None)
    if rpn is None:
        yield
        return
    latest: list = []

    def attach(module: nn.Module, inputs: tuple, outputs: list[dict]) -> None:
        # A cached view skips the RPN, and brings its own proposals.
        for output, proposals in zip(outputs, latest.pop() if latest else (), strict=False):
            output["proposals"] = proposals

    with (
        rpn.register_forward_hook(lambda module, inputs, outputs: latest.append(outputs[0])),
        model.register_forward_hook(attach),
    ):
        yield


def format_scores(name: str, scores: Scores) -> str:
    table = _class_table if scores["per_class"] else _retrieval_table
    return f"Results on {scores['images']} images\n{table(name, scores)}"


def _retrieval_table(name: str, scores: Scores) -> str:
    rows: dict[str, dict[str, Any]] = {}
    for key, value in scores["means"].items():
        features, metric = key.split("/")
        rows.setdefault(features, {name: features})[metric] = value
    return tabulate(rows.values(), "keys", floatfmt=".1f")


def _class_table(name: str, scores: Scores) -> str:
    per_class, means, novel = scores["per_class"], scores["means"], scores["novel_classes"]
    metrics = list(next(iter(per_class.values())))
    rows = [
        [label + " (novel)" * (label in novel), *figures.values()]
        for label, figures in per_class.items()
    ]
    for prefix, label in (("b", "base (bAP)"), ("n", "novel (nAP)"), ("", "all")):
        if prefix + "AP" in means:
            rows.append([f"mean of {label}", *(means[prefix + metric] for metric in metrics)])
    text = tabulate(rows, [name, *metrics], floatfmt=".1f", missingval="-")
    if undefined := [label for label, figures in per_class.items() if figures["AP"] is None]:
        text += f"\nNo labelled object, and so left out of the means: {', '.join(undefined)}"
    return text


def _protocol(cfg: CfgNode, test_set: str, training: Any) -> str:
    """What two figures must share, split and shots aside, to be comparable."""
    testing = f"tested on {family_name(test_set)}"
    if (calibration := cfg.MODEL.CALIBRATION).ENABLED:
        testing = f"calibrated with {PurePath(calibration.ENCODER).name}, {testing}"
    if training is None:
        return f"trained elsewhere, {testing}"
    origin = f"{training['shot_origin']} shots of " if training["shot_origin"] else ""
    families = " and ".join(training["families"])
    return f"{origin}{families} under {training['data_rules']} rules, {testing}"


def write_result(
    path: Path, cfg: CfgNode, scores: dict[str, Scores], training: Any, seconds: float
) -> Result:
    """``training`` is the checkpoint's record of how it was made, or None for a foreign one."""
    libraries = ("svdfsod", "detectron2", "torch", "torchvision", "numpy")
    versions = {name: str(import_module(name).__version__) for name in libraries}
    write_json(
        path,
        {
            **header("result"),
            "tests": {
                name: fields | {"protocol": _protocol(cfg, name, training)}
                for name, fields in scores.items()
            },
            "training": training,
            "test_seconds": seconds,
            "versions": versions | {"python": platform.python_version()},
            "config": flatten(cfg),
        },
    )
    logger.info("Wrote %s", path)
    return read_stored(path, "result")

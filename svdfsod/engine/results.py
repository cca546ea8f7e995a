"""Scoring a model on the test sets, and the result file."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from tabulate import tabulate
from torch import nn

from ..data import build_test_loader, family_name
from ..evaluation import FewShotEvaluator, summarise
from ..files import write_json
from ..formats import header, read_stored
from ..settings import flatten
from .logs import logger, progress

Scores = dict[str, Any]  # of one test set; docs/formats.md lists the fields
Result = dict[str, Any]


def score(cfg: CfgNode, model: nn.Module, evaluators: list[FewShotEvaluator]) -> dict[str, Scores]:
    """Run the model over each test set. Call it on every process; the main one gets the scores."""
    scores = {}
    for evaluator in evaluators:
        dataset = evaluator.dataset
        share = dataset.records[comm.get_rank() :: comm.get_world_size()]
        evaluator.reset()
        with (
            inference_context(model),
            torch.no_grad(),
            _with_proposals(model),
            progress("test", len(share)) as step,
        ):
            for inputs in build_test_loader(cfg, share):
                evaluator.process(inputs, model(inputs))
                step("")
        if per_class := evaluator.per_class():
            scores[dataset.name] = {
                "metric": dataset.metric,
                "images": len(dataset.records),
                "sha256": dataset.digest(),
                "novel_classes": list(dataset.novel),
                "means": summarise(per_class, dataset.novel),
                "per_class": per_class,
            }
            logger.info(format_scores(dataset.name, scores[dataset.name]))
    return scores


@contextmanager
def _with_proposals(model: nn.Module) -> Iterator[None]:
    """Has a two-stage detector put its ``proposals`` beside its ``instances``."""
    rpn = getattr(model, "proposal_generator", None)
    if rpn is None:
        yield
        return
    latest: list = []

    def attach(module: nn.Module, inputs: tuple, outputs: list[dict]) -> None:
        for output, proposals in zip(outputs, latest.pop(), strict=True):
            output["proposals"] = proposals

    with (
        rpn.register_forward_hook(lambda module, inputs, outputs: latest.append(outputs[0])),
        model.register_forward_hook(attach),
    ):
        yield


def format_scores(name: str, scores: Scores) -> str:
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
    return f"Results on {scores['images']} images\n{text}"


def _protocol(test_set: str, training: Any) -> str:
    """What two figures must share, split and shots aside, to be comparable."""
    if training is None:
        return f"trained elsewhere, tested on {family_name(test_set)}"
    origin = f"{training['shot_origin']} shots of " if training["shot_origin"] else ""
    return (
        f"{origin}{' and '.join(training['families'])} under {training['data_rules']} rules, "
        f"tested on {family_name(test_set)}"
    )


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
                name: fields | {"protocol": _protocol(name, training)}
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

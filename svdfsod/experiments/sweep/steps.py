"""Turning a sweep's cases into the training runs behind them, with each run listed once."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detectron2.config import CfgNode

from svdfsod.common.errors import UserError
from svdfsod.config.files import read_settings
from svdfsod.config.locations import find_config
from svdfsod.config.settings import FREE_KEYS, Settings
from svdfsod.recipes.resolving import load_config, non_defaults

from .spec import Case

STAGES = ("base", "novel", "finetune")  # "novel" is the first of TFA's two fine-tunings on COCO


class Run(NamedTuple):
    """Where a step is trained, and the checkpoints that it starts from."""

    folder: Path
    weights: dict[str, str]  # paths or addresses, by setting


@dataclass(eq=False)
class Step:
    """One training run that the sweep needs."""

    stage: str
    label: str
    cfg: CfgNode
    device: str  # empty unless the sweep sets MODEL.DEVICE
    inputs: dict[str, "Step"]  # the steps that it starts from, by the setting for their checkpoint
    settings: Settings  # all that decides the result, but for the inputs and the files' content
    cases: list[Case] = field(default_factory=list)
    run: Run | None = None  # a new run's folder is known only once its inputs are trained
    is_done: bool = False
    failure: str = ""


def leaders_first(steps: list[Step]) -> list[Step]:
    """One step from each base run, and then the rest.

    The first fills the feature cache for its followers. Beside it, they would repeat its work.
    """
    leaders = {tuple(step.inputs.values()): step for step in reversed(steps)}
    first = set(leaders.values())
    return sorted(steps, key=lambda step: step not in first)


def plan(cases: Iterable[Case]) -> list[Step]:
    """The distinct steps, each after those that it needs."""
    steps: dict[tuple, Step] = {}
    loaded: dict[str, tuple[CfgNode, Settings]] = {}

    def step_for(case: Case, stage: str, inputs: dict[str, Step]) -> Step:
        overrides = case.overrides("base" if stage == "base" else "finetune")
        path = find_config(_stage_file(case, stage))
        if (request := repr((path, overrides))) not in loaded:
            cfg = load_config(path, [item for pair in overrides.items() for item in pair])
            loaded[request] = cfg, non_defaults(cfg)
        cfg, changed = loaded[request]
        settings = {k: v for k, v in sorted(changed.items()) if k not in (*FREE_KEYS, *inputs)}
        place = f"split {case.split}" + f", {case.shots}-shot, seed {case.seed}" * (stage != "base")
        label = " ".join(filter(None, (case.name, case.variant, place, f"({stage})")))
        step = Step(stage, label, cfg, overrides.get("MODEL.DEVICE", ""), inputs, settings)
        return steps.setdefault((json.dumps(settings), *inputs.values()), step)

    for case in cases:
        inputs = {}
        if _needs_base_run(case):
            inputs["MODEL.WEIGHTS"] = step_for(case, "base", {})
        if _stage_file(case, "novel").is_file():
            inputs = inputs | {"FEWSHOT.NOVEL_WEIGHTS": step_for(case, "novel", inputs)}
        step_for(case, "finetune", inputs).cases.append(case)
    return sorted(steps.values(), key=lambda step: STAGES.index(step.stage))


def _needs_base_run(case: Case) -> bool:
    """A recipe with no base file starts from the weights that it names, or that the sweep does."""
    if "finetune.MODEL.WEIGHTS" in case.settings:
        return False
    if _stage_file(case, "base").is_file():
        return True
    if (read_settings(case.finetune_file) | case.settings).get("MODEL.WEIGHTS"):
        return False
    raise UserError(
        f"{case.name} has nothing to start from: {_stage_file(case, 'base')} does not exist, and "
        f"{case.finetune_file.name} sets no MODEL.WEIGHTS"
    )


def _stage_file(case: Case, stage: str) -> Path:
    path = case.finetune_file
    return path.with_name(path.name.removesuffix("finetune.yaml") + f"{stage}.yaml")

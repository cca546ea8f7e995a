"""From a few labelled images to a detector, with no config and no checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from svdfsod.common.devices import fast_type
from svdfsod.common.errors import UserError
from svdfsod.common.logs import RunLog, progress
from svdfsod.data import load_configured
from svdfsod.data.loading.token_mapping import training_scale
from svdfsod.data.own.datasets import OwnData
from svdfsod.engine import train
from svdfsod.engine.results import Result, Scores
from svdfsod.engine.run_folder import FINAL, RESULTS
from svdfsod.recipes.resolving import load_config

from .pictures import picture_of, save_picture
from .predictor import Predictor

_RECIPE = "own/learn_finetune.yaml"
_USUAL_OBJECTS = (30, 240)  # the recipe's length suits these. Beyond them it follows their root.
_LENGTHS = (0.5, 5.0)  # the least and the most, as multiples of the recipe's
_USUAL_TOKENS = 400  # in a window. Larger ones show more, and so get fewer steps.
_WITHOUT_BFLOAT16 = 0.5  # such a CPU is slower over each window and step
_PICTURES = 6


@dataclass
class Learned:
    """What ``learn`` wrote."""

    checkpoint: Path
    scores: Scores | None  # on the test set, as in results.json, if there is a test set
    pictures: list[Path]
    advice: str  # what limits the scores, if that is clear

    def __str__(self) -> str:
        lines = [f"Detector: {self.checkpoint}", f"Pictures: {self.pictures[0].parent}"]
        if self.scores is None:
            lines.append("There is no test set, so the pictures show training images.")
        else:
            means, images = self.scores["means"], self.scores["images"]
            lines.append(f"On {images} test images: AP {means['AP']:.1f}, AP50 {means['AP50']:.1f}")
        return "\n".join([*lines, self.advice]).strip()


def learn(
    export: str | Path,
    output: str | Path,
    *,
    test: str | Path = "",
    unlabelled: str | Path = "",
    images: str | Path = "",
    shots: int = 0,
    seed: int = 0,
    device: str | None = None,
    overrides: Sequence[Any] = (),
) -> Learned:
    """Train a detector on a labelling tool's export. The same call goes on after an interruption.

    Args:
        output: the folder for ``model_final.pth``, ``results.json`` and ``pictures``.
        test: an export to test on. By default it is the test part of ``export``, if that has one.
        unlabelled: a folder of further images, in which to find more examples.
        images: where the images are, if not beside the labels.
        shots: use only this many objects of each class; by default, all.
        seed: of the draw of those objects, and of training.
        overrides: config keys and values in turn.
    """
    if shots < 0 or seed < 0:
        raise UserError("the number of shots and the seed must be 0 or more")
    paths = {"OWN_DATA.TRAIN": export, "OWN_DATA.TEST": test, "OWN_DATA.IMAGES": images}
    paths |= {"MODEL.TOKENS.UNLABELLED": unlabelled, "OUTPUT_DIR": output}
    settings: dict[str, Any] = {
        k: x and str(Path(x).expanduser().resolve()) for k, x in paths.items()
    }
    settings |= {"FEWSHOT.SHOTS": shots, "FEWSHOT.SEED": seed, "SEED": seed}
    settings |= {"MODEL.DEVICE": device} if device else {}

    def config() -> CfgNode:
        return load_config(_RECIPE, [*(x for pair in settings.items() for x in pair), *overrides])

    # A few labelled images are too dear to hold any out.
    if "test" not in OwnData.from_config(config()).declared_parts():
        settings["OWN_DATA.TEST_SHARE"] = 0.0
    settings |= _length_for(config())
    cfg = config()
    result = train(cfg, resume=True)
    return _finish(cfg, result)


def _length_for(cfg: CfgNode) -> dict[str, int]:
    dataset = load_configured(cfg, cfg.DATASETS.TRAIN[0], train=True, check=False)
    objects, (few, many) = sum(dataset.counts().values()), _USUAL_OBJECTS
    factor = math.sqrt(objects / min(max(objects, few), many))
    factor = min(max(factor, _LENGTHS[0]), _LENGTHS[1])
    device = torch.device(cfg.MODEL.DEVICE)
    if device.type == "cpu" and fast_type(device) == torch.float32:
        factor *= _WITHOUT_BFLOAT16
    _, tokens = training_scale(cfg, dataset.records)
    fewer = _USUAL_TOKENS / max(tokens, _USUAL_TOKENS)
    return {
        "SOLVER.MAX_ITER": round(cfg.SOLVER.MAX_ITER * factor * fewer),
        "MODEL.TOKENS.VIEW_BUDGET": round(cfg.MODEL.TOKENS.VIEW_BUDGET * factor),
    }


def _finish(cfg: CfgNode, result: Result | None) -> Learned:
    folder = Path(cfg.OUTPUT_DIR)
    scores = next(iter(result["tests"].values()), None) if result else None
    if scores is None:
        (folder / RESULTS).unlink(missing_ok=True)
    name = (cfg.DATASETS.TEST or cfg.DATASETS.TRAIN)[0]
    records = load_configured(cfg, name, train=scores is None, check=False).records
    records = records[:: math.ceil(len(records) / _PICTURES)]
    (folder / "pictures").mkdir(exist_ok=True)
    pictures = []
    with RunLog(), progress("pictures", len(records)) as step:
        predictor = Predictor(folder / FINAL, cfg.MODEL.DEVICE)
        predictor.min_score = predictor.recommended_min_score
        for number, record in enumerate(records, 1):
            photo = Path(record["file_name"])
            pictures.append(folder / "pictures" / f"{number}_{photo.stem[:100]}.jpg")
            save_picture(picture_of(photo, predictor(photo)), pictures[-1])
            step("")
    return Learned(folder / FINAL, scores, pictures, advice_on(scores) if scores else "")


def advice_on(scores: Scores) -> str:
    """Says so if more AP50 is lost on objects that get no box than on all else."""
    means = scores["means"]
    # A detection may come from a proposal that ranks too low to count.
    recall = max(means[f"R{scores['protocol']['max_detections']}"], means["AP50"])
    if 100 - recall < max(recall - means["AP50"], 10):
        return ""
    return (
        f"Recall is the limit, not classification: {100 - recall:.0f}% of the test objects get no "
        "box at all. If they are small, raise MODEL.TOKENS.COUNT. Otherwise label some of those "
        "that are missed, which `svdfsod analyze` shows."
    )

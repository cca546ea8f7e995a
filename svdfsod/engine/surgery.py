"""Loading weights strictly, and fitting a checkpoint's predictor to new classes by name."""

import logging
import re
import shlex
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..data import Dataset, identify
from ..errors import UserError, refuse, some
from ..settings import CELL_KEYS, differences, flatten
from .checkpoints import state_digest
from .weight_files import Weights, read_weights

logger = logging.getLogger(__name__)

State = dict[str, Tensor]

# Settings that change what weights mean, though every tensor keeps its name and shape.
_MEANING = re.compile(
    r"INPUT\.FORMAT|MODEL\.(PIXEL_|BACKBONE\.NAME|SVD\.|DICTIONARY\.PRESET|ANCHOR_GENERATOR\."
    r"|RESNETS\.(STRIDE_IN_1X1|RES5_DILATION)|FPN\.FUSE_TYPE|ROI_BOX_HEAD\.(NAME|POOLER_TYPE)"
    r"|(RPN|ROI_BOX_HEAD)\.BBOX_REG_WEIGHTS)"
)
_PREDICTOR = re.compile(r"box_predictor\.(?:\d+\.)?(cls_score|bbox_pred)\.(weight|bias)$")
_TRUNK = re.compile(r"(?:^|\.)((?:stem|res\d)\..+)")
_TRUNK_EXTRAS = re.compile(r"(stem\.)?(fc|fc1000|linear)\.|stem\.conv1\.bias")

# Keys that may be in the file alone or in the model alone.
_NO_WEIGHTS = r"num_batches_tracked$|cell_anchors|^pixel_(mean|std)$"
_OPTIONAL = re.compile(_NO_WEIGHTS + r"|^roi_heads\.(encoder|dictionary\.remap)\.")
# A cosine classifier takes over from a linear one, or the reverse, only in fine-tuning.
_OPTIONAL_IN_FINETUNING = re.compile(_OPTIONAL.pattern + r"|cls_score\.bias$|predictor\.scale$")


def load_weights(
    model: nn.Module, cfg: CfgNode, dataset: Dataset, *, training: bool
) -> tuple[Weights | None, str | None]:
    """Load ``MODEL.WEIGHTS`` into a model for the classes of ``dataset``, or say why not.

    Returns:
        The file as it was read and the hash of its weights, or None twice for random weights.
    """
    finetuning = training and cfg.FEWSHOT.STAGE == "finetune"
    purpose = "fine-tuning" if finetuning else "training" if training else "evaluation"
    if not cfg.MODEL.WEIGHTS:
        if purpose != "training":
            raise UserError(f"{purpose} needs a trained detector in MODEL.WEIGHTS, which is empty")
        logger.info("MODEL.WEIGHTS is empty, so training starts from random weights")
        return None, None

    weights = read_weights(cfg.MODEL.WEIGHTS)
    own = model.state_dict()
    if weights.trunk_only and purpose != "training":
        raise UserError(
            f"{purpose} needs a trained detector in MODEL.WEIGHTS, "
            f"but {weights.source} has a backbone only"
        )
    _check_settings(weights, cfg, training)
    if weights.trunk_only:
        state = _fit_trunk(weights, own)
    else:
        if training:
            _check_no_leak(weights, cfg)
        state = weights.state | _fit_predictor(weights, own, cfg, dataset, finetuning)
        optional = _OPTIONAL_IN_FINETUNING if finetuning else _OPTIONAL
        _check_keys(weights.source, state, own, optional)
    model.load_state_dict({key: state.get(key, tensor) for key, tensor in own.items()})
    logger.info("Loaded %s", weights.source)
    return weights, state_digest(weights.state)


def _check_settings(weights: Weights, cfg: CfgNode, training: bool) -> None:
    bound = {key: value for key, value in weights.settings.items() if _MEANING.match(key)}
    if not training and "MODEL.CLASSIFIER.COSINE_SCALE" in weights.settings:
        bound["MODEL.CLASSIFIER.COSINE_SCALE"] = weights.settings["MODEL.CLASSIFIER.COSINE_SCALE"]
    if cfg.MODEL.RESNETS.DEPTH < 50:  # basic blocks have no 1x1 convolution
        bound.pop("MODEL.RESNETS.STRIDE_IN_1X1", None)
    if changed := differences(bound, flatten(cfg)):
        fix = " ".join(f"{key} {shlex.quote(str(bound[key]))}" for key in changed)
        raise UserError(
            f"{weights.source} was trained with other settings than this config has. "
            f"Use the recipe that it came from, or add: {fix}"
        )


def _check_no_leak(weights: Weights, cfg: CfgNode) -> None:
    """A K-shot result must not rest on a model that saw more of the novel classes."""
    name = identify(cfg.DATASETS.TRAIN[0])
    if weights.checkpoint is None or name is None:
        return
    seen = set(weights.checkpoint["classes"]) & set(name.novel)
    if seen and differences({key: weights.settings[key] for key in CELL_KEYS}, flatten(cfg)):
        cell = ", ".join(f"{key} {weights.settings[key]}" for key in CELL_KEYS)
        raise UserError(
            f"{weights.source} comes from another cell ({cell}), where it was trained on this "
            f"one's novel classes {some(sorted(seen))}. Use this split's base checkpoint."
        )


def _check_keys(source: str, state: State, own: State, optional: re.Pattern) -> None:
    missing = [key for key in own if key not in state and not optional.search(key)]
    unused = [key for key in state if key not in own and not optional.search(key)]
    shapes = [
        f"{key} is {tuple(state[key].shape)} there and {tuple(own[key].shape)} here"
        for key in own
        if key in state and state[key].shape != own[key].shape
    ]
    refuse(
        f"{source} does not fit the model in this config:",
        [
            f"{heading} {some(items, 3)}"
            for heading, items in (("it lacks", missing), ("it also has", unused), ("and", shapes))
            if items
        ],
    )


def _fit_trunk(weights: Weights, own: State) -> State:
    """Every ResNet tensor in the model, wherever it sits, must come from the file."""
    full_names = {match[1]: key for key in own if (match := _TRUNK.search(key))}
    if not full_names:
        raise UserError(f"{weights.source} is a ResNet, and the model in this config has none")
    stages = {key.partition(".")[0] for key in full_names}
    state = {
        key: tensor
        for key, tensor in weights.state.items()
        if not _TRUNK_EXTRAS.match(key)
        and (key.partition(".")[0] in stages or not _TRUNK.match(key))
    }
    trunk = {short: own[key] for short, key in full_names.items()}
    _check_keys(weights.source, state, trunk, re.compile(_NO_WEIGHTS))
    return {full_names[key]: tensor for key, tensor in state.items() if key in full_names}


def _fit_predictor(
    weights: Weights, own: State, cfg: CfgNode, dataset: Dataset, finetuning: bool
) -> State:
    """The predictor's tensors for the model's classes. Rows that no file has stay as built."""
    layers = {key: match for key in own if (match := _PREDICTOR.search(key))}
    init = cfg.FEWSHOT.PREDICTOR_INIT if finetuning else "keep"
    if not layers or init == "new":
        return {key: own[key] for key in layers}

    donors = [(weights, _classes_of(weights, dataset))]
    if not finetuning and set(donors[0][1]) != set(dataset.classes):
        raise UserError(
            f"{weights.source} and {dataset.name} have different classes: only one of them has "
            f"{some(sorted(set(donors[0][1]) ^ set(dataset.classes)))}. Check FEWSHOT.SPLIT, and "
            "that the checkpoint is from this stage. FEWSHOT.STAGE finetune learns new classes."
        )
    if finetuning and cfg.FEWSHOT.NOVEL_WEIGHTS:
        novel = read_weights(cfg.FEWSHOT.NOVEL_WEIGHTS)
        _check_settings(novel, cfg, training=True)
        _check_no_leak(novel, cfg)
        # First, so that the base model's background row is the one that stays.
        donors.insert(0, (novel, _classes_of(novel, dataset)))

    fitted = {}
    for key, match in layers.items():
        is_classifier = match[1] == "cls_score"
        if is_classifier and init == "new_classifier":
            fitted[key] = torch.randn(own[key].shape) * (0.001 if match[2] == "weight" else 0)
        elif key in weights.state and (
            is_classifier or not cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG
        ):
            fitted[key] = own[key].cpu().clone()
            for donor, classes in donors:
                if key in donor.state:
                    _copy_rows(donor, key, classes, fitted[key], dataset.classes, is_classifier)
    return fitted


def _copy_rows(
    donor: Weights,
    key: str,
    donor_classes: Sequence[str],
    target: Tensor,
    classes: Sequence[str],
    is_classifier: bool,
) -> None:
    """The classifier has a row per class and then background's; the regressor four per class."""
    background: list[Any] = [None] if is_classifier else []
    old, new = [*donor_classes, *background], [*classes, *background]
    source, rows = donor.state[key], 1 if is_classifier else 4
    if source.shape != (expected := (rows * len(old), *target.shape[1:])):
        raise UserError(
            f"{donor.source} does not fit the model in this config: "
            f"{key} is {tuple(source.shape)} there, where {expected} is needed"
        )
    for name, block in zip(old, source.split(rows), strict=True):
        if name in new:
            target.split(rows)[new.index(name)].copy_(block)


def _classes_of(weights: Weights, dataset: Dataset) -> Sequence[str]:
    """Stock, TFA and FSCE checkpoints have no class names, so their row count must tell."""
    if weights.checkpoint is not None:
        return weights.checkpoint["classes"]
    counts = [len(x) - 1 for key, x in weights.state.items() if key.endswith("cls_score.weight")]
    base = [name for name in dataset.classes if name not in dataset.novel]
    for label, classes in (("all", dataset.classes), ("base", base), ("novel", dataset.novel)):
        if counts[:1] == [len(classes)]:
            logger.info(
                "%s names no classes; its %d are taken to be, in order, the %s classes of %s",
                *(weights.source, len(classes), label, dataset.name),
            )
            return classes
    raise UserError(
        f"{weights.source} names no classes, and it has {counts[0] if counts else 'no'} where "
        f"{dataset.name} has {len(base)} base and {len(dataset.novel)} novel ones. To fine-tune "
        "with a new predictor, set FEWSHOT.PREDICTOR_INIT new."
    )

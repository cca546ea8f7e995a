"""Loading weights strictly: whatever does not fit the model or the run is an error."""

import logging
import re
import shlex

from detectron2.config import CfgNode
from torch import Tensor, nn

from svdfsod.common.errors import UserError, refuse, some
from svdfsod.config.settings import differences, flatten
from svdfsod.data import Dataset
from svdfsod.modeling.backbones.timm_models import load_timm_weights
from svdfsod.modeling.build import added_parts
from svdfsod.recipes.resolving import upgraded

from .class_rows import fit_class_rows
from .files import Weights, read_weights

logger = logging.getLogger(__name__)

State = dict[str, Tensor]

# Settings that change what weights mean, though every tensor keeps its name and shape.
_MEANING = re.compile(
    r"INPUT\.FORMAT|MODEL\.(PIXEL_|BACKBONE\.NAME|DICTIONARY\.PRESET|ANCHOR_GENERATOR\."
    r"|SVD\.(BACKBONE|PROPORTION|LEVELS|GAIN)|TIMM\.NAME"
    r"|RESNETS\.(STRIDE_IN_1X1|RES5_DILATION)|FPN\.FUSE_TYPE|ROI_BOX_HEAD\.(NAME|POOLER_TYPE)"
    r"|(RPN|ROI_BOX_HEAD)\.BBOX_REG_WEIGHTS)"
)
_TRUNK = re.compile(r"(?:^|\.)((?:stem|res\d)\..+)")
_TRUNK_EXTRAS = re.compile(r"(stem\.)?(fc|fc1000|linear)\.|stem\.conv1\.bias")

# Keys that may be in the file alone or in the model alone.
_NO_WEIGHTS = r"num_batches_tracked$|cell_anchors|^pixel_(mean|std)$"
_OPTIONAL = re.compile(
    _NO_WEIGHTS + r"|^roi_heads\.(encoder|dictionary\.remap)\.|predictor\.(\d+\.)?turns$"
)
_DROPPED_HEADS = re.compile(
    r"roi_heads\.(mask|keypoint)_head\.|identities\."
)  # a model may do without
# A cosine classifier takes over from a linear one, or the reverse, only in fine-tuning. An
# Eigenlayer may join then too, as the identity.
_OPTIONAL_IN_FINETUNING = re.compile(
    _OPTIONAL.pattern
    + r"|cls_score\.bias$|^method\.class_rows$|predictor\.(\d+\.)?(scale|eigenlayer\.weight)$"
)


def read_starting_weights(cfg: CfgNode, *, training: bool) -> list[Weights]:
    """``MODEL.WEIGHTS`` and, in fine-tuning, ``FEWSHOT.NOVEL_WEIGHTS``, if they are set."""
    finetuning = training and cfg.FEWSHOT.STAGE == "finetune"
    sources = [cfg.MODEL.WEIGHTS, *([cfg.FEWSHOT.NOVEL_WEIGHTS] if finetuning else [])]
    donors = [read_weights(source) for source in sources if source and cfg.MODEL.WEIGHTS]
    if (finetuning or not training) and (not donors or donors[0].trunk_only):
        problem = f"but {donors[0].source} has a backbone only" if donors else "which is empty"
        purpose = "fine-tuning" if training else "evaluation"
        raise UserError(f"{purpose} needs a trained detector in MODEL.WEIGHTS, {problem}")
    return donors


def load_weights(
    model: nn.Module,
    cfg: CfgNode,
    dataset: Dataset,
    *,
    training: bool,
    donors: list[Weights] | None = None,
) -> tuple[Weights | None, str | None]:
    """Load ``MODEL.WEIGHTS`` into a model for the classes of ``dataset``, or say why not.

    Args:
        donors: what ``read_starting_weights`` gave, if the caller has read the files already.

    Returns:
        The file as it was read and the hash of its weights, or None twice for random weights.
    """
    donors = read_starting_weights(cfg, training=training) if donors is None else donors
    if not donors:
        logger.info("MODEL.WEIGHTS is empty, so training starts from random weights")
        return None, None
    weights, own = donors[0], model.state_dict()
    logger.info("Loading %s", weights.source)
    if weights.trunk_only and load_timm_weights(
        model, weights.source, weights.raw or weights.state, weights.statistics
    ):
        return weights, weights.sha256
    for donor in donors:
        _check_settings(donor, cfg, training)
    if weights.trunk_only:
        state = _fit_trunk(weights, own)
    else:
        finetuning = training and cfg.FEWSHOT.STAGE == "finetune"
        state = weights.state | fit_class_rows(donors, own, cfg, dataset, finetuning)
        optional = _OPTIONAL_IN_FINETUNING if finetuning else _OPTIONAL
        if training and (fresh := _without_weights(added_parts(model), state, own)):
            logger.info("These parts start from random weights: %s", ", ".join(fresh))
            state |= {key: tensor for key, tensor in own.items() if key.startswith(fresh)}
        _check_keys(weights.source, state, own, optional)
    model.load_state_dict({key: state.get(key, tensor) for key, tensor in own.items()})
    return weights, weights.sha256


def _without_weights(parts: list[str], state: State, own: State) -> tuple[str, ...]:
    """The added parts, such as a new loss's layers, of which the starting file has no tensor."""

    def has(tensors: State, part: str) -> bool:
        return any(key.startswith(part) for key in tensors)

    return tuple(part for part in parts if has(own, part) and not has(state, part))


def _check_settings(weights: Weights, cfg: CfgNode, training: bool) -> None:
    stored = weights.settings
    if weights.checkpoint is not None:
        stored = upgraded(stored)
    bound = {key: value for key, value in stored.items() if _MEANING.match(key)}
    if not training and "MODEL.CLASSIFIER.COSINE_SCALE" in stored:
        bound["MODEL.CLASSIFIER.COSINE_SCALE"] = stored["MODEL.CLASSIFIER.COSINE_SCALE"]
        bound["MODEL.CLASSIFIER.HALVES_APART"] = stored.get("MODEL.CLASSIFIER.HALVES_APART", True)
    if not training and ((weights.checkpoint or {}).get("training") or {}).get("imports"):
        # A user's class may compute something else with the same tensors.
        bound |= {key: stored[key] for key in ("MODEL.META_ARCHITECTURE", "MODEL.ROI_HEADS.NAME")}
    if cfg.MODEL.RESNETS.DEPTH < 50:  # basic blocks have no 1x1 convolution
        bound.pop("MODEL.RESNETS.STRIDE_IN_1X1", None)
    if cfg.MODEL.BACKBONE.NAME != "build_svd_backbone":
        bound = {key: value for key, value in bound.items() if not key.startswith("MODEL.SVD.")}
    if changed := differences(bound, flatten(cfg)):
        fix = " ".join(f"{key} {shlex.quote(str(bound[key]))}" for key in changed)
        raise UserError(
            f"{weights.source} was trained with other settings than this config has. "
            f"Use the recipe that it came from, or add: {fix}"
        )


def _check_keys(source: str, state: State, own: State, optional: re.Pattern) -> None:
    missing = [key for key in own if key not in state and not optional.search(key)]
    unused = [
        key
        for key in state
        if key not in own
        and ("eigenlayer" in key or not (optional.search(key) or _DROPPED_HEADS.match(key)))
    ]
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
    if not any(map(_TRUNK.match, weights.state)):
        raise UserError(
            f"{weights.source} is no ResNet and no detector. If it is a timm model, give its name "
            "in MODEL.TIMM.NAME."
        )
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

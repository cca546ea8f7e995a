"""Building a detector for one stage of training: its parts, what is frozen, and the cache."""

from collections.abc import Iterable

from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from torch import nn

from ..errors import UserError
from .backbone import SVDBackbone
from .box_branch import BoxBranch
from .feature_cache import CachedTrunk


def build_detector(cfg: CfgNode) -> nn.Module:
    """Detectron2's ``build_model``, then ``FEWSHOT.FREEZE`` and the cache of a frozen trunk."""
    model = build_model(cfg)
    freeze(model, cfg.FEWSHOT.FREEZE)
    views_repeat = not cfg.INPUT.CROP.ENABLED
    _cache_frozen_trunk(model, int(cfg.FEWSHOT.CACHE_GB * 2**30) if views_repeat else 0)
    return model.to(cfg.MODEL.DEVICE)


def freeze(model: nn.Module, parts: Iterable[str]) -> None:
    """Stop the named submodules from learning, batch-norm statistics included.

    The dictionary trains whenever the box head's last layer does, so it is frozen with that.
    """
    for name in parts:
        owner_name, _, child = name.rpartition(".")
        try:
            part = model.get_submodule(name)
        except AttributeError:
            raise UserError(f"FEWSHOT.FREEZE names {name!r}, which the model has not") from None
        frozen = FrozenBatchNorm2d.convert_frozen_batchnorm(part).requires_grad_(False)
        setattr(model.get_submodule(owner_name), child, frozen)
    for heads in model.modules():
        if isinstance(heads, BoxBranch) and heads.dictionary is not None:
            *_, last = heads.phi.parameters()
            if not last.requires_grad:
                heads.dictionary.requires_grad_(False)


def _cache_frozen_trunk(model: nn.Module, max_bytes: int) -> None:
    """The trunk is what lies under a feature pyramid, or else the whole plain backbone."""
    owner, name = model, "backbone"
    if isinstance(getattr(owner, name), SVDBackbone):
        owner, name = getattr(owner, name), "wrapped"
    divisibility = getattr(owner, name).size_divisibility
    if hasattr(getattr(owner, name), "bottom_up"):
        owner, name = getattr(owner, name), "bottom_up"
    trunk = getattr(owner, name)
    # Layers that draw numbers or gather statistics give other features at every pass.
    varies = any(
        isinstance(layer, nn.modules.batchnorm._BatchNorm) or "drop" in type(layer).__name__.lower()
        for layer in trunk.modules()
    )
    if not varies and not any(parameter.requires_grad for parameter in trunk.parameters()):
        table = vars(owner) if name == "wrapped" else owner._modules
        table[name] = CachedTrunk(trunk, max_bytes, divisibility)

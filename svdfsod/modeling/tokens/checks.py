"""Settings that the token detector cannot work with, or would silently ignore."""

from collections.abc import Iterator

from detectron2.config import CfgNode

from svdfsod import extensions
from svdfsod.config.defaults.tokens import is_token_detector
from svdfsod.layers.tokens.tiles import OVERLAP


@extensions.config_check
def _check_settings(cfg: CfgNode) -> Iterator[str]:
    tokens = cfg.MODEL.TOKENS
    if not is_token_detector(cfg):
        if tokens.UNLABELLED:
            yield "MODEL.TOKENS.UNLABELLED needs MODEL.META_ARCHITECTURE TokenDetector"
        return
    for name, is_right, rule in (
        ("COUNT", 0 <= tokens.COUNT <= 2**16, "from 0 to 65536"),
        ("TILE", 2 * OVERLAP <= tokens.TILE <= 96, f"from {2 * OVERLAP} to 96"),
        ("PROPOSALS", 0 < tokens.PROPOSALS <= 1, "above 0 and at most 1"),
        ("VIEW_BUDGET", tokens.VIEW_BUDGET >= 0, "at least 0"),
        ("MOSAICS", 0 <= tokens.MOSAICS <= 1, "from 0 to 1"),
        ("MOST_UNLABELLED", tokens.MOST_UNLABELLED >= 1, "at least 1"),
    ):
        if not is_right:
            yield f"MODEL.TOKENS.{name} must be {rule}, not {tokens[name]}"
    if cfg.INPUT.FORMAT != "RGB":
        yield "TokenDetector needs INPUT.FORMAT RGB"
    if tokens.UNLABELLED and cfg.FEWSHOT.STAGE != "finetune":
        yield "MODEL.TOKENS.UNLABELLED is for FEWSHOT.STAGE finetune"
    for key, is_set in (
        ("MODEL.MASK_ON", cfg.MODEL.MASK_ON),
        ("MODEL.KEYPOINT_ON", cfg.MODEL.KEYPOINT_ON),
        ("MODEL.TIMM.NAME", cfg.MODEL.TIMM.NAME),
        ("MODEL.EIGENLAYER", cfg.MODEL.EIGENLAYER.ENABLED),
        ("INPUT.CROP", cfg.INPUT.CROP.ENABLED),
        ("INPUT.RANDOM_FLIP vertical", cfg.INPUT.RANDOM_FLIP == "vertical"),
    ):
        if is_set:
            yield f"TokenDetector does not support {key}"

"""The settings of the token detector. docs/tokens.md explains them."""

from detectron2.config import CfgNode

TOKEN_DETECTOR = "TokenDetector"
PATCH = 14  # pixels across a token, as in DINOv2


def is_token_detector(cfg: CfgNode) -> bool:
    return cfg.MODEL["META_ARCHITECTURE"] == TOKEN_DETECTOR


def add(cfg: CfgNode) -> None:
    tokens = cfg.MODEL.TOKENS = CfgNode()
    # The frozen encoder: a timm vision transformer with patches of 14, or "local-dir:PATH".
    tokens.ENCODER = "vit_small_patch14_dinov2.lvd142m"
    # An image is resized to about this many tokens. At 0, it follows the training objects' sizes.
    tokens.COUNT = 0
    # An image with more tokens than this along a side is cut into overlapping tiles.
    tokens.TILE = 48
    # The boxes that the special tower proposes in a tile, as a share of its tokens.
    tokens.PROPOSALS = 0.065
    # The tokens in all the augmented windows that training uses. At 0, it uses whole images.
    tokens.VIEW_BUDGET = 0
    # The share of those windows that are mosaics of several.
    tokens.MOSAICS = 0.65
    # Whether an image may hold objects with no label. Their look-alikes are then no background.
    tokens.PARTLY_LABELLED = False
    # A folder of unlabelled images, or a data set's name, in which to find more examples.
    tokens.UNLABELLED = ""
    # The most unlabelled images to look at.
    tokens.MOST_UNLABELLED = 1000

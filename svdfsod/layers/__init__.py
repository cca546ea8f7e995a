"""The mathematics, in plain PyTorch. Nothing here imports Detectron2.

Letters used throughout: B images, m channels, n positions, k kept components, Q codewords,
z RoIs of o x o cells.
"""

from .contrastive import contrastive_loss
from .cosine import CosineLinear
from .decoupling import Decouple, scale_gradient
from .eigenlayer import EigenLayer
from .encoding import Codebook, encode
from .released import ReleasedCodebook, ReleasedRemap
from .remap import Remap, consistency_loss
from .split import Split, svd_split, svd_split_levels

__all__ = [
    "Codebook",
    "CosineLinear",
    "Decouple",
    "EigenLayer",
    "ReleasedCodebook",
    "ReleasedRemap",
    "Remap",
    "Split",
    "consistency_loss",
    "contrastive_loss",
    "encode",
    "scale_gradient",
    "svd_split",
    "svd_split_levels",
]

"""Thin Detectron2 adapters over ``svdfsod.layers``. Importing this package registers them."""

from .backbone import SVDBackbone, build_svd_backbone
from .build import build_detector
from .cascade import DictionaryCascadeROIHeads, FewShotCascadeROIHeads
from .dictionary import Dictionary
from .mpsr_heads import FactoredRPNHead, LinearEndBoxHead
from .predictor import FewShotOutputLayers
from .rcnn import FewShotRCNN
from .roi_heads import (
    DictionaryRes5ROIHeads,
    DictionaryROIHeads,
    FewShotRes5ROIHeads,
    FewShotROIHeads,
)
from .rpn import IgnoringRPN
from .short_fpn import build_short_fpn_backbone
from .sparse_rpn import SparseRPNHead
from .svdnet import SVDNet

__all__ = [
    "Dictionary",
    "DictionaryCascadeROIHeads",
    "DictionaryROIHeads",
    "DictionaryRes5ROIHeads",
    "FactoredRPNHead",
    "FewShotCascadeROIHeads",
    "FewShotOutputLayers",
    "FewShotRCNN",
    "FewShotROIHeads",
    "FewShotRes5ROIHeads",
    "IgnoringRPN",
    "LinearEndBoxHead",
    "SVDBackbone",
    "SVDNet",
    "SparseRPNHead",
    "build_detector",
    "build_short_fpn_backbone",
    "build_svd_backbone",
]

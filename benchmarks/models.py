"""Detectors with random weights, ours and stock, and inputs of noise."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances

from svdfsod import load_config
from svdfsod.modeling import build_detector
from svdfsod.modeling.build import freeze

FULL, SMALL = (800, 1067), (288, 384)


def config(recipe: str, device: str, *overrides: object) -> CfgNode:
    return load_config(f"configs/voc/{recipe}.yaml", ["MODEL.DEVICE", device, *overrides])


def build_stock(cfg: CfgNode, store: object = None) -> Any:
    """Detectron2's own backbone, RPN and linear layers, with no cache."""
    cfg = cfg.clone()
    cfg.MODEL.RPN.HEAD_NAME = "StandardRPNHead"
    model = build_model(cfg)
    freeze(model, cfg.FEWSHOT.FREEZE)
    return model


def detector(cfg: CfgNode, stock: bool = False) -> Any:
    torch.manual_seed(0)
    model = (build_stock if stock else build_detector)(cfg)
    for name, scale in model.named_buffers():
        if name.endswith(("conv3.norm.weight", "stem.conv1.norm.weight")):
            scale *= 0.1  # keeps a random ResNet's activations in range
    return model


def view(size: tuple[int, int]) -> dict[str, Any]:
    boxes = Boxes(torch.tensor([[20.0, 30, 200, 220], [100, 50, 280, 160]]))
    return {
        "image": torch.randint(0, 256, (3, *size), dtype=torch.uint8),
        "instances": Instances(size, gt_boxes=boxes, gt_classes=torch.tensor([0, 1])),
    }

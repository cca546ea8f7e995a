"""Whole training steps, forward and backward, on images of noise."""

from collections.abc import Callable, Iterator

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from svdfsod import load_config
from svdfsod.modeling import build_detector

from .timing import Case


def _step(
    recipe: str, device: str, size: tuple[int, int], *overrides: object
) -> Callable[[], None]:
    cfg = load_config(f"configs/voc/{recipe}.yaml", ["MODEL.DEVICE", device, *overrides])
    torch.manual_seed(0)
    model = build_detector(cfg)
    for name, scale in model.named_buffers():
        if name.endswith(("conv3.norm.weight", "stem.conv1.norm.weight")):
            scale *= 0.1  # keeps a random ResNet's activations in range
    boxes = Boxes(torch.tensor([[20.0, 30, 200, 220], [100, 50, 280, 160]]))
    inputs = [
        {
            "image": torch.randint(0, 256, (3, *size), dtype=torch.uint8),
            "instances": Instances(size, gt_boxes=boxes, gt_classes=torch.tensor([0, 1])),
        }
        for _ in range(cfg.SOLVER.IMS_PER_MICRO_BATCH)
    ]

    def step() -> None:
        model.zero_grad()
        with EventStorage():
            torch.stack(list(model(inputs).values())).sum().backward()

    return step


def cases(device: str) -> Iterator[Case]:
    for name, plain, size in (("R-101", "tfa_fc", (800, 1067)), ("R-18", "cpu", (288, 384))):
        method, without = f"{plain}_svd_base", f"{plain}_base"
        yield Case(
            f"{name} base step with the method, against without",
            _step(method, device, size),
            _step(without, device, size),
            repeats=3,
        )
        tuned = f"{plain}_svd_finetune"
        yield Case(
            f"{name} fine-tuning step on cached views, against uncached",
            _step(tuned, device, size),
            _step(tuned, device, size, "FEWSHOT.CACHE_GB", 0),
            repeats=3,
        )

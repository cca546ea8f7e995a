"""How many images share a forward pass on a device, which ones, and at what precision."""

from collections.abc import Iterator, Sequence

import torch
from detectron2.config import CfgNode
from torch import nn

from svdfsod import extensions
from svdfsod.common.devices import fast_type
from svdfsod.data.records import Record
from svdfsod.layers.route import on_gpu_route
from svdfsod.modeling.batched import padded_size

MicroBatch = list[Record]

# Launching the kernels of one more pass is taken to cost as much as computing on this many pixels.
_PIXELS_PER_PASS = 2_000_000


def half_type(device: torch.device) -> torch.dtype:
    """The type of mixed precision: bfloat16, or float16 on a GPU that would only emulate that."""
    if device.type == "cuda" and fast_type(device) != torch.bfloat16:
        return torch.float16
    return torch.bfloat16


def autocast(cfg: CfgNode) -> torch.autocast:
    """Mixed precision if ``SOLVER.AMP.ENABLED`` is set, in training and in testing alike."""
    device, enabled = torch.device(cfg.MODEL.DEVICE), cfg.SOLVER.AMP.ENABLED
    return torch.autocast(device.type, half_type(device) if enabled else None, enabled)


def images_per_pass(cfg: CfgNode, model: nn.Module, on_a_gpu: int) -> int:
    """The most images for one pass, or 1 if the model must get the smallest unit at a time.

    A model says with ``joins_micro_batches`` that a larger pass leaves its results as they are.
    That cannot hold while a batch norm layer gathers statistics over the pass.
    """
    norms = (x for x in model.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm))
    if not getattr(model, "joins_micro_batches", False) or any(x.training for x in norms):
        return 1
    return cfg.SOLVER.IMS_PER_PASS or (on_a_gpu if on_gpu_route(cfg.MODEL.DEVICE) else 1)


def pixels(micro_batches: Sequence[MicroBatch]) -> int:
    """The pixels, padding included, of a pass over these micro-batches."""
    sizes = [view["image"].shape[1:] for views in micro_batches for view in views]
    height, width = padded_size(sizes)
    return len(sizes) * height * width


def plan_passes(
    micro_batches: Sequence[MicroBatch], most_images: int, most_pixels: float, pads: bool = True
) -> list[list[MicroBatch]]:
    """Share the micro-batches out among passes, with few passes and little padding.

    A pass of one micro-batch is always allowed. ``pads`` is false if padding costs nothing.
    """
    if most_images < 2 * len(micro_batches[0]):
        return [[views] for views in micro_batches]

    def slenderness(views: MicroBatch) -> float:
        height, width = padded_size([view["image"].shape[1:] for view in views])
        return height / width

    ordered = sorted(micro_batches, key=slenderness)
    # plans[n] is the cheapest plan for the first n micro-batches, with its cost.
    plans: list[tuple[int, list[list[MicroBatch]]]] = [(0, [])]
    for end in range(1, len(ordered) + 1):
        options = []
        for start in reversed(range(end)):
            last = ordered[start:end]
            size = pixels(last)
            if len(last) > 1 and (sum(map(len, last)) > most_images or size > most_pixels):
                break
            cost, before = plans[start]
            options.append((cost + _PIXELS_PER_PASS + size * pads, [*before, last]))
        plans.append(min(options, key=lambda option: option[0]))
    return plans[-1][1]


@extensions.config_check
def _check_pass_size(cfg: CfgNode) -> Iterator[str]:
    size, least = cfg.SOLVER.IMS_PER_PASS, cfg.SOLVER.IMS_PER_MICRO_BATCH
    if size and size < least:
        yield (
            f"SOLVER.IMS_PER_PASS is {size}, but a pass holds whole micro-batches: it must be 0, "
            f"or at least SOLVER.IMS_PER_MICRO_BATCH ({least})"
        )

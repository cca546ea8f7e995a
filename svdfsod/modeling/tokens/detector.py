"""A detector on a frozen vision transformer's tokens. docs/tokens.md explains it."""

from collections import defaultdict
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from svdfsod.common.devices import fast_type
from svdfsod.common.errors import UserError
from svdfsod.config.defaults.tokens import PATCH
from svdfsod.layers.route import on_gpu_route
from svdfsod.layers.tokens.detection import Found, candidates, on_whole_grid, suppress
from svdfsod.layers.tokens.episodes import Examples, episode_losses
from svdfsod.layers.tokens.geometry import centres
from svdfsod.layers.tokens.head import TokenHead
from svdfsod.layers.tokens.losses import PADDING, Truth, assign, look_alikes, tower_losses
from svdfsod.layers.tokens.proposals import Seen, propose
from svdfsod.layers.tokens.tiles import Window, grid_for, passes_for
from svdfsod.layers.tokens.towers import Maps

from ..caching.keys import arithmetic, quick_digest
from ..caching.store import FeatureStore
from ..parts import Losses, View
from ..user_code import Notices, customised, first_reason, hooked
from .method import TokenMethod
from .token_encoder import TokenEncoder

_FEWEST_PROPOSALS = 20
_TOKENS_PER_PASS = 2**15  # on a GPU, in testing


@META_ARCH_REGISTRY.register()
class TokenDetector(nn.Module):
    """One pass of the encoder serves the boxes, the prototypes and their verification.

    The encoder is no submodule, so a checkpoint holds only its name and the hash of its weights.

    Attributes:
        examples: the vectors that the verifier's episodes draw their shots from. While there are
            none, the verifier learns nothing.
    """

    count: Tensor
    encoder_sha256: Tensor
    joins_micro_batches = True
    pads_images = False

    def __init__(self, cfg: CfgNode, store: FeatureStore | None = None) -> None:
        super().__init__()
        self.settings, classes = cfg.MODEL.TOKENS, cfg.MODEL.ROI_HEADS.NUM_CLASSES
        self.store = store or FeatureStore.from_config(cfg)
        self.encoder = TokenEncoder(self.settings.ENCODER, self.store)
        self.head = TokenHead(self.encoder.channels, classes)
        self.method: TokenMethod | None = None
        if cfg.MODEL.SVD.ENABLED:
            self.method = TokenMethod(cfg, self.encoder.channels, classes)
        self.register_buffer("count", torch.tensor(768))  # as training chose it
        self.register_buffer("encoder_sha256", torch.zeros(32, dtype=torch.uint8))
        self.test_score_thresh = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        self.max_detections = cfg.TEST.DETECTIONS_PER_IMAGE
        self.examples: Examples | None = None
        self._notices = Notices("The feature cache")
        self._is_checked = False

    @property
    def device(self) -> torch.device:
        return self.count.device

    @property
    def tokens_per_image(self) -> int:
        return self.settings.COUNT or int(self.count)

    def computing(self) -> torch.autocast:
        """bfloat16 where that is fast. Boxes are always float32."""
        is_half = fast_type(self.device) == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16 if is_half else None, is_half)

    def forward(self, batched_inputs: list[View]) -> Any:
        with self.computing():
            return (self._losses if self.training else self.inference)(batched_inputs)

    def tokens(self, images: list[Tensor], repeats: bool = False) -> tuple[Tensor, Tensor]:
        """The encoder's two maps, for images of one size that are on the grid."""
        if not self._is_checked:
            digest = self.encoder_sha256.new_tensor(list(bytes.fromhex(self.encoder.sha256)))
            if self.encoder_sha256.any() and not self.encoder_sha256.equal(digest):
                raise UserError(
                    f"these weights were trained on another encoder than {self.encoder.name} is now"
                )
            self.encoder_sha256.copy_(digest)
            self._is_checked = True
        return self.encoder.tokens(images, self.device, repeats)

    def maps(self, middle: Tensor, last: Tensor) -> tuple[Maps, Losses]:
        if self.method is None:
            return self.head(middle, last), {}
        return self.method(self.head, middle, last)

    def on_grid(self, view: View) -> tuple[Tensor, Truth]:
        """A training view's pixels as the encoder reads them, and its objects in tokens."""
        image, objects = view["image"], view["instances"]
        height, width = image.shape[1:]
        if not view.get("is_on_grid"):
            image = resized(image, *grid_for(height, width, self.tokens_per_image))
        scale = torch.tensor([image.shape[2] / width, image.shape[1] / height] * 2) / PATCH
        boxes = objects.gt_boxes.tensor.cpu() * scale
        return image, Truth(boxes.to(self.device), objects.gt_classes.to(self.device))

    # Training

    def _losses(self, views: list[View]) -> Losses:
        groups = defaultdict(list)
        for image, truth in map(self.on_grid, views):
            groups[image.shape].append((image, truth))
        sums: dict[str, Any] = defaultdict(float)
        for members in groups.values():
            images, truths = zip(*members, strict=True)
            for name, loss in self._summed_losses(list(images), truths).items():
                sums[name] = sums[name] + loss
        return {f"loss_{name}": loss / len(views) for name, loss in sums.items()}

    def _summed_losses(self, images: list[Tensor], truths: tuple[Truth, ...]) -> Losses:
        middle, last = self.tokens(images, repeats=True)
        maps, means = self.maps(middle, last)
        losses = {name.removeprefix("loss_"): x * len(images) for name, x in means.items()}
        most = max(len(x.labels) for x in truths) + 1
        truth = Truth(
            torch.stack([F.pad(x.boxes, (0, 0, 0, most - len(x.boxes))) for x in truths]),
            torch.stack(
                [F.pad(x.labels, (0, most - len(x.labels)), value=PADDING) for x in truths]
            ),
        )
        places = centres(last.shape[1], last.shape[2], self.device)
        to, unsure = assign(places, truth), None
        if self.settings.PARTLY_LABELLED:
            unsure = look_alikes(maps.unit, self.head.classes.prototypes, places, truth)
        losses |= tower_losses(maps.special, truth, to, unsure)
        if maps.general.boxes.requires_grad:
            losses |= {f"any_{k}": x for k, x in tower_losses(maps.general, truth, to).items()}
        if self.examples is not None:
            for image, one in enumerate(zip(*truth, strict=True)):
                seen = propose(
                    maps,
                    image,
                    self.head.classes.is_taught,
                    self.proposals_in(len(places)),
                    jitter=0.04,
                )
                learned = episode_losses(self.head.verifier, seen, Truth(*one), self.examples)
                losses |= {name: losses.get(name, 0) + loss for name, loss in learned.items()}
        return losses

    # Testing

    @torch.no_grad()
    def inference(self, views: list[View]) -> list[dict[str, Instances]]:
        """Each view's ``instances`` and ``proposals``, in the original image's pixels."""
        outputs = []
        for view, parts in zip(views, self.look(views), strict=True):
            size = (
                view.get("height", view["image"].shape[1]),
                view.get("width", view["image"].shape[2]),
            )
            found, proposals = self.detect(parts)
            extent = found.boxes.new_tensor(size[::-1] * 2)
            instances = Instances(
                size,
                pred_boxes=Boxes(found.boxes * extent),
                scores=found.scores,
                pred_classes=found.classes,
            )
            instances = instances[instances.pred_boxes.nonempty()]
            listed = Instances(size, proposal_boxes=Boxes(proposals * extent))
            outputs.append({"instances": instances, "proposals": listed})
        return outputs

    def detect(self, parts: list["Part"]) -> tuple[Found, Tensor]:
        """One image's detections and its proposals, best first, in shares of its sides."""
        moved, proposals = [], []
        for grid, tile, seen in parts:
            found = candidates(self.head, seen)
            moved.append(on_whole_grid(found, grid, tile))
            ranked = Found(seen.boxes, seen.objectness, seen.objectness)
            proposals.append(on_whole_grid(ranked, grid, tile))
        found, proposed = (Found(*map(torch.cat, zip(*x, strict=True))) for x in (moved, proposals))
        # Both towers, and every tile that shows an object, may have proposed it.
        best = proposed.boxes[nms(proposed.boxes, proposed.scores, 0.5)]
        return suppress(found, self.test_score_thresh, self.max_detections), best

    def look(self, views: list[View]) -> list[list["Part"]]:
        """For each view, all that does not depend on the prototypes, tile by tile."""
        if not self._may_share():
            return self._look([view["image"] for view in views])
        taught = self.head.classes.is_taught
        weights = {key: x for key, x in self.state_dict().items() if "verifier" not in key}
        rows = ("head.classes.weight", "head.classes.bias", "method.class_rows")
        used = [
            x[taught] if key in rows else x
            for key, x in weights.items()
            if key in rows or "classes." not in key
        ]
        settings = [self.tokens_per_image, self.settings.TILE, self.settings.PROPOSALS]
        settings.append(self.method and self.method.proportion)
        source = quick_digest(used, f"{settings} {self.encoder.name} {arithmetic(self.device)}")
        return [self._look_once(source, view["image"]) for view in views]

    def _may_share(self) -> bool:
        """Runs that differ only in their prototypes can share the towers' work through a folder."""
        if not self.store.shared or on_gpu_route(self.device):
            return False
        modules = list(self.modules())
        reason = first_reason(map(hooked, modules[1:])) or customised(modules)
        return not self._notices.steps_aside(reason)

    def _look_once(self, source: str, image: Tensor) -> list["Part"]:
        def compute() -> dict[str, Tensor]:
            (parts,) = self._look([image])
            named = ((i, seen._asdict().items()) for i, (*_, seen) in enumerate(parts))
            return {f"{i}.{name}": x.clone() for i, fields in named for name, x in fields}

        stored = self.store.fetch(source, [image.permute(1, 2, 0)], compute, repeats=False)
        return [
            (grid, tile, Seen(*(stored[f"{i}.{name}"] for name in Seen._fields)))
            for i, (grid, tile) in enumerate(self.passes(*image.shape[1:]))
        ]

    def passes(self, height: int, width: int) -> list[tuple[tuple[int, int], Window]]:
        """Each grid and tile that an image is seen in. The overview finds what tiles would cut."""
        return list(passes_for(height, width, self.tokens_per_image, self.settings.TILE))

    def proposals_in(self, tokens: int) -> int:
        """The most boxes that the special tower proposes in a tile."""
        return max(round(tokens * self.settings.PROPOSALS), _FEWEST_PROPOSALS)

    def _look(self, images: list[Tensor]) -> list[list["Part"]]:
        """Tiles of one size share a pass on a GPU, whichever images they come from."""
        plans = [self.passes(*image.shape[1:]) for image in images]
        waiting = defaultdict(list)
        seen: dict[tuple[int, int], Seen] = {}
        taught = self.head.classes.is_taught
        for i, (image, plan) in enumerate(zip(images, plans, strict=True)):
            sized = {grid: resized(image.to(self.device), *grid) for grid in dict(plan)}
            for j, (grid, tile) in enumerate(plan):
                top, left, height, width = (PATCH * x for x in tile)
                pixels = sized[grid][:, top : top + height, left : left + width]
                waiting[tile.height * tile.width, pixels.shape].append(((i, j), pixels))
        for (tokens, _), members in waiting.items():
            step = max(_TOKENS_PER_PASS // tokens, 1) if on_gpu_route(self.device) else 1
            count = self.proposals_in(tokens)
            for start in range(0, len(members), step):
                places, crops = zip(*members[start : start + step], strict=True)
                maps, _ = self.maps(*self.tokens(list(crops)))
                seen |= {x: propose(maps, k, taught, count) for k, x in enumerate(places)}
        return [[(*x, seen[i, j]) for j, x in enumerate(plan)] for i, plan in enumerate(plans)]


Part = tuple[tuple[int, int], Window, Seen]  # a grid, one of its tiles, and what shows there


def resized(image: Tensor, rows: int, columns: int) -> Tensor:
    """An image (3, h, w) in [0, 255], on a grid of tokens."""
    size = (rows * PATCH, columns * PATCH)
    if image.is_cpu and image.dtype == torch.uint8:
        return F.interpolate(image[None], size, mode="bicubic", antialias=True)[0]
    smooth = F.interpolate(image[None].float(), size, mode="bicubic", antialias=True)
    return smooth[0].clamp(0, 255)

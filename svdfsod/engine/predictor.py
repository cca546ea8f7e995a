"""Detection with a checkpoint alone."""

from pathlib import Path
from typing import Any

import torch
from detectron2.data import DatasetMapper
from detectron2.structures import Instances
from torch import Tensor

from ..data.images import inspect_image
from ..errors import UserError
from ..recipes import config_from, default_device
from .checkpoints import read_checkpoint
from .logs import quiet_dependencies
from .run import build_seeded


class Predictor:
    """The model in one of our checkpoints, built from the config that the file carries."""

    def __init__(
        self, checkpoint: str | Path, device: str | None = None, min_score: float | None = None
    ) -> None:
        """``min_score`` replaces the low threshold that the model was evaluated with."""
        content = read_checkpoint(checkpoint)
        self.cfg = config_from(content["config"] | {"MODEL.DEVICE": device or default_device()})
        if min_score is not None:
            self.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = min_score
            self.cfg.MODEL.RETINANET.SCORE_THRESH_TEST = min_score
        self.classes: list[str] = content["classes"]
        self.novel_classes: list[str] = content["novel_classes"]
        with torch.random.fork_rng(devices=[]):
            self.model: Any = build_seeded(self.cfg).eval()
        self.model.load_state_dict(content["model"])
        self._mapper = DatasetMapper(self.cfg, is_train=False)

    @torch.no_grad()
    def __call__(self, image: str | Path) -> Instances:
        """The detections in an image file, in the pixels of the upright image."""
        with quiet_dependencies():
            return self.model([self._read(image)])[0]["instances"].to("cpu")

    @torch.no_grad()
    def features(self, image: str | Path) -> dict[str, Tensor]:
        """The backbone's feature dict for an image file."""
        return self.model.backbone(self.model.preprocess_image([self._read(image)]).tensor)

    def _read(self, image: str | Path) -> dict[str, Any]:
        inspect_image(str(image))
        try:
            return self._mapper({"file_name": str(Path(image).absolute())})
        except (OSError, SyntaxError, ValueError) as error:
            raise UserError(f"{image}: {error}") from error

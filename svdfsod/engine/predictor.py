"""Detection with a checkpoint alone."""

from pathlib import Path

import torch
from detectron2.data import DatasetMapper
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Instances
from torch import Tensor

from ..modeling import build_detector
from ..recipes import config_from, default_device
from .checkpoints import read_checkpoint


class Predictor:
    """The model in one of our checkpoints, built from the config that the file carries."""

    def __init__(self, checkpoint: str | Path, device: str | None = None) -> None:
        content = read_checkpoint(checkpoint)
        self.cfg = config_from(content["config"] | {"MODEL.DEVICE": device or default_device()})
        self.classes: list[str] = content["classes"]
        self.novel_classes: list[str] = content["novel_classes"]
        self.model: GeneralizedRCNN = build_detector(self.cfg).eval()
        self.model.load_state_dict(content["model"])
        self._mapper = DatasetMapper(self.cfg, is_train=False)

    @torch.no_grad()
    def __call__(self, image: str | Path) -> Instances:
        """The detections in an image file, in its own pixels."""
        return self.model([self._mapper({"file_name": str(image)})])[0]["instances"].to("cpu")

    @torch.no_grad()
    def features(self, image: str | Path) -> dict[str, Tensor]:
        """The backbone's feature dict for an image file."""
        images = self.model.preprocess_image([self._mapper({"file_name": str(image)})])
        return self.model.backbone(images.tensor)

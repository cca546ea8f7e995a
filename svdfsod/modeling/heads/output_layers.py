"""The box predictor: a linear or cosine classifier, over one half or the two of Eq. 3."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import FastRCNNOutputLayers
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import Instances
from torch import Tensor, nn

from svdfsod.layers import CosineLinear, EigenLayer
from svdfsod.layers.precision import at_least_float32

Rand = Callable[[int], Tensor]  # from a width to uniform noise (z, width)
Suppress = Callable[[Tensor, Tensor], Instances]  # from boxes and probabilities to detections


class FewShotOutputLayers(FastRCNNOutputLayers):
    """Detectron2's predictor, with the same keys, and the classifiers of the few-shot recipes."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        classifier: str = "linear",
        cosine_scale: float = 20.0,
        halves_apart: bool = True,
        dropout: float = 0.0,
        eigenlayer: bool = False,
        halves: int = 1,
        regression_shape: ShapeSpec | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            input_shape: the shape of phi(P).
            classifier: "linear" or "cosine".
            cosine_scale: the factor on the cosines; at -1 it is learned, starting from 20.
            halves_apart: whether the cosine normalises each half on its own.
            dropout: the probability of dropping each of the classifier's inputs.
            eigenlayer: whether phi(P) goes through an Eigenlayer first. It starts as the
                identity, so it can join a trained detector.
            halves: 2 if the classifier reads the dictionary's half as well as phi(P).
            regression_shape: what the box regressor reads, if not phi(P).
        """
        super().__init__(regression_shape or input_shape, **kwargs)
        width = input_shape.channels * (input_shape.height or 1) * (input_shape.width or 1)
        self.scale: float | Tensor = 1.0
        self.cls_score: nn.Linear
        if classifier == "linear":
            self.cls_score = nn.Linear(halves * width, self.num_classes + 1)
            nn.init.zeros_(self.cls_score.bias)
        elif classifier == "cosine":
            parts = halves if halves_apart else 1
            self.cls_score = CosineLinear(halves * width, self.num_classes + 1, parts)
            self.scale = (
                nn.Parameter(torch.full((1,), 20.0)) if cosine_scale == -1 else cosine_scale
            )
        else:
            raise ValueError(f"classifier must be linear or cosine, not {classifier!r}")
        nn.init.normal_(self.cls_score.weight, std=0.01)
        self.dropout = dropout
        self.eigenlayer: nn.Module = nn.Identity()
        if eigenlayer:
            self.eigenlayer = EigenLayer(width, width)
            nn.init.eye_(self.eigenlayer.weight)
        # All the turns that SVDNet's rounds have given the Eigenlayer's outputs, as one matrix.
        self.turns: Tensor | None
        self.register_buffer("turns", torch.eye(width) if eigenlayer and halves == 2 else None)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "classifier": cfg.MODEL.CLASSIFIER.TYPE,
            "cosine_scale": cfg.MODEL.CLASSIFIER.COSINE_SCALE,
            "halves_apart": cfg.MODEL.CLASSIFIER.HALVES_APART,
            "dropout": cfg.MODEL.CLASSIFIER.DROPOUT,
            "eigenlayer": cfg.MODEL.EIGENLAYER.ENABLED,
        }

    def classify(self, *halves: Tensor, kept: Tensor | None = None) -> Tensor:
        """The logits (z, classes + 1) in float32, for the (z, width) halves of the input.

        Args:
            kept: the result of ``draw_dropout``, if this call must share it with another.
        """
        x = torch.cat(halves, 1) if len(halves) > 1 else halves[0]
        kept = self.draw_dropout(x) if kept is None else kept
        return at_least_float32(self.cls_score(x if kept is None else x * kept) * self.scale)

    def draw_dropout(self, x: Tensor, rand: Rand | None = None) -> Tensor | None:
        """The factors that dropout puts on the classifier's input for the RoIs in x, if any."""
        if not (self.training and self.dropout):
            return None
        width = self.cls_score.in_features
        noise = rand(width) if rand else torch.rand(len(x), width, device=x.device)
        return (noise >= self.dropout) / (1 - self.dropout)

    def suppress(self, boxes: Tensor, scores: Tensor, image_size: tuple[int, int]) -> Instances:
        """One image's detections: the score threshold, NMS and the limit on their number."""
        limits = (self.test_score_thresh, self.test_nms_thresh, self.test_topk_per_image)
        return fast_rcnn_inference_single_image(boxes, scores, image_size, *limits)[0]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.eigenlayer(x.flatten(1))
        return self.classify(x), self.bbox_pred(x)

"""RoI heads whose parts combine through the config.

The ``Dictionary`` heads are the ``FewShot`` heads with the method's dictionary added.
"""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, ROIHeads, StandardROIHeads
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, Res5ROIHeads
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from ..errors import UserError
from ..layers import consistency_loss
from .contrastive import ContrastiveHead
from .dictionary import Dictionary
from .predictor import FewShotOutputLayers


class BoxBranch(ROIHeads):
    """From pooled RoI features P to losses or detections: Eq. 3 to 6 and the hosts' additions."""

    uses_dictionary = False
    box_predictor: FewShotOutputLayers

    def _add_parts(
        self,
        dictionary: Dictionary | None,
        encoder: ContrastiveHead | None,
        regression_head: nn.Module | None = None,
    ) -> None:
        if dictionary is not None and getattr(self.box_predictor, "use_sigmoid_ce", False):
            raise UserError("the dictionary's KL loss needs softmax scores, not USE_SIGMOID_CE")
        self.dictionary = dictionary
        self.encoder = encoder  # FSCE's checkpoints use this name
        self.regression_head = regression_head

    @classmethod
    def _parts_from_config(
        cls,
        cfg: CfgNode,
        input_shape: dict[str, ShapeSpec],
        width: int,
        regression_shape: ShapeSpec | None = None,
    ) -> dict[str, Any]:
        return {
            "box_predictor": FewShotOutputLayers(
                cfg,
                ShapeSpec(channels=width),
                halves=2 if cls.uses_dictionary else 1,
                regression_shape=regression_shape,
            ),
            "dictionary": Dictionary(cfg, input_shape, width) if cls.uses_dictionary else None,
            "encoder": ContrastiveHead(cfg, width) if cfg.MODEL.CONTRASTIVE.WEIGHT else None,
        }

    @property
    def phi(self) -> nn.Module:
        """The box head, from (z, m, o, o) to (z, width)."""
        raise NotImplementedError

    def _run_boxes(
        self, pooled: Tensor, features: dict[str, Tensor], proposals: list[Instances]
    ) -> Any:
        """A dict of losses in training, and otherwise each image's detections."""
        phi, dictionary, predictor = self.phi, self.dictionary, self.box_predictor
        x = phi(pooled).flatten(1)
        inputs: list[tuple[Tensor, ...]] = [(x,)]
        if dictionary is not None:
            per_image = zip(dictionary(features), proposals, strict=True)
            inputs = [(x, torch.cat([code.expand(len(p), -1) for code, p in per_image]))]
            if self.training and dictionary.remap is not None:
                remapped = dictionary.remap(pooled, dictionary.codebook.codewords, phi)
                inputs.append(dictionary.remap.arrange(x, remapped.flatten(1)))
        scores = predictor.classify(*inputs)
        deltas = predictor.bbox_pred(
            x if self.regression_head is None else self.regression_head(pooled)
        )
        if not self.training:
            return predictor.inference((scores[0], deltas), proposals)[0]

        losses = predictor.losses((scores[0], deltas), proposals)
        if dictionary is not None and dictionary.remap is not None:
            losses["loss_kl"] = dictionary.kl_weight * consistency_loss(scores[0], scores[1])
        if self.encoder is not None:
            losses["loss_contrastive"] = self.encoder(x, proposals)
        return losses


@ROI_HEADS_REGISTRY.register()
class FewShotROIHeads(BoxBranch, StandardROIHeads):
    """``StandardROIHeads`` with a choice of classifier, and FSCE's and MPSR's additions."""

    @configurable
    def __init__(
        self,
        *,
        dictionary: Dictionary | None = None,
        encoder: ContrastiveHead | None = None,
        regression_head: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        """``box_predictor`` must be a ``FewShotOutputLayers``, of two halves with a dictionary."""
        super().__init__(**kwargs)
        if self.train_on_pred_boxes:
            raise UserError(f"{type(self).__name__} has no MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES")
        self._add_parts(dictionary, encoder, regression_head)

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        parts = super()._init_box_head(cfg, input_shape)
        regression_shape = None
        if fc_dims := cfg.MODEL.MPSR.REGRESSION_FC_DIMS:
            height, width = parts["box_pooler"].output_size
            channels = input_shape[parts["box_in_features"][0]].channels
            pooled = ShapeSpec(channels=channels, height=height, width=width)
            parts["regression_head"] = FastRCNNConvFCHead(pooled, conv_dims=[], fc_dims=fc_dims)
            regression_shape = parts["regression_head"].output_shape
        width = parts["box_predictor"].cls_score.in_features
        return parts | cls._parts_from_config(cfg, input_shape, width, regression_shape)

    @property
    def phi(self) -> nn.Module:
        return self.box_head

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        maps = [features[name] for name in self.box_in_features]
        pooled = self.box_pooler(maps, [p.proposal_boxes for p in proposals])
        return self._run_boxes(pooled, features, proposals)


@ROI_HEADS_REGISTRY.register()
class FewShotRes5ROIHeads(BoxBranch, Res5ROIHeads):
    """``Res5ROIHeads`` with a choice of classifier and FSCE's contrastive head, for boxes only."""

    @configurable
    def __init__(
        self,
        *,
        dictionary: Dictionary | None = None,
        encoder: ContrastiveHead | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self.mask_on:
            raise UserError(f"{type(self).__name__} predicts boxes only: switch MODEL.MASK_ON off")
        self._add_parts(dictionary, encoder)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        parts = super().from_config(cfg, input_shape)
        width = parts["box_predictor"].cls_score.in_features
        return parts | cls._parts_from_config(cfg, input_shape, width)

    @property
    def phi(self) -> nn.Module:
        return nn.Sequential(self.res5, nn.AdaptiveAvgPool2d(1))

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if self.training:
            proposals = self.label_and_sample_proposals(proposals, targets)
        maps = [features[name] for name in self.in_features]
        pooled = self.pooler(maps, [p.proposal_boxes for p in proposals])
        result = self._run_boxes(pooled, features, proposals)
        return (proposals, result) if self.training else (result, {})


@ROI_HEADS_REGISTRY.register()
class DictionaryROIHeads(FewShotROIHeads):
    """``FewShotROIHeads`` with the encoding, the remap and ``loss_kl``."""

    uses_dictionary = True


@ROI_HEADS_REGISTRY.register()
class DictionaryRes5ROIHeads(FewShotRes5ROIHeads):
    """``FewShotRes5ROIHeads`` with the encoding, the remap and ``loss_kl``."""

    uses_dictionary = True

"""Cascade R-CNN with the method: one codebook and one X, and a remap in each stage."""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import CascadeROIHeads
from detectron2.structures import Instances
from torch import Tensor

from ..layers import scale_gradient
from .box_branch import BoxBranch


class _Level(NamedTuple):
    """A map, with what the stages need beside it. Detectron2's loop hands on only the maps."""

    features: Tensor
    codes: Tensor | None
    losses: list[dict[str, Tensor]]


@ROI_HEADS_REGISTRY.register()
class FewShotCascadeROIHeads(BoxBranch, CascadeROIHeads):
    """``CascadeROIHeads`` with a choice of classifier. Extra losses are means over the stages."""

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        parts = super()._init_box_head(cfg, input_shape)
        stock = parts["box_predictors"]
        parts["box_predictors"] = [cls._predictor_like(cfg, predictor) for predictor in stock]
        return parts | cls._parts_from_config(cfg, input_shape, stock[0])

    def _forward_box(
        self,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> Any:
        codes = self._encode(features)
        stages: list[dict[str, Tensor]] = []
        levels = {name: _Level(features[name], codes, stages) for name in self.box_in_features}
        result = super()._forward_box(levels, proposals, targets)
        for name in stages[0]:
            result[name] = torch.stack([losses[name] for losses in stages]).mean()
        return result

    def _run_stage(
        self, levels: list[_Level], proposals: list[Instances], stage: int
    ) -> tuple[Tensor, Tensor]:
        maps, codes = [level.features for level in levels], levels[0].codes
        pooled = self.box_pooler(maps, [p.proposal_boxes for p in proposals])
        pooled = scale_gradient(pooled, 1 / self.num_cascade_stages)
        phi, predictor = self.box_head[stage], self.box_predictor[stage]
        x = phi(pooled).flatten(1)
        scores, losses = self._classify(pooled, x, codes, proposals, phi, predictor)
        levels[0].losses.append(losses)
        return scores, predictor.bbox_pred(x)

    def _match_and_label_boxes(self, *args: Any) -> list[Instances]:
        """Leaves out the boxes that have moved onto an ignored object."""
        return [p[p.gt_classes >= 0] for p in super()._match_and_label_boxes(*args)]


@ROI_HEADS_REGISTRY.register()
class DictionaryCascadeROIHeads(FewShotCascadeROIHeads):
    """``FewShotCascadeROIHeads`` with the encoding, the remap and ``loss_kl``."""

    uses_dictionary = True

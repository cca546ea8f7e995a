"""The meta-architecture for hosts that reach outside the backbone and the RoI head."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from torch import nn

from ..errors import UserError
from ..layers import Decouple, scale_gradient
from .backbone import D
from .refinement import Refinement
from .roi_heads import FewShotROIHeads


@META_ARCH_REGISTRY.register()
class FewShotRCNN(GeneralizedRCNN):
    """``GeneralizedRCNN`` with DeFRCN's decoupling and MPSR's refinement, each optional."""

    @configurable
    def __init__(
        self,
        *,
        affine_rpn: Decouple | None = None,
        affine_rcnn: Decouple | None = None,
        refinement: Refinement | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if refinement is not None and not isinstance(self.roi_heads, FewShotROIHeads):
            raise UserError("MPSR needs MODEL.ROI_HEADS.NAME FewShotROIHeads or DictionaryROIHeads")
        self.affine_rpn = affine_rpn
        self.affine_rcnn = affine_rcnn
        self.refinement = refinement
        for head, affine in ((self.proposal_generator, affine_rpn), (self.roi_heads, affine_rcnn)):
            if affine is not None:
                head.register_forward_pre_hook(_DecoupledInput(affine))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        parts = super().from_config(cfg)
        if cfg.MODEL.DECOUPLE.ENABLED:
            channels = parts["backbone"].output_shape()[cfg.MODEL.RPN.IN_FEATURES[0]].channels
            parts["affine_rpn"] = Decouple(channels, cfg.MODEL.DECOUPLE.RPN_GRADIENT)
            parts["affine_rcnn"] = Decouple(channels, cfg.MODEL.DECOUPLE.ROI_GRADIENT)
        if cfg.MODEL.MPSR.SIZES:
            parts["refinement"] = Refinement.from_config(cfg)
        return parts

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        outputs = super().forward(batched_inputs)
        if self.training and self.refinement is not None:
            outputs |= self.refinement.losses(self, batched_inputs, outputs["loss_rpn_cls"])
        return outputs


class _DecoupledInput:
    """A hook that sends a head's maps through its affine layer, and scales D's gradient too."""

    def __init__(self, affine: Decouple) -> None:
        self.affine = affine

    def __call__(self, head: nn.Module, args: tuple) -> tuple:
        images, features, *rest = args
        features = dict(features)
        for name in head.in_features:  # type: ignore[union-attr]
            features[name] = self.affine(features[name])
            if name + D in features:
                features[name + D] = scale_gradient(features[name + D], self.affine.gradient_factor)
        return (images, features, *rest)

# MPSR on the small detector, with its object pyramid scaled to the image: one size per level.
MODEL:
  META_ARCHITECTURE: FewShotRCNN
  RPN: {HEAD_NAME: FactoredRPNHead}
  ROI_BOX_HEAD: {NAME: LinearEndBoxHead}
  MPSR:
    SIZES:      [32, 96, 224]
    RPN_LEVELS: [p3, p4, p5]
    ROI_LEVELS: [p3, p3, p4]
    REGRESSION_FC_DIMS: [512, 512]
FEWSHOT: {DATA_RULES: mpsr}
# With the method's doubled features, this head diverged at a rate of 0.005 and no clipping.
SOLVER: {CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: norm, CLIP_VALUE: 2.0}}

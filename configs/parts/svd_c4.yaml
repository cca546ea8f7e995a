# The method, for a C4 detector.
MODEL:
  BACKBONE: {NAME: build_svd_backbone}
  SVD: {BACKBONE: build_resnet_backbone}
  ROI_HEADS: {NAME: DictionaryRes5ROIHeads}

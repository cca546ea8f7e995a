# The method, for a detector with a feature pyramid. It wraps MODEL.SVD.BACKBONE.
MODEL:
  BACKBONE: {NAME: build_svd_backbone}
  ROI_HEADS: {NAME: DictionaryROIHeads}

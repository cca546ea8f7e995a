# The split with no dictionary.
MODEL:
  ROI_HEADS: {NAME: FewShotROIHeads}

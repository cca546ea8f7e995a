# The control for the split: G = F, so E = 2F and D = 0.
MODEL:
  SVD: {PROPORTION: 1.0}

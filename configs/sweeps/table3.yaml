# The paper's Table 3, the share of singular values in G, with its ablation of the dictionary.
# 1.0 is the control E = 2F, which the paper does not have.
recipes:
  - voc/mpsr
  - voc/mpsr_svd_only
  - recipe: voc/mpsr_svd
    grid: {MODEL.SVD.PROPORTION: [0.1, 0.25, 0.5, 0.75, 0.9, 1.0]}
shots: [1, 2, 3, 5, 10]
metrics: [nAP50]
published: true

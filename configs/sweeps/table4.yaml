# The paper's Table 4: the number of codewords.
recipes:
  - voc/mpsr
  - recipe: voc/mpsr_svd
    grid: {MODEL.DICTIONARY.NUM_CODEWORDS: [16, 20, 24, 28, 32]}
shots: [1, 2, 3, 5, 10]
metrics: [nAP50]
published: true

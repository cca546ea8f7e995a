# The paper's Table 1: novel AP on VOC, with the published seed-0 shots.
recipes: [voc/tfa_fc, voc/tfa_cos, voc/mpsr, voc/mpsr_svd, voc/fsce, voc/fsce_svd]
splits: [1, 2, 3]
shots: [1, 2, 3, 5, 10]
metrics: [nAP50, nAP75]
published: true

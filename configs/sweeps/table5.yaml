# The paper's Table 5: base beside novel AP. Its runs are among those of table1.yaml.
recipes: [voc/mpsr, voc/mpsr_svd, voc/fsce, voc/fsce_svd]
shots: [1, 3, 5]
metrics: [bAP50, nAP50]
published: true

# What the method adds to the small detector on VOC2007 test. See docs/method-study.md.
recipes:
  - {recipe: voc/cpu_fsce, grid: &six {base.SEED: [0, 1, 2, 3, 4, 5]}}
  - {recipe: voc/cpu_fsce_svd, grid: *six}
  - recipe: voc/cpu_fsce_svd
    name: voc/cpu_fsce_svd_control  # E = 2F and D = 0
    settings: {MODEL.SVD.PROPORTION: 1.0}
    grid: &four {base.SEED: [0, 1, 2, 3]}
  # The method's runs once more, to pair them with the control's. Nothing is trained twice.
  - recipe: voc/cpu_fsce_svd
    name: method_vs_control
    baseline: voc/cpu_fsce_svd_control
    grid: *four
shots: [10]
seeds: [0, 1, 2]
settings:
  SOLVER.AMP.ENABLED: true  # set it to false on a CPU that has no bfloat16
  SOLVER.IMS_PER_PASS: 8
  base.SOLVER.MAX_ITER: 2000
  base.DATASETS.TEST: []
metrics: [nAP50, nAP75, bAP50]

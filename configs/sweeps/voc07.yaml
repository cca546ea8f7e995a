recipes:
  - voc/cpu_fsce_svd
  - voc/cpu_fsce
  - {recipe: voc/cpu_fsce_svd, name: voc/cpu_fsce_svd_control, settings: {MODEL.SVD.PROPORTION: 1.0}}
  - {recipe: voc/cpu_fsce_svd, name: voc/cpu_fsce_svd_released, settings: {MODEL.DICTIONARY.PRESET: released}}
  - voc/cpu_mpsr
  - voc/cpu_mpsr_svd
shots: [3]
settings: {base.DATASETS.TEST: []}

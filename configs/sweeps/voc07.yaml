# The small detector on VOC2007, split 1: FSCE and MPSR, with the method and with calibration.
recipes:
  - voc/cpu_fsce
  - voc/cpu_fsce_svd
  - recipe: voc/cpu_fsce_svd
    name: voc/cpu_fsce_svd_calibrated
    baseline: voc/cpu_fsce_svd
    settings: {finetune.MODEL.CALIBRATION.ENABLED: true}
  - recipe: voc/cpu_svd  # the same base run, with no fine-tuning
    name: voc/cpu_svd_calibrated_no_steps
    baseline: voc/cpu_fsce_svd
    settings:
      finetune.MODEL.CALIBRATION.ENABLED: true
      finetune.FEWSHOT.PREDICTOR_INIT: imprint
      finetune.SOLVER.MAX_ITER: 0
  - recipe: voc/cpu_fsce_svd
    name: voc/cpu_fsce_svd_control
    only_shots: [3]
    settings: {MODEL.SVD.PROPORTION: 1.0}
  - recipe: voc/cpu_fsce_svd
    name: voc/cpu_fsce_svd_released
    only_shots: [3]
    settings: {MODEL.DICTIONARY.PRESET: released}
  - {recipe: voc/cpu_mpsr, only_shots: [3]}
  - {recipe: voc/cpu_mpsr_svd, only_shots: [3]}
shots: [1, 3, 10]
seeds: [0, 1, 2]
settings: {base.DATASETS.TEST: []}
metrics: [nAP50, nAP75, bAP50]

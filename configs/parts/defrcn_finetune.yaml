_BASE_: defrcn.yaml
MODEL:
  CLASSIFIER: {DROPOUT: 0.8}
  CALIBRATION:
    ENABLED: true
    PRESET: defrcn
    ENCODER: resnet101.tv_in1k
    SIZE: 0
    WEIGHT: 0.5
    BASE_WEIGHT: 0.0
FEWSHOT: {STAGE: finetune, FREEZE: [roi_heads.res5]}
SOLVER: {BASE_LR: 0.01, WARMUP_ITERS: 0}

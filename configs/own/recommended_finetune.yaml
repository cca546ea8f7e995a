# Fine-tuning from imprinted rows, with prototype calibration in testing and predicting.
_BASE_: ../voc/cpu_finetune.yaml
MODEL:
  WEIGHTS: output/own/recommended/base/model_final.pth
  CALIBRATION: {ENABLED: true, SIZE: 448}  # finer than the default, for small objects
FEWSHOT: {PREDICTOR_INIT: imprint}
OUTPUT_DIR: "output/own/recommended/{shots}shot_seed{seed}"

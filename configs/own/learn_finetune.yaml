# What `svdfsod learn` runs: both towers learn from windows around the labelled objects.
_BASE_: ../parts/dinov2.yaml
MODEL:
  WEIGHTS: svdfsod://starter
  TOKENS: {TILE: 28, VIEW_BUDGET: 360000, PARTLY_LABELLED: true, PROPOSALS: 0.12}
FEWSHOT: {STAGE: finetune, SHOTS: 0, FREEZE: [head.verifier]}
SOLVER: {MAX_ITER: 800, WARMUP_ITERS: 30, BASE_LR: 0.003, IMS_PER_BATCH: 4, IMS_PER_MICRO_BATCH: 4}
TEST: {DETECTIONS_PER_IMAGE: 1000}
OUTPUT_DIR: "output/own/learn/{shots}shot_seed{seed}"

# FSCE on the small detector, less the random crop, so that the ResNet's features are reused.
_BASE_: cpu_finetune.yaml
MODEL:
  CLASSIFIER: {TYPE: cosine}
  RPN: {POST_NMS_TOPK_TRAIN: 300}
  CONTRASTIVE: {WEIGHT: 0.2, MIN_IOU: 0.6}
SOLVER: {MAX_ITER: 300, STEPS: [240], WARMUP_ITERS: 15}
OUTPUT_DIR: "output/voc/cpu_fsce/split{split}/{shots}shot_seed{seed}"

# FSCE on the small detector. It leaves out the random crop, so that the ResNet's features are reused.
_BASE_: cpu_finetune.yaml
MODEL:
  CLASSIFIER: {TYPE: cosine}
  RPN: {POST_NMS_TOPK_TRAIN: 300}
  CONTRASTIVE: {WEIGHT: 0.2, MIN_IOU: 0.6}
OUTPUT_DIR: "output/voc/cpu_fsce/split{split}/{shots}shot_seed{seed}"

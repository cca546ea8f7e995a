# Base training on VOC2007 alone. Each image is encoded once.
_BASE_: ../parts/dinov2.yaml
MODEL: {TOKENS: {COUNT: 768}}
DATASETS:
  TRAIN: ["voc_2007_trainval_base{split}"]
  TEST: ["voc_2007_test_base{split}"]
SOLVER: {MAX_ITER: 1500, WARMUP_ITERS: 40}
OUTPUT_DIR: "output/voc/dinov2/split{split}/base"

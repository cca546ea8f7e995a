# Base training on VOC2007 alone, sized for two CPU cores. Not comparable with published tables.
_BASE_: ../parts/r18_cpu.yaml
MODEL: {WEIGHTS: "hf://timm/resnet18.tv_in1k"}
DATASETS:
  TRAIN: ["voc_2007_trainval_base{split}"]
  TEST: ["voc_2007_test_base{split}"]
SOLVER: {BASE_LR: 0.005, MAX_ITER: 4000, STEPS: [3000, 3700], WARMUP_ITERS: 200}
OUTPUT_DIR: "output/voc/cpu/split{split}/base"

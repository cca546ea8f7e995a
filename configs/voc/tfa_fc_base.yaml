_BASE_: [../parts/r101_fpn.yaml, ../parts/voc_base.yaml]
SOLVER: {BASE_LR: 0.02, MAX_ITER: 18000, STEPS: [12000, 16000], WARMUP_ITERS: 100}
OUTPUT_DIR: "output/voc/tfa/split{split}/base"

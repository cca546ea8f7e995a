_BASE_: [../parts/defrcn.yaml, ../parts/voc_base.yaml]
SOLVER: {BASE_LR: 0.02, MAX_ITER: 15000, STEPS: [10000, 13300], WARMUP_ITERS: 100}
OUTPUT_DIR: "output/voc/defrcn/split{split}/base"

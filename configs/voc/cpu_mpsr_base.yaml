_BASE_: [cpu_base.yaml, ../parts/r18_cpu_mpsr.yaml]
SOLVER: {BASE_LR: 0.003, MAX_ITER: 2000, STEPS: [1600, 1900], WARMUP_ITERS: 150}
OUTPUT_DIR: "output/voc/cpu_mpsr/split{split}/base"

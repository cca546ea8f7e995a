_BASE_: [cpu_base.yaml, ../parts/r18_cpu_mpsr.yaml]
SOLVER: {MAX_ITER: 3000, STEPS: [2250, 2775], WARMUP_ITERS: 150}
OUTPUT_DIR: "output/voc/cpu_mpsr/split{split}/base"

_BASE_: [../parts/voc_base.yaml, ../parts/mpsr.yaml]
SOLVER: {MAX_ITER: 36000, STEPS: [24000, 32000]}
OUTPUT_DIR: "output/voc/mpsr/split{split}/base"

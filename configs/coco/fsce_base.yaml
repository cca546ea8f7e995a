_BASE_: [../parts/r101_fpn.yaml, ../parts/coco_base.yaml]
SOLVER: {BASE_LR: 0.02, MAX_ITER: 90000, STEPS: [70000, 80000], WARMUP_ITERS: 1000}
OUTPUT_DIR: "output/coco/fsce/base"

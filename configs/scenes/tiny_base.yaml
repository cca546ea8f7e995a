_BASE_: ../parts/tiny.yaml
DATASETS: {TRAIN: [scenes_train_base], TEST: [scenes_test_base]}
SOLVER: {BASE_LR: 0.01, MAX_ITER: 900, STEPS: [720], WARMUP_ITERS: 50}
OUTPUT_DIR: output/scenes/tiny/base

_BASE_: ../parts/tiny.yaml
MODEL: {WEIGHTS: output/scenes/tiny/base/model_final.pth}
FEWSHOT: {STAGE: finetune, FREEZE: [backbone.bottom_up]}
DATASETS: {TRAIN: ["scenes_train_all_{shots}shot_draw{seed}"], TEST: [scenes_test_all]}
SOLVER: {BASE_LR: 0.005, MAX_ITER: 400, STEPS: [320], WARMUP_ITERS: 20}
OUTPUT_DIR: "output/scenes/tiny/{shots}shot_seed{seed}"

# What `svdfsod graft` and `add` write beside a checkpoint, to fine-tune all but the ResNet.
SEED: 0
MODEL: {BACKBONE: {FREEZE_AT: 5}}
FEWSHOT: {STAGE: finetune, RECIPE: grafted}
SOLVER: {IMS_PER_BATCH: 4, BASE_LR: 0.005, MAX_ITER: 600, STEPS: [480], WARMUP_ITERS: 50}
OUTPUT_DIR: "output/grafted/{shots}shot_seed{seed}"

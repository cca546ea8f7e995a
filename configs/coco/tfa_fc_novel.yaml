# The first of TFA's two fine-tuning steps on COCO: a linear predictor for the novel classes.
_BASE_: [../parts/tfa_finetune.yaml, ../parts/coco_shots.yaml]
MODEL: {WEIGHTS: "output/coco/tfa/base/model_final.pth"}
DATASETS: {TRAIN: ["coco_trainval_novel_{shots}shot_seed{seed}"], TEST: [coco_test_novel]}
FEWSHOT:
  PREDICTOR_INIT: new
  CELLS:
    COLUMNS: [FEWSHOT.SHOTS, SOLVER.STEPS, SOLVER.MAX_ITER]
    ROWS:
      - [10, [], 2000]
      - [30, [], 6000]
SOLVER: {BASE_LR: 0.01, WARMUP_ITERS: 0}
OUTPUT_DIR: "output/coco/tfa/{shots}shot_seed{seed}_novel"

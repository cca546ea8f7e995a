# FSCE has no contrastive loss on COCO.
_BASE_: [../parts/fsce_finetune.yaml, ../parts/coco_shots.yaml]
MODEL: {WEIGHTS: "output/coco/fsce/base/model_final.pth"}
FEWSHOT:
  FREEZE: [backbone.bottom_up]
  CELLS:
    COLUMNS: [FEWSHOT.SHOTS, SOLVER.STEPS, SOLVER.MAX_ITER]
    ROWS:
      - [10, [20000], 30000]
      - [30, [30000], 40000]
SOLVER: {GAMMA: 0.3, WARMUP_ITERS: 200}
OUTPUT_DIR: "output/coco/fsce/{shots}shot_seed{seed}"

# The second step: run tfa_fc_novel.yaml first, which gives the novel classes' rows.
_BASE_: [../parts/tfa_finetune.yaml, ../parts/coco_shots.yaml]
MODEL: {WEIGHTS: "output/coco/tfa/base/model_final.pth"}
FEWSHOT:
  NOVEL_WEIGHTS: "output/coco/tfa/{shots}shot_seed{seed}_novel/model_final.pth"
  CELLS:
    COLUMNS: [FEWSHOT.SHOTS, SOLVER.STEPS, SOLVER.MAX_ITER]
    ROWS:
      - [10, [144000], 160000]
      - [30, [216000], 240000]
SOLVER: {BASE_LR: 0.001, WARMUP_ITERS: 10}
OUTPUT_DIR: "output/coco/tfa_fc/{shots}shot_seed{seed}"

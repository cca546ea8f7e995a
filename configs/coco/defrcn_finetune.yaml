# Base and novel classes together.
_BASE_: [../parts/defrcn_finetune.yaml, ../parts/coco_shots.yaml]
MODEL:
  WEIGHTS: "output/coco/defrcn/base/model_final.pth"
  DECOUPLE: {ROI_GRADIENT: 0.01}
FEWSHOT:
  CELLS:
    COLUMNS: [FEWSHOT.SHOTS, SOLVER.STEPS, SOLVER.MAX_ITER]
    ROWS:
      - [10, [4800], 6000]
      - [30, [9600], 12000]
OUTPUT_DIR: "output/coco/defrcn/{shots}shot_seed{seed}"

# Base and novel classes together.
_BASE_: [../parts/defrcn_finetune.yaml, ../parts/voc_shots.yaml]
MODEL:
  WEIGHTS: "output/voc/defrcn/split{split}/base/model_final.pth"
  DECOUPLE: {ROI_GRADIENT: 0.001}
FEWSHOT:
  CELLS:
    COLUMNS: [FEWSHOT.SHOTS, SOLVER.STEPS, SOLVER.MAX_ITER]
    ROWS:
      - [1,  [800],  1000]
      - [2,  [1200], 1500]
      - [3,  [1600], 2000]
      - [5,  [2000], 2500]
      - [10, [3200], 4000]
OUTPUT_DIR: "output/voc/defrcn/split{split}/{shots}shot_seed{seed}"

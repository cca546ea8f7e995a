# The novel classes alone: the setting of DeFRCN's headline figures.
_BASE_: defrcn_finetune.yaml
DATASETS:
  TRAIN: ["coco_trainval_novel_{shots}shot_seed{seed}"]
  TEST: ["coco_test_novel"]
FEWSHOT:
  PREDICTOR_INIT: new
  CELLS:
    COLUMNS: [FEWSHOT.SHOTS, SOLVER.STEPS, SOLVER.MAX_ITER]
    ROWS:
      - [10, [2000], 2500]
      - [30, [3200], 4000]
OUTPUT_DIR: "output/coco/defrcn_novel/{shots}shot_seed{seed}"

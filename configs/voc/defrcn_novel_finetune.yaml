# The novel classes alone: the setting of DeFRCN's headline figures.
_BASE_: defrcn_finetune.yaml
DATASETS:
  TRAIN: ["voc_2007_trainval_novel{split}_{shots}shot_seed{seed}"]
  TEST: ["voc_2007_test_novel{split}"]
FEWSHOT:
  PREDICTOR_INIT: new
  CELLS:
    COLUMNS: [FEWSHOT.SHOTS, SOLVER.STEPS, SOLVER.MAX_ITER]
    ROWS:
      - [1,  [640],  800]
      - [2,  [960],  1200]
      - [3,  [1280], 1600]
      - [5,  [1600], 2000]
      - [10, [3200], 4000]
OUTPUT_DIR: "output/voc/defrcn_novel/split{split}/{shots}shot_seed{seed}"

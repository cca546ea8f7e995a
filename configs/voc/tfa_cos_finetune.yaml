_BASE_: tfa_fc_finetune.yaml
MODEL: {CLASSIFIER: {TYPE: cosine}}
FEWSHOT:
  CELLS:
    COLUMNS:
      - FEWSHOT.SPLIT
      - FEWSHOT.SEED
      - FEWSHOT.SHOTS
      - SOLVER.BASE_LR
      - SOLVER.STEPS
      - SOLVER.MAX_ITER
      - SOLVER.WARMUP_ITERS
    # The first row that fits is taken. TFA runs seeds from 1 on with the last five.
    ROWS:
      - [[1, 3], 0,   1,  0.001, [3000],  4000,  0]
      - [[1, 3], 0,   2,  0.001, [7000],  8000,  0]
      - [[1, 3], 0,   3,  0.001, [11000], 12000, 10]
      - [[1, 3], 0,   5,  0.001, [18000], 20000, 10]
      - [[1, 3], 0,   10, 0.001, [36000], 40000, 10]
      - [2,      0,   1,  0.005, [3500],  4000,  0]
      - [2,      0,   2,  0.005, [7000],  8000,  0]
      - [2,      0,   3,  0.005, [10500], 12000, 0]
      - [2,      0,   5,  0.005, [17500], 20000, 0]
      - [2,      0,   10, 0.005, [35000], 40000, 0]
      - [any,    any, 1,  0.001, [3500],  4000,  0]
      - [any,    any, 2,  0.001, [7000],  8000,  0]
      - [any,    any, 3,  0.001, [10500], 12000, 0]
      - [any,    any, 5,  0.001, [17500], 20000, 0]
      - [any,    any, 10, 0.001, [35000], 40000, 0]
OUTPUT_DIR: "output/voc/tfa_cos/split{split}/{shots}shot_seed{seed}"

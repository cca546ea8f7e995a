_BASE_: [../parts/fsce_finetune.yaml, ../parts/voc_shots.yaml]
MODEL: {WEIGHTS: "output/voc/tfa/split{split}/base/model_final.pth"}
FEWSHOT:
  CELLS:
    COLUMNS:
      - FEWSHOT.SPLIT
      - FEWSHOT.SHOTS
      - SOLVER.STEPS
      - SOLVER.MAX_ITER
      - SOLVER.GAMMA
      - SOLVER.WARMUP_ITERS
      - MODEL.ROI_HEADS.IOU_THRESHOLDS
      - INPUT.CROP.ENABLED
      - MODEL.CONTRASTIVE.WEIGHT
      - MODEL.CONTRASTIVE.HALVE_AT
      - MODEL.CONTRASTIVE.MIN_IOU
      - FEWSHOT.FREEZE
    # "narrow" trains the second FC and the predictor; "wide" trains all but the ResNet.
    ROWS:
      - [1, 1,  [3500],        6000,  0.1, 20,  [0.4], true,  0.0, [],            0.5,
         &narrow [backbone, proposal_generator, roi_heads.box_head.fc1]]
      - [1, 2,  [5000],        7000,  0.1, 20,  [0.4], true,  0.0, [],            0.5, *narrow]
      - [1, 3,  [4000, 6000],  8000,  0.5, 200, [0.4], true,  0.2, [3000, 6000],  0.6,
         &wide [backbone.bottom_up]]
      - [1, 5,  [5000, 7000],  9000,  0.5, 200, [0.5], true,  0.5, [4000, 7000],  0.7, *wide]
      - [1, 10, [8000, 13000], 15000, 0.5, 200, [0.5], true,  0.5, [6000, 10000], 0.8, *wide]
      - [2, 1,  [2000],        3000,  0.1, 20,  [0.4], true,  0.0, [],            0.5, *narrow]
      - [2, 2,  [3000],        5000,  0.1, 20,  [0.4], true,  0.0, [],            0.5, *narrow]
      - [2, 3,  [5000, 7000],  9000,  0.5, 200, [0.4], true,  0.3, [4000, 7000],  0.5, *wide]
      - [2, 5,  [5000, 7000],  9000,  0.5, 100, [0.5], true,  0.5, [4000, 7000],  0.5, *wide]
      - [2, 10, [7000, 9000],  12000, 0.5, 200, [0.5], true,  0.5, [4000, 8000],  0.5, *wide]
      - [3, 1,  [6000],        8000,  0.1, 20,  [0.5], false, 0.0, [],            0.5, *narrow]
      - [3, 2,  [6000],        8000,  0.1, 20,  [0.5], false, 0.0, [],            0.5, *narrow]
      - [3, 3,  [6000, 8000],  10000, 0.5, 200, [0.5], true,  0.3, [4000, 7000],  0.6, *wide]
      - [3, 5,  [8000, 10000], 12000, 0.3, 200, [0.5], true,  0.5, [4000, 7000],  0.6, *wide]
      - [3, 10, [8000, 13000], 15000, 0.5, 200, [0.5], true,  0.5, [6000, 10000], 0.6, *wide]
OUTPUT_DIR: "output/voc/fsce/split{split}/{shots}shot_seed{seed}"

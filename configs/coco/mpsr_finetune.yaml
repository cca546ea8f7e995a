_BASE_: ../parts/mpsr_finetune.yaml
MODEL: {WEIGHTS: "output/coco/mpsr/base/model_final.pth", MPSR: {MIN_OBJECT_SIDE: 8}}
DATASETS: {TRAIN: ["coco_2017_train_all_{shots}shot_seed{seed}"], TEST: [coco_2017_val_all]}
FEWSHOT:
  CELLS:
    COLUMNS: [FEWSHOT.SHOTS, SOLVER.STEPS, SOLVER.MAX_ITER]
    ROWS:
      - [10, [2800, 3500], 4000]
      - [30, [5600, 7000], 8000]
OUTPUT_DIR: "output/coco/mpsr/{shots}shot_seed{seed}"

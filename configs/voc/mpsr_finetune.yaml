_BASE_: [../parts/voc_shots.yaml, ../parts/mpsr_finetune.yaml]
MODEL: {WEIGHTS: "output/voc/mpsr/split{split}/base/model_final.pth"}
SOLVER: {MAX_ITER: 2000, STEPS: [1300, 1700]}
OUTPUT_DIR: "output/voc/mpsr/split{split}/{shots}shot_seed{seed}"

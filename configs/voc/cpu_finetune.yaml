# Fine-tuning of all but the ResNet, on shots drawn from VOC2007.
_BASE_: ../parts/r18_cpu.yaml
MODEL: {WEIGHTS: "output/voc/cpu/split{split}/base/model_final.pth"}
FEWSHOT: {STAGE: finetune}
DATASETS:
  TRAIN: ["voc_2007_trainval_all{split}_{shots}shot_draw{seed}"]
  TEST: ["voc_2007_test_all{split}"]
SOLVER: {BASE_LR: 0.002, MAX_ITER: 400, STEPS: [320], WARMUP_ITERS: 20}
OUTPUT_DIR: "output/voc/cpu/split{split}/{shots}shot_seed{seed}"

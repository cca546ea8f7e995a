_BASE_: [mpsr_finetune.yaml, ../parts/svd.yaml]
MODEL: {WEIGHTS: "output/coco/mpsr_svd/base/model_final.pth"}
OUTPUT_DIR: "output/coco/mpsr_svd/{shots}shot_seed{seed}"

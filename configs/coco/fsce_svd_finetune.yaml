_BASE_: [fsce_finetune.yaml, ../parts/svd.yaml]
MODEL: {WEIGHTS: "output/coco/fsce_svd/base/model_final.pth"}
OUTPUT_DIR: "output/coco/fsce_svd/{shots}shot_seed{seed}"

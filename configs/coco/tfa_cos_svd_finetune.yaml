_BASE_: [tfa_cos_finetune.yaml, ../parts/svd.yaml]
MODEL: {WEIGHTS: "output/coco/tfa_svd/base/model_final.pth"}
FEWSHOT: {NOVEL_WEIGHTS: "output/coco/tfa_svd/{shots}shot_seed{seed}_novel/model_final.pth"}
OUTPUT_DIR: "output/coco/tfa_cos_svd/{shots}shot_seed{seed}"

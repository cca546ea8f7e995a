_BASE_: [tfa_fc_novel.yaml, ../parts/svd.yaml]
MODEL: {WEIGHTS: "output/coco/tfa_svd/base/model_final.pth"}
OUTPUT_DIR: "output/coco/tfa_svd/{shots}shot_seed{seed}_novel"

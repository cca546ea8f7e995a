_BASE_: [tiny_finetune.yaml, ../parts/svd.yaml]
MODEL: {WEIGHTS: output/scenes/tiny_svd/base/model_final.pth}
OUTPUT_DIR: "output/scenes/tiny_svd/{shots}shot_seed{seed}"

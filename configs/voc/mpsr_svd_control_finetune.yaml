_BASE_: [mpsr_svd_finetune.yaml, ../parts/svd_control.yaml]
MODEL: {WEIGHTS: "output/voc/mpsr_svd_control/split{split}/base/model_final.pth"}
OUTPUT_DIR: "output/voc/mpsr_svd_control/split{split}/{shots}shot_seed{seed}"

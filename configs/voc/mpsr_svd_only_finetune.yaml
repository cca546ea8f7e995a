_BASE_: [mpsr_svd_finetune.yaml, ../parts/svd_only.yaml]
MODEL: {WEIGHTS: "output/voc/mpsr_svd_only/split{split}/base/model_final.pth"}
OUTPUT_DIR: "output/voc/mpsr_svd_only/split{split}/{shots}shot_seed{seed}"

_BASE_: [tfa_fc_finetune.yaml, ../parts/svd.yaml]
MODEL: {WEIGHTS: "output/voc/tfa_svd/split{split}/base/model_final.pth"}
OUTPUT_DIR: "output/voc/tfa_fc_svd/split{split}/{shots}shot_seed{seed}"

_BASE_: [tfa_fc_base.yaml, ../parts/svd.yaml]
OUTPUT_DIR: "output/voc/tfa_svd/split{split}/base"

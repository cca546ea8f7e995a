_BASE_: [mpsr_svd_base.yaml, ../parts/svd_only.yaml]
OUTPUT_DIR: "output/voc/mpsr_svd_only/split{split}/base"

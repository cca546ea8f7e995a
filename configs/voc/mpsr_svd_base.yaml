_BASE_: [mpsr_base.yaml, ../parts/svd.yaml]
OUTPUT_DIR: "output/voc/mpsr_svd/split{split}/base"

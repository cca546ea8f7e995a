_BASE_: [mpsr_svd_base.yaml, ../parts/svd_released.yaml]
OUTPUT_DIR: "output/voc/mpsr_svd_released/split{split}/base"

_BASE_: [mpsr_svd_base.yaml, ../parts/svd_control.yaml]
OUTPUT_DIR: "output/voc/mpsr_svd_control/split{split}/base"

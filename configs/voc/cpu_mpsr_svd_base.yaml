_BASE_: [cpu_mpsr_base.yaml, ../parts/svd.yaml]
OUTPUT_DIR: "output/voc/cpu_mpsr_svd/split{split}/base"

_BASE_: [cpu_base.yaml, ../parts/svd.yaml]
OUTPUT_DIR: "output/voc/cpu_svd/split{split}/base"

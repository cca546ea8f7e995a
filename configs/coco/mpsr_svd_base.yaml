_BASE_: [mpsr_base.yaml, ../parts/svd.yaml]
OUTPUT_DIR: "output/coco/mpsr_svd/base"

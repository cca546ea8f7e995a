_BASE_: [fsce_base.yaml, ../parts/svd.yaml]
OUTPUT_DIR: "output/coco/fsce_svd/base"

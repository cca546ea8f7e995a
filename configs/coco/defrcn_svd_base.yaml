_BASE_: [defrcn_base.yaml, ../parts/svd_c4.yaml]
OUTPUT_DIR: "output/coco/defrcn_svd/base"

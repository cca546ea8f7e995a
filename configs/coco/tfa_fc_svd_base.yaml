_BASE_: [tfa_fc_base.yaml, ../parts/svd.yaml]
OUTPUT_DIR: "output/coco/tfa_svd/base"

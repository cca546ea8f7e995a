_BASE_: [tiny_base.yaml, ../parts/svd.yaml]
OUTPUT_DIR: output/scenes/tiny_svd/base

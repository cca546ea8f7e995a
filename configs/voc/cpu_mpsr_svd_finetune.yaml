_BASE_: [cpu_mpsr_finetune.yaml, ../parts/svd.yaml]
MODEL: {WEIGHTS: "output/voc/cpu_mpsr_svd/split{split}/base/model_final.pth"}
OUTPUT_DIR: "output/voc/cpu_mpsr_svd/split{split}/{shots}shot_seed{seed}"

_BASE_: [cpu_finetune.yaml, ../parts/r18_cpu_mpsr.yaml]
MODEL: {WEIGHTS: "output/voc/cpu_mpsr/split{split}/base/model_final.pth"}
FEWSHOT: {PREDICTOR_INIT: new_classifier}
SOLVER: {BASE_LR: 0.003, MAX_ITER: 300, STEPS: [240], WARMUP_ITERS: 15}
OUTPUT_DIR: "output/voc/cpu_mpsr/split{split}/{shots}shot_seed{seed}"

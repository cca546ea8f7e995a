_BASE_: defrcn.yaml
MODEL: {CLASSIFIER: {DROPOUT: 0.8}}
FEWSHOT: {STAGE: finetune, FREEZE: [roi_heads.res5]}
SOLVER: {BASE_LR: 0.01, WARMUP_ITERS: 0}

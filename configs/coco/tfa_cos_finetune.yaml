_BASE_: tfa_fc_finetune.yaml
MODEL: {CLASSIFIER: {TYPE: cosine}}
OUTPUT_DIR: "output/coco/tfa_cos/{shots}shot_seed{seed}"

# MPSR fine-tunes everything that base training trained, under a new classifier.
_BASE_: mpsr.yaml
FEWSHOT: {STAGE: finetune, PREDICTOR_INIT: new_classifier}
DATALOADER: {ASPECT_RATIO_GROUPING: false}

# TFA fine-tunes the classifier and the box regressor alone.
_BASE_: r101_fpn.yaml
FEWSHOT: {STAGE: finetune, FREEZE: [backbone, proposal_generator, roi_heads.box_head]}

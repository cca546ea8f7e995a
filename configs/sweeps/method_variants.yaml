# Five variants of the method, trained on VOC2007 train and scored on val. It reads no test image.
# It needs `--import examples/method_variants.py`. See docs/method-study.md.
recipes:
  - voc/cpu_fsce
  - voc/cpu_fsce_svd
  - &small_k
    recipe: voc/cpu_fsce_svd
    name: small_k
    baseline: voc/cpu_fsce
    settings: {MODEL.SVD.PROPORTION: 0.0625}
  - &centred
    recipe: voc/cpu_fsce_svd
    name: centred
    baseline: voc/cpu_fsce
    settings: {MODEL.META_ARCHITECTURE: CentredSplitRCNN}
  - &shared_basis
    recipe: voc/cpu_fsce_svd
    name: shared_basis
    baseline: voc/cpu_fsce
    settings: {MODEL.META_ARCHITECTURE: SharedBasisRCNN}
  - &per_roi
    recipe: voc/cpu_fsce_svd
    name: per_roi
    baseline: voc/cpu_fsce
    settings: {MODEL.ROI_HEADS.NAME: EncodedROIHeads}
  - &whole_cosine
    recipe: voc/cpu_fsce_svd
    name: whole_cosine
    baseline: voc/cpu_fsce
    settings: {finetune.MODEL.CLASSIFIER.HALVES_APART: false}
  # The same runs once more, to pair them with the method's. Nothing is trained twice.
  - {<<: *small_k, name: small_k_vs_method, baseline: voc/cpu_fsce_svd}
  - {<<: *centred, name: centred_vs_method, baseline: voc/cpu_fsce_svd}
  - {<<: *shared_basis, name: shared_basis_vs_method, baseline: voc/cpu_fsce_svd}
  - {<<: *per_roi, name: per_roi_vs_method, baseline: voc/cpu_fsce_svd}
  - {<<: *whole_cosine, name: whole_cosine_vs_method, baseline: voc/cpu_fsce_svd}
shots: [10]
seeds: [0, 1, 2]
grid: {base.SEED: [0]}
settings:
  SOLVER.AMP.ENABLED: true  # set it to false on a CPU that has no bfloat16
  SOLVER.IMS_PER_PASS: 8
  base.SOLVER.MAX_ITER: 1000  # train has half the images of trainval
  base.DATASETS.TRAIN: ["voc_2007_train_base{split}"]
  base.DATASETS.TEST: []
  finetune.DATASETS.TRAIN: ["voc_2007_train_all{split}_{shots}shot_draw{seed}"]
  finetune.DATASETS.TEST: ["voc_2007_val_all{split}"]
metrics: [nAP50, nAP75, bAP50]

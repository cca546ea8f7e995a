# The paper's Table 2: novel AP on COCO.
recipes: [coco/tfa_fc, coco/tfa_cos, coco/mpsr, coco/mpsr_svd, coco/fsce, coco/fsce_svd]
shots: [10, 30]
published: true

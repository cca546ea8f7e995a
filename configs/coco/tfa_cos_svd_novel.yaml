# The same run, in the same folder: train it once.
_BASE_: tfa_fc_svd_novel.yaml

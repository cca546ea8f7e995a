# The same run, in the same folder: train it once.
_BASE_: cpu_base.yaml

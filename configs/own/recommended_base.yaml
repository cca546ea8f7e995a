# For your own data: set OWN_DATA.TRAIN and NOVEL_CLASSES. It trains in minutes on a CPU.
_BASE_: ../voc/cpu_base.yaml
OUTPUT_DIR: output/own/recommended/base

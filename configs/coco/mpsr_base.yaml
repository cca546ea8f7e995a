# MPSR tests on minival2014 and trains on the rest: the images of val2017 and train2017.
_BASE_: [../parts/coco_base.yaml, ../parts/mpsr.yaml]
MODEL: {MPSR: {MIN_OBJECT_SIDE: 8}}
DATASETS: {TRAIN: [coco_2017_train_base], TEST: [coco_2017_val_base]}
SOLVER: {MAX_ITER: 80000, STEPS: [56000, 70000]}
OUTPUT_DIR: "output/coco/mpsr/base"

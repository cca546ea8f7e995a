MODEL: {WEIGHTS: "detectron2://ImageNetPretrained/MSRA/R-101.pkl"}
DATASETS: {TRAIN: [coco_trainval_base], TEST: [coco_test_base]}
INPUT: {MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]}

MODEL: {WEIGHTS: "detectron2://ImageNetPretrained/MSRA/R-101.pkl"}
DATASETS:
  TRAIN: ["voc_2007_trainval_base{split}", "voc_2012_trainval_base{split}"]
  TEST: ["voc_2007_test_base{split}"]
INPUT: {MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]}

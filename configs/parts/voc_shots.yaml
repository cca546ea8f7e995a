DATASETS:
  TRAIN: ["voc_2007_trainval_all{split}_{shots}shot_seed{seed}"]
  TEST: ["voc_2007_test_all{split}"]
INPUT: {MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]}

DATASETS: {TRAIN: ["coco_trainval_all_{shots}shot_seed{seed}"], TEST: [coco_test_all]}
INPUT: {MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]}

# A small table on generated scenes, with nothing to download.
recipes: [scenes/tiny, scenes/tiny_svd]
shots: [1, 5]
seeds: [0, 1, 2]

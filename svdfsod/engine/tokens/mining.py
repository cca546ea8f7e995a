"""Finding more examples of the novel classes in unlabelled images."""

from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from svdfsod.common.logs import logger, progress
from svdfsod.data import Dataset, build_test_loader
from svdfsod.layers.tokens.detection import candidates
from svdfsod.layers.tokens.likeness import embed
from svdfsod.layers.tokens.proposals import Seen

from ..scoring import inferring

_ROUNDS = 2
_MOST_FOUND = 20  # examples of a class, each from another image
_SURE = 0.5  # of the mean of a class's five best scores: the least that an example must have
_WEIGHT = 0.4  # of a found example, where a shot has 1
_KEPT_BYTES = 2**31  # of what the towers saw, for the second round


def mine(cfg: CfgNode, model: Any, pool: Dataset, labels: list[int]) -> None:
    """Add each class's surest detections to its prototype. Each round starts from the shots."""
    rows = model.head.classes
    sums, counts, before = rows.sums.clone(), rows.counts.clone(), rows.prototypes
    kept: list[list[Seen]] = []
    room, found = _KEPT_BYTES, torch.zeros(0)
    with inferring(cfg, model), model.computing():
        for _ in range(_ROUNDS):
            best = [_best_of(model, tiles, labels) for tiles in kept]
            waiting = pool.records[len(kept) :]
            with progress("unlabelled", len(waiting)) as step:
                for views in build_test_loader(cfg, waiting):
                    tiles = [seen for *_, seen in model.look(views)[0]]
                    best.append(_best_of(model, tiles, labels))
                    if (room := room - sum(x.nbytes for seen in tiles for x in seen)) > 0:
                        kept.append(tiles)
                    step("")
            scores, vectors = map(torch.stack, zip(*best, strict=True))
            top, images = scores.topk(min(_MOST_FOUND, len(scores)), 0)
            found = top > _SURE * top[:5].mean(0)
            chosen = vectors[images, torch.arange(len(labels))] * found[..., None]
            rows.sums[labels] = sums[labels] + _WEIGHT * chosen.sum(0)
            rows.counts[labels] = counts[labels] + _WEIGHT * found.sum(0)
        rows.follow_prototypes(before)
    logger.info("Found %d more examples in %d images", found.sum(), len(pool.records))


def _best_of(model: Any, tiles: list[Seen], labels: list[int]) -> tuple[Tensor, Tensor]:
    """The score and the vector of one image's best box for each of these classes."""
    scores, vectors = [], []
    for seen in tiles:
        found = candidates(model.head, seen)
        of_class = found.classes == found.classes.new_tensor(labels)[:, None]
        score, index = (found.scores * of_class).max(1)
        scores.append(score)
        vectors.append(embed(seen.unit, found.boxes[index]))
    score, tile = torch.stack(scores).max(0)
    return score, torch.stack(vectors)[tile, torch.arange(len(labels))]

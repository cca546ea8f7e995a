"""Proposals, the choice of pairs, and the verifier's episodes."""

import pytest
import torch
from torch.nn import functional as F

from svdfsod.layers.tokens.detection import candidates
from svdfsod.layers.tokens.episodes import Examples, episode_losses
from svdfsod.layers.tokens.geometry import centres, iou
from svdfsod.layers.tokens.head import TokenHead
from svdfsod.layers.tokens.losses import IGNORED, Truth
from svdfsod.layers.tokens.proposals import Pairs, cosines_with, likeliest, propose
from svdfsod.layers.tokens.towers import Dense, Maps
from svdfsod.layers.tokens.verifier import Verifier

SIDE, CHANNELS = 12, 8
OBJECT = torch.tensor([7.0, 2, 9, 4])
PROTOTYPES = torch.eye(CHANNELS)[:3]


def scene(count=10):
    """A small object of class 1. Its box ranks below those of 25 tokens of the background."""
    unit = torch.eye(CHANNELS)[-1].expand(SIDE, SIDE, -1).clone()
    unit[2:4, 7:9] = PROTOTYPES[1]
    places, on_object = centres(SIDE, SIDE, "cpu"), unit.flatten(0, 1)[:, 1] > 0
    boxes = torch.where(on_object[:, None], OBJECT, torch.cat([places - 0.9, places + 0.9], 1))
    quality = torch.where(on_object, 0.0, -1.0)
    quality[-25:] = 1
    dense = Dense(boxes[None], quality[None], torch.zeros(1, SIDE**2, 3))
    return propose(Maps(dense, dense, unit[None]), 0, torch.tensor([True, False, False]), count)


def test_a_prototype_lifts_a_box_that_the_towers_rank_low():
    seen = scene()
    assert iou(seen.boxes[:20], OBJECT).max() == 0 and len(seen.taught) == 10
    cosines = cosines_with(seen, PROTOTYPES, torch.ones(3))
    pairs = likeliest(seen, cosines, torch.tensor([2, 1]), 5)
    torch.testing.assert_close(seen.boxes[pairs.proposals[0]], OBJECT)
    assert pairs.classes[0] == 1 and len(pairs.classes) == 5


def test_candidates_name_only_classes_that_are_taught_or_have_examples():
    head, seen = TokenHead(CHANNELS, 3).eval(), scene()
    head.classes.add(PROTOTYPES[:2], torch.tensor([0, 1]))
    head.classes.start_teaching(torch.tensor([0]))
    found = candidates(head, seen)
    assert set(found.classes.tolist()) == {0, 1}
    torch.testing.assert_close(found.boxes[found.classes == 0], seen.boxes[:10])
    best = (found.scores * (found.classes == 1)).argmax()
    assert iou(found.boxes[best], OBJECT) > 0.5


def test_the_verifier_cannot_tell_what_the_tokens_are():
    verifier, seen, turn = Verifier(), scene(), torch.linalg.qr(torch.randn(CHANNELS, CHANNELS)).Q
    turned = seen._replace(unit=seen.unit @ turn, vectors=seen.vectors @ turn)
    pairs = Pairs(torch.arange(len(seen.boxes)), torch.arange(len(seen.boxes)) % 3)
    plain = verifier(seen, PROTOTYPES, torch.ones(3), pairs)
    other = verifier(turned, PROTOTYPES @ turn, torch.ones(3), pairs)
    torch.testing.assert_close(plain, other, atol=1e-4, rtol=0)
    assert not torch.allclose(
        plain[0], verifier(seen, PROTOTYPES[[1, 0, 2]], torch.ones(3), pairs)[0]
    )


def examples_of(prototypes, sizes):
    noisy = F.normalize(prototypes[:, None] + 0.05 * torch.randn(3, 4, CHANNELS), dim=2)
    return Examples(noisy, torch.tensor(sizes))


def test_episodes_teach_the_verifier_which_box_and_class_fit():
    verifier, seen, examples = Verifier(), scene(), examples_of(PROTOTYPES, [4, 4, 0])
    truth = Truth(OBJECT[None], torch.tensor([1]))
    optimizer = torch.optim.Adam(verifier.parameters(), 1e-3)
    for _ in range(60):
        optimizer.zero_grad()
        sum(episode_losses(verifier, seen, truth, examples).values()).backward()
        optimizer.step()
    right = iou(seen.boxes, OBJECT).argmax().item()
    pairs = Pairs(torch.tensor([right, right, 0]), torch.tensor([1, 0, 1]))
    logits, _ = verifier(seen, PROTOTYPES, torch.tensor([4.0, 4, 0]), pairs)
    assert logits[0] > 0 > logits[1:].max()


@pytest.mark.parametrize(("label", "is_asked"), [(0, True), (IGNORED, False)])
def test_an_ignored_object_teaches_the_verifier_nothing(label, is_asked):
    seen = scene()
    seen = seen._replace(boxes=OBJECT.expand_as(seen.boxes))
    truth = Truth(OBJECT[None], torch.tensor([label]))
    losses = episode_losses(Verifier(), seen, truth, examples_of(PROTOTYPES, [4, 4, 4]))
    assert (sum(losses.values()) > 0) == is_asked


def test_an_episode_draws_only_real_examples():
    vectors = torch.eye(8).reshape(2, 4, 8)
    for _ in range(30):
        prototypes, shots = Examples(vectors, torch.tensor([4, 2])).draw(torch.tensor([1]))
        assert prototypes.count_nonzero(1).tolist() == shots.tolist()
        assert shots[1] and not prototypes[1, 6:].any()

"""The token detector's mathematics, against literal references and on constructed maps."""

import numpy as np
import pytest
import torch
from helpers import config
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F
from torchvision.ops import box_iou

from svdfsod.data.loading.token_mapping import TokenMapper
from svdfsod.data.loading.windows import Scale, choose_count, window_view
from svdfsod.data.records import annotation
from svdfsod.engine.muon import Muon, orthogonalised
from svdfsod.engine.tokens.examples import close_ups
from svdfsod.layers.tokens.affinity import affinity
from svdfsod.layers.tokens.detection import Found, on_whole_grid, suppress
from svdfsod.layers.tokens.geometry import bins, centres, iou
from svdfsod.layers.tokens.head import TokenHead
from svdfsod.layers.tokens.likeness import Metric, describe
from svdfsod.layers.tokens.losses import IGNORED, Truth, assign, look_alikes, tower_losses
from svdfsod.layers.tokens.tiles import OVERLAP, Window, tiles
from svdfsod.layers.tokens.towers import Dense


def test_iou_is_torchvisions():
    low = torch.rand(9, 2) * 5
    boxes = torch.cat([low, low + torch.rand(9, 2) * 5], 1)
    torch.testing.assert_close(iou(boxes[:, None], boxes), box_iou(boxes, boxes))


def test_bins_average_the_map_over_each_part_of_a_box():
    cells = torch.rand(6, 8)
    y, x = bins(torch.tensor([[1.5, 0.5, 7.5, 3.5]]), 3, 6, 8)
    fine = cells.repeat_interleave(2, 0).repeat_interleave(2, 1)[1:7, 3:15]
    torch.testing.assert_close(y @ cells @ x.mT, F.avg_pool2d(fine[None], (2, 4)))


@given(st.integers(1, 300), st.integers(1, 300), st.integers(2 * OVERLAP, 96))
def test_every_object_smaller_than_the_overlap_lies_whole_in_a_tile(rows, columns, most):
    cut = [Window(*x) for x in tiles(torch.tensor([rows, columns]), most).tolist()]
    assert len({(x.height, x.width) for x in cut}) == 1
    for length, spans in (
        (rows, {(x.top, x.top + x.height) for x in cut}),
        (columns, {(x.left, x.left + x.width) for x in cut}),
    ):
        assert all(low >= 0 and high <= length and high - low <= most for low, high in spans)
        for start in range(length):
            end = min(start + OVERLAP, length)
            assert any(low <= start and end <= high for low, high in spans)


def test_a_box_is_described_by_the_object_and_not_by_the_background_in_it():
    thing, ground = torch.eye(2)
    tokens = ground.expand(12, 12, 2).clone()
    tokens[3:9, 3:9][torch.eye(6, dtype=torch.bool).roll(1, 0) | torch.eye(6).bool()] = thing
    assert tokens[3:9, 3:9].mean((0, 1))[0] < 0.4
    (vector,) = describe(tokens, torch.tensor([[3.0, 3, 9, 9]]))
    assert vector[0] > 2 * vector[1]


def test_the_metric_shrinks_what_varies_within_classes_for_an_unseen_class_too():
    def objects(means):
        pose = torch.randn(len(means), 1) * 3
        return torch.cat([means + 0.05 * torch.randn_like(means), pose], 1)

    means, labels, metric = torch.randn(8, 31) * 0.2, torch.arange(600) % 6, Metric(32)
    shots, queries = objects(means[6:].repeat(100, 1)), objects(means[6:].repeat(100, 1))

    def lead():
        cosines = metric(shots) @ metric(queries).T
        return (cosines[::2, ::2] > cosines[1::2, ::2]).float().mean()

    before = lead()
    metric.fit(examples := objects(means[labels]), labels, metric.moments(examples))
    assert lead() > before + 0.08


def test_the_metric_favours_the_directions_in_which_tokens_differ_most():
    metric, tokens = Metric(4), torch.randn(2000, 4) * torch.tensor([3.0, 1, 1, 0.1])
    metric.fit(torch.randn(2000, 4), torch.arange(2000) % 2, metric.moments(tokens))
    wide, usual, _, narrow = metric.matrix.diagonal()
    assert wide > 1.1 * usual > 1.1**2 * narrow


def test_the_general_tower_cannot_tell_what_the_tokens_are():
    head, maps = TokenHead(16, 2).eval(), torch.randn(2, 1, 7, 9, 16) + 1
    turn = torch.linalg.qr(torch.randn(16, 16)).Q
    plain, turned = head(*maps), head(*(maps @ turn))
    torch.testing.assert_close(plain.general.boxes, turned.general.boxes, atol=1e-3, rtol=0)
    assert not torch.allclose(plain.special.boxes, turned.special.boxes, atol=1e-2)


def test_the_cues_are_cosines_at_fixed_offsets():
    middle, last = torch.randn(2, 1, 5, 6, 8)
    cues = affinity(middle, last).cues[0, 2 * 6 + 1, :169].reshape(13, 13)
    cosine = F.cosine_similarity(last[0, 2, 1], last[0, 1, 4], 0)  # one up, and three across
    assert cues[5, 9].item() == pytest.approx(4 * cosine.item() - 1.5, abs=1e-5)
    assert cues[0, 0].item() == pytest.approx(-2.3)


def class_gradient(truth, unsure=None):
    places, logits = centres(10, 20, "cpu"), torch.zeros(1, 200, 2, requires_grad=True)
    dense = Dense(truth.boxes[:, :1].expand(1, 200, 4), torch.zeros(1, 200), logits)
    tower_losses(dense, truth, assign(places, truth), unsure)["cls"].backward()
    return logits.grad.reshape(10, 20, 2)


def test_an_ignored_object_is_neither_a_class_nor_background():
    boxes = torch.tensor([[[1.0, 1, 5, 5], [10, 1, 14, 5]]])
    gradient = class_gradient(Truth(boxes, torch.tensor([[1, IGNORED]])))
    assert gradient[3, 3, 1] < 0 < gradient[3, 3, 0]
    assert not gradient[1:5, 10:14].any() and (gradient[8, 17] > 0).all()


def test_an_unlabelled_look_alike_is_no_background_for_its_class():
    truth = Truth(torch.tensor([[[1.0, 1, 5, 5]]]), torch.tensor([[1]]))
    unit = torch.eye(3)[2].expand(1, 10, 20, 3).clone()
    unit[0, 1:6, 1:6] = unit[0, 1:5, 10:14] = torch.eye(3)[1]
    unsure = look_alikes(unit, torch.eye(3)[:2], centres(10, 20, "cpu"), truth)
    gradient = class_gradient(truth, unsure)
    assert gradient[3, 12, 1] == 0 < gradient[3, 12, 0]
    assert gradient[5, 5, 1] > 0  # the labelled object's rim


def test_a_tiny_object_still_gets_a_token():
    truth = Truth(torch.tensor([[[2.9, 2.9, 3.1, 3.1]]]), torch.tensor([[0]]))
    assert assign(centres(6, 6, "cpu"), truth).weights.sum() >= 1


def test_suppression_keeps_neighbours_and_other_classes_and_demotes_parts():
    boxes = torch.tensor([[0.1, 0.1, 0.5, 0.5]] * 3 + [[0.5, 0.1, 0.9, 0.5], [0.2, 0.2, 0.3, 0.3]])
    scores, classes = torch.tensor([0.9, 0.8, 0.7, 0.5, 0.6]), torch.tensor([0, 0, 1, 0, 0])
    found = suppress(Found(boxes, scores, classes), 0.0, 10)
    torch.testing.assert_close(found.boxes, boxes[[0, 2, 3, 4]])
    assert found.scores[:3].tolist() == pytest.approx([0.9, 0.7, 0.5]) and found.scores[3] < 0.3
    assert len(suppress(Found(boxes, scores, classes), 0.95, 10).boxes) == 0


def test_a_box_at_a_cut_scores_less_but_not_one_at_the_images_edge():
    boxes = torch.tensor([[0.0, 2, 4, 6], [16, 0, 20, 6]])
    found = Found(boxes, torch.ones(2), torch.zeros(2))
    moved = on_whole_grid(found, (10, 40), Window(0, 20, 10, 20))
    torch.testing.assert_close(moved.boxes[1], torch.tensor([0.9, 0, 1, 0.6]))
    assert moved.scores[0] < 0.5 and moved.scores[1] == 1


def record_with(boxes, width, height):
    objects = [annotation("a", box, category_id=0) for box in boxes]
    return {"width": width, "height": height, "annotations": objects}


def test_the_resolution_follows_the_objects_sizes():
    def count(side, width=4000):
        return choose_count([record_with([[0, 0, side, side]], width, width * 3 // 4)])

    assert count(2000) == count(1000) < count(200) < count(70) < count(40) < count(5) == count(2)
    assert count(2, width=200) < 1200  # enlarging a small image further would show nothing


@given(st.integers(0, 10**6), st.integers(24, 900), st.integers(24, 900), st.integers(16, 5000))
def test_a_windows_box_lies_on_its_object(seed, width, height, count):
    rng, extent = np.random.default_rng(seed), np.array([width, height])
    size = rng.integers(np.maximum(extent // 12, 10), extent // 2 + 1)
    box = [*(low := rng.integers(0, extent - size + 1)).tolist(), *(low + size).tolist()]
    photo = Image.new("RGB", (width, height))
    photo.paste("white", box)
    view = window_view(record_with([box], width, height), photo, box, Scale(count, 20), rng)
    image, objects = view["image"], view["instances"]
    assert all(0 < side <= 20 * 14 and side % 14 == 0 for side in image.shape[1:])
    assert objects.gt_classes.tolist() == [0]
    x, y = ((image[0] > 0.8 * image.max()).any(axis).nonzero()[:, 0] for axis in (0, 1))
    shown = torch.stack([x[0], y[0], x[-1] + 1, y[-1] + 1]).float()
    assert box_iou(shown[None], objects.gt_boxes.tensor) > 0.6


@given(st.integers(24, 900), st.integers(24, 900), st.floats(0.01, 1), st.floats(0.01, 1))
def test_a_close_up_shows_its_one_object_whole(width, height, wide, high):
    boxes = [[0, 0, wide * width, high * height], [0, 0, width / 2, height / 2]]
    record, photo = record_with(boxes, width, height), Image.new("RGB", (width, height))
    for view in close_ups(record, photo, Scale(768, 48)):
        assert view["instances"].gt_classes.tolist() == [0]
        assert max(view["image"].shape) <= 24 * 14


@pytest.mark.parametrize(("side", "tokens"), [(400, 12), (100, 12), (10, 1.5)])
def test_a_close_up_has_one_size_unless_its_object_is_tiny(side, tokens):
    record = record_with([[50, 50, 50 + side, 50 + side]], 600, 600)
    (view,) = close_ups(record, Image.new("RGB", (600, 600)), Scale(900, 48))
    assert view["instances"].gt_boxes.area().sqrt() / 14 == pytest.approx(tokens, rel=0.05)


@given(st.integers(0, 10**6), st.integers(150, 900), st.integers(150, 900), st.integers(400, 5000))
def test_a_mosaics_boxes_lie_on_their_objects(seed, width, height, count):
    rng, extent = np.random.default_rng(seed), np.array([width, height])
    size = rng.integers(extent // 8, extent // 2)
    box = [*(low := rng.integers(0, extent - size + 1)).tolist(), *(low + size).tolist()]
    photo = Image.new("RGB", (width, height))
    photo.paste("white", box)
    record = record_with([box], width, height) | {"photo": photo, "image_id": 0}
    settings = {"MODEL.TOKENS.COUNT": count, "MODEL.TOKENS.VIEW_BUDGET": 1, "SEED": seed}
    cfg = config("voc/dinov2_base", settings, {"MODEL.TOKENS.MOSAICS": 1.0})
    cfg.INPUT.RANDOM_FLIP = "horizontal"
    view = TokenMapper(cfg, [record], train=True)(record | {"position": 0, "step": 0})

    _, tile = Scale(count, cfg.MODEL.TOKENS.TILE).grid_and_tile(height, width)
    image, objects = view["image"], view["instances"]
    assert image.shape[1:] == objects.image_size == (14 * tile.height, 14 * tile.width)
    assert objects.gt_classes.tolist() in ([0] * 2, [0] * 4)
    shown, labelled = image[0] > 0.8 * image.max() / 1.5, torch.zeros(objects.image_size).bool()
    for x1, y1, x2, y2 in objects.gt_boxes.tensor.round().int().tolist():
        labelled[y1:y2, x1:x2] = True
    assert (shown & labelled).sum() > 0.75 * (shown | labelled).sum()


def test_muon_takes_orthogonal_steps_on_matrices_and_adamws_on_the_rest():
    values = torch.linalg.svdvals(orthogonalised(torch.randn(2, 128, 64)))
    assert values.min() > 0.6 and values.max() < 1.3
    matrix, bias, twin = (torch.zeros(x, requires_grad=True) for x in ((64, 96), 5, 5))
    matrix.grad, bias.grad = torch.randn(64, 96), torch.randn(5)
    twin.grad = bias.grad.clone()
    (muon := Muon([matrix, bias], lr=0.1)).step()
    torch.optim.AdamW([twin], lr=0.1).step()
    u, _, v = torch.linalg.svd(matrix.grad, full_matrices=False)
    assert F.cosine_similarity(-matrix.flatten(), (u @ v).flatten(), 0) > 0.97
    assert torch.equal(bias, twin)
    Muon([matrix, bias]).load_state_dict(muon.state_dict())

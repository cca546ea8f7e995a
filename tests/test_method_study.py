"""The method's variants, the tool that removes its parts at test time, and the study's sweeps."""

import re
import runpy
from collections import Counter

import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import ROOT, changed_keys, config, final_weights, relative_error, sample
from torch.nn import functional as F

from svdfsod import Predictor, import_extensions
from svdfsod.common.errors import UserError
from svdfsod.engine import evaluate, train
from svdfsod.engine.preparing import build_seeded
from svdfsod.experiments.sweep.spec import cases_of, read_sweep
from svdfsod.experiments.sweep.steps import plan

SWEEPS = ROOT / "configs/sweeps"
ENTRIES = read_sweep(SWEEPS / "method_variants.yaml").recipes
VARIANTS = {x.name: x.settings for x in ENTRIES if x.baseline == "voc/cpu_fsce"}
TOOL = runpy.run_path(str(ROOT / "tools/method_ablations.py"))


@pytest.fixture
def variants():
    import_extensions(ROOT / "examples/method_variants.py")


def built(*settings):
    cfg = config("scenes/tiny_svd_base", {"MODEL.DEVICE": "cpu", "SEED": 0}, *settings)
    return build_seeded(cfg).eval()


def maps(model, views):
    """F, E and D of the level p3, as (B, m, H, W)."""
    images = model.preprocess_image(views).tensor
    features = model.backbone(images)
    return model.backbone.wrapped(images)["p3"], features["p3"], features["p3/D"]


def top_of(f, k):
    """The projector onto the first k singular vectors of a map (m, ...)."""
    u = torch.linalg.svd(f.flatten(1).double(), full_matrices=False).U[:, :k]
    return (u @ u.T).float()


def codes(model, boxes):
    """w_c X + b_c for these RoIs of one image, and their probabilities."""
    heads = model.roi_heads
    features = model.backbone(model.preprocess_image([sample(64, 64)]).tensor)
    boxes = Boxes(torch.tensor(boxes).reshape(-1, 4))
    ((_, scores),) = heads.candidates(features, [Instances((64, 64), proposal_boxes=boxes)])
    return heads.describe(features, heads.pool(features, [boxes]))["codes"], scores


@pytest.mark.parametrize("name", ["small_k", "centred", "shared_basis", "per_roi"])
def test_a_variant_trains_in_both_stages_and_is_loaded_again(name, variants, quick, tmp_path):
    brief = quick | VARIANTS[name] | {"SOLVER.MAX_ITER": 1, "DATASETS.TEST": []}
    train(config("scenes/tiny_svd_base", brief, {"OUTPUT_DIR": tmp_path / "base"}))
    tuning = {"MODEL.WEIGHTS": tmp_path / "base/model_final.pth", "OUTPUT_DIR": tmp_path / "tuned"}
    tuning |= {"FEWSHOT.SHOTS": 1, "MODEL.CLASSIFIER.TYPE": "cosine", "MODEL.CONTRASTIVE.WEIGHT": 1}
    train(config("scenes/tiny_svd_finetune", brief, tuning))

    before, after = final_weights(tmp_path / "base"), final_weights(tmp_path / "tuned")
    learning = ["roi_heads.dictionary.codebook.codewords", "backbone.fpn_output3.weight"]
    for key in learning + ["backbone.gram_p3"] * (name == "shared_basis"):
        assert after[key].isfinite().all() and not torch.equal(before[key], after[key])
    model = Predictor(tmp_path / "tuned/model_final.pth", "cpu").model
    expected = built(VARIANTS[name])
    assert type(model.backbone) is type(expected.backbone)
    assert type(model.roi_heads) is type(expected.roi_heads)
    assert model.backbone.proportion == expected.backbone.proportion
    with torch.no_grad():
        assert codes(model, [0.0, 0, 24, 24])[1].sum() == pytest.approx(1)
    assert not changed_keys(after, model.state_dict())


@torch.no_grad()
def test_the_small_k_keeps_a_sixteenth_of_the_components():
    (f,), (e,), (d,) = maps(built(VARIANTS["small_k"]), [sample(64, 64)])
    assert relative_error((e - f).flatten(1), top_of(f, 2) @ f.flatten(1)) < 1e-4
    assert d.norm() > 2 * maps(built(), [sample(64, 64)])[2].norm()


@torch.no_grad()
def test_the_centred_split_leaves_out_the_mean_and_the_padding(variants):
    padded = maps(built(VARIANTS["centred"]), [sample(64, 64), sample(96, 128)])
    f, e, d = (x[0, :, :8, :8].flatten(1) for x in padded)
    centred = f - f.mean(1, keepdim=True)
    g = top_of(centred, 16) @ centred
    assert relative_error(e, f + g) < 1e-4 and relative_error(d, centred - g) < 1e-3
    assert relative_error(e, f + top_of(f, 16) @ f) > 0.05


def test_the_shared_basis_comes_from_the_training_images_alone(variants):
    model = built(VARIANTS["shared_basis"])
    seen, *_ = maps(model.train(), [sample(64, 64, 1), sample(96, 96, 2)])
    projector = top_of(torch.cat([seen[0, :, :8, :8].flatten(1), seen[1].flatten(1)], 1), 16)
    gram = model.backbone.gram_p3.clone()
    for f, e, d in zip(*maps(model.eval(), [sample(64, 64, 3), sample(64, 64, 4)]), strict=True):
        f, g = f.flatten(1), projector @ f.flatten(1)
        assert relative_error(e.flatten(1), f + g) < 1e-3
        assert relative_error(d.flatten(1), f - g) < 1e-3
        assert relative_error(d.flatten(1), f - top_of(f, 16) @ f) > 0.1
    maps(model.train().requires_grad_(False), [sample(64, 64, 5)])
    assert torch.equal(gram, model.backbone.gram_p3)


@torch.no_grad()
def test_each_roi_is_classified_with_an_x_of_its_own(variants):
    boxes = [[0.0, 0, 24, 24], [30.0, 30, 60, 60]]
    model = built(VARIANTS["per_roi"])
    (first, second), scores = codes(model, boxes)
    assert relative_error(first, second) > 0.1 and len(codes(built(), boxes)[0]) == 1
    (alone,), (its_scores,) = codes(model, boxes[1])
    assert relative_error(alone, second) < 1e-4 and relative_error(its_scores, scores[1]) < 1e-5
    assert len(codes(model, [])[1]) == 0


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("centred", {"MODEL.SVD.ENABLED": False}, "needs MODEL.SVD.ENABLED"),
        (
            "per_roi",
            {"MODEL.ROI_HEADS.IN_FEATURES": ["p3", "p4"], "MODEL.SVD.LEVELS": ["p3"]},
            "to be split",
        ),
    ],
)
def test_a_variant_refuses_a_detector_that_lacks_its_split(name, settings, message, variants):
    with pytest.raises(UserError, match=message):
        build_seeded(config("voc/cpu_svd_base", {"MODEL.DEVICE": "cpu"}, VARIANTS[name], settings))


@pytest.mark.parametrize("gain", [1.0, 0.5])
@torch.no_grad()
def test_each_ablation_changes_its_own_part_alone(gain):
    model, views = built({"MODEL.SVD.GAIN": gain}), [sample(64, 64, 1), sample(64, 64, 2)]
    model.roi_heads.dictionary.projection.bias.normal_(std=0.01)

    def parts():
        features = model.backbone(model.preprocess_image(views).tensor)
        return features["p3"], model.roi_heads.dictionary(features)

    (f, _, d), (e, half) = maps(model, views), parts()
    ablations = TOOL["Ablations"](model)
    assert relative_error(e, 2 * gain * f) > 1e-3 and relative_error(*half) > 1e-3
    expected = {
        "as trained": (e, half),
        "E = 2F": (2 * gain * f, half),
        "no dictionary": (e, 0 * half),
        "mean X": (e, half.mean(0).expand_as(half)),
    }
    assert ablations.modes == list(expected)
    for mode in expected:
        ablations.mode = mode
        torch.testing.assert_close(parts(), expected[mode])
    shares = 1 - d.square().sum((1, 2, 3)) / f.square().sum((1, 2, 3))
    assert ablations.shares["p3"] == pytest.approx(shares.tolist(), abs=1e-4)


def test_only_the_parts_that_a_model_has_are_removed():
    split_alone = built({"MODEL.SVD.DICTIONARY": False})
    assert TOOL["Ablations"](split_alone).modes == ["as trained", "E = 2F"]
    with pytest.raises(UserError, match="ENABLED True"):
        TOOL["Ablations"](built({"MODEL.SVD.ENABLED": False}))


def test_the_tool_prints_every_change(base_run, capsys):
    command = [str(base_run / "model_final.pth"), "--device", "cpu", "--images", "4"]
    assert TOOL["main"](command) == 0
    printed = capsys.readouterr().out
    assert "scenes_test_base, 4 images" in printed and re.search(r"of F: p3 \d+\.\d%", printed)
    for mode in ("E = 2F", "no dictionary", "mean X"):
        assert re.search(rf"^{mode} +[\d.]+ \([+-]", printed, re.MULTILINE)
    assert TOOL["main"]([*command, "--dataset", "scenes_train_base"]) == 1


@pytest.mark.parametrize(
    ("name", "bases", "tuned", "trained", "tested"),
    [("method_study", 16, 16, "trainval", "test"), ("method_variants", 6, 7, "train", "val")],
)
def test_the_sweeps_plan_each_run_once_on_their_own_images(
    name, bases, tuned, trained, tested, variants
):
    sweep = read_sweep(SWEEPS / f"{name}.yaml")
    assert len(sweep.seeds) == 3
    sweep.seeds = [0]  # to save time
    steps = plan(cases_of(sweep, {}))
    assert Counter(step.stage for step in steps) == {"base": bases, "finetune": tuned}
    for step in steps:
        assert all(x.startswith(f"voc_2007_{trained}_") for x in step.cfg.DATASETS.TRAIN)
        assert list(step.cfg.DATASETS.TEST) == [f"voc_2007_{tested}_all1"] * bool(step.cases)


@pytest.mark.parametrize("apart", [True, False])
def test_the_cosine_normalises_the_halves_apart_or_as_one(apart):
    settings = {"MODEL.CLASSIFIER.TYPE": "cosine", "MODEL.CLASSIFIER.HALVES_APART": apart}
    predictor = built(settings).roi_heads.box_predictor
    rows = F.normalize(predictor.cls_score.weight)
    long, short = (x * torch.randn(3, rows.shape[1] // 2) for x in (2.0, 0.05))
    halves = torch.cat([F.normalize(x) if apart else x for x in (long, short)], 1)
    expected = 20 * (halves if apart else F.normalize(halves)) @ rows.T
    torch.testing.assert_close(predictor.classify(long, short), expected, atol=1e-3, rtol=0)


def test_weights_are_not_scored_under_the_other_cosine(quick, tmp_path):
    brief = quick | {"SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path}
    brief["MODEL.CLASSIFIER.TYPE"] = "cosine"
    train(config("scenes/tiny_svd_base", brief, {"MODEL.CLASSIFIER.HALVES_APART": False}))
    with pytest.raises(UserError, match="HALVES_APART False"):
        evaluate(
            config("scenes/tiny_svd_base", brief, {"MODEL.WEIGHTS": tmp_path / "model_final.pth"})
        )


def test_a_variants_weights_are_not_scored_as_the_plain_method(variants, quick, tmp_path):
    brief = quick | {"SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path}
    train(config("scenes/tiny_svd_base", brief, VARIANTS["centred"], {"DATASETS.TEST": []}))
    with pytest.raises(UserError, match="META_ARCHITECTURE CentredSplitRCNN"):
        evaluate(
            config("scenes/tiny_svd_base", brief, {"MODEL.WEIGHTS": tmp_path / "model_final.pth"})
        )

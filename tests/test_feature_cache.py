import pytest
import torch
from helpers import DEVICES, SHRINK, changed_keys, config, final_weights, sample

from svdfsod.engine import train
from svdfsod.modeling import build_detector
from svdfsod.modeling.feature_cache import CachedTrunk


def frozen(settings=None, recipe="voc/tfa_fc_svd_finetune"):
    model = build_detector(config(recipe, SHRINK, settings or {}))
    return model, model.backbone.bottom_up


def batch(model, *inputs):
    return model.preprocess_image(list(inputs)).tensor


@pytest.mark.parametrize("device", DEVICES)
def test_a_view_has_the_features_of_the_image_alone_and_is_computed_once(device):
    model, cache = frozen({"MODEL.DEVICE": device})
    small, large = sample(50, 70), sample(128, 100, seed=1)
    alone = cache.wrapped(batch(model, small))["res3"]
    for other in (large, sample(64, 160, seed=2)):
        features = cache(batch(model, small, other))["res3"]
        assert torch.equal(features[:1, :, :8, :12], alone)
        assert not features[0, :, 8:].any()
    assert (cache.hits, cache.misses) == (1, 3)


def test_the_bound_holds():
    model, cache = frozen({"FEWSHOT.CACHE_GB": 50_000 / 2**30})
    for seed in range(10):
        cache(batch(model, sample(64, 64, seed)))
    held = sum(x.nbytes for view in cache.views.values() for x in view.values())
    assert 0 < held == cache.bytes <= 50_000 and len(cache.views) < 10


CHANGES = {
    "load": lambda trunk: trunk.load_state_dict(
        {k: v * 0.9 for k, v in trunk.state_dict().items()}
    ),
    "in place": lambda trunk: trunk.stem.conv1.weight.neg_(),
    "through data": lambda trunk: trunk.stem.conv1.weight.data.mul_(2),
    "buffer": lambda trunk: trunk.res2[0].conv1.norm.running_mean.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_never_served_old_features(change):
    model, cache = frozen()
    images = batch(model, sample(64, 64))
    old = cache(images)["res5"]
    CHANGES[change](cache)
    new = cache(images)["res5"]
    assert torch.equal(new, cache.wrapped(images)["res5"]) and not torch.equal(new, old)


def test_one_pixel_autocast_or_a_caller_writing_in_place_do_not_fool_it():
    model, cache = frozen()
    images = batch(model, sample(64, 64))
    cache(images)["res2"].zero_()
    assert torch.equal(cache(images)["res2"], cache.wrapped(images)["res2"])
    images[0, 0, 5, 5] += 1
    assert torch.equal(cache(images)["res2"], cache.wrapped(images)["res2"])
    with torch.autocast("cpu", torch.bfloat16):
        assert cache(images)["res2"].dtype == torch.bfloat16


def test_a_thawed_trunk_learns_again():
    model, cache = frozen()
    images = batch(model, sample(64, 64))
    cache(images)
    assert cache.requires_grad_()(images)["res5"].requires_grad


def test_only_a_frozen_trunk_with_views_that_repeat_is_cached():
    assert not isinstance(frozen(recipe="voc/tfa_fc_svd_base")[1], CachedTrunk)
    assert frozen(recipe="voc/fsce_finetune")[1].max_bytes == 0  # it crops at random
    c4 = build_detector(config("voc/defrcn_svd_base", SHRINK, {"MODEL.BACKBONE.FREEZE_AT": 4}))
    assert c4.backbone(torch.randn(2, 3, 50, 70))["res4"].shape[2:] == (4, 5)
    assert c4.backbone.wrapped.misses == 2


def test_a_run_gives_the_same_weights_whatever_the_cache_holds(quick, base_run, tmp_path):
    settings = {"MODEL.WEIGHTS": base_run / "model_final.pth", "FEWSHOT.SHOTS": 1}
    settings |= {"SOLVER.MAX_ITER": 20, "DATASETS.TEST": ()}
    for size in (0.0, 0.0002, 1.0):
        where = {"FEWSHOT.CACHE_GB": size, "OUTPUT_DIR": tmp_path / str(size)}
        train(config("scenes/tiny_svd_finetune", quick, settings, where))
        assert not changed_keys(
            final_weights(tmp_path / "0.0"), final_weights(tmp_path / str(size))
        )

"""The token detector in runs, with a tiny random encoder."""

import shutil
from pathlib import Path

import pytest
import torch
from detectron2.modeling import build_model
from export_files import coco, picture, put
from helpers import DEVICES, changed_keys, config, final_weights, sample, scores_of
from token_helpers import write_encoder

import svdfsod
from svdfsod.common.errors import UserError
from svdfsod.engine import evaluate, train
from svdfsod.engine.plan import dry_run
from svdfsod.engine.trainer import Trainer
from svdfsod.layers.route import forced_gpu_route
from svdfsod.modeling.tokens.token_encoder import TokenEncoder
from svdfsod.weights.checkpoints import read_checkpoint

BASE = {"DATASETS.TRAIN": ("scenes_train_base",), "DATASETS.TEST": ()}
SHOTS = {
    "DATASETS.TRAIN": ("scenes_train_all_{shots}shot_uniform{seed}",),
    "DATASETS.TEST": ("scenes_test_all",),
    "FEWSHOT.SHOTS": 2,
}


@pytest.fixture(scope="module")
def tiny(quick, tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    shutil.copytree(Path(quick["FEWSHOT.DATA_ROOT"], "scenes"), root / "scenes")
    for name, count in (("train", 50), ("test", 6)):
        listed = root / f"scenes/ImageSets/Main/{name}.txt"
        listed.write_text("\n".join(listed.read_text().split()[:count]))
    return write_encoder(tmp_path_factory.mktemp("encoder")) | {
        "FEWSHOT.DATA_ROOT": str(root),
        "MODEL.DEVICE": "cpu",
        "MODEL.TOKENS.COUNT": 64,
        "SOLVER.IMS_PER_BATCH": 2,
    }


def base_config(tiny, folder, *settings):
    length = {"SOLVER.MAX_ITER": 4, "SOLVER.BASE_LR": 0.004, "OUTPUT_DIR": folder}
    return config("voc/dinov2_base", tiny, BASE, length, *settings)


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    train(base_config(tiny, folder := tmp_path_factory.mktemp("base")))
    return folder


def shots_config(tiny, base, folder, *settings):
    places = {"MODEL.WEIGHTS": base / "model_final.pth", "OUTPUT_DIR": folder}
    return config("voc/dinov2_finetune", tiny, SHOTS, places, *settings)


def test_shots_give_prototypes_and_change_nothing_else(tiny, base, tmp_path):
    scores = scores_of(train(shots_config(tiny, base, tmp_path)))
    assert scores["protocol"]["encoder"] and not scores["protocol"]["unlabelled"]
    assert scores["protocol"]["shot_origin"] == "uniform" and "nR100" in scores["means"]
    before, after = final_weights(base), final_weights(tmp_path)
    old = len(before["head.classes.counts"])
    assert not changed_keys(
        before, {k: x[:old] if ".classes." in k else x for k, x in after.items()}
    )
    assert set(after["head.classes.counts"][old:].tolist()) == {2}
    assert not after["head.classes.is_taught"][old:].any()
    again = evaluate(shots_config(tiny, tmp_path, tmp_path / "again"))
    assert scores_of(again)["per_class"] == scores["per_class"]


def test_an_interrupted_run_ends_with_the_same_weights(tiny, base, tmp_path, monkeypatch):
    cfg, step = base_config(tiny, tmp_path, {"SOLVER.CHECKPOINT_PERIOD": 2}), Trainer.run_step

    def stop_at_three(self):
        if self.iter == 3:
            raise KeyboardInterrupt
        step(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_step", stop_at_three)
        train(cfg)
    train(cfg, resume=True)
    assert not changed_keys(final_weights(base), final_weights(tmp_path))


def test_runs_that_share_a_cache_encode_the_test_set_once(tiny, base, tmp_path, monkeypatch):
    shared, encoded, encode = {"FEWSHOT.CACHE_DIR": tmp_path / "cache"}, [], TokenEncoder.encode
    train(shots_config(tiny, base, tmp_path / "first", shared))
    alone = train(shots_config(tiny, base, tmp_path / "alone", {"FEWSHOT.SEED": 1}))
    monkeypatch.setattr(TokenEncoder, "encode", lambda s, x: encoded.append(1) or encode(s, x))
    weights = {"MODEL.WEIGHTS": tmp_path / "alone/model_final.pth", "FEWSHOT.SEED": 1}
    cached = evaluate(shots_config(tiny, base, tmp_path / "second", shared, weights))
    assert not encoded
    assert scores_of(cached)["per_class"] == scores_of(alone)["per_class"]


def test_unlabelled_images_move_only_novel_prototypes_and_mark_the_result(tiny, base, tmp_path):
    photos, pool = Path(tiny["FEWSHOT.DATA_ROOT"], "scenes/JPEGImages"), tmp_path / "pool"
    tested = (photos.parent / "ImageSets/Main/test.txt").read_text().split()[0]
    for number in range(3):
        put(pool / f"{number}.png")
    shutil.copy(next(photos.glob(f"{tested}.*")), pool)
    cfg = shots_config(tiny, base, tmp_path / "run", {"MODEL.TOKENS.UNLABELLED": pool})
    assert scores_of(train(cfg))["protocol"]["unlabelled"]
    checkpoint = read_checkpoint(tmp_path / "run/model_final.pth")
    (entry,) = [x for x in checkpoint["seen"] if x["dataset"] == "unlabelled images"]
    assert len(entry["images"]) == 3  # not the test image
    old, counts = (
        final_weights(base)["head.classes.counts"],
        checkpoint["model"]["head.classes.counts"],
    )
    assert counts[: len(old)].equal(old) and (counts[len(old) :] > 2).any()
    put(pool / "more.png")
    with pytest.raises(UserError, match="the unlabelled images have changed"):
        train(cfg, resume=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dictionary", [False, True])
def test_the_method_can_be_switched_on(tiny, base, tmp_path, dictionary, device):
    method = {"MODEL.SVD.ENABLED": True, "MODEL.SVD.DICTIONARY": dictionary, "MODEL.DEVICE": device}
    cfg = shots_config(
        tiny, base, tmp_path, method, {"SOLVER.MAX_ITER": 3, "SOLVER.WARMUP_ITERS": 0}
    )
    train(cfg)
    weights, log = final_weights(tmp_path), (tmp_path / "metrics.json").read_text()
    assert ("loss_kl" in log) == ("loss_kl" in dry_run(cfg)) == dictionary
    assert not dictionary or weights["method.class_rows"].any()
    assert len(svdfsod.Predictor(tmp_path / "model_final.pth", device)(picture(0)))


def test_a_dry_run_lists_the_losses_that_a_step_has(tiny, tmp_path):
    cfg = base_config(tiny, tmp_path, {"SOLVER.MAX_ITER": 1})
    train(cfg)
    (line,) = [x for x in dry_run(cfg).splitlines() if x.startswith("Losses")]
    log = (tmp_path / "metrics.json").read_text()
    assert line.count("loss_") == log.count('"loss_')
    assert all(f'"{name}"' in log for name in line.split(None, 1)[1].split(", "))


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_of_tiled_images_gives_each_ones_own_detections(base, device, monkeypatch):
    monkeypatch.setattr("svdfsod.modeling.tokens.detector.fast_type", lambda _: torch.float32)
    monkeypatch.setattr("svdfsod.modeling.tokens.token_encoder.fast_type", lambda _: torch.float32)
    predictor = svdfsod.Predictor(base / "model_final.pth", device)
    predictor.model.settings.merge_from_list(["COUNT", 1600, "TILE", 24])
    photos = [picture(0, (300, 200)), picture(1, (300, 200)), picture(2, (2000, 25))]
    alone = [predictor(x) for x in photos]
    predictor.batch_size = 3
    with forced_gpu_route():
        together = predictor(photos)
    for photo, one, other in zip(photos, alone, together, strict=True):
        torch.testing.assert_close(one.scores[:5], other.scores[:5], atol=2e-3, rtol=0)
        boxes = one.pred_boxes.tensor
        assert boxes.min() >= 0 and (boxes[:, 2:] <= torch.tensor(photo.size)).all()


def test_detectron2s_build_model_gives_it_too(tiny, tmp_path):
    model = build_model(base_config(tiny, tmp_path, {"MODEL.SVD.ENABLED": True}))
    with torch.no_grad():
        (output,) = model.eval()([sample(90, 130)])
    assert model.method is not None and output["instances"].image_size == (90, 130)


def test_adding_a_class_keeps_the_old_ones_and_so_does_fine_tuning_then(base, tmp_path):
    names = [put(tmp_path / f"export/{i}.png").name for i in range(3)]
    put(tmp_path / "export/labels.json", coco(names))
    recipe = svdfsod.add_classes(base / "model_final.pth", tmp_path / "export", tmp_path / "a.pth")
    svdfsod.add_classes(tmp_path / "a.pth", tmp_path / "export", tmp_path / "b.pth")
    first, second = (read_checkpoint(tmp_path / x) for x in ("a.pth", "b.pth"))
    assert first["classes"][-1] == "bolt" and first["model"]["head.classes.counts"][-1] == 3
    assert not changed_keys(first["model"], second["model"])

    short = ["SOLVER.MAX_ITER", 2, "MODEL.TOKENS.VIEW_BUDGET", 200, "OUTPUT_DIR", tmp_path / "run"]
    train(svdfsod.load_config(recipe, [*short, "MODEL.DEVICE", "cpu"]))
    tuned = final_weights(tmp_path / "run")
    assert tuned["head.classes.is_taught"].all() and tuned["head.classes.weight"][-1].any()
    old_rows = {key: x[:-1] if ".classes." in key else x for key, x in tuned.items()}
    assert not changed_keys(final_weights(base), old_rows)


def test_a_class_that_is_added_in_another_case_stays_one_class(base, tmp_path):
    start = base / "model_final.pth"
    for number, name in enumerate(["bolt", "Bolt"]):
        export = tmp_path / f"export{number}"
        labels = coco([put(export / f"{number}.png", picture(number)).name])
        labels["categories"][0]["name"] = name
        put(export / "labels.json", labels)
        recipe = svdfsod.add_classes(start, export, start := tmp_path / f"{number}.pth")
    added = read_checkpoint(start)
    assert added["classes"] == [*read_checkpoint(base / "model_final.pth")["classes"], "bolt"]
    assert added["model"]["head.classes.counts"][-1] == 2

    labels["images"][0]["file_name"] = put(tmp_path / "test/7.png", picture(7)).name
    settings = ["OWN_DATA.TEST", put(tmp_path / "test/labels.json", labels), "MODEL.DEVICE", "cpu"]
    settings += ["DATASETS.TEST", ["own_test_all"], "SOLVER.MAX_ITER", 0]
    for run in (evaluate, train):
        cfg = svdfsod.load_config(recipe, [*settings, "OUTPUT_DIR", tmp_path / run.__name__])
        assert list(run(cfg)["tests"]["own_test_all"]["per_class"]) == ["bolt"]


def test_another_encoder_under_the_same_name_is_refused(tiny, base, tmp_path):
    other = write_encoder(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="trained on another encoder"):
        train(shots_config(tiny, base, tmp_path / "run", other))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("MODEL.TOKENS.TILE", 5, "TILE must be"),
        ("MODEL.TOKENS.MOSAICS", 1.5, "MOSAICS must be"),
        ("MODEL.MASK_ON", True, "does not support MODEL.MASK_ON"),
        ("MODEL.CALIBRATION.ENABLED", True, "ignores MODEL.CALIBRATION"),
        ("MODEL.TOKENS.UNLABELLED", "photos", "for FEWSHOT.STAGE finetune"),
    ],
)
def test_settings_that_it_would_ignore_are_refused(tiny, tmp_path, key, value, message):
    with pytest.raises(UserError, match=message):
        base_config(tiny, tmp_path, {key: value})

"""Checkpoints that earlier commits wrote: see stored/write_checkpoints.py."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT, changed_keys, final_weights, pairs

from svdfsod import Predictor, add_classes, load_config
from svdfsod.common.errors import UserError
from svdfsod.engine import evaluate, train
from svdfsod.weights.checkpoints import read_checkpoint


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpacked(kind, version=1):
        with tarfile.open(ROOT / f"tests/stored/v{version}/checkpoints_{kind}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)

    return unpacked


def saved_config(run, settings=None):
    return load_config(f"{run}/overrides.yaml", pairs({"MODEL.DEVICE": "cpu"} | (settings or {})))


def figures(result):
    return {name: scores["per_class"] for name, scores in result["tests"].items()}


@pytest.mark.parametrize(
    ("version", "kind"),
    [(1, x) for x in ("stock", "fsce", "mpsr", "defrcn", "cascade")] + [(2, "fsce"), (2, "tokens")],
)
def test_they_give_the_same_detections(version, kind, unpack, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", bool, raising=False)
    unpack(kind, version)
    stored = json.loads(Path("detections.json").read_text())
    for path, expected in stored["found"].items():
        assert read_checkpoint(path)["version"] == version and len(expected) == 8
        found, expected = Predictor(path, "cpu")(stored["image"]), torch.tensor(expected)
        assert found.pred_classes.tolist() == expected[:, 0].tolist()
        torch.testing.assert_close(found.scores, expected[:, 1], atol=1e-5, rtol=0)
        torch.testing.assert_close(found.pred_boxes.tensor, expected[:, 2:], atol=1e-2, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("run", ["base", "finetune"])
def test_a_finished_run_scores_as_it_did(run, version, unpack):
    unpack("fsce", version)
    before, weights = json.loads(Path(run, "results.json").read_text()), final_weights(run)
    assert figures(evaluate(saved_config(run), resume=True)) == figures(
        train(saved_config(run), resume=True)
    )
    after = figures(json.loads(Path(run, "results.json").read_text()))
    for name, classes in figures(before).items():
        for label, values in classes.items():
            assert after[name][label] == pytest.approx(values)
    assert not changed_keys(weights, final_weights(run))


@pytest.mark.parametrize("version", [1, 2])
def test_an_interrupted_run_goes_on(version, unpack):
    unpack("fsce", version)
    whole = final_weights("base")
    for name in ("model_final.pth", "results.json"):
        Path("base", name).unlink()
    train(saved_config("base"), resume=True)
    assert "Resuming after step 3" in Path("base/log.txt").read_text()
    # The last step draws its anchors and RoIs anew, so it lands near the old one and not on it.
    torch.testing.assert_close(final_weights("base"), whole, atol=0.02, rtol=0)


def test_the_images_that_an_old_base_run_held_out_stay_held_out(unpack):
    unpack("fsce")
    before = json.loads(Path("base/results.json").read_text())["tests"]["own_test_base"]
    shutil.move("export", "moved")
    where = {"OWN_DATA.TRAIN": "moved/labels.json", "OUTPUT_DIR": "again"}
    result = train(saved_config("finetune", where))
    old, new = read_checkpoint("again/model_final.pth")["seen"]
    assert len(old["images"]) == 16 and torch.equal(old["held_out"], new["held_out"])
    assert result["tests"]["own_test_all"]["images"] == before["images"] == 4
    fewer = {"MODEL.WEIGHTS": "finetune/model_final.pth", "OUTPUT_DIR": "leak"}
    fewer["DATASETS.TRAIN"] = ["own_train_all_1shot_draw0"]
    with pytest.raises(UserError, match="other objects of this run's novel classes blue"):
        train(saved_config("finetune", where | fewer))


def test_an_added_model_keeps_its_classes_and_counts_no_object_twice(unpack):
    unpack("fsce")
    add_classes("more.pth", "export/labels.json", "again.pth", device="cpu")
    before, after = read_checkpoint("more.pth"), read_checkpoint("again.pth")
    assert torch.equal(before["prototypes"]["counts"], after["prototypes"]["counts"])

    labels = json.loads(Path("export/labels.json").read_text())
    labels["annotations"] = [x for x in labels["annotations"] if x["category_id"] == 2]
    Path("export/blue.json").write_text(json.dumps(labels))
    here = {"MODEL.WEIGHTS": "more.pth", "OWN_DATA.TRAIN": "export/blue.json"}
    short = {"SOLVER.MAX_ITER": 2, "MODEL.DEVICE": "cpu", "OUTPUT_DIR": "tuned"}
    train(load_config("more.yaml", pairs(here | short)))
    assert Predictor("tuned/model_final.pth", "cpu").classes == ["green", "red", "blue"]

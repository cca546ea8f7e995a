"""``svdfsod learn``, with the real encoder and the shipped starter weights."""

import json
import sys

import numpy as np
import pytest
import torch
from export_files import picture, put
from helpers import config, run
from PIL import ImageDraw

import svdfsod
from svdfsod.cli import main
from svdfsod.common.errors import UserError
from svdfsod.data import describe
from svdfsod.weights.files import STARTER, STARTER_FILE, read_weights
from svdfsod.weights.leaks import check_novel_objects
from svdfsod.workflows import learning
from svdfsod.workflows.learning import advice_on

SHORT = ["SOLVER.MAX_ITER", 30, "MODEL.TOKENS.VIEW_BUDGET", 4000]


@pytest.fixture(scope="module")
def dinov2():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("timm/vit_small_patch14_dinov2.lvd142m", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


def shapes(folder, seeds, classes, labelled=9):
    """Images of nine shapes each, of which only the first few may be labelled."""
    images, objects = [], []
    for seed in seeds:
        rng, photo = np.random.default_rng(seed), picture(seed, (256, 256))
        draw = ImageDraw.Draw(photo)
        for number, cell in enumerate(rng.permutation(9)):
            x, y = (np.array(divmod(cell, 3)) * 84 + rng.integers(4, 28, 2)).tolist()
            side, label = int(rng.integers(40, 54)), number % len(classes)
            paint = draw.ellipse if classes[label] == "coin" else draw.rectangle
            paint(
                [x, y, x + side, y + side],
                "gold" if classes[label] == "coin" else "white",
                "black",
                3,
            )
            entry = {"image_id": seed, "category_id": label, "bbox": [x, y, side + 1, side + 1]}
            objects += [entry] * (number < labelled)
        images.append({"id": seed, "file_name": put(folder / f"{seed}.png", photo).name})
    names = [{"id": i, "name": name} for i, name in enumerate(classes)]
    put(folder / "labels.json", {"images": images, "annotations": objects, "categories": names})
    return folder


def test_one_partly_labelled_image_gives_a_detector_that_takes_a_new_class(dinov2, tmp_path):
    export = shapes(tmp_path / "export", [1], ["coin"], labelled=3)
    test = shapes(tmp_path / "test", [2, 3], ["coin"])
    learned = svdfsod.learn(export, tmp_path / "out", test=test, device="cpu", overrides=SHORT)
    assert learned.scores["means"]["AP50"] > 90 and not learned.advice
    assert json.loads((tmp_path / "out/results.json").read_text())["tests"]
    assert len(learned.pictures) == 2 and all(path.exists() for path in learned.pictures)

    more = shapes(tmp_path / "more", [4], ["tile"], labelled=3)
    svdfsod.add_classes(learned.checkpoint, more, tmp_path / "more.pth", device="cpu")
    mixed = shapes(tmp_path / "mixed", [5], ["coin", "tile"])
    found = svdfsod.Predictor(tmp_path / "more.pth", "cpu")(mixed / "5.png")
    truth = json.loads((mixed / "labels.json").read_text())["annotations"]
    for label in (0, 1):
        wanted = np.array([x["bbox"][:2] for x in truth if x["category_id"] == label])
        best = found[found.pred_classes == label].pred_boxes.tensor[: len(wanted), :2].numpy()
        assert (abs(best[:, None] - wanted).max(2).min(0) < 12).all()


def test_with_no_test_set_every_image_trains_and_a_second_call_changes_nothing(
    dinov2, tmp_path, capsys
):
    export, output = shapes(tmp_path / "export", [1, 2, 3, 4, 5], ["coin"], 1), tmp_path / "out"
    command = ["learn", str(export), "--output", str(output), "--device", "cpu"]
    command += ["--set", "SOLVER.MAX_ITER", "1", "--set", "MODEL.TOKENS.VIEW_BUDGET", "1"]
    command += ["--set", "MODEL.TOKENS.COUNT", "100"]
    assert main(command) == 0
    said = capsys.readouterr()
    assert "no test set" in said.out and "coin 5" in said.err and " left" in said.err
    assert not (output / "results.json").exists()
    weights = (output / "model_final.pth").read_bytes()
    assert main(command) == 0
    assert main([*command[:1], str(shapes(tmp_path / "other", [6], ["coin"])), *command[2:]]) == 1
    assert (output / "model_final.pth").read_bytes() == weights


@pytest.mark.parametrize(
    ("images", "count", "kind", "steps", "views"),
    [
        (4, 400, torch.bfloat16, 1, 1),
        (4, 400, torch.float32, 1 / 2, 1 / 2),
        (4, 784, torch.bfloat16, 400 / 784, 1),
        (2, 400, torch.bfloat16, (18 / 30) ** 0.5, (18 / 30) ** 0.5),
    ],
)
def test_the_length_follows_the_objects_the_windows_and_the_cpu(
    images, count, kind, steps, views, tmp_path, monkeypatch
):
    monkeypatch.setattr(learning, "fast_type", lambda device: kind)
    monkeypatch.setattr(learning, "train", lambda cfg, resume: None)
    monkeypatch.setattr(learning, "_finish", lambda cfg, result: cfg)
    export, settings = shapes(tmp_path, range(images), ["coin"]), ["MODEL.TOKENS.COUNT", count]
    cfg = svdfsod.learn(export, tmp_path / "out", device="cpu", overrides=settings)
    usual = config("own/learn_finetune", {"OWN_DATA.TRAIN": export})
    assert pytest.approx(steps * usual.SOLVER.MAX_ITER, abs=1) == cfg.SOLVER.MAX_ITER
    budget = usual.MODEL.TOKENS.VIEW_BUDGET
    assert pytest.approx(views * budget, abs=1) == cfg.MODEL.TOKENS.VIEW_BUDGET


def test_bad_input_is_refused_before_anything_is_written(tmp_path):
    export = shapes(tmp_path / "export", [1], ["coin"])
    with pytest.raises(UserError, match="no folder"):
        svdfsod.learn(export, tmp_path / "out", unlabelled=tmp_path / "missing")
    with pytest.raises(UserError, match=r"has no labelled objects.*test 1"):
        svdfsod.learn(export, tmp_path / "out", test=shapes(tmp_path / "copy", [1], ["coin"]))
    assert not (tmp_path / "out").exists()


def test_the_starter_is_small_has_no_classes_and_names_no_folder():
    checkpoint = read_weights(STARTER).checkpoint
    assert STARTER_FILE.stat().st_size < 5e6 and checkpoint["classes"] == []
    texts = [*checkpoint["config"].values(), *checkpoint["training"]["settings"].values()]
    assert not [x for x in texts if isinstance(x, str) and x.startswith("/")]


@pytest.mark.parametrize("split", [1, 2, 3])
@pytest.mark.parametrize("stage", ["base", "finetune"])
def test_a_voc_run_refuses_the_starter(stage, split):
    cfg = config(f"voc/dinov2_{stage}", {"MODEL.WEIGHTS": STARTER, "FEWSHOT.SPLIT": split})
    with pytest.raises(UserError, match="other objects of this run's novel classes"):
        check_novel_objects(
            cfg, read_weights(STARTER).checkpoint["seen"], [describe(cfg.DATASETS.TRAIN[0])]
        )


@pytest.mark.parametrize(
    ("recall", "ap50", "is_said"),
    [(55, 45, True), (90, 40, False), (96, 95, False), (70, 99, False)],
)
def test_it_says_when_recall_is_the_limit(recall, ap50, is_said):
    scores = {"means": {"R300": recall, "AP50": ap50}, "protocol": {"max_detections": 300}}
    assert ("Recall is the limit" in advice_on(scores)) == is_said


def test_learn_and_predict_run_from_the_wheel(dinov2, wheel):
    folder, env = wheel
    shapes(folder / "my export", [1], ["coin"])
    shapes(folder / "photos", [2], ["coin"])
    short = ["--set", "SOLVER.MAX_ITER", "10", "--set", "MODEL.TOKENS.VIEW_BUDGET", "2000"]
    for command in (
        ["learn", "my export", "--output", "learned", *short],
        ["predict", "learned/model_final.pth", "photos/2.png", "--output", "found"],
    ):
        done = run([sys.executable, "-m", "svdfsod", *command], cwd=folder, env=env)
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert 7 <= len(json.loads((folder / "found/detections.json").read_text())["annotations"]) <= 11

"""`svdfsod export`, on detectors with a tiny random encoder."""

import json
import sys
from copy import deepcopy
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import config
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from safetensors.torch import save_file

from svdfsod import export_onnx
from svdfsod.cli import main
from svdfsod.common.errors import UserError
from svdfsod.config.settings import flatten
from svdfsod.engine.preparing import for_classes
from svdfsod.layers.tokens.tiles import OVERLAP, tiles
from svdfsod.modeling.tokens.detector import TokenDetector
from svdfsod.weights.checkpoints import write_checkpoint
from svdfsod.workflows.export import graph
from svdfsod.workflows.export.checking import agreement, check
from svdfsod.workflows.export.running import OnnxDetector
from svdfsod.workflows.export.samples import generated_images
from svdfsod.workflows.export.source import exportable

CLASSES = ["bolt", "螺栓", "nut", "washer", "no example"]
PICTURE = next(iter(generated_images().values()))


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Writes a checkpoint, whose first classes are taught and whose last one has no example."""
    torch.manual_seed(0)
    folder, name = tmp_path_factory.mktemp("encoder"), "vit_small_patch14_dinov2"
    arguments = {"embed_dim": 24, "depth": 2, "num_heads": 1}
    encoder = timm.create_model(name, **arguments)
    save_file(encoder.state_dict(), folder / "model.safetensors")
    about = {"architecture": name, "model_args": arguments, "num_classes": 0}
    about["pretrained_cfg"] = encoder.pretrained_cfg
    (folder / "config.json").write_text(json.dumps(about))

    def make(count=120, taught=2, known=4, **settings):
        torch.manual_seed(0)
        tokens = {"MODEL.TOKENS.ENCODER": f"local-dir:{folder}", "MODEL.TOKENS.COUNT": 0}
        tokens |= {"MODEL.TOKENS.TILE": 30, "MODEL.DEVICE": "cpu"}
        cfg = for_classes(config("voc/dinov2_base", tokens), len(CLASSES))
        model = TokenDetector(cfg)
        model.count.fill_(count)
        model.head.classes.add(torch.randn(known, 24), torch.arange(known))
        model.head.classes.start_teaching(torch.arange(taught))
        path = tmp_path_factory.mktemp("detector") / "model.pth"
        fields = {"config": flatten(cfg) | settings, "model": model.state_dict()}
        write_checkpoint(
            path, fields | {"classes": CLASSES, "novel_classes": [], "min_score": 0.25}
        )
        return path

    return make


@pytest.fixture(scope="module")
def exported(make, tmp_path_factory):
    checkpoint, folder = make(), tmp_path_factory.mktemp("exported")
    PICTURE.resize((90, 70)).save(folder / "photo.png")
    path = folder / "new" / "model.onnx"
    assert main(["export", str(checkpoint), "--output", str(path), "--check-on", str(folder)]) == 0
    return exportable(checkpoint), path, OnnxDetector(str(path))


def both(predictor, file, width, height):
    image = np.array(PICTURE.resize((width, height)))
    (expected,) = predictor.model.inference([{"image": torch.from_numpy(image).permute(2, 0, 1)}])
    return file(image), expected["instances"]


def assert_same(found, expected):
    assert len(expected) > 0
    assert np.mean(agreement(found, expected)) >= 0.9


def test_the_file_stands_alone_and_names_its_classes(exported):
    _, path, _ = exported
    assert list(path.parent.iterdir()) == [path]
    assert [x.domain for x in onnx.load(path).opset_import] == [""]
    session = onnxruntime.InferenceSession(path.read_bytes())
    assert [(x.name, x.type, x.shape) for x in session.get_inputs()] == [
        ("image", "tensor(uint8)", ["height", "width", 3])
    ]
    assert [(x.name, x.type) for x in session.get_outputs()] == [
        ("boxes", "tensor(float)"),
        ("scores", "tensor(float)"),
        ("classes", "tensor(int64)"),
    ]
    about = session.get_modelmeta().custom_metadata_map
    assert (json.loads(about["classes"]), float(about["min_score"])) == (CLASSES, 0.25)


@pytest.mark.parametrize(
    "size", [(320, 200), (154, 154), (154, 150), (33, 47), (8192, 8), (8, 8192), (900, 1), (2, 3)]
)
def test_any_size_gives_the_models_detections(exported, size):
    predictor, _, file = exported
    found, expected = both(predictor, file, *size)
    assert_same(found, expected)
    assert found.scores.tolist() == sorted(found.scores.tolist(), reverse=True)
    assert 4 not in found.pred_classes


def test_one_pixel_is_an_image(exported):
    predictor, _, file = exported
    assert_same(*both(predictor, file, 1, 1))


def test_a_large_grid_has_tiles_both_ways_and_an_overview(make):
    predictor = exportable(make(count=1600, taught=4))
    file = OnnxDetector(graph.detector_graph(predictor.model).SerializeToString())
    passes = predictor.model.passes(400, 420)
    assert [grid for grid, _ in passes] == [(39, 41)] * 4 + [(28, 30)]
    assert_same(*both(predictor, file, 420, 400))


@given(st.integers(1, 300), st.integers(1, 300), st.integers(2 * OVERLAP, 96))
def test_tiles_cover_the_grid_and_overlap(rows, columns, most):
    table = tiles(torch.tensor([rows, columns]), most)
    for axis, length in enumerate((rows, columns)):
        starts, (side,) = table[:, axis].unique().tolist(), table[:, 2 + axis].unique().tolist()
        assert (starts[0], starts[-1] + side) == (0, length) and side <= most
        assert all(a + side - b >= OVERLAP for a, b in pairwise(starts))
    assert len(table.unique(dim=0)) == len(table[:, 0].unique()) * len(table[:, 1].unique())


def test_no_detections_are_empty_arrays_and_the_check_looks_below_the_threshold(make, tmp_path):
    checkpoint = make(taught=0, **{"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.999})
    path = export_onnx(checkpoint, tmp_path / "model.onnx")
    outputs = OnnxDetector(str(path)).session.run(None, {"image": np.array(PICTURE)})
    assert [x.shape for x in outputs] == [(0, 4), (0,), (0,)]
    wrong = corrupted(onnx.load(path), "verifier.out.bias")
    with pytest.raises(UserError, match="with no threshold: only"):
        check(wrong, exportable(checkpoint), {"the picture": PICTURE})


def weights_of(part):
    yield from part.initializer
    for node in part.node:
        for attribute in node.attribute:
            yield from weights_of(attribute.g)


def corrupted(model, name):
    model = deepcopy(model)
    (weight,) = (x for x in weights_of(model.graph) if x.name.endswith(name))
    noise = 0.2 * np.random.default_rng(1).standard_normal(weight.dims, np.float32)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) + noise, weight.name))
    return model


@pytest.mark.parametrize("name", ["special.out.2.bias", "verifier.out.bias", "proj.weight"])
def test_a_corrupted_graph_fails_the_check_and_leaves_no_file(
    exported, make, name, tmp_path, monkeypatch
):
    wrong = corrupted(onnx.load(exported[1]), name)
    monkeypatch.setattr(graph, "detector_graph", lambda _: wrong)
    with pytest.raises(UserError, match="does not agree with the model"):
        export_onnx(make(), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"}, "only a TokenDetector"),
        ({"MODEL.META_ARCHITECTURE": "RetinaNet"}, "only a TokenDetector"),
        ({"MODEL.SVD.ENABLED": True}, "eigendecomposition"),
        ({"taught": 0, "known": 0}, "no example of any class"),
    ],
)
def test_other_detectors_are_refused(make, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export_onnx(make(**options), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


def test_bad_paths_are_refused_before_any_work(tmp_path):
    (taken := tmp_path / "taken.onnx").write_text("mine")
    with pytest.raises(UserError, match="exists already"):
        export_onnx("absent.pth", taken)
    assert taken.read_text() == "mine"
    for photos, message in ((tmp_path, "no image in"), (taken, "not an image"), ((), "not exist")):
        with pytest.raises(UserError, match=message):
            export_onnx("absent.pth", tmp_path / "model.onnx", photos)


def test_without_the_packages_the_command_says_how_to_get_them(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["export", "model.pth"]) == 1
    assert "svdfsod[onnx]" in capsys.readouterr().err

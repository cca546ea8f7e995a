"""How a recipe, a user's file and overrides become the config of a run."""

import json

import pytest
import yaml
from config_helpers import schedule
from helpers import ROOT, arguments, config, pairs
from hypothesis import given as for_all
from hypothesis import strategies as st
from PIL import Image

from svdfsod import load_config
from svdfsod.cli import main
from svdfsod.common.errors import UserError
from svdfsod.config.files import read_yaml
from svdfsod.config.settings import differences, flatten, nest
from svdfsod.config.values import typed
from svdfsod.recipes.resolving import default_config, non_defaults, upgraded

BATCH, RATE, LENGTH = "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR", "SOLVER.MAX_ITER"
BACKBONE, HEAD = "MODEL.BACKBONE.NAME", "MODEL.ROI_HEADS.NAME"


def test_a_shorter_run_scales_its_whole_schedule():
    short = config("voc/fsce_finetune", {"SOLVER.MAX_ITER": 1500})
    assert schedule(short) == "0.001: 800 1300 / 1500 / 20"
    assert short.MODEL.CONTRASTIVE.HALVE_AT == (600, 1000)
    given = config("voc/fsce_finetune", {"SOLVER.MAX_ITER": 1500, "SOLVER.STEPS": "(7,)"})
    assert schedule(given) == "0.001: 7 / 1500 / 20"


def own_file(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mine.yaml"
    path.write_text(f"_BASE_: {ROOT}/configs/voc/tfa_cos_finetune.yaml\n{text}", encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_users_file_wins_over_the_table_and_its_data_set_sets_the_cell(encoding, tmp_path):
    text = 'SOLVER: {BASE_LR: 1e-2}\r\nDATASETS:\n  TRAIN: ("voc_2007_trainval_all2_3shot_seed4",)'
    path = own_file(tmp_path, text, encoding)
    cfg = load_config(path)
    assert schedule(cfg) == "0.01: 10500 / 12000 / 0"
    assert cfg.DATASETS.TEST == ("voc_2007_test_all2",) and "split2/3shot_seed4" in cfg.OUTPUT_DIR
    with pytest.raises(UserError, match=r"FEWSHOT.SHOTS is 5, but DATASETS.TRAIN fixes it at 3"):
        load_config(path, ["FEWSHOT.SHOTS", "5"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SEED: !!python/object/apply:os.getpid []", "cannot read the config"),
        ("MODEL:\n\tWEIGHTS: x", "cannot read the config"),
        ("MODEL: {SVD: {PROPORTON: 0.5}}", "try MODEL.SVD.PROPORTION"),
        ("SOLVER: {MAX_ITER: many}", "SOLVER.MAX_ITER takes a value like"),
        ("SOLVER: {MAX_ITER: 100, STEPS: [100]}", "must rise"),
        ("SOLVER: {MAX_ITER: 100, WARMUP_ITERS: 200}", "WARMUP_ITERS 200 must be under"),
        ("SOLVER: {IMS_PER_BATCH: 5}", "multiple of IMS_PER_MICRO_BATCH"),
        ("SOLVER: {REFERENCE_WORLD_SIZE: 8}", "must be 0"),
        ("MODEL: {ROI_HEADS: {NUM_CLASSES: 19}}", "has 20 classes"),
        ("MODEL: {ROI_HEADS: {NAME: Heads}}", "'Heads' is not registered"),
        ("MODEL: {META_ARCHITECTURE: RetinaNet, DECOUPLE: {ENABLED: true}}", "FewShotRCNN"),
        ("DATASETS: {TRAIN: [voc_2007_trainval_base1]}", "only one of them has bird"),
        ("DATASETS: {TEST: [voc_2007_test_novel2]}", "has aeroplane, bottle, horse as novel"),
        ("SOLVER: {BASE_LR: 0.1}\nSOLVER: {GAMMA: 0.5}", "line 3 repeats SOLVER"),
        ("SOLVER: {BASE_LR: null}", "SOLVER.BASE_LR takes a value like"),
        ("SOLVER: {MAX_ITER: 1.5}", "SOLVER.MAX_ITER takes a value like"),
        ("MODEL: {SVD: true}", "MODEL.SVD needs settings under it"),
        ("MODEL: &all {RPN: *all}", "contains itself"),
        ("MODEL: {RPN: {HEAD_NAME: Mine}}", "'Mine' is not registered.*--import"),
        ("DATASETS: {TEST: [voc_2007_test_all2]}", "same order"),
        ("FEWSHOT: {SPLIT: 4}", "no data set named 'voc_2007_trainval_all4"),
        ("FEWSHOT: {SHOTS: 7}", "no row in FEWSHOT.CELLS for .*FEWSHOT.SHOTS 7"),
        ("TEST: {AUG: {ENABLED: true}}", "not supported"),
    ],
)
def test_a_wrong_config_is_named(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_config(own_file(tmp_path, text))


def test_a_missing_or_circular_base_is_named(tmp_path):
    for base, message in (("gone.yaml", "no file .*gone.yaml"), ("a.yaml", "has itself among")):
        (tmp_path / "a.yaml").write_text(f"_BASE_: {base}")
        with pytest.raises(UserError, match=message):
            load_config(tmp_path / "a.yaml")


def test_a_flag_among_the_overrides_is_explained():
    with pytest.raises(UserError, match="after all flags"):
        config("scenes/tiny_base", {"--import": "idea.py"})


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        (RATE, "1", 1.0),
        (RATE, "1e-3", 0.001),
        ("INPUT.CROP.ENABLED", "true", True),
        ("INPUT.CROP.ENABLED", "True", True),
        ("MODEL.SVD.LEVELS", "[p3, p4]", ("p3", "p4")),
        ("MODEL.FPN.IN_FEATURES", "('res3',)", ["res3"]),
        ("SOLVER.WEIGHT_DECAY_BIAS", "0.5", 0.5),
        ("OUTPUT_DIR", "1.10", "1.10"),
    ],
)
def test_a_value_takes_the_type_of_its_setting(key, text, value):
    assert repr(typed(flatten(default_config()), {key: text}, "")) == repr({key: value})


def test_a_test_set_may_have_some_of_the_classes():
    cfg = config("voc/tfa_cos_finetune", {"DATASETS.TEST": ["voc_2007_test_novel1"]})
    assert cfg.MODEL.ROI_HEADS.NUM_CLASSES == 20


# The schedule


def test_a_default_warm_up_scales_with_the_length(tmp_path):
    path = tmp_path / "mine.yaml"
    start = f"_BASE_: {ROOT}/configs/parts/tiny.yaml\nDATASETS: {{TRAIN: [scenes_train_base]}}\n"
    path.write_text(start + "SOLVER: {MAX_ITER: 90000, STEPS: [60000]}")
    assert schedule(load_config(path)) == "0.001: 60000 / 90000 / 1000"
    assert schedule(load_config(path, [LENGTH, 1800])) == "0.001: 1200 / 1800 / 20"
    path.write_text(start + "SOLVER: {MAX_ITER: 400, STEPS: []}")
    assert schedule(load_config(path)) == "0.001:  / 400 / 10"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({BATCH: 4}, "0.005: 48000 64000 / 72000 / 400"),
        ({BATCH: 1}, "0.00125: 192000 256000 / 288000 / 1600"),
        ({BATCH: 32}, "0.04: 6000 8000 / 9000 / 50"),
        ({BATCH: 4, RATE: 0.01}, "0.01: 48000 64000 / 72000 / 400"),
        ({BATCH: 4, LENGTH: 1800}, "0.005: 1200 1600 / 1800 / 10"),
        ({BATCH: 4, RATE: 0.02, LENGTH: 18000}, "0.02: 12000 16000 / 18000 / 100"),
        ({BATCH: 4, "SOLVER.OPTIMIZER": "AdamW"}, "0.01: 48000 64000 / 72000 / 400"),
    ],
)
def test_the_rate_and_the_steps_follow_the_batch(settings, expected, tmp_path):
    path = tmp_path / "mine.yaml"
    base = {"_BASE_": f"{ROOT}/configs/voc/tfa_fc_base.yaml"}
    path.write_text(yaml.safe_dump(base | nest(settings)))
    for cfg in (config("voc/tfa_fc_base", settings), load_config(path)):
        assert schedule(cfg) == expected
        assert f"is {settings[BATCH]} where the recipe has 16" in cfg.FEWSHOT.NOTES[0]


def test_a_dry_run_says_what_followed_the_batch(capsys):
    assert main(["train", "--dry-run", *arguments("scenes/tiny_base", {BATCH: 2})]) == 0
    assert (
        "BASE_LR from 0.01 to 0.005 and SOLVER.MAX_ITER from 900 to 1800" in capsys.readouterr().out
    )
    assert config("scenes/tiny_base", {BATCH: 4}).FEWSHOT.NOTES == ()


# Own data


def export(folder, objects=2, classes=("bolt", "nut")):
    """The overrides for a COCO file of ten images, each with this many objects."""
    folder.mkdir(exist_ok=True)
    for i in range(10):
        Image.new("RGB", (64, 64), (20 * i, 0, 0)).save(folder / f"{i}.png")
    content = {
        "images": [
            {"id": i, "file_name": f"{i}.png", "width": 64, "height": 64} for i in range(10)
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes)],
        "annotations": [
            {
                "id": i * objects + j,
                "image_id": i,
                "category_id": j % len(classes),
                "bbox": [j % 30 * 2, j // 30 * 2, 2, 2],
            }
            for i in range(10)
            for j in range(objects)
        ],
    }
    (folder / "labels.json").write_text(json.dumps(content))
    return {"OWN_DATA.TRAIN": str(folder / "labels.json")}


def test_own_data_never_overrides_the_command_line(tmp_path):
    own = export(tmp_path)
    assert config("voc/cpu_finetune", own).DATASETS.TEST == ("own_test_all",)
    for key, value in (
        ("DATASETS.TEST", ()),
        ("DATASETS.TRAIN", ("own_train_all",)),
        ("OUTPUT_DIR", "output/voc/mine"),
    ):
        assert flatten(config("voc/cpu_finetune", own, {key: value}))[key] == value
    for key, value in (("FEWSHOT.DATA_RULES", "mpsr"), ("DATASETS.TRAIN", ["scenes_train_all"])):
        with pytest.raises(UserError, match=key):
            config("voc/cpu_finetune", own, {key: value})


def test_the_exports_validation_part_is_the_validation_set(tmp_path):
    for part in ("train", "valid", "test"):
        export(tmp_path / part)
    own = {"OWN_DATA.TRAIN": tmp_path}
    assert config("voc/cpu_finetune", own).DATASETS.VAL == ("own_val_all",)
    assert config("voc/cpu_finetune", own, {"DATASETS.VAL": ()}).DATASETS.VAL == ()


def caps(cfg):
    rpn = cfg.MODEL.RPN
    return cfg.TEST.DETECTIONS_PER_IMAGE, *(rpn[key] for key in sorted(rpn) if "TOPK" in key)


def test_caps_follow_crowded_images_unless_the_user_sets_them(tmp_path):
    plain = caps(config("voc/cpu_finetune"))
    assert caps(config("voc/cpu_finetune", export(tmp_path / "sparse"))) == plain
    busy = config("voc/cpu_finetune", export(tmp_path / "busy", objects=60))
    assert caps(busy) == (100, 180, 180, 360, 360)
    crowded = export(tmp_path / "crowded", objects=545)
    cfg = config("voc/cpu_finetune", crowded)
    assert min(caps(cfg)) >= 545 and "caps are raised" in cfg.FEWSHOT.NOTES[0]
    chosen = config("voc/cpu_finetune", crowded, {"TEST.DETECTIONS_PER_IMAGE": 100})
    assert caps(chosen) == (100, *caps(cfg)[1:]) and "as you set it" in chosen.FEWSHOT.NOTES[0]


def test_a_file_built_from_parts_fixes_only_the_caps_that_it_sets(tmp_path):
    settings = export(tmp_path, objects=60) | {"MODEL.RPN.POST_NMS_TOPK_TEST": 70}
    settings |= {"_BASE_": f"{ROOT}/configs/parts/tiny.yaml", "FEWSHOT.STAGE": "finetune"}
    (path := tmp_path / "mine.yaml").write_text(yaml.safe_dump(nest(settings)))
    assert caps(load_config(path)) == (100, 70, 180, 360, 360)


def test_own_data_paths_are_templates(tmp_path):
    export(tmp_path / "split1_3shot_seed2")
    path = {"OWN_DATA.TRAIN": tmp_path / "split{split}_{shots}shot_seed{seed}" / "labels.json"}
    cfg = config("voc/cpu_finetune", path, {"FEWSHOT.SHOTS": 3, "FEWSHOT.SEED": 2})
    assert cfg.OWN_DATA.TRAIN.endswith("split1_3shot_seed2/labels.json")


@pytest.mark.parametrize("text", ["[010, 1.10, no]", "(010, 1.10, no)", "('010', '1.10', 'no')"])
def test_class_names_stay_as_written(text, tmp_path):
    own, key = export(tmp_path, 4, ("010", "1.10", "no", "8")), "OWN_DATA.NOVEL_CLASSES"
    path = own_file(tmp_path, f"OWN_DATA:\n  NOVEL_CLASSES: {text}\nOUTPUT_DIR: 007")
    in_file = load_config(path, pairs(own))
    for cfg in (in_file, config("voc/cpu_finetune", own, {key: text})):
        assert cfg.OWN_DATA.NOVEL_CLASSES == ("010", "1.10", "no")
    assert in_file.OUTPUT_DIR == "007"


@for_all(st.lists(st.from_regex(r"[0-9._+exoNan-]{0,4}[0-9lo]|null|true|~", fullmatch=True)))
def test_any_plain_name_survives_a_sweep_file_and_the_command_line(tmp_path_factory, names):
    text, key = f"[{', '.join(names)}]", "OWN_DATA.NOVEL_CLASSES"
    path = tmp_path_factory.getbasetemp() / "names.yaml"
    path.write_text(f"recipes: [{{settings: {{base.{key}: {text}}}}}]\nshots: [010]")
    assert read_yaml(path) == {"recipes": [{"settings": {f"base.{key}": names}}], "shots": [8]}
    assert typed({key: ()}, {key: text}, "") == {key: tuple(names)}


# The method's switch, and saved configs


def parts(cfg):
    model = cfg.MODEL
    inner = model.SVD.BACKBONE if model.SVD.ENABLED else None
    return model.BACKBONE.NAME, inner, model.ROI_HEADS.NAME


def test_the_method_wraps_the_backbone_that_the_user_chose():
    expected = ("build_svd_backbone", "build_short_fpn_backbone", "DictionaryROIHeads")
    for key in (BACKBONE, "MODEL.SVD.BACKBONE"):
        assert parts(config("voc/cpu_svd_base", {key: expected[1]})) == expected
    assert parts(config("scenes/tiny_base", {"MODEL.SVD.ENABLED": True})) == expected


def test_the_methods_part_may_come_first_among_the_bases(tmp_path):
    bases = [f"{ROOT}/configs/{name}.yaml" for name in ("parts/svd", "scenes/tiny_base")]
    (path := tmp_path / "mine.yaml").write_text(yaml.safe_dump({"_BASE_": bases}))
    assert load_config(path).MODEL == config("scenes/tiny_svd_base").MODEL


def test_naming_the_plain_head_leaves_the_split_alone():
    named = config("voc/mpsr_svd_base", {HEAD: "FewShotROIHeads"})
    assert parts(named) == ("build_svd_backbone", "build_resnet_fpn_backbone", "FewShotROIHeads")
    assert named.MODEL == config("voc/mpsr_svd_only_base").MODEL


def test_the_switches_still_work_on_a_saved_config(tmp_path):
    (path := tmp_path / "config.yaml").write_text(config("scenes/tiny_svd_base").dump())
    plain = load_config(path, ["MODEL.SVD.ENABLED", False])
    assert not differences(flatten(plain.MODEL), flatten(config("scenes/tiny_base").MODEL))
    assert (
        load_config(path, ["MODEL.SVD.DICTIONARY", False]).MODEL.ROI_HEADS.NAME == "FewShotROIHeads"
    )


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("voc/fsce_svd_finetune", {BATCH: 8, "FEWSHOT.SHOTS": 3}),
        ("voc/mpsr_svd_only_base", {}),
        ("coco/defrcn_svd_base", {LENGTH: 5000, "SOLVER.WARMUP_ITERS": 1000}),
        ("own/recommended_finetune", {"TEST.DETECTIONS_PER_IMAGE": 100, "MODEL.SVD.ENABLED": True}),
    ],
)
def test_a_saved_config_names_what_is_built_and_loads_unchanged(recipe, settings, tmp_path):
    cfg = config(recipe, settings, export(tmp_path, 200) if recipe.startswith("own") else {})
    assert (cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.BACKBONE.NAME) == (
        "FewShotRCNN",
        "build_svd_backbone",
    )
    for text in (cfg.dump(), yaml.safe_dump(nest(non_defaults(cfg)))):
        (path := tmp_path / "saved.yaml").write_text(text)
        changed = differences(flatten(cfg), flatten(load_config(path)))
        assert [key for key in changed if ".CELLS." not in key] == []


@pytest.mark.parametrize(
    ("recipe", "names"),
    [
        ("scenes/tiny_base", {"MODEL.SVD.BACKBONE": "build_short_fpn_backbone"}),
        ("scenes/tiny_svd_base", {}),
        ("voc/mpsr_svd_only_base", {}),
        ("voc/defrcn_svd_base", {}),
    ],
)
def test_settings_from_before_the_switch_compare_equal(recipe, names):
    current = flatten(config(recipe))
    old = {
        k: v for k, v in current.items() if k not in ("MODEL.SVD.ENABLED", "MODEL.SVD.DICTIONARY")
    }
    old |= {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN", "MODEL.PROPOSAL_GENERATOR.NAME": "RPN"}
    assert upgraded(old | names) == current

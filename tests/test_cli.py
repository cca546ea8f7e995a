"""The command, the wheel and the demo."""

import json
import os
import shutil
import sys
import zipfile

from helpers import ROOT, run
from PIL import Image


def test_help_imports_no_heavy_library():
    code = "import sys, svdfsod.cli as c; c.build_parser(); print('numpy' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout == "False\n"


def test_a_missing_detectron2_gets_its_install_line(tmp_path):
    (tmp_path / "detectron2.py").write_text("raise ModuleNotFoundError(name='detectron2')")
    done = run(
        [sys.executable, "-m", "svdfsod", "demo"], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}
    )
    assert done.returncode == 1 and done.stderr.startswith("error: Detectron2 is not installed")


def test_the_demo_runs_from_the_wheel_and_learns(tmp_path):
    source = tmp_path / "source"
    for name in ("svdfsod", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    built = run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source)
    assert built.returncode == 0, built.stderr
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as content:
        content.extractall(tmp_path / "site")
    shipped = (tmp_path / "site/svdfsod/configs").rglob("*.yaml")
    assert len(list(shipped)) == len(list((ROOT / "configs").rglob("*.yaml")))

    paths = [str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "2"}
    where = run(
        [sys.executable, "-c", "import svdfsod; print(svdfsod.__file__)"], cwd=tmp_path, env=env
    )
    assert where.stdout.startswith(paths[0])
    done = run(
        [sys.executable, "-m", "svdfsod", "demo", "--output", "my demo"], cwd=tmp_path, env=env
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    result = json.loads((tmp_path / "my demo/finetune/results.json").read_text())
    means = result["tests"]["scenes_test_all"]["means"]
    assert means["bAP50"] >= 80 and means["nAP50"] >= 60
    assert f"novel AP50 {means['nAP50']:.1f}" in done.stdout
    for name in ("detections.png", "maps.png"):
        with Image.open(tmp_path / "my demo" / name) as picture:
            assert picture.width > 700

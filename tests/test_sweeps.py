"""Sweeps: each run once, none reused wrongly, and the same table however they are run."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from helpers import changed_keys, final_weights, run
from PIL import Image
from sweep_helpers import Sweeps, figures, run_jobs_in_process, skip_plots, wait_for

from svdfsod.cli import main
from svdfsod.common.locks import locked
from svdfsod.config.locations import find_config
from svdfsod.experiments.sweep import job, runner, store
from svdfsod.experiments.sweep.spec import cases_of, read_sweep
from svdfsod.experiments.sweep.steps import leaders_first, plan
from svdfsod.weights.checkpoints import read_checkpoint


@pytest.fixture
def sweeps(quick, tmp_path, monkeypatch):
    skip_plots(monkeypatch)
    return Sweeps(quick, tmp_path)


@pytest.fixture
def sweep(sweeps, monkeypatch):
    """Runs a sweep, and returns the stages of the jobs that it ran."""
    names = run_jobs_in_process(monkeypatch)

    def run(*flags, status=0, **content):
        names.clear()
        assert main(["sweep", sweeps.file(**content), *flags]) == status
        return [name.split("_")[1] for name in names]

    return run


def checkpoints(sweeps):
    return {path: path.read_bytes() for path in sweeps.out.glob("runs/*/model_final.pth")}


def result_of_case(sweeps):
    (case,) = json.loads((sweeps.out / "mine.sweep.json").read_text())["cells"]
    return json.loads((sweeps.out / case["run"] / "results.json").read_text())


def flip(path):
    Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)


@pytest.mark.parametrize(
    ("name", "base", "novel", "cases"),
    [
        ("table1", 12, 0, 90),  # TFA's two heads and FSCE share a base run
        ("table2", 5, 2, 12),
        ("table3", 8, 0, 40),
        ("table4", 6, 0, 30),
        ("table5", 4, 0, 12),
        ("scenes", 2, 0, 12),
    ],
)
def test_shipped_sweeps_train_each_distinct_base_once(name, base, novel, cases):
    steps = plan(cases_of(read_sweep(find_config(f"sweeps/{name}.yaml")), {}))
    expected = ["base"] * base + ["novel"] * novel + ["finetune"] * cases
    assert [step.stage for step in steps] == expected


def test_jobs_that_start_together_come_from_different_base_runs():
    steps = plan(cases_of(read_sweep(find_config("sweeps/voc07_dinov2.yaml")), {}))
    steps = [step for step in steps if step.stage == "finetune"]
    ordered = leaders_first(steps)
    assert [step.cfg.FEWSHOT.SPLIT for step in ordered[:5]] == [1, 2, 3, 1, 1]
    assert sorted(ordered, key=steps.index) == steps


def test_a_dry_run_lists_jobs_and_steps_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["sweep", "configs/sweeps/table5.yaml", "--dry-run", "--shots", "3"]) == 0
    shown = capsys.readouterr().out
    assert "voc/fsce_svd split 1, 3-shot, seed 0 (finetune)" in shown
    assert "8 jobs, 128,000 steps" in shown and not list(tmp_path.iterdir())


def test_only_what_changed_is_run_again(sweep, sweeps):
    out = sweeps.out
    assert sweep() == ["base", "1shot"]
    result = result_of_case(sweeps)
    assert result["training"]["start_weights_sha256"] and result["versions"]["torch"]
    assert 0 <= result["tests"]["scenes_test_all"]["means"]["nR100"] <= 100

    assert sweep(settings={"SOLVER.CHECKPOINT_PERIOD": 7}, seeds=[0, 1]) == ["1shot"]
    assert {row["n"] for row in figures(out / "mine.csv")} == {"2"}

    assert sweep("--set", "finetune.SOLVER.BASE_LR", "0.001") == ["1shot"]
    assert main(["table", str(out)]) == 0  # the earlier runs are kept, but are not in the table
    assert {(row["variant"], row["n"]) for row in figures(out / "table.csv")} == {("", "1")}
    assert main(["table", str(out / "mine.sweep.1.json")]) == 0  # the manifest before that call
    assert {row["n"] for row in figures(out / "table.csv")} == {"2"}

    (base,) = out.glob("runs/*base*/model_final.pth")
    checkpoint = read_checkpoint(base)
    checkpoint["model"]["backbone.fpn_output3.bias"] += 0.01
    torch.save(checkpoint, base)
    assert sweep() == ["1shot"]

    assert sweep(grid={"base.SEED": [0, 1]}) == ["base", "1shot"]
    assert {(row["variant"], row["n"]) for row in figures(out / "mine.csv")} == {("", "2")}


def test_changed_test_data_are_scored_again_and_changed_pixels_are_trained_again(sweep, sweeps):
    sweep()
    trained, seen = checkpoints(sweeps), set()
    labels = sweeps.data / "Annotations/test_0000.xml"
    for change in (
        lambda: None,
        lambda: flip(sweeps.data / "JPEGImages/test_0001.jpg"),
        lambda: labels.write_text(labels.read_text().replace("<xmax>", "<xmax>1", 1)),
    ):
        change()
        assert sweep() == (["base", "1shot"] if seen else []) and checkpoints(sweeps) == trained
        seen.add(result_of_case(sweeps)["tests"]["scenes_test_all"]["content_sha256"])
    assert len(seen) == 3
    shutil.copy(sweeps.out / "mine.sweep.json", other := sweeps.out / "other.json")
    flip(sweeps.data / "JPEGImages/test_0002.jpg")
    assert sweep() and main(["table", str(other)]) == 1  # its run now holds another sweep's scores

    flip(sweeps.data / "JPEGImages/train_0001.jpg")
    assert sweep() == ["base", "1shot"] and len(checkpoints(sweeps)) == 4


def test_deleted_checkpoints_are_trained_again_only_for_new_cases(sweep, sweeps):
    sweep()
    results = {path: path.read_bytes() for path in sweeps.out.glob("runs/*/results.json")}
    for path in checkpoints(sweeps):
        path.unlink()
    assert sweep() == []
    assert sweep(seeds=[0, 1]) == ["base", "1shot"] and sweep(seeds=[0, 1]) == []
    assert {row["n"] for row in figures(sweeps.out / "mine.csv")} == {"2"}
    assert results == {path: path.read_bytes() for path in results}


def test_other_code_is_trained_again_unless_versions_may_mix(sweep, sweeps, monkeypatch, capsys):
    sweep()
    for module in ("engine.lineage", "engine.run", "engine.results", job, store):
        name = f"svdfsod.{module}" if isinstance(module, str) else module.__name__
        monkeypatch.setattr(f"{name}.package_digest", lambda: "f" * 64)
    assert sweep("--mix-versions", seeds=[0, 1]) == ["1shot"]
    assert {row["n"] for row in figures(sweeps.out / "mine.csv")} == {"2"}
    assert "more than one version" in (sweeps.out / "mine.md").read_text()
    assert "--mix-versions" not in capsys.readouterr().err
    assert sweep() == ["base", "1shot"] and "--mix-versions" in capsys.readouterr().err


def test_mixing_versions_adopts_folders_that_are_named_as_in_the_first_release(sweep, sweeps):
    sweep()
    runs = sorted((sweeps.out / "runs").iterdir())
    for folder in runs:
        (folder / "test_data.sha256").unlink()
        config = (folder / "config.yaml").read_text()
        (folder / "config.yaml").write_text(config.replace(runs[1].name, runs[1].name[:-9]))
        folder.rename(folder.with_name(folder.name[:-9]))
    trained = checkpoints(sweeps)
    assert sweep("--mix-versions") == ["base", "1shot"] and checkpoints(sweeps) == trained
    assert sweep("--mix-versions") == []


def test_a_job_refuses_what_changed_while_it_waited(sweep, sweeps, monkeypatch, capsys):
    monkeypatch.setattr(job, "package_digest", lambda: "upgraded")
    start = job.Job.start

    def start_late(*arguments):
        monkeypatch.setattr(store, "imported_digest", lambda cfg: "edited")
        flip(sweeps.data / "JPEGImages/test_0001.jpg")
        return start(*arguments)

    monkeypatch.setattr(job.Job, "start", start_late)
    assert sweep(status=1) == ["base"] and not checkpoints(sweeps)
    said = capsys.readouterr().err
    assert all(text in said for text in ("svdfsod's code", "--import", "the test data"))


def test_a_given_base_may_be_deleted_and_changed_shots_are_run_again(sweep, sweeps, base_run):
    folder = sweeps.folder
    draw = ["data", "shots", "scenes_train_all", "--shots", "1", "--seeds", "0", "1"]
    assert main([*draw, "--root", str(sweeps.data.parent), "--output", str(folder)]) == 0
    first, second = sorted(folder.glob("*.json"))
    base = shutil.copy(base_run / "model_final.pth", folder)
    settings = {"finetune.DATASETS.TRAIN": [str(first)], "finetune.MODEL.WEIGHTS": base}
    assert sweep(settings=settings) == ["1shot"]
    first.write_text(second.read_text().replace("draw1", "draw0"))
    assert sweep(settings=settings) == ["1shot"]
    os.remove(base)
    assert sweep(settings=settings) == []


def test_failed_cases_are_named_and_lose_nothing(sweep, sweeps, capsys):
    sweep(status=1, shots=[1, 999], grid={"finetune.SOLVER.BASE_LR": [1e30, 0.001]})
    report = capsys.readouterr().err.partition("error: 3 of 5 runs failed")[2]
    (diverged,) = [line for line in report.splitlines() if "diverged" in line]
    with open(diverged.partition("(log: ")[2][:-1]) as log:
        assert "BASE_LR=1e+30" in diverged and "diverged" in log.read()
    assert report.count("too few objects for 999 shots") == 2
    variants = {row["variant"] for row in figures(sweeps.out / "mine.csv")}
    assert variants == {"finetune.SOLVER.BASE_LR=0.001"}
    assert "Incomplete: 3 runs" in (sweeps.out / "mine.md").read_text()

    before = {path: path.read_bytes() for path in sweeps.out.glob("mine.*")}
    assert sweep(status=1, settings={"base.SOLVER.BASE_LR": 1e30}) == ["base"]
    assert "not run, as it needs" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in sweeps.out.glob("mine.*")} == before


@pytest.mark.parametrize("name", ["mine.md", "mine.csv", "mine.sweep.json"])
def test_a_file_of_the_users_stops_the_sweep_before_it_trains(sweep, sweeps, name, capsys):
    sweeps.out.mkdir()
    (sweeps.out / name).write_text('["my notes"]')
    assert sweep(status=1) == [] and name in capsys.readouterr().err
    assert (sweeps.out / name).read_text() == '["my notes"]'


def test_weights_and_encoders_are_fetched_before_any_job(sweep, monkeypatch):
    events = []
    monkeypatch.setattr(runner, "read_weights", events.append)
    monkeypatch.setattr(runner.ImageEncoder, "model", property(lambda x: events.append(x.name)))
    monkeypatch.setattr(job.Job, "work", lambda self: events.append("job") or 1)
    calibrated = {"finetune.MODEL.CALIBRATION": {"ENABLED": True, "ENCODER": "some_encoder"}}
    sweep(status=1, settings={"base.MODEL.WEIGHTS": "hf://timm/resnet18.tv_in1k"} | calibrated)
    assert events == ["hf://timm/resnet18.tv_in1k", "some_encoder", "job"]


def test_a_killed_sweep_takes_its_job_along_and_resumes_to_the_same_weights(sweeps):
    """The job is a real process, and reads a setting of the user's that the grid varies."""
    (idea := sweeps.folder / "pause_idea.py").write_text(
        "import os, time\n"
        "from detectron2.engine import CallbackHook\n"
        "from svdfsod import extensions\n"
        "@extensions.settings\n"
        "def add(cfg): cfg.PAUSE_AT = 0\n"
        "@extensions.hook\n"
        "def pause(cfg):\n"
        "    def wait(trainer):\n"
        "        if trainer.iter == cfg.PAUSE_AT and not os.path.exists('paused'):\n"
        "            os.mkdir('paused')\n"
        "            time.sleep(600)\n"
        "    return CallbackHook(before_step=wait)\n"
    )
    settings = {"SOLVER.MAX_ITER": 4, "SOLVER.CHECKPOINT_PERIOD": 2}
    command = ["sweep", sweeps.file(settings, grid={"PAUSE_AT": [3]}), "--import", str(idea)]
    process = subprocess.Popen([sys.executable, "-m", "svdfsod", *command], cwd=sweeps.folder)
    try:
        wait_for(lambda: (sweeps.folder / "paused").exists() or process.poll() is not None)
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL
    (lock,) = sweeps.out.glob("jobs/*.lock")

    def is_free():
        try:
            with locked(lock, busy=BlockingIOError()):
                return True
        except BlockingIOError:
            return False

    wait_for(is_free, 60)

    # The sweep goes on, and a second one runs undisturbed. Their jobs share one process.
    script = (
        "import sys, pytest, sweep_helpers\n"
        "from svdfsod.cli import main\n"
        "sweep_helpers.run_jobs_in_process(patch := pytest.MonkeyPatch())\n"
        "sweep_helpers.skip_plots(patch)\n"
        "sys.exit(main(sys.argv[1:]) or main([*sys.argv[1:], '--output', 'whole']))"
    )
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    done = run([sys.executable, "-c", script, *command], {"PYTHONPATH": path}, cwd=sweeps.folder)
    assert done.returncode == 0, done.stderr
    (resumed,), (whole,) = (x.glob("runs/*shot*") for x in (sweeps.out, sweeps.folder / "whole"))
    assert not changed_keys(final_weights(resumed), final_weights(whole))
    assert "Resuming after step 2" in lock.with_suffix(".log").read_text()
    assert {row["variant"] for row in figures(sweeps.out / "mine.csv")} == {"PAUSE_AT=3"}
    assert result_of_case(sweeps)["imports_sha256"]


def test_a_job_that_another_sweep_has_finished_does_nothing(sweep, sweeps, monkeypatch):
    start, statuses = job.Job.start, []

    def start_twice(self, env):
        start(self, env)
        before = checkpoints(sweeps)
        statuses.append((again := start(self, env)).returncode)
        assert checkpoints(sweeps) == before and self.log.read_text().count("Wrote ") == 1
        return again

    monkeypatch.setattr(job.Job, "start", start_twice)
    sweep()
    assert statuses == [0, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"shot": [1]}, "there is no key 'shot'"),
        ({"shots": None}, "lacks shots"),
        ({"seeds": "0-2"}, "whole numbers"),
        ({"recipes": ["voc/fsc"]}, "try configs/voc/fsce_finetune.yaml"),
        ({"recipes": ["scenes/tiny", "scenes/tiny"]}, "twice"),
        ({"recipes": [{"recipe": "scenes/tiny", "baseline": "x"}]}, "baseline 'x'"),
        ({"grid": {"SOLVER.LR": [1]}}, "no setting SOLVER.LR"),
        ({"grid": {"FEWSHOT.SHOTS": [1]}}, "sets FEWSHOT.SHOTS itself"),
        ({"recipes": ["voc/cpu"]}, "download voc2007"),
    ],
)
def test_a_wrong_sweep_stops_before_any_training(sweep, content, message, capsys):
    assert sweep(status=1, **content) == [] and message in capsys.readouterr().err


def test_the_voc07_study_shares_base_runs_and_keeps_its_ablations_to_three_shots(capsys):
    assert main(["sweep", "configs/sweeps/voc07.yaml", "--dry-run"]) == 0
    jobs = capsys.readouterr().out
    assert jobs.count("(base)") == 6 and jobs.count("(finetune)") == 4 * 9 + 4 * 3
    assert jobs.count("cpu_mpsr split 1, 3-shot") == 3 and "cpu_mpsr split 1, 1-shot" not in jobs

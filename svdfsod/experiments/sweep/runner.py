"""Running a sweep's steps stage by stage, and recording which runs make up its table."""

import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import yaml
from tabulate import tabulate
from tqdm import tqdm

from svdfsod.common.errors import UserError
from svdfsod.common.files import write_text
from svdfsod.config.settings import WEIGHT_KEYS, flatten, nest
from svdfsod.data import reading_sources_once
from svdfsod.data.benchmarks.sources import data_root
from svdfsod.engine.run_folder import CACHE, FINAL
from svdfsod.extensions.importing import imported
from svdfsod.modeling.caching.store import FeatureStore
from svdfsod.modeling.tokens.image_encoder import ImageEncoder, encoders_of
from svdfsod.weights.files import read_weights

from ..manifest import listed_runs, write_manifest
from .job import Job
from .steps import STAGES, Step, leaders_first
from .store import Store

_SECONDS_PER_LINE = 60
_POLL_SECONDS = 0.5


class Executor(Protocol):
    """Where jobs run: on this machine, or on a Slurm cluster."""

    def submit(self, jobs: list[Job]) -> None: ...
    def poll(self) -> list[tuple[Job, str]]: ...
    def cancel(self) -> None: ...


def list_steps(steps: list[Step]) -> str:
    """The output of ``--dry-run``."""
    rows = [(s.label, s.cfg.SOLVER.MAX_ITER, s.cfg.SOLVER.IMS_PER_BATCH) for s in steps]
    notes = dict.fromkeys(note for step in steps for note in step.cfg.FEWSHOT.get("NOTES", ()))
    total = f"{len(rows)} jobs, {sum(row[1] for row in rows):,} steps"
    return "\n".join([tabulate(rows, ["job", "steps", "images per step"]), *notes, total])


def run_steps(steps: list[Step], store: Store, manifest: Path, executor: Executor) -> list[str]:
    """Run what is not done yet, and return one message for each step that failed."""
    listed_runs(manifest)  # refuses a file of the user's at that path
    (store.root / "jobs").mkdir(parents=True, exist_ok=True)
    with reading_sources_once():
        _check_data(steps, store, store.root / "jobs" / f"{manifest.stem}.log")
    wanted = _find_runs(steps, store)
    _fetch_models([step for step in wanted if not step.is_done])

    def record() -> None:
        """A call that has no finished case leaves the manifest of an earlier call as it is."""
        if not manifest.exists() or any(step.is_done for step in steps if step.cases):
            write_manifest(manifest, _cases(steps, store), store.mix_versions)

    record()
    for stage in STAGES:
        ready = [step for step in wanted if step.stage == stage and _has_folder(step, store)]
        waiting = [step for step in ready if not step.is_done]
        if ready:
            _say(f"{stage}: {len(ready) - len(waiting)} of {len(ready)} runs are done already")
        if waiting:
            try:
                for _ in _run(leaders_first(waiting), store, executor):
                    record()
            finally:
                executor.cancel()
    record()
    shutil.rmtree(store.root / CACHE, ignore_errors=True)
    return [f"{step.label}: {step.failure}" for step in steps if step.failure]


def _say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def _check_data(steps: list[Step], store: Store, log: Path) -> None:
    """Read all the data first, so that no base run is trained for cases that cannot follow it."""
    problems = {}
    for step in steps:
        try:
            store.contents.training(step.cfg)
            store.contents.test(step.cfg)
        except UserError as error:
            problems[step.label] = str(error)
            step.failure = f"{error} (log: {log})"
        else:
            _inherit_failure(step)
    if all(step.failure for step in steps if step.cases):
        raise UserError(next(iter(problems.values())))
    if problems:
        text = "\n".join(f"{label} cannot run: {error}" for label, error in problems.items())
        write_text(log, text + "\n")
        _say(text)


def _inherit_failure(step: Step) -> None:
    if failed := [source for source in step.inputs.values() if source.failure]:
        step.failure = f"not run, as it needs {failed[0].label}"


def _find_runs(steps: list[Step], store: Store) -> list[Step]:
    """Give each step its existing run, if it has one, and return the steps that the sweep needs.

    A base run needs its checkpoint only while some case has yet to start from it.
    """
    needed: set[Step] = set()
    wanted, outdated = [], 0
    for step in (step for step in reversed(steps) if not step.failure):
        step.run = store.find(step, needs_checkpoint=step in needed)
        step.is_done = step.run is not None and store.is_current(step, step.run)
        if step.cases or step in needed:
            wanted.append(step)
            if step.run is None:
                needed.update(step.inputs.values())
                outdated += store.find(step, step in needed, any_code=True) is not None
        elif step.run and (step.is_done or (step.run.folder / FINAL).exists()):
            wanted.append(step)  # at most, it is scored again
    if outdated:
        _say(
            f"{outdated} runs were made by another version of svdfsod's code, so they are trained "
            "again, in new folders. To keep them instead, stop now and add --mix-versions."
        )
    return wanted[::-1]


def _fetch_models(steps: list[Step]) -> None:
    """Download starting weights and encoders here, since a cluster's nodes may be offline."""
    fresh = [step for step in steps if step.run is None]
    for source in {step.settings.get(key, "") for step in fresh for key in WEIGHT_KEYS}:
        if "://" in source:
            read_weights(source)
    for name in {name for step in steps for name in encoders_of(step.cfg)}:
        _ = ImageEncoder(name, 0, FeatureStore()).model


def _has_folder(step: Step, store: Store) -> bool:
    """Find the folder for a step that has none yet, unless a step that it needs has failed."""
    if step.run is None:
        _inherit_failure(step)
        if not step.failure:
            step.run = store.new(step)
            step.is_done = store.is_current(step, step.run)
    return step.run is not None


def _cases(steps: list[Step], store: Store) -> list[dict]:
    return [
        {
            "recipe": case.name,
            "variant": case.variant,
            "baseline": case.baseline,
            "run": f"runs/{step.run.folder.name}" if step.run and step.is_done else None,
            "test_sha256": store.contents.test(step.cfg) if step.is_done else None,
        }
        for step in steps
        for case in step.cases
    ]


def _job_for(step: Step, store: Store) -> Job:
    """A job gets its whole config, so that editing a recipe cannot change one that is waiting."""
    assert step.run is not None
    cfg, (folder, weights) = step.cfg, step.run
    settings = flatten(cfg) | weights | {"OUTPUT_DIR": str(folder)}
    settings["FEWSHOT.DATA_ROOT"] = str(data_root(cfg.FEWSHOT.DATA_ROOT).resolve())
    settings["FEWSHOT.CACHE_DIR"] = cfg.FEWSHOT.CACHE_DIR or str(store.root / CACHE)
    del settings["MODEL.DEVICE"]  # a cluster's login node has no GPU, but its jobs do
    path = store.root / "jobs" / f"{folder.name}.yaml"
    write_text(path, yaml.safe_dump(nest(settings)))
    planned = {"training": store.contents.training(cfg), "test": store.contents.test(cfg)}
    planned |= store.digests(weights) | ({} if store.mix_versions else {"code": store.code})
    micro_batches = cfg.SOLVER.IMS_PER_BATCH // cfg.SOLVER.IMS_PER_MICRO_BATCH
    return Job(path, micro_batches, step.device, imports=imported(), planned=planned)


def _run(steps: list[Step], store: Store, executor: Executor) -> Iterator[None]:
    """Run the steps of one stage and show their progress. It yields whenever some have ended."""
    jobs = [_job_for(step, store) for step in steps]
    running: dict[Path, tuple[Job, list[Step]]] = {}
    for job, step in zip(jobs, steps, strict=True):
        # Steps whose settings differ only in the path of the same weights share a run.
        running.setdefault(job.config, (job, []))[1].append(step)
    executor.submit([job for job, _ in running.values()])
    total, last_line = len(running), time.monotonic()
    with tqdm(desc=steps[0].stage, total=total, unit="run", disable=None) as bar:
        while running:
            ended = executor.poll()
            for job, reason in ended:
                for step in running.pop(job.config)[1]:
                    assert step.run is not None
                    step.is_done = store.is_current(step, step.run)
                    step.failure = "" if step.is_done else f"{reason} (log: {job.log})"
                    done = f"done, in {step.run.folder}"
                    outcome = f"FAILED: {step.failure}" if step.failure else done
                    _say(f"[{total - len(running)}/{total}] {step.label}: {outcome}")
                bar.update()
            if ended:
                yield
                continue
            lines = ((same[0].label, job.last_line()) for job, same in running.values())
            status = next((f"{label}: {line}" for label, line in lines if line), "")
            bar.set_postfix_str(status)
            if bar.disable and status and time.monotonic() - last_line > _SECONDS_PER_LINE:
                last_line = time.monotonic()
                _say(status)
            time.sleep(_POLL_SECONDS)

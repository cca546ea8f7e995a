"""A whole run. Everything that can be checked is checked before the folder is touched."""

import hashlib
import secrets
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase, PeriodicWriter
from detectron2.utils import comm
from detectron2.utils.events import JSONWriter, TensorboardXWriter
from torch import nn

from ..data import Dataset, family_name, load_configured
from ..data.records import objects
from ..data.shots import shot_file_dataset, write_shot_file
from ..errors import UserError
from ..evaluation import FewShotEvaluator
from ..formats import read_stored
from ..modeling import build_detector
from ..seeding import derive_seed
from ..settings import flatten
from .checkpoints import Checkpoint
from .hooks import Monitor, SaveCheckpoints, ShowProgress
from .logs import RunLog, logger
from .plan import describe_schedule, describe_trainable
from .results import Result, format_scores, score, write_result
from .run_folder import RunFolder
from .surgery import load_weights
from .trainer import Diverged, Trainer


def train(cfg: CfgNode, resume: bool = False) -> Result | None:
    """Train as a config from ``load_config`` says, and evaluate the last step's model.

    Returns:
        The content of ``results.json``, on the main process.
    """
    cfg = cfg.clone()
    cfg.defrost()
    if not cfg.DATASETS.TRAIN:
        raise UserError("DATASETS.TRAIN is empty")
    with RunLog() as log, ExitStack() as stack:
        folder = RunFolder(cfg.OUTPUT_DIR)
        resumed = folder.state_to_resume(cfg, resume)
        if cfg.SEED < 0:
            cfg.SEED = comm.all_gather(secrets.randbelow(2**31))[0]
        datasets = [load_configured(cfg, name, train=True) for name in cfg.DATASETS.TRAIN]
        evaluators = _evaluators(cfg)
        model = build_seeded(cfg)
        fields = _checkpoint_fields(cfg, model, datasets, resumed)
        trainer = Trainer(cfg, model, [r for data in datasets for r in data.records], resumed)
        del resumed

        results_path = folder.path / "results.json"
        if trainer.start_iter == trainer.max_iter and results_path.exists():
            result = read_stored(results_path, "result")
            logger.info("The run in %s is complete", folder.path)
            for name, scores in result["tests"].items():
                logger.info(format_scores(name, scores))
            return result

        comm.synchronize()  # every process has looked at the folder before the main one writes
        hooks: list[HookBase] = [
            ShowProgress(),
            Monitor(cfg.TEST.EVAL_PERIOD, partial(score, cfg, model, evaluators)),
        ]
        if comm.is_main_process():
            stack.enter_context(folder.claim(cfg, trainer.start_iter))
            log.write_to(folder.path / "log.txt")
            _announce(cfg, model, datasets, folder, trainer.start_iter)
            writers = [
                JSONWriter(str(folder.path / "metrics.json")),
                TensorboardXWriter(str(folder.path), purge_step=trainer.start_iter),
            ]
            hooks.append(PeriodicWriter(writers))
            hooks.append(SaveCheckpoints(folder, cfg.SOLVER.CHECKPOINT_PERIOD, fields))
        comm.synchronize()
        trainer.register_hooks(hooks)
        try:
            trainer.train()
        except Diverged as error:
            newest = folder.newest_checkpoint()
            kept = f"The last good checkpoint is {newest}." if newest else "None was saved yet."
            raise Diverged(f"{error} {kept} A lower SOLVER.BASE_LR may help.") from error
        return _finish(cfg, model, evaluators, folder, fields["training"])


def evaluate(cfg: CfgNode, resume: bool = False) -> Result | None:
    """Score ``MODEL.WEIGHTS``, or with ``resume`` the newest checkpoint in ``OUTPUT_DIR``.

    The log and the result go to a new ``eval_<number>`` folder there.
    """
    cfg = cfg.clone()
    cfg.defrost()
    if not cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty")
    with RunLog() as log:
        folder = RunFolder(cfg.OUTPUT_DIR)
        if resume and (newest := folder.newest_checkpoint()):
            cfg.MODEL.WEIGHTS = str(newest)
        evaluators = _evaluators(cfg)
        model = build_seeded(cfg)
        weights, _ = load_weights(model, cfg, evaluators[0].dataset, training=False)
        if comm.is_main_process():
            folder = RunFolder(folder.new_evaluation())
            log.write_to(folder.path / "log.txt")
        training = weights.checkpoint["training"] if weights and weights.checkpoint else None
        return _finish(cfg, model, evaluators, folder, training)


def _evaluators(cfg: CfgNode) -> list[FewShotEvaluator]:
    return [FewShotEvaluator(load_configured(cfg, name, train=False)) for name in cfg.DATASETS.TEST]


def build_seeded(cfg: CfgNode) -> nn.Module:
    """The detector, with the random weights that ``SEED`` gives in every process."""
    if cfg.MODEL.DEVICE.startswith("cuda") and not torch.cuda.is_available():
        raise UserError("MODEL.DEVICE is cuda, but PyTorch sees no GPU; leave it out")
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    torch.manual_seed(derive_seed(cfg.SEED, "weights"))
    return build_detector(cfg)


def _checkpoint_fields(
    cfg: CfgNode, model: nn.Module, datasets: list[Dataset], resumed: Checkpoint | None
) -> Checkpoint:
    """What each checkpoint says of the run. A new run's starting weights are loaded on the way."""
    digest = hashlib.sha256("".join(data.digest() for data in datasets).encode()).hexdigest()
    first = datasets[0]
    if resumed is not None:
        training = resumed["training"]
        if training["data_sha256"] != digest:
            raise UserError(f"the training data have changed since the run in {cfg.OUTPUT_DIR}")
    else:
        start, weights_digest = load_weights(model, cfg, first, training=True)
        is_few_shot = first.shot_origin is not None
        training = {
            "datasets": [data.name for data in datasets],
            "families": [family_name(data.name) for data in datasets],
            "data_sha256": digest,
            "data_rules": cfg.FEWSHOT.DATA_RULES,
            "split": cfg.FEWSHOT.SPLIT,
            "shots": cfg.FEWSHOT.SHOTS if is_few_shot else None,
            "shot_seed": cfg.FEWSHOT.SEED if is_few_shot else None,
            "shot_origin": first.shot_origin,
            "start_weights_sha256": weights_digest,
            "start_weights_seed": start.settings.get("SEED") if start else None,
            "seed": cfg.SEED,
            "seconds": 0.0,
        }
    return {
        "classes": list(first.classes),
        "novel_classes": list(first.novel),
        "config": flatten(cfg),
        "training": training,
    }


def _announce(
    cfg: CfgNode, model: nn.Module, datasets: list[Dataset], folder: RunFolder, start_step: int
) -> None:
    for dataset in datasets:
        counts = ", ".join(f"{name} {count}" for name, count in dataset.counts().items())
        origin = f" ({dataset.shot_origin} shots)" if dataset.shot_origin else ""
        logger.info("Objects in %s%s: %s", dataset.name, origin, counts)
    if datasets[0].shot_origin == "generated" and not cfg.OWN_DATA.TRAIN:
        name = shot_file_dataset(datasets[0].name)
        write_shot_file(folder.path / "shots.json", name, objects(datasets[0].records))
    logger.info("Schedule: %s", describe_schedule(cfg))
    logger.info("Trains: %s", describe_trainable(model))
    start = f"Resuming after step {start_step}" if start_step else "Starting"
    logger.info("%s on %s with SEED %d, in %s", start, cfg.MODEL.DEVICE, cfg.SEED, folder.path)


def _finish(
    cfg: CfgNode,
    model: nn.Module,
    evaluators: list[FewShotEvaluator],
    folder: RunFolder,
    training: dict[str, Any] | None,
) -> Result | None:
    start = time.monotonic()
    scores = score(cfg, model, evaluators)
    if not comm.is_main_process():
        return None
    return write_result(
        folder.path / "results.json", cfg, scores, training, time.monotonic() - start
    )

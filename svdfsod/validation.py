"""Settings that cannot work, or that Detectron2 would pass over in silence."""

from collections.abc import Iterator

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, ROI_HEADS_REGISTRY

from .errors import refuse
from .modeling import FewShotRCNN
from .modeling.box_branch import BoxBranch


def check_config(cfg: CfgNode) -> None:
    """Raise one error that lists everything wrong with a config."""
    refuse("the config cannot be used:", [*_solver(cfg), *_model(cfg), *_ranges(cfg)])


def _solver(cfg: CfgNode) -> Iterator[str]:
    solver = cfg.SOLVER
    steps = [0, *solver.STEPS, solver.MAX_ITER]
    if solver.MAX_ITER < 1 or (
        solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR" and steps != sorted(set(steps))
    ):
        yield f"SOLVER.STEPS {solver.STEPS} must rise from 0 to under MAX_ITER {solver.MAX_ITER}"
    if not 0 <= solver.WARMUP_ITERS < solver.MAX_ITER:
        yield f"SOLVER.WARMUP_ITERS {solver.WARMUP_ITERS} must be under MAX_ITER {solver.MAX_ITER}"
    batch, micro = solver.IMS_PER_BATCH, solver.IMS_PER_MICRO_BATCH
    if not 0 < micro <= batch or batch % micro:
        yield f"SOLVER.IMS_PER_BATCH {batch} must be a multiple of IMS_PER_MICRO_BATCH {micro}"
    if solver.REFERENCE_WORLD_SIZE:
        yield "SOLVER.REFERENCE_WORLD_SIZE must be 0: any number of devices runs the same schedule"
    if cfg.DATALOADER.SAMPLER_TRAIN != "TrainingSampler":
        yield "DATALOADER.SAMPLER_TRAIN must be TrainingSampler"
    for key, enabled in (
        ("TEST.AUG.ENABLED", cfg.TEST.AUG.ENABLED),
        ("TEST.PRECISE_BN.ENABLED", cfg.TEST.PRECISE_BN.ENABLED),
        ("MODEL.LOAD_PROPOSALS", cfg.MODEL.LOAD_PROPOSALS),
    ):
        if enabled:
            yield f"{key} is not supported"


def _model(cfg: CfgNode) -> Iterator[str]:
    model = cfg.MODEL
    unknown = [
        f"{key} {name!r} is not registered"
        for key, name, registry in (
            ("MODEL.META_ARCHITECTURE", model.META_ARCHITECTURE, META_ARCH_REGISTRY),
            ("MODEL.BACKBONE.NAME", model.BACKBONE.NAME, BACKBONE_REGISTRY),
            ("MODEL.ROI_HEADS.NAME", model.ROI_HEADS.NAME, ROI_HEADS_REGISTRY),
        )
        if name not in registry
    ]
    if unknown:
        yield from unknown
        return
    if (model.DECOUPLE.ENABLED or model.MPSR.SIZES) and not _is_a(
        META_ARCH_REGISTRY.get(model.META_ARCHITECTURE), FewShotRCNN
    ):
        yield "MODEL.DECOUPLE and MODEL.MPSR need MODEL.META_ARCHITECTURE FewShotRCNN"
    classifier = model.CLASSIFIER
    if (
        classifier.TYPE != "linear" or classifier.DROPOUT or model.CONTRASTIVE.WEIGHT
    ) and not _is_a(ROI_HEADS_REGISTRY.get(model.ROI_HEADS.NAME), BoxBranch):
        yield f"{model.ROI_HEADS.NAME} ignores MODEL.CLASSIFIER and MODEL.CONTRASTIVE"


def _is_a(entry: object, kind: type) -> bool:
    return isinstance(entry, type) and issubclass(entry, kind)


def _ranges(cfg: CfgNode) -> Iterator[str]:
    for key, value, allowed in (
        ("FEWSHOT.STAGE", cfg.FEWSHOT.STAGE, ("base", "finetune")),
        ("FEWSHOT.PREDICTOR_INIT", cfg.FEWSHOT.PREDICTOR_INIT, ("keep", "new", "new_classifier")),
        ("MODEL.DICTIONARY.PRESET", cfg.MODEL.DICTIONARY.PRESET, ("paper", "released")),
    ):
        if value not in allowed:
            yield f"{key} must be one of {', '.join(allowed)}, not {value!r}"
    for key, value, least in (
        ("FEWSHOT.CACHE_GB", cfg.FEWSHOT.CACHE_GB, 0),
        ("MODEL.DICTIONARY.NUM_CODEWORDS", cfg.MODEL.DICTIONARY.NUM_CODEWORDS, 1),
        ("MODEL.DICTIONARY.KL_WEIGHT", cfg.MODEL.DICTIONARY.KL_WEIGHT, 0),
        ("MODEL.CONTRASTIVE.WEIGHT", cfg.MODEL.CONTRASTIVE.WEIGHT, 0),
        ("OWN_DATA.TEST_SHARE", cfg.OWN_DATA.TEST_SHARE, 0),
        ("SOLVER.BASE_LR", cfg.SOLVER.BASE_LR, 0),
        ("SOLVER.CHECKPOINT_PERIOD", cfg.SOLVER.CHECKPOINT_PERIOD, 1),
        ("DATALOADER.NUM_WORKERS", cfg.DATALOADER.NUM_WORKERS, 0),
    ):
        if not value >= least:
            yield f"{key} must be at least {least}, not {value}"

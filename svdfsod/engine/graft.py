"""Adding the method to a trained detector, and keeping its detections."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from detectron2.data import DatasetCatalog, MetadataCatalog
from torch.nn import functional as F

from ..data import Dataset, describe_configured
from ..errors import UserError
from ..files import write_text
from ..locations import shipped_configs
from ..recipes import config_from, load_config, non_defaults, read_settings
from ..settings import flatten, nest
from .checkpoints import read_checkpoint, write_checkpoint
from .run import build_seeded
from .surgery import load_weights

_HEADS = {
    "StandardROIHeads": "DictionaryROIHeads",
    "FewShotROIHeads": "DictionaryROIHeads",
    "Res5ROIHeads": "DictionaryRes5ROIHeads",
    "FewShotRes5ROIHeads": "DictionaryRes5ROIHeads",
    "CascadeROIHeads": "DictionaryCascadeROIHeads",
    "FewShotCascadeROIHeads": "DictionaryCascadeROIHeads",
}


def graft(
    weights: str,
    output: Path,
    config_file: str | None = None,
    classes: Sequence[str] = (),
    proportion: float = 0.5,
    overrides: Sequence[str] = (),
) -> Path:
    """Write the checkpoint ``output``, and return the fine-tuning config written beside it.

    G holds nearly all of F, so E = (F + G) / 2 is nearly F, and the dictionary's half of the
    classifier starts at zero.

    Args:
        config_file: the config that ``weights`` was trained with, unless svdfsod wrote it.
        classes: its class names in order, if its data set is not registered here.
        overrides: keys and values in turn, for ``config_file``.
    """
    recipe = output.with_suffix(".yaml")
    if used := [path for path in (output, recipe) if path.exists()]:
        raise UserError(f"{used[0]} exists already; choose another --output")
    if output.suffix != ".pth":
        raise UserError(f"--output must end in .pth, not {output}")
    if config_file is None:
        if classes or overrides:
            raise UserError("--classes and settings go with --config-file")
        source = read_checkpoint(weights)
        cfg = config_from(source["config"])
        dataset = Dataset(weights, tuple(source["classes"]), tuple(source["novel_classes"]), "")
    else:
        cfg = load_config(config_file, [*overrides, *_as_dataset(classes)])
        dataset = describe_configured(cfg)[0]
    if cfg.MODEL.BACKBONE.NAME == "build_svd_backbone":
        raise UserError(f"{weights} has the method already")
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS = "cpu", weights
    plain = build_seeded(cfg)
    loaded, _ = load_weights(plain, cfg, dataset, training=False)

    model = cfg.MODEL
    model.SVD.BACKBONE, model.BACKBONE.NAME = model.BACKBONE.NAME, "build_svd_backbone"
    model.SVD.GAIN, model.SVD.PROPORTION = 0.5, proportion
    if hasattr(plain, "roi_heads"):
        if model.ROI_HEADS.NAME not in _HEADS:
            raise UserError(f"there is no dictionary head for {model.ROI_HEADS.NAME}")
        model.ROI_HEADS.NAME = _HEADS[model.ROI_HEADS.NAME]
    state = build_seeded(cfg).state_dict()
    for key, tensor in plain.state_dict().items():
        grown = state[key].shape != tensor.shape
        state[key] = F.pad(tensor, (0, tensor.shape[1])) if grown else tensor

    output.parent.mkdir(parents=True, exist_ok=True)
    names = {"classes": list(dataset.classes), "novel_classes": list(dataset.novel)}
    training = loaded.checkpoint["training"] if loaded and loaded.checkpoint else None
    write_checkpoint(
        output, {"model": state, "config": flatten(cfg), "training": training, **names}
    )

    data = ("OWN_DATA.",) if cfg.OWN_DATA.TRAIN else () if classes else ("DATASETS.",)
    kept = ("MODEL.", "INPUT.", "TEST.DETECTIONS", "FEWSHOT.DATA_", *data)
    settings = {key: value for key, value in non_defaults(cfg).items() if key.startswith(kept)}
    for key in ("MODEL.DEVICE", "MODEL.ROI_HEADS.NUM_CLASSES", "MODEL.RETINANET.NUM_CLASSES"):
        settings.pop(key, None)
    settings |= read_settings(shipped_configs() / "parts" / "grafted.yaml")
    settings["MODEL.WEIGHTS"] = str(output.resolve())
    write_text(recipe, yaml.safe_dump(nest(settings)))
    return recipe


def _as_dataset(classes: Sequence[str]) -> list:
    """Overrides that put an empty data set of these classes in place of the config's."""
    if not classes:
        return []
    name = "the classes " + ", ".join(classes)
    if name not in DatasetCatalog:
        DatasetCatalog.register(name, list)
        MetadataCatalog.get(name).thing_classes = list(classes)
    return ["DATASETS.TRAIN", [name], "DATASETS.TEST", []]

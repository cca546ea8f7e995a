"""Adding the method to a trained detector's checkpoint, while keeping its detections."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog

from svdfsod.common.errors import UserError
from svdfsod.data import Dataset, describe_configured
from svdfsod.engine.preparing import build_seeded
from svdfsod.modeling.method import add_method, apply_switches
from svdfsod.recipes.resolving import config_from, load_config
from svdfsod.weights.checkpoints import read_detector
from svdfsod.weights.loading import load_weights

from .derived import check_output, write_derived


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
        config_file: the config that ``weights`` was trained with. svdfsod's checkpoints need none.
        classes: its class names in order, if its data set is not registered here.
        overrides: keys and values in turn, for ``config_file``.
    """
    check_output(output)
    if config_file is None:
        if classes or overrides:
            raise UserError("--classes and KEY VALUE settings can be given only with --config-file")
        source = read_detector(weights)
        cfg = config_from(source["config"])
        dataset = Dataset(weights, tuple(source["classes"]), tuple(source["novel_classes"]), "")
    else:
        cfg = load_config(config_file, [*overrides, *_as_dataset(classes)])
        dataset = describe_configured(cfg)[0]
    if cfg.MODEL.BACKBONE.NAME == "build_svd_backbone":
        raise UserError(f"{weights} has the method already")
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS = "cpu", weights
    model = build_seeded(cfg)
    loaded, _ = load_weights(model, cfg, dataset, training=False)

    svd, dictionary = cfg.MODEL.SVD, cfg.MODEL.DICTIONARY
    svd.ENABLED, svd.PROPORTION, svd.BACKBONE = True, proportion, cfg.MODEL.BACKBONE.NAME
    cfg.MODEL.CLASSIFIER.HALVES_APART = True  # or the new half would change the old one's length
    apply_switches(cfg)
    add_method(
        model,
        proportion=proportion,
        levels=svd.LEVELS,
        dictionary=svd.DICTIONARY,
        num_codewords=dictionary.NUM_CODEWORDS,
        kl_weight=dictionary.KL_WEIGHT,
        preset=dictionary.PRESET,
    )
    svd.GAIN = model.backbone.gain

    checkpoint = loaded.checkpoint if loaded and loaded.checkpoint else {}
    fields = {"model": model.state_dict(), "training": checkpoint.get("training")}
    fields |= {"classes": list(dataset.classes), "novel_classes": list(dataset.novel)}
    carried = checkpoint.keys() & {"novel_classes", "prototypes", "seen", "added", "min_score"}
    fields |= {key: checkpoint[key] for key in carried}
    data = ("OWN_DATA.",) if cfg.OWN_DATA.TRAIN else () if classes else ("DATASETS.",)
    return write_derived(output, cfg, fields, data)


def _as_dataset(classes: Sequence[str]) -> list:
    """Overrides that put an empty data set of these classes in place of the config's."""
    if not classes:
        return []
    name = "the classes " + ", ".join(classes)
    if name not in DatasetCatalog:
        DatasetCatalog.register(name, list)
        MetadataCatalog.get(name).thing_classes = list(classes)
    return ["DATASETS.TRAIN", [name], "DATASETS.TEST", []]

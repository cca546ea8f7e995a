"""The plugin's settings. docs/configuration.md describes each."""

from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from . import modeling  # noqa: F401  (registers the parts)
from .data import register_datasets


def add_svdfsod_config(cfg: CfgNode) -> None:
    """Add the settings to a Detectron2 config, and register the parts and the data sets."""
    cfg.MODEL.SVD = CfgNode(
        {"BACKBONE": "build_resnet_fpn_backbone", "PROPORTION": 0.5, "LEVELS": (), "GAIN": 1.0}
    )
    cfg.MODEL.DICTIONARY = CfgNode(
        {
            "NUM_CODEWORDS": 24,
            "KL_WEIGHT": 1.0,
            "PRESET": "paper",
            "CODEWORD_DECAY": 1e-4,
            "SMOOTHING_DECAY": 0.0,
        }
    )
    cfg.MODEL.CLASSIFIER = CfgNode({"TYPE": "linear", "COSINE_SCALE": 20.0, "DROPOUT": 0.0})
    cfg.MODEL.CONTRASTIVE = CfgNode(
        {"WEIGHT": 0.0, "HALVE_AT": (), "MIN_IOU": 0.5, "TEMPERATURE": 0.2, "DIM": 128}
    )
    cfg.MODEL.MPSR = CfgNode(
        {
            "SIZES": (),
            "RPN_LEVELS": (),
            "ROI_LEVELS": (),
            "WEIGHT": 0.1,
            "MIN_OBJECT_SIDE": 0,
            "REGRESSION_FC_DIMS": (),
        }
    )
    cfg.MODEL.DECOUPLE = CfgNode({"ENABLED": False, "RPN_GRADIENT": 0.0, "ROI_GRADIENT": 0.75})
    cfg.MODEL.CALIBRATION = CfgNode(
        {
            "ENABLED": False,
            "PRESET": "default",
            "ENCODER": "vit_small_patch14_dinov2.lvd142m",
            "SIZE": 266,
            "WEIGHT": 0.7,
            "BASE_WEIGHT": 0.5,
            "TEMPERATURE": 20.0,
        }
    )
    cfg.MODEL.EIGENLAYER = CfgNode(
        {"ENABLED": False, "ROUNDS": 3, "SPAN": (0.1, 0.7), "REPLACEMENT": "US"}
    )
    cfg.RETRIEVAL = CfgNode({"FOLDER": "", "SIZE": (256, 128), "DIM": 1024, "COMPARE": False})
    cfg.SOLVER.IMS_PER_MICRO_BATCH = 2
    cfg.FEWSHOT = CfgNode(
        {
            "SPLIT": 1,
            "SHOTS": 10,
            "SEED": 0,
            "CELLS": CfgNode({"COLUMNS": (), "ROWS": ()}),
            "RECIPE": "",
            "VARIANT": "",
            "STAGE": "base",
            "DATA_RULES": "tfa",
            "FREEZE": (),
            "PREDICTOR_INIT": "keep",
            "NOVEL_WEIGHTS": "",
            "CACHE_GB": 4.0,
            "DISK_CACHE_GB": 40.0,
            "CACHE_DIR": "",
            "DATA_ROOT": "",
        }
    )
    cfg.OWN_DATA = CfgNode(
        {"TRAIN": "", "TEST": "", "IMAGES": "", "NOVEL_CLASSES": (), "TEST_SHARE": 0.2}
    )
    register_datasets()
    # iopath 0.1.9 prints a traceback from its unused telemetry when it first opens a file.
    for manager in (PathManager, g_pathmgr):
        manager.set_logging(False)

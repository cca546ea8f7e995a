"""Few-shot object detection with SVD-Dictionary enhancement, as a Detectron2 plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import add_svdfsod_config
    from .engine import Predictor
    from .engine.adding import add_classes
    from .experiments.predict import predict
    from .recipes import load_config

__version__ = "0.1.0"
__all__ = ["Predictor", "add_classes", "add_svdfsod_config", "load_config", "predict"]

_HOMES = {
    "Predictor": ".engine",
    "add_classes": ".engine.adding",
    "predict": ".experiments.predict",
    "add_svdfsod_config": ".config",
    "load_config": ".recipes",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: `svdfsod.layers` and `svdfsod --help` do without Detectron2.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)

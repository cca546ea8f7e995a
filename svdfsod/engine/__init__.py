"""Training and evaluation runs, checkpoints and weights."""

from .checkpoints import read_checkpoint
from .predictor import Predictor
from .restraint import RestraintRelaxation
from .run import evaluate, train
from .surgery import load_weights
from .trainer import Trainer

__all__ = [
    "Predictor",
    "RestraintRelaxation",
    "Trainer",
    "evaluate",
    "load_weights",
    "read_checkpoint",
    "train",
]

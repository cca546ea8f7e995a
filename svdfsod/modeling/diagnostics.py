"""Figures that go to the training log and are no part of the loss."""

from detectron2.utils.events import get_event_storage
from torch import Tensor


def log_scalars(scalars: dict[str, Tensor]) -> None:
    """Put the figures in Detectron2's event storage, if a trainer has opened one."""
    try:
        storage = get_event_storage()
    except AssertionError:
        return
    storage.put_scalars(**{name: value.item() for name, value in scalars.items()})

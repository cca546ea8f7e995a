"""Data sets: the benchmarks, a user's own exports, their file formats, and the loaders."""

from .benchmarks.sources import reading_sources_once
from .catalog import (
    describe,
    describe_configured,
    family_name,
    identify,
    load_configured,
    load_dataset,
    register_dataset,
    register_datasets,
)
from .loading import token_mapping  # noqa: F401
from .loading.loaders import build_test_loader, build_train_loader
from .own.datasets import declared_parts, export_records, unsplit_signatures
from .records import Dataset
from .unlabelled import load_unlabelled

__all__ = [
    "Dataset",
    "build_test_loader",
    "build_train_loader",
    "declared_parts",
    "describe",
    "describe_configured",
    "export_records",
    "family_name",
    "identify",
    "load_configured",
    "load_dataset",
    "load_unlabelled",
    "reading_sources_once",
    "register_dataset",
    "register_datasets",
    "unsplit_signatures",
]

register_datasets()

"""Classifiers that keep learning without forgetting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.bench.dataset import Dataset
    from perdure.bench.diagnostics import activation_drift, switch_trace
    from perdure.bench.experiment import Experiment
    from perdure.bench.loading import load_dataset
    from perdure.bench.papers.reproduce import reproduce
    from perdure.bench.report.document import write_report
    from perdure.bench.sweep import run
    from perdure.errors import PerdureError, PerdureWarning
    from perdure.estimator import ContinualClassifier
    from perdure.heads import LWN, Highway, make_head
    from perdure.methods import Method
    from perdure.model import Model

__all__ = [
    "LWN",
    "ContinualClassifier",
    "Dataset",
    "Experiment",
    "Highway",
    "Method",
    "Model",
    "PerdureError",
    "PerdureWarning",
    "activation_drift",
    "load_dataset",
    "make_head",
    "reproduce",
    "run",
    "switch_trace",
    "write_report",
]

# Each is imported on first use, so that `perdure --help` does not wait for PyTorch.
_MODULES = {
    "bench.dataset": ["Dataset"],
    "bench.diagnostics": ["activation_drift", "switch_trace"],
    "bench.experiment": ["Experiment"],
    "bench.loading": ["load_dataset"],
    "bench.papers.reproduce": ["reproduce"],
    "bench.report.document": ["write_report"],
    "bench.sweep": ["run"],
    "errors": ["PerdureError", "PerdureWarning"],
    "estimator": ["ContinualClassifier"],
    "heads": ["LWN", "Highway", "make_head"],
    "methods": ["Method"],
    "model": ["Model"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"perdure.{module}"), name)
    raise AttributeError(f"module 'perdure' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

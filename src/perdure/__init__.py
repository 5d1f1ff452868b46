"""Classifiers that keep learning without forgetting.

`__all__` is the public API, with that of `perdure.heads`, `perdure.methods` and `perdure.network`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure.errors import naming_extras

__version__ = "0.3.0"

if TYPE_CHECKING:
    from perdure.analysis.compare import HarmfulLessonError
    from perdure.bench.data.dataset import Dataset
    from perdure.bench.diagnostics import activation_drift, switch_trace
    from perdure.bench.loading import load_dataset
    from perdure.bench.papers.reproduce import reproduce
    from perdure.bench.reporting import write_report
    from perdure.bench.results import Result, to_frame
    from perdure.bench.running.experiment import Experiment
    from perdure.bench.running.sweep import run
    from perdure.bench.running.training import Event
    from perdure.bench.running.tuning import Study, tune
    from perdure.errors import PerdureError, PerdureWarning
    from perdure.estimator import ContinualClassifier, ContinualMultiLabelClassifier
    from perdure.heads import LWN, Highway, make_head
    from perdure.learners.base import Examples, Learner, LearnerSettings, Problem, require_layout
    from perdure.learners.registry import register_learner
    from perdure.methods import Method
    from perdure.model import Model
    from perdure.network import Buffer
    from perdure.task import Task

# Each is imported on first use, so that only what needs PyTorch waits for it.
_MODULES = {
    "bench.data.dataset": ["Dataset"],
    "bench.diagnostics": ["activation_drift", "switch_trace"],
    "bench.running.experiment": ["Experiment"],
    "bench.loading": ["load_dataset"],
    "bench.papers.reproduce": ["reproduce"],
    "bench.reporting": ["write_report"],
    "bench.results": ["Result", "to_frame"],
    "bench.running.sweep": ["run"],
    "bench.running.training": ["Event"],
    "bench.running.tuning": ["Study", "tune"],
    "errors": ["PerdureError", "PerdureWarning"],
    "estimator": ["ContinualClassifier", "ContinualMultiLabelClassifier"],
    "heads": ["LWN", "Highway", "make_head"],
    "learners.base": ["Examples", "Learner", "LearnerSettings", "Problem", "require_layout"],
    "learners.registry": ["register_learner"],
    "methods": ["Method"],
    "model": ["Model"],
    "network": ["Buffer"],
    "task": ["Task"],
    "analysis.compare": ["HarmfulLessonError"],
}
__all__ = [
    "LWN",
    "Buffer",
    "ContinualClassifier",
    "ContinualMultiLabelClassifier",
    "Dataset",
    "Event",
    "Examples",
    "Experiment",
    "HarmfulLessonError",
    "Highway",
    "Learner",
    "LearnerSettings",
    "Method",
    "Model",
    "PerdureError",
    "PerdureWarning",
    "Problem",
    "Result",
    "Study",
    "Task",
    "activation_drift",
    "load_dataset",
    "make_head",
    "register_learner",
    "reproduce",
    "require_layout",
    "run",
    "switch_trace",
    "to_frame",
    "tune",
    "write_report",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            with naming_extras():
                return getattr(import_module(f"perdure.{module}"), name)
    raise AttributeError(f"module 'perdure' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

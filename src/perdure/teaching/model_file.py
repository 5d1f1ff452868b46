"""Saving and loading, as docs/model-files.md lays out.

A checksum only catches accidents, since anyone can compute one. So every value in a file is
checked too, and every size against the tensors that are really there, before anything is built.
"""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from perdure.errors import PerdureError, PerdureWarning
from perdure.inputs.description import InputDescription
from perdure.inputs.devices import resolve_device
from perdure.inputs.labels import label_text
from perdure.inputs.limits import check_classes
from perdure.learners.random_layer import expanded_size
from perdure.methods import ER, GEM, METHODS, make_method
from perdure.storage import locked, previous_version, write_atomically
from perdure.teaching import tensor_file
from perdure.teaching.history import History, Lesson
from perdure.teaching.knowledge import Knowledge, are_alike
from perdure.teaching.network import NetworkLearner
from perdure.teaching.settings import Settings

PathLike = str | os.PathLike[str]
Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]
_MAX_EXAMPLES = 2**44


def save(path: PathLike, knowledge: Knowledge, description: InputDescription) -> None:
    path = Path(path).expanduser()
    record = {
        "settings": asdict(knowledge.settings),
        "input": description.to_json(),
        "labels": knowledge.labels,
        "dropped": sorted(knowledge.dropped),
        "lessons": [vars(lesson) for lesson in knowledge.history.lessons],
        "total_lessons": knowledge.history.total,
    }
    content = tensor_file.serialised(json.dumps(record), knowledge.learner.state())
    with locked(path):
        _write(path, content)


def _write(path: Path, content: bytes) -> None:
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise PerdureError(f"Cannot save to {path}, which is read-only or is not a file.")
    try:
        write_atomically(path, content, keep_previous=True)
    except OSError as error:
        message = f"Could not save {path} ({error.strerror}). It is as it was."
        raise OSError(error.errno, message) from error


def revert(path: PathLike) -> tuple[Knowledge, InputDescription]:
    """Swap a model file with its previous version, and give what it then holds."""
    path = Path(path).expanduser()
    previous = previous_version(path)
    if not previous.is_file():
        raise PerdureError(f"{path} has no previous version to go back to ({previous.name}).")
    with locked(path):
        restored = load(previous)
        _write(path, previous.read_bytes())
    return restored


def load(path: PathLike, device: str = "cpu") -> tuple[Knowledge, InputDescription]:
    path, device = Path(path).expanduser(), resolve_device(device)
    record, tensors = tensor_file.read(path)
    try:
        return _rebuilt(json.loads(record), tensors, device)
    except PerdureError as error:
        raise tensor_file.damaged(path, str(error).rstrip(".")) from error
    except (
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise tensor_file.damaged(path, "its record lacks a value or has a wrong one") from error


def _rebuilt(
    record: dict[str, Any], tensors: Mapping[str, Tensor], device: str
) -> tuple[Knowledge, InputDescription]:
    description = InputDescription.from_json(record["input"])
    n_features = description.n_features
    settings = Settings(**record["settings"]).resolved(n_features)
    labels, dropped = tuple(record["labels"]), frozenset(record["dropped"])
    check_classes(len(labels), "it")
    names = {label_text(label, "a class") for label in labels}
    _require(len(names) == len(labels) and are_alike(labels) and dropped < names, "class names")
    history = History(tuple(map(_lesson, record["lessons"])), int(record["total_lessons"]))

    _require(all(map(_is_finite, tensors.values())), "numbers")
    if settings.is_closed_form:
        expected = _closed_form_layout(settings, n_features, len(labels))
        _require(_layout(tensors) == expected, "tensors")
    else:
        _check_network(settings, n_features, len(labels), tensors)
    _require(bool(((tensors["counts"] > 0) & (tensors["counts"] < _MAX_EXAMPLES)).all()), "counts")
    learner = settings.learner(n_features, len(labels), device)
    learner.load_state(tensors)
    return Knowledge(settings, n_features, learner, labels, dropped, history), description


def _is_finite(tensor: Tensor) -> bool:
    """One NaN or infinity spoils a sum, which takes no memory to compute."""
    kinds = (torch.float64, torch.float32, torch.int64, torch.bool)
    return tensor.dtype in kinds and bool(tensor.sum().isfinite())


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise PerdureError(f"its {part} are not those of a model with its settings")


def _lesson(stored: dict[str, Any]) -> Lesson:
    lesson = Lesson(**stored)
    kinds = [type(getattr(lesson, field.name)) for field in fields(lesson)]
    _require(kinds == [str, int, int, str, str, dict], "lessons")
    _require(all(isinstance(name, str) for name in lesson.renamed.values()), "lessons")
    return lesson


def _layout(tensors: Mapping[str, Tensor]) -> Layout:
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


def _closed_form_layout(settings: Settings, n_features: int, n_classes: int) -> Layout:
    is_exact = settings.head == "exact"
    size = expanded_size(n_features, settings.width or 0) if is_exact else n_features
    return {
        "scaling.by_column": (torch.bool, ()),
        "scaling.settled": (torch.bool, ()),
        "scaling.centre": (torch.float64, (n_features,)),
        "scaling.gain": (torch.float64, (n_features,)),
        "counts": (torch.int64, (n_classes,)),
        "class_sums": (torch.float64, (n_classes, size)),
        "weight": (torch.float64, (n_classes, size)),
        "bias": (torch.float64, (n_classes,)),
    } | ({"gram": (torch.float64, (size * (size + 1) // 2,))} if is_exact else {})


def _check_network(
    settings: Settings, n_features: int, n_classes: int, tensors: Mapping[str, Tensor]
) -> None:
    """Compare with a network of these settings that has learnt one row."""
    least = settings.hidden * (n_features + settings.hidden + n_classes)
    _require(sum(tensor.numel() for tensor in tensors.values()) >= least, "tensors")
    once = Settings(settings.head, settings.method, hidden=settings.hidden, epochs=1)
    example = NetworkLearner(once, n_features, n_classes, "cpu")
    with warnings.catch_warnings(action="ignore", category=PerdureWarning):
        example.learn([(torch.zeros(1, n_features), torch.zeros(1, dtype=torch.int64))])
    layout = _layout(example.state())
    _require(tensors["tasks"].numel() == 1 and 0 < int(tensors["tasks"]) < _MAX_EXAMPLES, "counts")
    method = make_method(settings.method)
    if type(method) not in METHODS.values():  # Only its author knows how its tensors grow.
        layout = {name: kind for name, kind in layout.items() if not name.startswith("method.")}
        tensors = {name: t for name, t in tensors.items() if not name.startswith("method.")}
    kept = tensors["method.y"].numel() if "method.y" in tensors else 1
    grown = {"method.x": (1, kept, n_features), "method.y": (1, kept), "method.tasks": (1, kept)}
    grown["method.sizes"] = (int(tensors["tasks"]),)
    expected = {name: (dtype, grown.get(name, shape)) for name, (dtype, shape) in layout.items()}
    _require(_layout(tensors) == expected, "tensors")
    if isinstance(method, ER | GEM) and "method.y" in tensors:
        _check_rehearsed(method.memory, n_classes, tensors)


def _check_rehearsed(memory: int, n_classes: int, tensors: Mapping[str, Tensor]) -> None:
    labels = tensors["method.y"][0].tolist()
    _require(bool(labels) and all(0 <= y < n_classes for y in labels), "labels")
    if "method.sizes" in tensors:
        sizes = tensors["method.sizes"].tolist()
        _require(min(sizes) > 0 and sum(sizes) == len(labels), "sizes")
    if "method.seen" in tensors:
        seen = int(tensors["method.seen"])
        _require(len(labels) == min(seen, memory) and seen < _MAX_EXAMPLES, "sizes")

"""What `Model` and the estimators share: one implementation of each operation on a model."""

import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from perdure.analysis.summary import summary
from perdure.core.rows import Rows
from perdure.core.state import State
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.base import LearnerSettings, Problem, whole_number
from perdure.learners.registry import check_keywords, learner_settings, settings_named
from perdure.store import model_file
from perdure.store.model_file import PathLike
from perdure.store.schema import MAX_SEED, Label

# Kept outside the classifiers, since a lock can be neither pickled nor cloned.
_WRITERS: "WeakKeyDictionary[Classifier, threading.RLock]" = WeakKeyDictionary()


class Classifier:
    """Holds one immutable `State`, and swaps it for the next.

    Changes from several threads take turns. A reader takes the state once and never waits, so
    it sees the model before a change or after it.
    """

    _state: State | None = None

    def merge(self, *others: Self, force: bool = False) -> Self:
        """Add what `others` have learnt to this one. `force` lets a shared lesson count double."""

        def merged(state: State) -> State:
            for other in others:
                state = state.merged(other._taught, force)
            return state

        return self._change(merged)

    def rename(self, old: Label, new: Label, *, pool: bool = False) -> Self:
        """Give a class another name. With `pool` that may be another class's, making them one."""
        return self._change(lambda now: now.renamed(plain_label(old), plain_label(new), pool))

    def drop(self, label: Label) -> Self:
        """Stop a class from being predicted. What its examples taught stays in the model."""
        return self._change(lambda now: now.without_class(label))

    def blank(self) -> Self:
        """An untaught model with these settings, columns and scales, so the two can merge."""
        return self._twin()._hold(self._taught.blank())

    def info(self) -> dict[str, Any]:
        """Classes, counts, lessons, size, and what the model retains, as plain values."""
        return summary(self._taught)

    def save(self, path: PathLike) -> None:
        """Write the model file in one step, and keep the version that it replaces."""
        model_file.save(path, self._taught)

    def export(self, path: PathLike) -> None:
        """Write one ONNX file from features to probabilities, with the class names inside."""
        from perdure.export.graph import export_onnx

        path, state = Path(path).expanduser(), self._taught
        if path.exists() and path.suffix.lower() != ".onnx":
            raise PerdureError(f"The file to replace must end in .onnx, unlike {path}.")
        export_onnx(path, state)

    # For subclasses

    def _twin(self) -> Self:
        """An untaught classifier with the same arguments."""
        raise NotImplementedError

    def _hold(self, state: State) -> Self:
        self._state = state
        return self

    @property
    def _taught(self) -> State:
        state = self._state
        if not (state and state.labels):
            raise PerdureError("The model has not been taught anything yet. Call learn first.")
        return state

    @property
    def _writing(self) -> threading.RLock:
        """Held from reading the state to replacing it."""
        return _WRITERS.setdefault(self, threading.RLock())

    def _change(self, change: Callable[[State], State]) -> Self:
        with self._writing:
            return self._hold(change(self._taught))

    def _subtract(self, lesson: Iterable[Rows], name: str, force: bool) -> dict[str, float]:
        with self._writing:
            after, counts = self._taught.untaught(lesson, name, force)
            if not after.predicted:
                raise PerdureError(
                    "That would leave no class to predict. Start a new model instead."
                )
            self._hold(after)
        return counts


def chosen_settings(keywords: dict[str, Any]) -> tuple[LearnerSettings, int]:
    """The learner's settings and the seed, from `head`, `seed` and any other keywords."""
    settings = learner_settings(**keywords)
    check_keywords(settings, keywords)
    return settings, whole_number("seed", keywords.get("seed", 0), 0, MAX_SEED)


def starting_point(keywords: dict[str, Any], description: InputDescription, device: str) -> State:
    settings, seed = chosen_settings(keywords)
    return State.empty(settings, description, seed, device)


def conflict(
    settings: LearnerSettings, seed: int, keywords: dict[str, Any], problem: Problem | None = None
) -> str | None:
    """Words for a keyword that asks for another setting than a model's own."""
    if not keywords:
        return None
    own = settings.stored() | {"seed": seed}
    asked, asked_seed = chosen_settings({"head": own["head"], "seed": seed} | keywords)
    named = {*keywords, *settings_named(keywords.get("head", own["head"]))}
    given = asked.stored() | {"seed": asked_seed}
    # A setting may also agree as a new model would have it: `width=None` is the usual width.
    settled = given | (asked.for_new_model(problem).stored() if problem else {})
    for name, value in settled.items():
        mine = own.get(name, value)
        # A bare name stands for the settings that it had when the model was set up.
        is_its_name = isinstance(mine, str) and mine.partition(":")[0] == keywords.get(name)
        if name in named and mine not in (value, given.get(name, value)) and not is_its_name:
            return f"{name} {own[name]}, not {value}"
    return None


def lesson_taught(
    before: State, lesson: Iterable[Rows], name: str, repeats: str, given: Iterable[Label] = ()
) -> tuple[State, dict[str, float]]:
    """`State.taught`, with its warnings. A repeat is `skipped`, `noted` or `forced`.

    A learner without sums gains from a second pass, so there a repeat is not worth noting.
    """
    after, counts = before.taught(lesson, name, given)
    is_wanted = repeats == "forced" or (repeats == "noted" and not before.learner.keeps_sums)
    if not is_wanted and (earlier := after.repeats(before)):
        outcome = "now count double."
        if repeats == "skipped":
            outcome = "would count double, so they were left out. To teach them again, force it."
            after, counts = before, {}
        message = f"The rows of {name} were already taught ({earlier}) and {outcome}"
        warnings.warn(message, PerdureWarning, stacklevel=3)
    after.warn_of_changes(before)
    return after, counts


def plain_label(label: Any) -> Any:
    """NumPy's scalars as Python's, and bytes as text, so that a file can hold them."""
    label = label.item() if isinstance(label, np.generic) else label
    return label_text(label) if isinstance(label, bytes) else label

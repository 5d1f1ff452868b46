"""A model file or a bundle as the routes see it, and the answers that their scores give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import perdure_runtime
from perdure.analysis.answers import label_threshold, novelty_or_none
from perdure.core.state import State
from perdure.data.memory_source import Inline
from perdure.data.rows import Source
from perdure.errors import PerdureError, unknown
from perdure.service.background import GoOn
from perdure.service.live import LiveModel
from perdure.service.schemas import Answer, Column, Count, Input, Ranked, Summary
from perdure_runtime.bundle import MANIFEST

_KINDS = {"text": "text", "images": "pictures"}
_COLUMN_KINDS = {"image": "picture", "either": "category"}


@dataclass(frozen=True)
class Scorer:
    """What it takes to turn one version's probabilities into answers."""

    classes: Sequence[str]
    multi_label: bool
    min_confidence: float
    max_novelty: float
    version: int | None


@dataclass(frozen=True)
class Scored:
    """One input's `probabilities` [classes], which are None if it cannot be used."""

    by: Scorer
    probabilities: np.ndarray | None = None
    novelty: float | None = None

    def answer(
        self, top: int = 0, min_confidence: float | None = None, allowed: list[str] | None = None
    ) -> Answer:
        """`min_confidence` replaces the stored thresholds, and only `allowed` classes compete."""
        by, probabilities = self.by, self.probabilities
        if probabilities is None:
            return Answer(label=None, confidence=None, novelty=None, ranking=[], version=by.version)
        names = by.classes
        if allowed:
            for name in set(allowed).difference(names):
                raise unknown("class", name, names)
            kept = np.isin(names, allowed)
            names, probabilities = np.array(names)[kept].tolist(), probabilities[kept]
            if not by.multi_label:
                probabilities = np.maximum(probabilities, np.finfo(float).tiny)
                probabilities = probabilities / probabilities.sum()
        least, most = by.min_confidence, by.max_novelty
        if min_confidence is not None:
            least, most = min_confidence, 1.0
        order = np.argsort(-probabilities, kind="stable")
        label: Any = names[order[0]]
        confidence: Any = probabilities[order[0]]
        if by.multi_label:
            given = order[probabilities[order] >= label_threshold(least)]
            label, confidence = [names[at] for at in given], probabilities[given].tolist()
        elif confidence < least or (self.novelty or 0) > most:
            label = None
        return Answer(
            label=label,
            confidence=confidence,
            novelty=self.novelty,
            ranking=[Ranked(label=names[at], confidence=probabilities[at]) for at in order[:top]],
            version=by.version,
        )


def scored(state: State, source: Source) -> list[Scored]:
    """One for each row, usable or not."""
    fit, found = state.calibration, []
    by = Scorer(
        state.class_names,
        state.multi_label,
        fit.min_confidence,
        fit.max_novelty,
        getattr(state, "version", None),
    )
    for chunk in source.chunks():
        rows = [Scored(by)] * len(chunk.usable)
        if len(x := chunk.features):
            novelty = novelty_or_none(state, x)
            novelties = [None] * len(x) if novelty is None else novelty.tolist()
            places = np.flatnonzero(chunk.usable)
            for at, *scores in zip(places, state.probabilities(x), novelties, strict=True):
                rows[at] = Scored(by, *scores)
        found += rows
    return found


class Served(Protocol):
    def scores(self, inputs: list[Input]) -> list[Scored]: ...

    def info(self) -> dict[str, Any]: ...

    def summary(self) -> Summary: ...

    def work(self, go_on: GoOn) -> None:
        """Pick up what another process has written."""


class ServedModel:
    def __init__(self, live: LiveModel) -> None:
        self.live, self.work = live, live.work

    def scores(self, inputs: list[Input]) -> list[Scored]:
        model = self.live.taught
        assert model.state is not None
        return scored(model.state, model.read(Inline(inputs), None, "ignored"))

    def info(self) -> dict[str, Any]:
        model = self.live.model
        return model.info() if model.classes else {"examples": 0, "classes": {}}

    def summary(self) -> Summary:
        name, state = self.live.path.name, self.live.model.state
        if not state:
            return Summary(name=name)
        described = state.description
        return _summary(
            described.kind,
            ((column.name, column.role) for column in described.inputs),
            name=name,
            multi_label=described.multi_label,
            classes=[Count(name=one, examples=state.counts[one]) for one in state.class_names],
            dropped=sorted(state.dropped),
            examples=state.examples,
        )


class ServedBundle:
    """A folder that `export --bundle` wrote. It cannot learn."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: object = None
        self.work()

    def work(self, go_on: GoOn | None = None) -> None:
        manifest = self._folder / MANIFEST
        status = manifest.stat() if manifest.exists() else None
        stamp = status and (status.st_ino, status.st_mtime_ns)
        if not stamp or stamp != self._seen:
            try:
                self._bundle, self._seen = perdure_runtime.load(self._folder), stamp
            except perdure_runtime.InputError as error:
                raise PerdureError(str(error)) from error

    def scores(self, inputs: list[Input]) -> list[Scored]:
        bundle = self._bundle
        try:
            found = bundle.answers(inputs, paths=False)
        except perdure_runtime.InputError as error:
            raise PerdureError(str(error)) from error
        limits = bundle.min_confidence, bundle.max_novelty
        by = Scorer(bundle.classes, bundle.multi_label, *limits, getattr(bundle, "version", None))
        return [
            Scored(by) if one.confidence is None else Scored(by, one.probabilities, one.novelty)
            for one in found
        ]

    def info(self) -> dict[str, Any]:
        bundle = self._bundle
        described = {"kind": bundle.kind, "multi_label": bundle.multi_label}
        return {"classes": dict.fromkeys(bundle.classes), "input": described}

    def summary(self) -> Summary:
        bundle = self._bundle
        return _summary(
            bundle.kind,
            ((column["name"], column["role"]) for column in bundle.columns),
            name=self._folder.resolve().name,
            multi_label=bundle.multi_label,
            classes=[Count(name=name) for name in bundle.classes],
        )


def _summary(kind: str, columns: Iterable[tuple[str, str]], **more: Any) -> Summary:
    """From the kind of a model's input, and each of its columns' name and role."""
    named = [
        Column.model_validate({"name": name, "kind": _COLUMN_KINDS.get(role, role)})
        for name, role in columns
        if name
    ]
    shown = _KINDS.get(kind, "records" if named else "numbers")
    return Summary.model_validate({"kind": shown, "columns": named, **more})

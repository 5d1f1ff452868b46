"""A model file or a bundle as the routes see it, and the answers that their scores give."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from perdure.analysis.answers import labels_given, novelty_or_none, thresholds
from perdure.core.state import State
from perdure.data.memory_source import Inline
from perdure.data.rows import Source
from perdure.errors import PerdureError
from perdure.export.bundled import open_bundle
from perdure.model import Model
from perdure.service.background import GoOn
from perdure.service.live import LiveModel
from perdure.service.schemas import AnswerReply, Input, Ranked, Summary

_KINDS = {"text": "text", "images": "pictures"}
_COLUMN_KINDS = {"image": "picture", "either": "category"}


@dataclass(frozen=True)
class Scored:
    """One input's `probabilities` of the `classes`, which are None if it cannot be used."""

    state: State
    classes: list[str]
    probabilities: np.ndarray | None = None
    novelty: float | None = None

    def answer(
        self, top: int = 0, min_confidence: float | None = None, allowed: list[str] | None = None
    ) -> AnswerReply:
        """`min_confidence` replaces the stored thresholds, and only `allowed` classes compete."""
        state, names, probabilities = self.state, self.classes, self.probabilities
        if probabilities is None:
            return AnswerReply(
                label=None, confidence=None, novelty=None, ranking=[], version=state.version
            )
        if allowed:
            kept = np.isin(names, allowed)
            names, probabilities = np.array(names)[kept].tolist(), probabilities[kept]
            if not state.multi_label:
                probabilities = np.maximum(probabilities, np.finfo(float).tiny)
                probabilities = probabilities / probabilities.sum()
        limits, novelty = thresholds(state, min_confidence), np.array([self.novelty or 0])
        given = labels_given(state, probabilities[None], *limits, novelty)
        order = np.argsort(-probabilities, kind="stable")
        label: Any = [names[at] for at in order[: given.sum()]]
        confidence: Any = probabilities[order[: len(label)]].tolist()
        if not state.multi_label:
            label, confidence = next(iter(label), None), probabilities.max()
        return AnswerReply(
            label=label,
            confidence=confidence,
            novelty=self.novelty,
            ranking=[Ranked(label=names[at], confidence=probabilities[at]) for at in order[:top]],
            version=state.version,
        )


def scored(state: State, source: Source) -> list[Scored]:
    """One for each row, usable or not."""
    classes, found = state.class_names, []
    for rows in source.rows():
        run = [Scored(state, classes)] * len(rows)
        if len(x := source.featurise(rows.take(rows.usable))):
            novelty = novelty_or_none(state, x)
            novelties = [None] * len(x) if novelty is None else novelty.tolist()
            places = np.flatnonzero(rows.usable)
            for at, *scores in zip(places, state.probabilities(x), novelties, strict=True):
                run[at] = Scored(state, classes, *scores)
        found += run
    return found


def predicted(state: State, names: list[str]) -> list[str]:
    """The classes that these names mean, be they present names or old ones."""
    classes = [state.class_named(name) for name in names]
    for name in state.dropped.intersection(classes):
        raise PerdureError(f"The class {name!r} has been dropped, so it cannot be answered.")
    return classes


class Served:
    """A live model, or without one the bundle at `path`."""

    def __init__(self, path: Path, live: LiveModel | None) -> None:
        self.live, self._path = live, path
        self._bundle = None if live else open_bundle(path)

    @property
    def model(self) -> Model:
        if self.live:
            return self.live.model
        assert self._bundle is not None
        return Model.around(self._bundle)

    def work(self, go_on: GoOn) -> None:
        """Pick up what another process has written."""
        if self.live:
            self.live.work(go_on)
        elif self._bundle and self._bundle.bundle.is_replaced():
            self._bundle = open_bundle(self._path)

    def scores(self, inputs: list[Input]) -> list[Scored]:
        model = self.live.taught if self.live else self.model
        assert model.state is not None
        return scored(model.state, model.read(Inline(inputs), None, "ignored"))

    def info(self) -> dict[str, Any]:
        model = self.model
        return model.info() if model.classes else {"examples": 0, "classes": {}}

    def summary(self) -> Summary:
        return summary_of(self.model.state, self._path.name)


def summary_of(state: State | None, name: str = "") -> Summary:
    if not state:
        return Summary(name=name)
    columns = [
        {"name": column.name, "kind": _COLUMN_KINDS.get(column.role, column.role)}
        for column in state.description.inputs
        if column.name
    ]
    return Summary.model_validate(
        {
            "name": name,
            "kind": _KINDS.get(state.description.kind, "records" if columns else "numbers"),
            "columns": columns,
            "multi_label": state.multi_label,
            "classes": [{"name": x, "examples": state.counts[x]} for x in state.class_names],
            "dropped": sorted(state.dropped),
            "examples": state.examples,
        }
    )

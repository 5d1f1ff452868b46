"""Predictions, one for every row of the input, and their form as CSV."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

import numpy as np

from perdure.analysis.batches import spans
from perdure.analysis.sheets import as_cell, write_sheet
from perdure.core.state import State
from perdure.data.rows import Chunk, Source
from perdure.data.spreadsheets import UNSURE
from perdure.errors import PerdureError

Prediction = Any
"""A class's name, or from a multi-label model a list of names, the most probable first."""


class _Fields(NamedTuple):
    cells: Sequence[str]
    label: Prediction | None
    ranking: list[tuple[str, float]]


class Answer(_Fields):
    """The prediction for one row. It unpacks as `cells, label, ranking`.

    Attributes:
        cells: the row as it was read, or the picture's path.
        label: the most probable class, or a multi-label model's list of labels. None if the row
            fails a threshold or is unusable.
        ranking: the `top` classes with their probabilities, and in a multi-label model at least
            those in `label`. It is empty for an unusable row, such as a broken picture.
        novelty: how unlike everything taught the row is, from 0 to 1. None unless it was asked
            for and the learner can tell.
    """

    novelty: float | None = None


@dataclass(frozen=True)
class Answers:
    """Iterates over an `Answer` for each row, reading the data as it goes.

    Attributes:
        top: how many classes are ranked.
        min_confidence, max_novelty: the thresholds that apply.
        novelty: whether the answers have their novelty.
    """

    _state: State
    _source: Source
    top: int
    min_confidence: float
    max_novelty: float = 1.0
    novelty: bool = False
    _watch: Callable[[Chunk, list[Answer]], None] | None = None

    def __iter__(self) -> Iterator[Answer]:
        for chunk in self._source.chunks():
            scored = (
                found
                for span in spans(len(chunk.features), len(self._state.labels))
                for found in self._scored(chunk.features[span])
            )
            answers = []
            for cells, usable in zip(chunk.cells, chunk.usable, strict=True):
                label, ranking, novelty = next(scored) if usable else (None, [], None)
                answers.append(Answer(cells, label, ranking))
                if self.novelty:
                    answers[-1].novelty = novelty
            if self._watch:
                self._watch(chunk, answers)
            yield from answers

    def _scored(
        self, features: np.ndarray
    ) -> Iterator[tuple[Prediction | None, list[tuple[str, float]], float | None]]:
        state, novelties = self._state, None
        names, probabilities = state.class_names, state.probabilities(features)
        if self.novelty or self.max_novelty < 1:
            novelties = novelty_or_none(state, features)
        given = np.zeros(len(features), int)
        if state.multi_label:
            given = (probabilities >= label_threshold(self.min_confidence)).sum(1)
        best = _ranked(probabilities, max(self.top, given.max()))
        for outputs, values, count, novelty in zip(
            best.tolist(),
            np.take_along_axis(probabilities, best, 1).tolist(),
            given.tolist(),
            [None] * len(features) if novelties is None else novelties.tolist(),
            strict=True,
        ):
            ranking = [(names[output], p) for output, p in zip(outputs, values, strict=True)]
            if state.multi_label:
                yield (
                    [name for name, _ in ranking[:count]],
                    ranking[: max(self.top, count)],
                    novelty,
                )
            elif values[0] >= self.min_confidence and (novelty or 0) <= self.max_novelty:
                yield ranking[0][0], ranking, novelty
            else:
                yield None, ranking, novelty

    def write_csv(self, file: TextIO, unknown: str = UNSURE) -> None:
        """The input's columns, `label`, `confidence` and any `novelty`, then `label_2` and on."""
        state = self._state
        self.require_free(unknown)
        if self.novelty:  # A learner that cannot tell says so here.
            state.novelty(np.zeros((1, state.description.n_features)))
        added = ["label", "confidence", *["novelty"] * self.novelty]
        added += [f"{part}_{n}" for n in range(2, self.top + 1) for part in ("label", "confidence")]

        def line(answer: Answer) -> list[str]:
            cells, label, ranking = answer
            if not ranking:
                return [*cells, *[""] * len(added)]
            shown = ranking[: len(label) if isinstance(label, list) else 1]
            found = [unknown if label is None else as_cell(label)]
            found.append(as_cell([f"{p:.4f}" for _, p in shown]))
            if self.novelty:
                found.append(f"{answer.novelty:.4f}")
            others = (part for name, p in ranking[1 : self.top] for part in (name, f"{p:.4f}"))
            return [*cells, *found, *others]

        write_sheet(file, self._source.header, added, map(line, self))

    def require_free(self, unknown: str) -> None:
        """Refuse a word for unanswered rows that is also the name of a class."""
        may_abstain = (self.min_confidence or self.max_novelty < 1) and not self._state.multi_label
        if may_abstain and unknown in self._state.class_names:
            raise PerdureError(
                f"The model has a class {unknown!r}, so choose another word for the rows that it "
                "is unsure of (--unknown)."
            )


def answers_for(
    state: State, source: Source, top: int, min_confidence: float | None, novelty: bool
) -> Answers:
    """With the stored thresholds, unless `min_confidence` replaces them."""
    stored, top = state.calibration, min(top, len(state.predicted))
    if min_confidence is None:
        return Answers(state, source, top, stored.min_confidence, stored.max_novelty, novelty)
    return Answers(state, source, top, min_confidence, 1.0, novelty)


def label_threshold(min_confidence: float) -> float:
    """The probability from which a multi-label model gives a label."""
    return min_confidence or 0.5


def chosen(state: State, probabilities: np.ndarray) -> list[Prediction]:
    """Each row's answer, with no row left unanswered."""
    names = state.class_names
    if not state.multi_label:
        return [names[output] for output in probabilities.argmax(1).tolist()]
    counts = (probabilities >= label_threshold(state.calibration.min_confidence)).sum(1)
    ranked = zip(_ranked(probabilities, counts.max()).tolist(), counts, strict=True)
    return [[names[output] for output in outputs[:count]] for outputs, count in ranked]


def best_guesses(state: State, features: np.ndarray) -> list[Prediction]:
    """`chosen`, for any number of rows."""
    parts = (features[span] for span in spans(len(features), len(state.labels)))
    return [one for part in parts for one in chosen(state, state.probabilities(part))]


def novelty_or_none(state: State, features: np.ndarray) -> np.ndarray | None:
    try:
        return state.novelty(features)
    except PerdureError:  # The learner cannot tell.
        return None


def _ranked(probabilities: np.ndarray, top: int) -> np.ndarray:
    """The `top` most probable outputs of each row. Of equal ones, the first comes first."""
    if top > 16:
        return np.argsort(-probabilities, 1, kind="stable")[:, :top]
    left, rows = probabilities.copy(), np.arange(len(probabilities))
    best = np.empty((len(rows), top), np.int64)
    for rank in range(top):  # A few passes cost far less than sorting thousands of classes.
        best[:, rank] = left.argmax(1)
        left[rows, best[:, rank]] = -1
    return best

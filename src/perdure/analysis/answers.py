"""Predictions, one for every row of the input, and the tables in which results are given."""

import csv
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

import numpy as np

from perdure.core.state import State
from perdure.data.rows import UNSURE, Rows, Source, inert
from perdure.errors import PerdureError, import_extra
from perdure_runtime.cells import column_key

SCORES_AT_ONCE = 1 << 22
LINES_SHOWN = 30

Prediction = Any
"""A class's name, or from a multi-label model a list of names, the most probable first."""
Lines = tuple[Sequence[str], Iterable[Sequence[Any]]]
"""A table's header and its rows."""


class Sheet:
    """A result with a line for each row: the input's cells, and then what was found."""

    def _lines(self) -> Lines:
        raise NotImplementedError

    def write_csv(self, file: TextIO) -> None:
        """Write what the command prints. Once it is filled in or corrected, `learn` takes it."""
        write_sheet(file, *self._lines())

    def to_frame(self) -> Any:
        """The same as a pandas data frame, with None where there is no label."""
        header, lines = self._lines()
        return import_extra("pandas", "frames").DataFrame(list(lines), columns=list(header))

    def _repr_html_(self) -> str:
        return table_html(*self._lines())


def header_of(header: Sequence[str], added: Sequence[str]) -> list[str]:
    """The input's columns and then the `added` ones. Its own `label` becomes `input_label`."""
    ours, names = {column_key(name) for name in added}, []
    taken = ours | {column_key(name) for name in header}
    for name in header:
        if column_key(name) in ours:
            while column_key(name) in taken:
                name = f"input_{name}"
        names.append(name)
    return [*names, *added]


def write_sheet(file: TextIO, header: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    lines = iter(lines)
    first = list(islice(lines, 1))  # Most mistakes show here, before anything is written.
    cells = ([inert(as_cell(one)) for one in line] for line in chain([header], first, lines))
    csv.writer(_UnixLines(file)).writerows(cells)


def as_cell(value: Any) -> str:
    """A text, a figure, or several of them, such as all of a row's labels."""
    if isinstance(value, list | tuple):
        return "|".join(map(as_cell, value))
    return f"{value:.4f}" if isinstance(value, float) else "" if value is None else str(value)


@dataclass(frozen=True)
class _UnixLines:
    """Ends rows with LF alone. Told to do that, `csv` would leave a CR inside a cell unquoted."""

    file: TextIO

    def write(self, row: str) -> None:
        self.file.write(row[:-2] + "\n")


def table_html(
    header: Sequence[str],
    lines: Iterable[Sequence[Any]],
    caption: str = "",
    pictures: Sequence[bytes] = (),
) -> str:
    def cell(value: Any, tag: str = "td") -> str:
        side = "right" if isinstance(value, int | float) else "left"
        return f'<{tag} style="text-align:{side}">{escape(as_cell(value))}</{tag}>'

    first = list(islice(lines, LINES_SHOWN + 1))
    body = "".join(f"<tr>{''.join(map(cell, line))}</tr>" for line in first[:LINES_SHOWN])
    more = f"<p>The first {LINES_SHOWN} lines. <code>to_frame()</code> has all.</p>"
    # The class keeps a notebook from setting "$5 or $6" as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(caption)}</p><table><thead><tr>'
        f"{''.join(cell(name, 'th') for name in header)}</tr></thead><tbody>{body}</tbody></table>"
        f"{more * (len(first) > LINES_SHOWN)}"
        f"{''.join(f'<p>{image_html(png)}</p>' for png in pictures)}</div>"
    )


def image_html(content: bytes, kind: str = "png") -> str:
    return f'<img alt="" src="data:image/{kind};base64,{b64encode(content).decode()}">'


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
        confidence: the probability of the best class, or that of each label in the list.
        novelty: how unlike everything taught the row is, from 0 to 1. None unless it was asked
            for and the learner can tell.
    """

    novelty: float | None = None

    @property
    def confidence(self) -> float | list[float] | None:
        if isinstance(self.label, list):
            return [probability for _, probability in self.ranking[: len(self.label)]]
        return self.ranking[0][1] if self.ranking else None


@dataclass(frozen=True)
class Answers(Sheet):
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
    _watch: Callable[[Rows, list[Answer]], None] | None = None

    def __iter__(self) -> Iterator[Answer]:
        for rows in self._source.rows():
            answers = self._for_rows(rows, self._source.featurise(rows.take(rows.usable)))
            if self._watch:
                self._watch(rows, answers)
            yield from answers

    def _for_rows(self, rows: Rows, features: np.ndarray) -> list[Answer]:
        """`features` are those of the usable rows."""
        answers = [Answer(cells, None, []) for cells in rows.cells]
        state, names, usable = self._state, self._state.class_names, np.flatnonzero(rows.usable)
        for span in spans(len(usable), len(state.labels)):
            probabilities, novelty = state.probabilities(features[span]), None
            if self.novelty or self.max_novelty < 1:
                novelty = novelty_or_none(state, features[span])
            counts = labels_given(
                state, probabilities, self.min_confidence, self.max_novelty, novelty
            ).sum(1)
            best = ranked(probabilities, max(self.top, counts.max()))
            shares = np.take_along_axis(probabilities, best, 1).tolist()
            found = zip(usable[span].tolist(), best.tolist(), shares, counts.tolist(), strict=True)
            for at, (row, outputs, values, count) in enumerate(found):
                ranking = [(names[output], p) for output, p in zip(outputs, values, strict=True)]
                given = [name for name, _ in ranking[:count]]
                label = given if state.multi_label else next(iter(given), None)
                answers[row] = Answer(rows.cells[row], label, ranking[: max(self.top, count)])
                if self.novelty and novelty is not None:
                    answers[row].novelty = float(novelty[at])
        return answers

    def write_csv(self, file: TextIO, unknown: str = UNSURE) -> None:
        """The input's columns, `label`, `confidence` and any `novelty`, then `label_2` and on."""
        self.require_free(unknown)
        write_sheet(file, *self._lines(unknown))

    def _lines(self, unknown: str | None = None) -> Lines:
        if self.novelty:  # A learner that cannot tell says so here.
            self._state.novelty(np.zeros((1, self._state.description.n_features)))
        added = ["label", "confidence", *["novelty"] * self.novelty]
        added += [f"{part}_{n}" for n in range(2, self.top + 1) for part in ("label", "confidence")]

        def line(answer: Answer) -> list[Any]:
            cells, label, ranking = answer
            if not ranking:
                return [*cells, *[None] * len(added)]
            found = [unknown if label is None else label, answer.confidence]
            return [
                *cells,
                *found,
                *[answer.novelty] * self.novelty,
                *chain(*ranking[1 : self.top]),
            ]

        return header_of(self._source.header, added), map(line, self)

    def require_free(self, unknown: str) -> None:
        """Refuse a word for unanswered rows that is also the name of a class."""
        may_abstain = (self.min_confidence or self.max_novelty < 1) and not self._state.multi_label
        if may_abstain and unknown in self._state.class_names:
            raise PerdureError(
                f"The model has a class {unknown!r}, so choose another word for the rows that it "
                "is unsure of (--unknown)."
            )


def answers_for(
    state: State,
    source: Source,
    top: int = 1,
    min_confidence: float | None = None,
    novelty: bool = False,
) -> Answers:
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise PerdureError(f"The least confidence runs from 0 to 1, unlike {min_confidence}.")
    if top < 1:
        raise PerdureError(f"top must be at least 1, not {top}.")
    top = min(top, len(state.predicted))
    return Answers(state, source, top, *thresholds(state, min_confidence), novelty)


def thresholds(state: State, min_confidence: float | None) -> tuple[float, float]:
    """The least confidence and the most novelty: those stored, or `min_confidence` for both."""
    if min_confidence is None:
        return state.calibration.min_confidence, state.calibration.max_novelty
    return min_confidence, 1.0


def for_every_row(
    state: State, source: Source, score: Callable[[np.ndarray], np.ndarray], *shape: int
) -> np.ndarray:
    """`score` of each row's features, [rows, *shape]. An unusable row has NaN."""
    parts = []
    for rows in source.rows():
        usable, features = np.flatnonzero(rows.usable), source.featurise(rows.take(rows.usable))
        parts.append(np.full((len(rows), *shape), np.nan))
        for span in spans(len(usable), len(state.labels)):
            parts[-1][usable[span]] = score(features[span])
    return np.concatenate(parts)


def spans(rows: int, classes: int) -> Iterator[slice]:
    """Runs of rows that are few enough to score against any number of classes."""
    step = max(1, SCORES_AT_ONCE // max(classes, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def label_threshold(min_confidence: float) -> float:
    """The probability from which a multi-label model gives a label."""
    return min_confidence or 0.5


def labels_given(
    state: State,
    probabilities: np.ndarray,
    min_confidence: float,
    max_novelty: float = 1.0,
    novelty: np.ndarray | None = None,
) -> np.ndarray:
    """bool [rows, classes]: what each row is answered with, under these thresholds."""
    if state.multi_label:
        return probabilities >= label_threshold(min_confidence)
    is_answered = probabilities.max(1) >= min_confidence
    if novelty is not None:
        is_answered &= novelty <= max_novelty
    given = np.zeros(probabilities.shape, bool)
    given[np.arange(len(given)), probabilities.argmax(1)] = is_answered
    return given


def labels_guessed(state: State, probabilities: np.ndarray) -> np.ndarray:
    """`labels_given`, with no row left unanswered."""
    return labels_given(state, probabilities, state.multi_label * state.calibration.min_confidence)


def best_guesses(state: State, features: np.ndarray) -> list[Prediction]:
    """Each row's answer, with no row left unanswered."""
    names, guesses = state.class_names, []
    for span in spans(len(features), len(state.labels)):
        probabilities = state.probabilities(features[span])
        counts = labels_guessed(state, probabilities).sum(1)
        best = zip(ranked(probabilities, counts.max()).tolist(), counts, strict=True)
        guesses += [[names[output] for output in outputs[:count]] for outputs, count in best]
    return guesses if state.multi_label else [name for (name,) in guesses]


def novelty_or_none(state: State, features: np.ndarray) -> np.ndarray | None:
    try:
        return state.novelty(features)
    except PerdureError:  # The learner cannot tell.
        return None


def ranked(probabilities: np.ndarray, top: int) -> np.ndarray:
    """The `top` most probable outputs of each row. Of equal ones, the first comes first."""
    if top > 16:
        return np.argsort(-probabilities, 1, kind="stable")[:, :top]
    left, rows = probabilities.copy(), np.arange(len(probabilities))
    best = np.empty((len(rows), top), np.int64)
    for rank in range(top):  # A few passes cost far less than sorting thousands of classes.
        best[:, rank] = left.argmax(1)
        left[rows, best[:, rank]] = -np.inf
    return best

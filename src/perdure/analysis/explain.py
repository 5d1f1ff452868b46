"""`explain`: the parts of an input that favour its answer, and the taught rows that pushed it.

A part's weight is how far the answer's lead over the runner-up falls without it: with a word
removed, a region of a picture painted over, or a column set to its usual value.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, combinations, product
from typing import Any, NamedTuple, TextIO

import numpy as np

from perdure.analysis.answers import (
    LINES_SHOWN,
    Answers,
    Lines,
    Prediction,
    Sheet,
    answers_for,
    header_of,
    ranked,
    write_sheet,
)
from perdure.analysis.batches import Encoded
from perdure.core.record import row_keys
from perdure.core.state import State, as_float64, examples_of
from perdure.data.description import Column
from perdure.data.pictures import open_picture
from perdure.data.rows import UNSURE, RowLabel, Rows, Source
from perdure.errors import PerdureError
from perdure.storage import PathLike

SHOWN = 3
"""How many parts `because` names, and how many examples are given."""
MOST_WORDS = 20
"""Each word takes one more pass through the encoder, so a longer text is narrowed down first."""
_PICTURE_SIDE = 448
_PASSAGES = 12
_WORDS_COMBINED = 7
_MOST_VARIANTS = 40
_COLUMNS_AT_ONCE = 256
_ROWS_OF_GRID = ("top", "upper", "lower", "bottom")
_COLUMNS_OF_GRID = ("left", "centre-left", "centre-right", "right")

# Thai, Lao, Japanese and Chinese have no spaces, so two letters with their marks stand for a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_MARKS = "\u0e31\u0e34-\u0e3a\u0e47-\u0e4e\u0eb1\u0eb4-\u0ebc\u0ec8-\u0ecd"
_LETTERS = (
    rf"[^\s!-/:-@\[-`{{-~¡«»¿\u2010-\u2027\u3001-\u3011\uff01-\uff0f\uff1a-\uff1f{_UNSPACED}]+"
)
_WORD = re.compile(rf"(?:[{_UNSPACED}][{_MARKS}]*){{1,2}}|{_LETTERS}(?:['\u2019.@_-]{_LETTERS})*")


class Reason(NamedTuple):
    """A word, a region of a picture, or a column of a table.

    Attributes:
        column: the input that it is part of, or "" if that has no name.
        name: the word, the region in words such as `upper left`, or the column's name.
        weight: how far the answer's lead falls without it. Below 0 it speaks for the runner-up.
        spans: for a word, the start and the end of each place where the text has it.
        box: for a region, its left, top, right and bottom, as shares of the picture.
    """

    column: str
    name: str
    weight: float
    spans: tuple[tuple[int, int], ...] = ()
    box: tuple[float, float, float, float] | None = None


class Influence(NamedTuple):
    """A taught row that pushed an answer.

    Attributes:
        row: its position among the examples, from 0.
        cells: the row as it was read, or the picture's path.
        label: what it was taught as.
        weight: how far the answer's lead would fall, had this row alone not been taught.
        inputs: its text, picture or values, one for each of the model's inputs.
        position: its number as messages give it. In a file, that is the row of a spreadsheet.
    """

    row: int
    cells: Sequence[str]
    label: RowLabel
    weight: float
    inputs: tuple[Any, ...]
    position: int


@dataclass(frozen=True)
class Explanation:
    """Why one row has its answer. For an unusable row all but `cells` is empty.

    Attributes:
        cells, label, confidence: as in `Answer`.
        best: the class that is explained. It is the most probable one, even where the row is not
            answered or has several labels.
        rival: the runner-up. There is none with several labels, which do not compete.
        reasons: the parts of the input, from the one that favours `best` most.
        examples: the taught rows that pushed it most.
        inputs: as in `Influence`.
    """

    cells: Sequence[str]
    label: Prediction | None = None
    confidence: float | list[float] | None = None
    best: str | None = None
    rival: str | None = None
    reasons: list[Reason] = field(default_factory=list)
    examples: list[Influence] = field(default_factory=list)
    inputs: tuple[Any, ...] = field(default=(), repr=False)

    @property
    def because(self) -> list[str]:
        """The names of the three strongest reasons."""
        return [one.name for one in self.reasons[:SHOWN] if one.weight > 0]


@dataclass(frozen=True)
class Explanations(Sheet):
    """Iterates over an `Explanation` for each row, reading the data as it goes."""

    _answers: Answers
    _examples: Encoded | None
    _found: Sequence[Explanation] | None = None

    def __iter__(self) -> Iterator[Explanation]:
        if self._found is not None:
            return iter(self._found)
        return chain.from_iterable(map(self._for_rows, self._answers._source.rows()))

    def kept(self) -> "Explanations":
        """The same, worked out now and held in memory, for more than one use."""
        return replace(self, _found=list(self))

    def _for_rows(self, rows: Rows) -> Iterator[Explanation]:
        state, source, used = self._answers._state, self._answers._source, rows.take(rows.usable)
        features, names = source.featurise(used), state.class_names
        answers = self._answers._for_rows(rows, features)
        columns = {name: column for column, name in enumerate(names)}
        # [rows, 2]: the best class and its rival, or -1.
        pairs = np.full((len(used), 2), -1)
        for pair, answer in zip(pairs, (one for one in answers if one.ranking), strict=True):
            best = [columns[name] for name, _ in answer.ranking[: 2 - state.multi_label]]
            pair[: len(best)] = best
        examples = _influential(state, features, pairs, self._examples)
        found = iter(enumerate(pairs.tolist()))
        for answer in answers:
            if not answer.ranking:
                yield Explanation(answer.cells)
                continue
            at, (first, second) = next(found)
            occlusion = _Occlusion(state, source, used.take([at]), features[at], first, second)
            yield Explanation(
                answer.cells,
                answer.label,
                answer.confidence,
                names[first],
                names[second] if second >= 0 else None,
                occlusion.reasons(),
                examples[at],
                _inputs(used, at),
            )

    def write_csv(self, file: TextIO, unknown: str = UNSURE) -> None:
        """The input's columns, `label`, `confidence`, `because`, and any examples."""
        self._answers.require_free(unknown)
        write_sheet(file, *self._lines(unknown))

    def write_html(self, path: PathLike) -> None:
        """Draw them in one file, which needs no other."""
        from perdure.analysis import markup

        markup.save_page(path, markup.explanations_html(self._answers._source.description, self))

    def _repr_html_(self) -> str:
        from perdure.analysis import markup

        description = self._answers._source.description
        return markup.explanations_html(description, self, LINES_SHOWN)

    def _lines(self, unknown: str | None = None) -> Lines:
        added, shown = ["label", "confidence", "because"], SHOWN * bool(self._examples)
        added += [f"example_{n + 1}{x}" for n in range(shown) for x in ("", "_label", "_row")]

        def line(one: Explanation) -> list[Any]:
            label = unknown if one.label is None and one.best else one.label
            found = [label, one.confidence, one.because]
            for example in one.examples:
                found += [_in_words(example), example.label, example.position]
            return [*one.cells, *found, *[None] * (len(added) - len(found))]

        return header_of(self._answers._source.header, added), map(line, self)


def explain(state: State, source: Source, examples: Source | None = None) -> Explanations:
    """`examples` is any data. Its rows that the model holds are traced, and only those encoded."""
    if source.description.encoders and source.is_features and not examples:
        raise PerdureError(
            f"{source.name} holds features, which have no words or regions. Give the texts or "
            "pictures themselves."
        )
    taught = None
    if examples:
        state.require_whole()
        taught = Encoded(_only_taught(state, examples), whole=True)
        if not any(taught):
            older = " `upgrade` can record those from before it kept a record."
            raise PerdureError(
                f"The model has no record of any row of {examples.name}. Give the data that it "
                f"was taught.{older * bool(state.unknown_examples)}"
            )
    return Explanations(answers_for(state, source, top=2), taught)


def _only_taught(state: State, source: Source) -> Source:
    def rows() -> Iterator[Rows]:
        seen = set[int]()
        for some in source.rows():
            keys, usable = row_keys(source, some), np.zeros(len(some), bool)
            for at in np.flatnonzero(some.usable & state.record.holds(keys)).tolist():
                usable[at] = int(keys[at]) not in seen
                seen.add(int(keys[at]))
            yield replace(some, usable=usable)

    return replace(source, rows=rows)


def _influential(
    state: State, features: np.ndarray, pairs: np.ndarray, examples: Encoded | None
) -> list[list[Influence]]:
    found: list[list[Influence]] = [[] for _ in features]
    x, (answers, rivals) = as_float64(features), np.array([*state.predicted, -1])[pairs].T
    for batch in (examples or ()) if len(features) else ():
        labels: list[Any] = list(state.taught_as(batch.keys))
        weights = state.record.taught(batch.keys).weight
        taught = examples_of(batch.features, labels, weights, state.outputs, state.multi_label)
        pushes = state.learner.influence(x, answers, rivals, taught)
        strongest = ranked(pushes, min(SHOWN, len(labels))).tolist()
        for best, rows, push in zip(found, strongest, pushes, strict=True):
            for at in (at for at in rows if push[at] > 0):
                place = int(batch.indices[at]), batch.cells[at], labels[at]
                shown = _inputs(batch.rows, at), int(batch.rows.positions[at])
                best.append(Influence(*place, float(push[at]), *shown))
            best[:] = sorted(best, key=lambda one: -one.weight)[:SHOWN]
    return found


def _inputs(rows: Rows, at: int) -> tuple[Any, ...]:
    return tuple(x[at] for x in rows.inputs) if rows.block is None else (*rows.block[at].tolist(),)


def _in_words(example: Influence) -> str:
    first, *others = example.inputs
    return first if isinstance(first, str) and not others else ", ".join(example.cells)


class _Word(NamedTuple):
    name: str
    spans: tuple[tuple[int, int], ...]


class _Occlusion:
    """Scores one `row` with parts of it taken away. A `rival` of -1 stands for none."""

    def __init__(
        self, state: State, source: Source, row: Rows, features: np.ndarray, best: int, rival: int
    ) -> None:
        self._state, self._source, self._row, self._features = state, source, row, features
        self._best, self._rival = best, rival

    def reasons(self) -> list[Reason]:
        columns, found, plain = self._source.description.inputs, [], []
        starts = accumulate((column.width for column in columns), initial=0)
        for at, (column, start) in enumerate(zip(columns, starts, strict=False)):
            span = slice(start, start + column.width)
            if not column.encoder or self._row.block is not None:
                plain += [(column.name or str(at), span)] * (len(columns) > 1 or not column.encoder)
            elif (value := self._row.inputs[at][0]) is not None:
                parts = self._words if column.role == "text" else self._regions
                found += parts(column, value, self._scorer(at, span))
        found += self._columns(plain)
        is_text = self._source.description.kind == "text"  # Its words have their order already.
        return found if is_text else sorted(found, key=lambda one: -one.weight)

    def _scorer(self, at: int, span: slice) -> Callable[[list[Any]], np.ndarray]:
        """Gives the margins [values, classes] with each of some values in place of input `at`."""

        def margins(values: list[Any]) -> np.ndarray:
            rows = self._row.take([0] * len(values))
            inputs = list(rows.inputs)
            for other, column in enumerate(self._source.description.inputs):
                if column.encoder:  # The others need not be encoded again.
                    inputs[other] = ["" if column.role == "text" else None] * len(values)
            inputs[at] = values
            x = np.tile(self._features, (len(values), 1))
            x[:, span] = self._source.featurise(replace(rows, inputs=tuple(inputs)))[:, span]
            return self._state.margins(x)

        return margins

    def _lead(self, margins: np.ndarray) -> np.ndarray:
        return np.asarray(margins[:, self._best] - margins[:, self._rival] * (self._rival >= 0))

    def _losses(self, margins: np.ndarray) -> list[float]:
        """The first row is the one with nothing taken away."""
        lead = self._lead(margins)
        return list((lead[0] - lead[1:]).tolist())

    def _columns(self, columns: list[tuple[str, slice]]) -> Iterator[Reason]:
        for first in range(0, len(columns), _COLUMNS_AT_ONCE):
            some, usual = columns[first : first + _COLUMNS_AT_ONCE], self._state.learner.extent()[0]
            x = np.tile(as_float64(self._features), (1 + len(some), 1))
            for row, (_, span) in enumerate(some, 1):
                x[row, span] = usual[span]
            for (name, _), loss in zip(some, self._losses(self._state.margins(x)), strict=True):
                yield Reason(name, name, loss)

    def _regions(
        self, column: Column, picture: Any, margins: Callable[[list[Any]], np.ndarray]
    ) -> list[Reason]:
        depth = column.encoder.bit_depth if column.encoder else None
        image = open_picture(picture, bit_depth=depth).copy()
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        pixels = np.asarray(image)
        (height, width), colour = pixels.shape[:2], pixels.mean((0, 1))
        variants, regions, n = [pixels], [], len(_ROWS_OF_GRID)
        for (y, down), (x, across) in product(*map(enumerate, (_ROWS_OF_GRID, _COLUMNS_OF_GRID))):
            variants.append(painted := pixels.copy())
            rows = slice(y * height // n, (y + 1) * height // n)
            painted[rows, x * width // n : (x + 1) * width // n] = colour
            regions.append((f"{down} {across}", (x / n, y / n, (x + 1) / n, (y + 1) / n)))
        found = zip(regions, self._losses(margins(variants)), strict=True)
        return [Reason(column.name, name, loss, box=box) for (name, box), loss in found]

    def _words(
        self, column: Column, text: str, margins: Callable[[list[Any]], np.ndarray]
    ) -> list[Reason]:
        places, hidden = [found.span() for found in _WORD.finditer(text)], list[tuple[int, int]]()

        def without(removals: Sequence[Collection[tuple[int, int]]]) -> np.ndarray:
            return margins([_without(text, [*hidden, *spans]) for spans in removals])

        while len(words := _distinct(text, places)) > MOST_WORDS:
            ends = np.linspace(0, len(places), _PASSAGES + 1).astype(int).tolist()
            passages = [places[ends[at] : ends[at + 1]] for at in range(_PASSAGES)]
            extents = [(passage[0][0], passage[-1][1]) for passage in passages]
            losses = np.array(self._losses(without([[], *([one] for one in extents)])))
            order = np.argsort(-losses, kind="stable").tolist()
            hidden += [extents[at] for at in order[SHOWN:]]
            places = [place for at in sorted(order[:SHOWN]) for place in passages[at]]
        if not words:
            return []
        scores = without([[], *(word.spans for word in words)])
        weighed = zip(words, self._losses(scores), strict=True)
        found = [Reason(column.name, word.name, loss, word.spans) for word, loss in weighed]
        found.sort(key=lambda one: -one.weight)
        if self._rival < 0 or len(found) <= SHOWN:
            return found
        # Words that say the same cover for each other, and matter only together.
        sets = list(combinations(found[:_WORDS_COMBINED], SHOWN))
        sets.sort(key=lambda reasons: -sum(one.weight for one in reasons))
        for tried in (sets[:1], sets[1:12], sets[12 : _MOST_VARIANTS - len(words)]):
            together = without([[s for one in x for s in one.spans] for x in tried] or [[]])
            for reasons, after in zip(tried, together, strict=False):
                if after.argmax() != self._best:
                    share = self._losses(np.array([scores[0], after]))[0] / SHOWN
                    named = [x if x.weight > 0 else x._replace(weight=share) for x in reasons]
                    return [*named, *(one for one in found if one not in reasons)]
        return found


def _distinct(text: str, places: Sequence[tuple[int, int]]) -> list[_Word]:
    spans: dict[str, list[tuple[int, int]]] = {}
    for start, stop in places:
        spans.setdefault(text[start:stop].casefold(), []).append((start, stop))
    return [_Word(text[slice(*found[0])], tuple(found)) for found in spans.values()]


def _without(text: str, spans: Sequence[tuple[int, int]]) -> str:
    parts, done = [], 0
    for start, stop in sorted(spans):
        parts.append(text[done:start])
        done = max(done, stop)
    return " ".join("".join([*parts, text[done:]]).split())

"""Predictions, one for every row of the input, and their form as CSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, TextIO

import numpy as np

from perdure.errors import PerdureError
from perdure.inputs.chunks import Source
from perdure.teaching.knowledge import Knowledge
from perdure_runtime.cells import column_key

_FORMULA = re.compile(r"[\t\r]|\s*(?:[=@]|[+-](?![\d.,]+(?:[eE][+-]?\d+)?%?\s*$))")


class Answer(NamedTuple):
    """The prediction for one row.

    Attributes:
        cells: the row as it was read, or the picture's path.
        label: the most probable class. None below `min_confidence`, or if the row is unusable.
        ranking: the `top` classes with their probabilities. It is empty for an unusable row,
            such as an empty text or a broken picture.
    """

    cells: Sequence[str]
    label: str | None
    ranking: list[tuple[str, float]]


@dataclass(frozen=True)
class Answers:
    """Iterates over an `Answer` for each row, reading the data as it goes."""

    _knowledge: Knowledge
    _source: Source
    top: int
    min_confidence: float

    def __iter__(self) -> Iterator[Answer]:
        names = self._knowledge.class_names
        for chunk in self._source.chunks():
            probabilities = self._knowledge.probabilities(chunk.features)
            best = np.argsort(-probabilities, 1, stable=True)[:, : self.top]
            rows = zip(
                np.take_along_axis(probabilities, best, 1).tolist(), best.tolist(), strict=True
            )
            for cells, usable in zip(chunk.cells, chunk.usable, strict=True):
                values, outputs = next(rows) if usable else ([], [])
                ranking = [(names[output], p) for output, p in zip(outputs, values, strict=True)]
                is_sure = ranking and values[0] >= self.min_confidence
                yield Answer(cells, ranking[0][0] if is_sure else None, ranking)

    def write_csv(self, file: TextIO, unknown: str = "unknown") -> None:
        """The input's columns, then `label` and `confidence`, then `label_2` and so on."""
        if self.min_confidence and unknown in self._knowledge.class_names:
            raise PerdureError(
                f"The model has a class {unknown!r}, so choose another word for the rows that it "
                "is unsure of (--unknown)."
            )
        ranks = ["", *(f"_{rank}" for rank in range(2, self.top + 1))]
        added = [f"{part}{rank}" for rank in ranks for part in ("label", "confidence")]
        answers = iter(self)
        first = list(islice(answers, 1))  # Most mistakes show here, before anything is written.
        writer = csv.writer(_UnixLines(file))
        writer.writerow(map(_inert, [*_apart_from(self._source.header, added), *added]))
        for cells, label, ranking in chain(first, answers):
            found = [part for name, p in ranking for part in (name, f"{p:.4f}")] or [""] * len(
                added
            )
            if ranking and label is None:
                found[0] = unknown
            writer.writerow(map(_inert, [*cells, *found]))


@dataclass(frozen=True)
class _UnixLines:
    """Ends rows with LF alone. Told to do that, `csv` would leave a CR inside a cell unquoted."""

    file: TextIO

    def write(self, row: str) -> None:
        self.file.write(row[:-2] + "\n")


def _apart_from(header: Sequence[str], added: Sequence[str]) -> Iterator[str]:
    """The input's own `label` column comes out as `input_label`."""
    ours = {column_key(name) for name in added}
    taken = ours | {column_key(name) for name in header}
    for name in header:
        if column_key(name) in ours:
            while column_key(name) in taken:
                name = f"input_{name}"
        yield name


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell such as `=1+1` unless it starts with an apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) else cell

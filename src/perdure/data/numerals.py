"""Numbers as people write them. One that could mean two things is refused."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from perdure.errors import PerdureError, unknown
from perdure_runtime.cells import (
    LARGEST,
    NUMBER_FORMS,
    OTHER_MARK,
    TWO_WAYS,
    cell_text,
    is_empty,
    is_number,
    numeral,
    numeral_value,
)


class NumberReader:
    """Reads one file's numbers, all with one decimal mark.

    The mark is the given one, or the one that a number such as 1,5 or 1,234.5 proves. A number
    such as 1,234 proves nothing. It has thousands only where the mark was given, or where another
    number shows that the file writes thousands in that way.
    """

    def __init__(self, decimal: str | None = None, separator: str | None = None) -> None:
        """
        Args:
            decimal: the mark that the user gave.
            separator: of the file's cells. None where numbers are stored as numbers, and so
                arrive with a point.
        """
        if decimal is not None and decimal not in OTHER_MARK:
            raise unknown("decimal mark", decimal, map(repr, OTHER_MARK))
        self._typed = separator is None
        self._mark = "." if self._typed else decimal
        self._has_thousands = decimal is not None
        # Spreadsheets write semicolons exactly where the comma is the decimal mark.
        self._point_is_usual = separator != ";"

    def read(
        self, columns: Sequence[Any], place: Callable[[int, int], str], gaps: bool
    ) -> np.ndarray:
        """float64 [rows, columns], with NaN for an empty cell if there may be `gaps`.

        A column is text, or an array of numbers. `place(row, column)` says where a cell is.
        """
        count = len(columns[0])
        read, texts = np.empty((len(columns), count)), {}
        for at, column in enumerate(columns):
            if not isinstance(column, np.ndarray):
                texts[at] = column
            elif ((np.abs(column) <= LARGEST) | (np.isnan(column) & gaps)).all():
                read[at] = column
            else:  # Its text will show what is wrong.
                texts[at] = [*map(cell_text, column.tolist())]
        order, cells = list(texts), list(chain.from_iterable(texts.values()))
        if cells:
            values = self._read_text(cells, lambda at: place(at % count, order[at // count]), gaps)
            read[order] = values.reshape(-1, count)
        return read.T

    def _read_text(
        self, cells: Sequence[str], place: Callable[[int], str], gaps: bool
    ) -> np.ndarray:
        values = self._read_plain(cells)
        doubtful = np.flatnonzero(~(np.abs(values) <= LARGEST)).tolist()
        first = {cells[at]: at for at in reversed(doubtful)}
        numerals = {cell: numeral(cell) for cell in sorted(first, key=first.__getitem__)}
        self._weigh([text for text, _ in numerals.values()])
        judged = {
            cell: math.nan if gaps and is_empty(cell) else self._judge(cell, *parts)
            for cell, parts in numerals.items()
        }
        for cell, value in judged.items():
            if isinstance(value, str):
                raise PerdureError(f"{place(first[cell])} {value}")
        values[doubtful] = [judged[cells[at]] for at in doubtful]
        return values

    def _read_plain(self, cells: Sequence[str]) -> np.ndarray:
        """The fast way. It gives NaN for each cell that needs judgement."""
        content = "".join(cells)
        if self._mark is None and self._point_is_usual and "." in content and "," not in content:
            self._mark = "."
        # Python would read 2024_01 as a number.
        if "_" in content or any(mark in content for mark in ".," if mark != self._mark):
            return np.full(len(cells), np.nan)
        if self._mark == ",":
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return np.fromiter(map(float, cells), np.float64, len(cells))
        except ValueError:
            plain = {cell: _float_or_nan(cell) for cell in set(cells)}
            return np.fromiter(map(plain.__getitem__, cells), np.float64, len(cells))

    def _weigh(self, texts: Sequence[str]) -> None:
        """Learn the file's conventions from the numbers that can be read in only one way."""
        proofs = [
            (marks[0], OTHER_MARK[marks[0]] in text)
            for text in texts
            if len(marks := [m for m, form in NUMBER_FORMS.items() if form.fullmatch(text)]) == 1
        ]
        if self._mark is None and proofs:
            self._mark = statistics.mode(mark for mark, _ in proofs)
        elif self._mark is None and self._point_is_usual and any("." in text for text in texts):
            self._mark = "."
        self._has_thousands |= (self._mark, True) in proofs

    def _judge(self, cell: str, text: str, percent: bool) -> float | str:
        """A cell's value, or what is wrong with it."""
        value, shown = numeral_value(text, percent, self._mark or "."), repr(cell.strip()[:40])
        settled = self._has_thousands or (self._mark is not None and self._mark in text)
        if not settled and TWO_WAYS.fullmatch(text):
            advice = "Give --decimal . or --decimal , to say which is the decimal mark."
            problem = f"holds {shown}, which may be a fraction or thousands."
        elif value is not None and abs(value) <= LARGEST:
            return value
        elif value is not None:
            return f"holds {shown}, which is too large. Scale the column down."
        elif is_number(cell):
            problem = f"holds {shown}, but the decimal mark in this file is {self._mark!r}."
            advice = "Write all numbers in one way."
        elif is_empty(cell):
            return "is empty, which this model cannot take. Put a number there, or remove the row."
        else:
            return (
                f"holds {shown}, which is not a number. Put a plain number there or empty the "
                "cell. A model's first lesson can also take the column as categories (--category) "
                "or leave it out (--ignore)."
            )
        return f"{problem} {'Store it as a number, not as text.' if self._typed else advice}"


def _float_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan

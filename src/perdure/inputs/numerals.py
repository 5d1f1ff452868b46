"""Numbers as people write them. One that could mean two things is refused."""

import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from perdure.errors import PerdureError, unknown

_LARGEST = float(np.finfo(np.float32).max)
_OTHER_MARK = {".": ",", ",": "."}
_TRUTH = {"true": 1.0, "false": 0.0}
_TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in _OTHER_MARK.items()
}


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("−", "-").strip()


def _value(text: str, mark: str) -> float | None:
    if not _FORMS[mark].fullmatch(text):
        return _TRUTH.get(text.lower())
    return float(re.sub(f"[{_OTHER_MARK[mark]} '’]", "", text).replace(mark, "."))


def is_number(cell: str) -> bool:
    return any(_value(_plain(cell), mark) is not None for mark in _OTHER_MARK)


class NumberReader:
    """Reads one file's numbers, all with one decimal mark.

    The mark is the given one, or the one that a number such as 1,5 or 1,234.5 proves. A number
    such as 1,234 proves nothing. It has thousands only where the mark was given, or where another
    number shows that the file writes thousands in that way.
    """

    def __init__(self, decimal: str | None, point_is_usual: bool, typed: bool = False) -> None:
        """
        Args:
            decimal: the mark that the user gave.
            point_is_usual: whether 1.234 is a fraction if nothing speaks against it.
            typed: whether the format stores numbers as numbers, which arrive with a point.
        """
        if decimal is not None and decimal not in _OTHER_MARK:
            raise unknown("decimal mark", decimal, map(repr, _OTHER_MARK))
        self._mark = "." if typed else decimal
        self._has_thousands = decimal is not None
        self._point_is_usual = point_is_usual
        self._typed = typed

    def read(self, cells: Sequence[str], place: Callable[[int], str]) -> np.ndarray:
        """float64 [cells]. `place(i)` says where cell i is."""
        values = self._read_plain(cells)
        if values is None:
            texts = [_plain(cell) for cell in cells]
            self._weigh(texts)
            values = np.array([self._read_one(text, place, at) for at, text in enumerate(texts)])
        return values

    def _read_plain(self, cells: Sequence[str]) -> np.ndarray | None:
        """The fast way, for cells that need no judgement."""
        content = "".join(cells)
        if self._mark is None and self._point_is_usual and "." in content and "," not in content:
            self._mark = "."
        # Python would read 2024_01 as a number.
        if "_" in content or any(mark in content for mark in ".," if mark != self._mark):
            return None
        if self._mark == ",":
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            values = np.fromiter(map(float, cells), np.float64, len(cells))
        except ValueError:
            return None
        return values if (np.abs(values) <= _LARGEST).all() else None

    def _weigh(self, texts: Sequence[str]) -> None:
        """Learn the file's conventions from the numbers that can be read in only one way."""
        proofs = [
            (marks[0], _OTHER_MARK[marks[0]] in text)
            for text in texts
            if len(marks := [mark for mark in _FORMS if _FORMS[mark].fullmatch(text)]) == 1
        ]
        if self._mark is None and proofs:
            self._mark = statistics.mode(mark for mark, _ in proofs)
        elif self._mark is None and self._point_is_usual and any("." in text for text in texts):
            self._mark = "."
        self._has_thousands |= (self._mark, True) in proofs

    def _read_one(self, text: str, place: Callable[[int], str], at: int) -> float:
        value = _value(text, self._mark or ".")
        settled = self._has_thousands or (self._mark is not None and self._mark in text)
        if not settled and _TWO_WAYS.fullmatch(text):
            advice = "Give --decimal . or --decimal , to say which is the decimal mark."
            problem = f"holds {text!r}, which may be a fraction or thousands."
        elif value is not None and abs(value) <= _LARGEST:
            return value
        elif value is not None:
            problem, advice = f"holds {text[:40]!r}, which is too large.", "Scale the column down."
        elif is_number(text):
            problem = f"holds {text!r}, but the decimal mark in this file is {self._mark!r}."
            advice = "Write all numbers in one way."
        else:
            problem = f"holds {text[:40]!r}, which is not a number." if text else "is empty."
            raise PerdureError(
                f"{place(at)} {problem} Put a plain number there, remove the row or, in a model's "
                "first lesson, leave the column out with --ignore."
            )
        if self._typed:
            advice = "Store it as a number, not as text."
        raise PerdureError(f"{place(at)} {problem} {advice}")

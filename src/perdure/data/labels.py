"""One spelling for a label, whichever format it came from."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from perdure.data.limits import MAX_LABEL_CHARACTERS
from perdure.data.notices import Notices
from perdure.data.spreadsheets import SPREADSHEET_ERROR, as_before_inert
from perdure.errors import PerdureError
from perdure_runtime.cells import cell_text

RowLabel = str | tuple[str, ...]
"""A row's one label or, where it may have any number, their names in order."""

_SEPARATORS = "|;,"
_QUOTED = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_PYTHON_LIST = re.compile(rf"[\[({{]\s*(?:{_QUOTED}[,\s]*)+[\])}}]")
_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_WHOLE = re.compile(r"(-?\d+)\.0+")
_SEVERAL = (list, tuple, set, frozenset, dict, np.ndarray)
_MARKS = {"": False, "0": False, "false": False, "1": True, "true": True}


def label_text(label: object, where: str = "A row") -> str:
    """A label as text: 7, 7.0 and " 7" all give "7", while "007", "NA" and "None" stay as they are.

    Raises:
        PerdureError: for a blank or overlong label. The message starts with `where`.
    """
    if isinstance(label, np.floating):
        label = float(str(label))  # The float32 nearest to 0.1 is "0.1", not "0.10000000149".
    elif isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, float):
        label = None if math.isnan(label) else int(label) if label.is_integer() else label
    elif isinstance(label, bytes):
        try:
            label = label.decode()
        except UnicodeDecodeError:
            raise PerdureError(f"{where} has a label that is not UTF-8 text.") from None
    if not isinstance(label, str | int | float | None):
        raise PerdureError(f"{where} has a {type(label).__name__} as its label. Use text.")
    text = "" if label is None else unicodedata.normalize("NFC", str(label)).strip("\0").strip()
    if not text:
        raise PerdureError(f"{where} has no label. Fill it in, or remove the row.")
    if len(text) > MAX_LABEL_CHARACTERS:
        raise PerdureError(
            f"{where} has a label of {len(text):,} characters, and the limit is "
            f"{MAX_LABEL_CHARACTERS:,}. Check that --label names the right column."
        )
    try:
        text.encode()
    except UnicodeEncodeError:  # A folder's name can hold any bytes.
        raise PerdureError(f"{where} has a label that is not UTF-8 text.") from None
    return text


class LabelReader:
    """Reads the cells of one column of labels.

    Args:
        sample: its first cells, which show how it writes numbers and separates names.
        classes: the model's. A cell that spells one of them is that class, however it looks.
    """

    def __init__(self, sample: Iterable[str], multi_label: bool, classes: Collection[str]) -> None:
        self._sample = {cell.strip() for cell in sample} - {""}
        self._multi_label, self._classes = multi_label, frozenset(classes)

    def read(self, cells: Sequence[str], place: Callable[[int], str]) -> list[RowLabel]:
        spelled: dict[str, RowLabel] = {}
        for at, cell in enumerate(cells):
            if cell not in spelled:
                spelled[cell] = self.read_one(cell, place(at))
        return [spelled[cell] for cell in cells]

    def read_one(self, cell: str, where: str) -> RowLabel:
        text = cell.strip()
        if text not in self._classes:
            text = as_before_inert(text)
        names = None if text in self._classes else _list_in(text, where)
        if self._multi_label:
            names = self._separated(text) if names is None else names
            return tuple(sorted({self._name(name, where) for name in names if name.strip()}))
        if names is not None and len(names) != 1:
            raise PerdureError(
                f"{where} has a list of {len(names)} labels, {text[:60]}. For any number of labels "
                "in a row, start a multi-label model (--multi-label)."
            )
        return self._name(text if names is None else names[0], where)

    def _separated(self, text: str) -> list[str]:
        separator = self._separator or next((one for one in _SEPARATORS if one in text), None)
        return text.split(separator) if separator and text not in self._classes else [text]

    @cached_property
    def _separator(self) -> str | None:
        content = "".join(self._sample - self._classes)
        return next((one for one in _SEPARATORS if one in content), None)

    @cached_property
    def _all_whole(self) -> bool:
        return all(map(_WHOLE.fullmatch, self._sample))

    def _name(self, text: str, where: str) -> str:
        name = label_text(text, where)
        if name in self._classes:
            return name
        if SPREADSHEET_ERROR.fullmatch(name):
            raise PerdureError(
                f"{where} has the spreadsheet error {name} as its label. Mend the formula, or "
                "remove the row."
            )
        # A program that holds whole numbers as floats writes 1.0 for the class 1.
        whole = _WHOLE.fullmatch(name)
        is_class = whole and whole[1] in self._classes and whole[1] not in self._sample
        return whole[1] if whole and (self._all_whole or is_class) else name


def _list_in(text: str, where: str) -> list[str] | None:
    """The names in a list as JSON, Python or NumPy writes it, or None if `text` is no list."""
    if _OBJECT.match(text):
        raise PerdureError(
            f"{where} has JSON as its label, {text[:60]}. Give the class's name alone or, for a "
            "multi-label model (--multi-label), a list of names."
        )
    if text.startswith("["):
        try:
            return [cell_text(name) for name in json.loads(text)]
        except (ValueError, RecursionError):
            pass
    if _PYTHON_LIST.fullmatch(text):
        return [name[1:-1] for name in re.findall(_QUOTED, text)]
    return None


def mark(cell: str) -> bool | None:
    """Whether a cell of a 0/1 column gives the row that label. None if it is something else."""
    return _MARKS.get(cell.strip().lower().removesuffix(".0"))


def marked_labels(
    names: Sequence[str], rows: Iterable[Sequence[str]], place: Callable[[int], str]
) -> list[RowLabel]:
    """Each row's labels, from a cell of 0 or 1 for each of `names`."""
    names = [label_text(name, "A column of 0 and 1") for name in names]
    labels: list[RowLabel] = []
    for at, cells in enumerate(rows):
        marks = [mark(cell) for cell in cells]
        if None in marks:
            odd = marks.index(None)
            raise PerdureError(
                f"{place(at)} has {cells[odd][:40]!r} for the label {names[odd]!r}, not 0 or 1."
            )
        labels.append(tuple(sorted(set(compress(names, marks)))))
    return labels


def row_labels(
    given: Any, multi_label: bool, classes: Collection[str] = (), first: int = 0
) -> list[RowLabel]:
    """Labels from Python: for each row a label or a list of them, or else a table of 0 and 1."""

    def place(at: int) -> str:
        return f"Item {first + at}"

    if multi_label and _are_rows_of_marks(given):
        given = np.array(given)
    if len(getattr(given, "shape", ())) == 2:
        table = np.asarray(given.toarray() if hasattr(given, "toarray") else given)
        if multi_label and table.dtype.kind not in "US":
            columns = getattr(given, "column_names", getattr(given, "columns", None))
            names = [str(name) for name in (range(table.shape[1]) if columns is None else columns)]
            return marked_labels(names, ([*map(cell_text, row)] for row in table), place)
        given = table
    items = [given] if np.isscalar(given) else plain_values(given)
    if not multi_label and not any(isinstance(item, _SEVERAL) for item in items):
        return [label_text(item, place(at)) for at, item in enumerate(items)]
    cells = [cell_text(item) for item in items]
    return LabelReader(cells, multi_label, classes).read(cells, place)


def _are_rows_of_marks(given: object) -> bool:
    """Lists of 0 and 1, all of one length, are what scikit-learn calls an indicator matrix."""
    if not isinstance(given, list) or not all(isinstance(row, list) for row in given):
        return False
    values = [value for row in given for value in row]
    is_table = len({len(row) for row in given}) == 1 and len(given[0]) > 1
    return is_table and all(isinstance(value, int | float) and value in (0, 1) for value in values)


def plain_values(given: Any) -> list[Any]:
    """A list, or a column of any data frame, with None for each missing value."""
    if hasattr(given, "to_pylist"):  # Arrow's items are wrappers.
        return list(given.to_pylist())
    if hasattr(given, "isna"):  # pandas has several kinds of missing value.
        return [None if gap else item for item, gap in zip(given, given.isna(), strict=True)]
    return list(given.to_list() if hasattr(given, "to_list") else given)


def row_weights(weights: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """`weights` float64 [rows], once they are known to be usable."""
    for at in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1].tolist():
        has = "no weight" if np.isnan(weights[at]) else f"the weight {weights[at]:g}"
        raise PerdureError(f"{place(at)} has {has}. A weight is a number from 0 up.")
    return weights


def without_half_characters(text: str) -> str:
    """JSON that was cut in the middle of an emoji holds half of it, which UTF-8 cannot write."""
    return text.encode(errors="ignore").decode()


def warn_of_lookalikes(labels: Iterable[str], classes: Collection[str] = ()) -> None:
    """Point out labels that stay apart although they may be one class, like `Cat` and `cat`."""
    spellings = {_loosely(name): name for name in classes}
    notices = Notices()
    for label in sorted(set(labels).difference(classes)):
        first = spellings.setdefault(_loosely(label), label)
        if first != label:
            notices.add(
                "Labels that look alike but count as different classes", f"{first!r} and {label!r}"
            )
    notices.warn()


def _loosely(label: str) -> str:
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label).casefold()))
    return re.sub(r"[\s_'’]|(?<=[^\W\d])[-–—](?=[^\W\d])|\.0*$", "", visible)

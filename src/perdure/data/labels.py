"""From labels as people and tools write them to the names of classes."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from perdure.data.limits import MAX_LABEL_CHARACTERS, check_classes
from perdure.data.rows import Notices, Request, RowLabel, as_before_inert
from perdure.errors import PerdureError, unknown
from perdure_runtime.cells import cell_text

SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|NULL|NUM|REF|SPILL|VALUE)!|NAME\?)")

_SEPARATORS = "|;,"
_QUOTED = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_PYTHON_LIST = re.compile(rf"[\[({{]\s*(?:{_QUOTED}[,\s]*)+[\])}}]")
_NUMPY_LIST = re.compile(r"\[(?:\s*(?:-?\d+(?:\.\d*)?|True|False)(?=[\s,\]]),?)+\s*\]")
_BARE_LIST = re.compile(r"\[[^\[\]]*\]|\{[^{}]*\}")
_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_WHOLE = re.compile(r"(-?\d+)\.0+")
_SEVERAL = (list, tuple, set, frozenset, dict, np.ndarray)
_MARKS = {"": False, "0": False, "false": False, "1": True, "true": True}
_OTHER_WIDTHS = re.compile("[\uff00-\uffef]+")
_LAST_FULL_STOP = re.compile(r"(?<=[^.。])[.。]$")
_COMMON_ROWS, _COMMON_SHARE = 3, 1 / 4
_MULTI_LABEL = "For any number of labels in a row, start a multi-label model (--multi-label)."


def label_text(label: object, where: str = "A row") -> str:
    """A label as text: 7, 7.0 and " 7" all give "7", while "007", "NA" and "None" stay as they are.

    Raises:
        PerdureError: for a blank or overlong label. The message starts with `where`.
    """
    if isinstance(label, np.floating):
        label = float(str(label))  # The float32 nearest to 0.1 is "0.1", not "0.10000000149".
    elif isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, float) and (label.is_integer() or math.isnan(label)):
        label = None if math.isnan(label) else int(label)
    if not isinstance(label, str | bytes | int | float | None):
        raise PerdureError(f"{where} has a {type(label).__name__} as its label. Use text.")
    try:  # A folder's name can hold any bytes.
        text = (label if isinstance(label, bytes) else cell_text(label).encode()).decode()
    except UnicodeError:
        raise PerdureError(f"{where} has a label that is not UTF-8 text.") from None
    if not (text := unicodedata.normalize("NFC", text).strip("\0").strip()):
        raise PerdureError(f"{where} has no label. Fill it in, or remove the row.")
    if len(text) > MAX_LABEL_CHARACTERS:
        raise PerdureError(
            f"{where} has a label of {len(text):,} characters, and the limit is "
            f"{MAX_LABEL_CHARACTERS:,}. Check that --label names the right column."
        )
    return text


class LabelReader:
    """Reads the cells of one column of labels. An empty cell is a label yet to be given.

    A cell that spells one of the model's classes is that class, however it looks.

    Args:
        sample: the column's first cells, which show how it writes numbers and lists.
    """

    def __init__(self, sample: Iterable[str], request: Request) -> None:
        self._sample = {cell.strip() for cell in sample} - {""}
        self._multi_label, self._classes = request.multi_label, request.classes
        self._options, self._is_first = request.options, request.known is None
        self._seen = self._sample | set(request.classes)

    def read(self, cells: Sequence[str], place: Callable[[int], str]) -> list[RowLabel | None]:
        spelled: dict[str, RowLabel | None] = {"": None}
        self._seen.update(cells)
        for at, cell in enumerate(cells):
            if cell not in spelled:
                spelled[cell] = self._read(cell.strip(), place(at)) if cell.strip() else None
        return [spelled[cell] for cell in cells]

    def _read(self, text: str, where: str) -> RowLabel | None:
        if text not in self._classes:
            text = as_before_inert(text)
        names = [text] if text in self._classes else self._names(text, where)
        names = sorted({self._name(name, where) for name in names if name.strip()})
        if self._multi_label:
            return tuple(names) if names or not self._options.skip_empty else None
        if len(names) > 1:
            raise PerdureError(f"{where} has {len(names)} labels, {text[:60]}. {_MULTI_LABEL}")
        if not names and self._is_first and not self._options.skip_empty:  # It fixes the kind.
            raise PerdureError(
                f"{where} has an empty list of labels. {_MULTI_LABEL} If such rows are not "
                "labelled yet, give --skip-empty."
            )
        return names[0] if names else None

    def _names(self, text: str, where: str) -> list[str]:
        if (names := _list_in(text)) is not None:
            return _positions_marked(names, where) if self._are_vectors else names
        if _OBJECT.match(text):
            raise PerdureError(
                f"{where} has JSON as its label, {text[:60]}. Give the class's name alone or, for "
                "a multi-label model (--multi-label), a list of names."
            )
        given = self._options.label_separator
        if given == "none":
            return [text]
        if _BARE_LIST.fullmatch(text) and ("," in text or (self._multi_label and self._are_lists)):
            return text[1:-1].split(given or ",")
        if given:
            return text.split(given)
        separator = self._separator or _separator_in(text)
        if self._multi_label and separator:
            return text.split(separator)
        parts = [part.strip() for part in text.split(_separator_in(text) or "#")]
        if len(parts) == 1 or not all(parts):  # C# is one name.
            return [text]
        are_labels = [part in self._seen for part in parts]
        if self._multi_label and any(are_labels):
            return parts
        if self._multi_label and not any("#" in name for name in self._classes):
            raise PerdureError(
                f"{where} has {text[:60]!r}, which may be one label or several. Give "
                "--label-separator '#' for several, or --label-separator none for one."
            )
        if all(are_labels):
            raise PerdureError(
                f"{where} has {text[:60]!r}, which joins other labels. {_MULTI_LABEL} If it is a "
                "class of its own, give --label-separator none."
            )
        return [text]

    @cached_property
    def _separator(self) -> str | None:
        return _separator_in("".join(self._sample.difference(self._classes)))

    @cached_property
    def _are_lists(self) -> bool:
        """Whether brackets make a list here, since a lone label such as [PAD] may have them too."""
        bracketed = list(filter(_BARE_LIST.fullmatch, self._sample))
        return len(bracketed) == len(self._sample) or any("," in cell for cell in bracketed)

    @cached_property
    def _are_vectors(self) -> bool:
        """Lists of 0 and 1, all of one length, have a position for each class."""
        lists = [names for cell in self._sample if (names := _list_in(cell)) != []]
        lengths = {len(names) if names and None not in map(mark, names) else 0 for names in lists}
        return len(lengths) == 1 and max(lengths) > 1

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


def _separator_in(text: str) -> str | None:
    return next((one for one in _SEPARATORS if one in text), None)


def _list_in(text: str) -> list[str] | None:
    """The names in a list as JSON, Python, NumPy or Label Studio writes it, if `text` is one."""
    if not text.startswith(("[", "(", "{")):
        return None
    try:
        value = json.loads(text)
        if (names := chosen_names(value)) is not None:
            return names
        if isinstance(value, list) and not any(isinstance(name, dict) for name in value):
            return [cell_text(name) for name in value]
    except (ValueError, RecursionError):
        pass
    if _PYTHON_LIST.fullmatch(text):
        return [name[1:-1] for name in re.findall(_QUOTED, text)]
    if _NUMPY_LIST.fullmatch(text):
        return [name.rstrip(".") for name in text[1:-1].replace(",", " ").split()]
    return None


def chosen_names(value: Any) -> list[str] | None:
    """The names in the value of Label Studio's Choices or Taxonomy. A path is joined by slashes."""
    match value:
        case {"choices": list(names)} | {"taxonomy": list(names)} | [{"taxonomy": list(names)}]:
            paths = (name if isinstance(name, list) else [name] for name in names)
            return ["/".join(map(cell_text, path)) for path in paths]
    return None


def mark(cell: str) -> bool | None:
    """Whether a cell of a 0/1 column gives the row that label. None if it is something else."""
    return _MARKS.get(cell.strip().lower().removesuffix(".0"))


def _positions_marked(cells: Sequence[str], where: str) -> list[str]:
    return list(marked_labels([str(at) for at in range(len(cells))], cells, where) or ())


def marked_labels(names: Sequence[str], cells: Sequence[str], where: str) -> RowLabel | None:
    """A row's labels, from a cell of 0 or 1 for each of `names`. None if all cells are empty."""
    marks = [mark(cell) for cell in cells]
    if None in marks:
        odd = marks.index(None)
        raise PerdureError(
            f"{where} has {cells[odd][:40]!r} for the label {names[odd]!r}, not 0 or 1."
        )
    return tuple(sorted(set(compress(names, marks)))) if "".join(cells).strip() else None


def row_labels(given: Any, request: Request, first: int = 0) -> list[RowLabel | None]:
    """Labels from Python: for each row a label or a list of them, or else a table of 0 and 1."""

    def place(at: int) -> str:
        return f"Item {first + at}"

    if len(getattr(given, "shape", ())) == 2:
        table = np.asarray(given.toarray() if hasattr(given, "toarray") else given)
        if request.multi_label and table.dtype.kind not in "US":
            columns = getattr(given, "column_names", getattr(given, "columns", None))
            names = [*map(label_text, range(table.shape[1]) if columns is None else columns)]
            rows = ([*map(cell_text, row)] for row in table)
            return [marked_labels(names, cells, place(at)) for at, cells in enumerate(rows)]
        given = table
    items = [given] if np.isscalar(given) else plain_values(given)
    cells = [cell_text(item) for item in items]
    if request.multi_label or any(isinstance(item, _SEVERAL) for item in items):
        return LabelReader(cells, request).read(cells, place)
    pairs = enumerate(zip(items, cells, strict=True))
    return [label_text(item, place(at)) if cell.strip() else None for at, (item, cell) in pairs]


def plain_values(given: Any) -> list[Any]:
    """A list, or a column of any data frame, with None for each missing value."""
    if hasattr(given, "to_pylist"):  # Arrow's items are wrappers.
        return list(given.to_pylist())
    if hasattr(given, "isna"):  # pandas has several kinds of missing value.
        return [None if gap else item for item, gap in zip(given, given.isna(), strict=True)]
    return list(given.to_list() if hasattr(given, "to_list") else given)


def row_weights(weights: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """`weights` float64 [rows], once they are known to be usable."""
    if (is_wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        at = int(is_wrong.argmax())
        has = "no weight" if np.isnan(weights[at]) else f"the weight {weights[at]:g}"
        raise PerdureError(f"{place(at)} has {has}. A weight is a number from 0 up.")
    return weights


def spelling_key(label: str) -> str:
    """What is left of a label without its case, spacing, letters' width and last full stop."""
    narrow = _OTHER_WIDTHS.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), label)
    return _LAST_FULL_STOP.sub("", " ".join(narrow.casefold().split())).rstrip()


class ClassNames:
    """Gives each label in one pass over some data the name of its class.

    Labels with one `spelling_key` are one class: the model's, or else the spelling that is
    commonest where they first appear.
    """

    def __init__(self, data: str, request: Request) -> None:
        self._data, self._request = data, request
        self._choice = request.options.spellings
        if self._choice not in (None, "merge", "keep"):
            raise unknown("way with spellings", self._choice, ("merge", "keep"))
        self._names: dict[str, str] = dict(request.classes)
        self._counts: Counter[str] = Counter()
        self._rows = self._rows_with_none = 0

    @cached_property
    def _by_key(self) -> dict[str, set[str]]:
        by_key: dict[str, set[str]] = {}
        for spelling, name in self._request.classes.items():
            by_key.setdefault(spelling_key(spelling), set()).add(name)
        return by_key

    def __call__(self, labels: Sequence[RowLabel | None]) -> list[RowLabel | None]:
        given = Counter(label for label in labels if label is not None)
        counts: Counter[str] = Counter()
        for label, count in given.items():
            counts.update(dict.fromkeys([label] if isinstance(label, str) else label, count))
        for spelling, _ in counts.most_common():
            if spelling not in self._names:
                self._names[spelling] = self._class_of(spelling)
        self._counts += counts
        self._rows += given.total()
        self._rows_with_none += given[()]
        check_classes(len(self._counts), self._data)
        named = {label: self._renamed(label) for label in given}
        return [None if label is None else named[label] for label in labels]

    def _renamed(self, label: RowLabel) -> RowLabel:
        if isinstance(label, str):
            return self._names[label]
        return tuple(sorted({self._names[one] for one in label}))

    def _class_of(self, spelling: str) -> str:
        if self._choice == "keep":
            return spelling
        first, *others = sorted(self._by_key.setdefault(spelling_key(spelling), {spelling}))
        if others:
            raise PerdureError(
                f"The label {spelling!r} in {self._data} may be the class {first!r} or "
                f"{others[0]!r}. Spell it as one of them, or give --spellings keep for a new class."
            )
        return first

    def finish(self, notices: Notices) -> None:
        """Say what was merged and what may be a slip, or refuse a merge that may be wrong."""
        classes, counts = self._request.classes, self._counts
        alike = (
            {_loosely(name): name for name in classes.values()}
            if counts.keys() - classes.keys()
            else {}
        )
        for spelling in sorted(counts.keys() - classes.keys()):
            if (name := self._names[spelling]) == spelling:
                if (first := alike.setdefault(_loosely(name), name)) != name and not self._choice:
                    notices.add(
                        "Labels that look alike but count as different classes",
                        f"{first!r} and {name!r}",
                    )
                continue
            pair = counts[spelling], counts[name]
            are_common = min(pair) >= max(_COMMON_ROWS, _COMMON_SHARE * sum(pair))
            are_letters = len(name) == 1 and spelling == name.swapcase()
            if not self._choice and (are_common or are_letters):
                raise PerdureError(
                    f"The labels {name!r} and {spelling!r} in {self._data} may be one class or "
                    "two. Give --spellings merge for one, or --spellings keep for two."
                )
            notices.add("Took labels as other spellings of a class", f"{spelling!r} as {name!r}")
        if self._rows_with_none >= max(_COMMON_ROWS, _COMMON_SHARE * self._rows):
            notices.add(
                "Took rows with an empty list as having none of the labels. If they are not "
                "labelled yet, --skip-empty leaves them out. Such rows",
                f"{self._rows_with_none:,} of {self._rows:,}",
                counted=False,
            )


def _loosely(label: str) -> str:
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label).casefold()))
    return re.sub(r"[\s_'’]|(?<=[^\W\d])[-–—](?=[^\W\d])|\.0*$", "", visible)

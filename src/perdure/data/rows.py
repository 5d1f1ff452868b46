"""What a reader is asked for, and the one thing that every reader gives: typed rows."""

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from perdure.data.description import ENCODED_ROLES, Column, InputDescription, Role
from perdure.data.limits import check_features
from perdure.data.options import ReadOptions
from perdure.data.pictures import UnreadablePicture, read_content
from perdure.errors import PerdureError, PerdureWarning, listed
from perdure.progress import Progress, silent
from perdure_runtime.cells import cell_text, tidy
from perdure_runtime.features import plain_features

LabelUse = Literal["required", "optional", "ignored"]
RowLabel = str | tuple[str, ...]
"""A row's one label or, where it may have any number, their names in order."""

UNSURE = "unknown"
"""What `predict` writes in place of a label that it is unsure of."""

_FORMULA = re.compile(r"[\t\r]|\s*(?:[=@]|[+-](?![\d.,]+(?:[eE][+-]?\d+)?%?\s*$))")
_POWERS_OF_TEN = np.array([10**n for n in range(23)], float)  # Those that float64 holds exactly.
_CHUNK_ROWS = 2_048
_CHUNK_CELLS = 1 << 20
_ENCODED_ROWS: dict[Role, int] = {"text": 512, "image": 128}


def rows_per_chunk(width: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // max(width, 1)))


def rows_at_once(description: InputDescription, cells_in_row: int = 1) -> int:
    """Few enough to keep memory flat, and to show progress where an encoder is slow."""
    rows = rows_per_chunk(max(4 * cells_in_row, description.n_features))
    return min(rows, *(_ENCODED_ROWS.get(column.role, rows) for column in description.inputs))


class Notices:
    """Counts what was skipped or cut, by kind and with the first few examples, to say it once.

    Attributes:
        is_held: whether `warn` is put off, since more of the same data is still to come.
    """

    def __init__(self, shown: int = 5) -> None:
        self._shown, self.is_held = shown, False
        self._said: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}

    def add(self, kind: str, example: object, counted: bool = True) -> None:
        self._counts[kind] += counted
        if self._counts[kind] <= self._shown:
            self._examples.setdefault(kind, []).append(str(example))

    def __str__(self) -> str:
        return " ".join(self._sentences())

    def _sentences(self) -> list[str]:
        return [
            f"{kind}{f' ({count:,})' * bool(count)}: "
            f"{listed(self._examples[kind], count or None, self._shown)}."
            for kind, count in self._counts.items()
        ]

    def warn(self) -> None:
        """Give one warning for each kind, and count anew. A second reading repeats none."""
        if self.is_held:
            return
        sentences = [sentence for sentence in self._sentences() if sentence not in self._said]
        self._said.update(sentences)
        self.clear()
        for sentence in sentences:
            warnings.warn(sentence, PerdureWarning, stacklevel=2)


@dataclass(frozen=True)
class Request:
    """The arguments of `open_source`, as each kind of source receives them.

    Attributes:
        labels, weights: one for each row, where they were given beside data in memory.
        teaching: whether the rows are going to be taught.
        notices: what was skipped or cut, which is said when the rows have ended.
        columns_said: what became of a table's columns, which is said once it is open.
        leaking: the columns that were found to restate the label.
    """

    options: ReadOptions
    known: InputDescription | None
    label_use: LabelUse
    progress: Progress = silent
    classes: Mapping[str, str] = field(default_factory=dict)
    labels: Sequence[RowLabel | None] | None = None
    weights: np.ndarray | None = None
    teaching: bool = False
    notices: Notices = field(default_factory=Notices)
    columns_said: Notices = field(default_factory=lambda: Notices(shown=100))
    leaking: Sequence[str] = ()

    @property
    def multi_label(self) -> bool:
        return self.known.multi_label if self.known else self.options.multi_label

    @property
    def needs_labels(self) -> bool:
        return self.label_use == "required"

    def columns(self, *options: str) -> list[str]:
        """The columns that these options name. A data frame's may be called by a number."""
        given = [getattr(self.options, option) for option in options]
        lists = [[one] if isinstance(one, str | int) else one for one in given if one is not None]
        return [str(name) for names in lists for name in names]

    def describe(self, data: str, roles: Sequence[tuple[str, Role]]) -> InputDescription:
        """The description of `data`, whose inputs have these names and roles."""
        if known := self.known:  # The first lesson's names stay.
            named = zip(known.inputs, roles, strict=True)
            return known.with_inputs(
                tuple(replace(one, name=one.name or name) for one, (name, _) in named)
            )
        description = InputDescription.of(tuple(Column.new(*role) for role in roles))
        check_features(description.n_features, data)
        return replace(description, multi_label=self.multi_label)

    def refuse_options(self, data: object, *names: str) -> None:
        """Stop an option from being given and silently having no effect."""
        for name in names:
            if getattr(self.options, name):
                raise PerdureError(f"--{name.replace('_', '-')} does not apply to {data}.")

    def require_rows(self, count: int) -> None:
        """Refuse labels or weights that are not one for each of `count` rows."""
        for what, given in (("labels", self.labels), ("weights", self.weights)):
            if given is not None and len(given) != count:
                raise PerdureError(f"There are {count:,} items but {len(given):,} {what}.")


def inert(cell: str) -> str:
    """A spreadsheet runs a cell such as `=1+1` unless it starts with an apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def as_before_inert(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


class Cells(Sequence[Sequence[str]]):
    """Rows of text, kept by column. A column of numbers becomes text only if that is asked for."""

    def __init__(self, columns: Sequence[Any]) -> None:
        self.columns = columns

    def text(self, position: int) -> Sequence[str]:
        column = self.columns[position]
        return [*map(cell_text, column.tolist())] if isinstance(column, np.ndarray) else column

    def take(self, at: np.ndarray) -> "Cells":
        return Cells([_taken(column, at) for column in self.columns])

    @cached_property
    def _rows(self) -> list[list[str]]:
        return [*map(list, zip(*map(self.text, range(len(self.columns))), strict=True))]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, at: Any) -> Any:
        return self._rows[at]

    def __iter__(self) -> Iterator[Sequence[str]]:
        return iter(self._rows)


def _taken(values: Any, at: np.ndarray) -> Any:
    if isinstance(values, np.ndarray):
        return values[at]
    if isinstance(values, Cells):
        return values.take(at)
    return None if values is None else [values[row] for row in at.tolist()]


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of the data. Every field has one entry for each row.

    Attributes:
        positions: int64 [rows], rising. A file's rows have the numbers that a spreadsheet shows,
            and rows in memory count from 0.
        cells: each row as text, under `Source.header`.
        inputs: a column for each of the description's inputs. Numbers are float64 [rows], with NaN
            for an empty cell. Texts and categories are lists of str, `either` is a list of float
            or str, and pictures are a list with None for an empty cell. Rows that are features
            already, as numbers alone are, have one `block` instead.
        usable: bool [rows]. False for a row with no input, a picture that cannot be read, a weight
            of 0, or a label yet to be given.
        labels: with None for a row that has none yet. With several labels, each is a tuple.
        weights: float64 [rows], or None if all are 1.
        ids: the cells of the id column, if the data has it.
    """

    positions: np.ndarray
    cells: Sequence[Sequence[str]]
    inputs: tuple[Any, ...]
    usable: np.ndarray
    labels: Sequence[Any] | None = None
    weights: np.ndarray | None = None
    ids: Sequence[str] | None = None

    @classmethod
    def of_features(
        cls,
        features: np.ndarray,
        labels: Sequence[RowLabel | None] | None = None,
        weights: np.ndarray | None = None,
        first: int = 0,
    ) -> Self:
        """The rows of a plain array [rows, features], counted from `first`."""
        positions = np.arange(first, first + len(features))
        usable = wanted_rows(len(features), labels, weights)
        return cls(positions, Cells([positions]), (features,), usable, labels, weights)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def block(self) -> np.ndarray | None:
        """floats [rows, features], if the rows are features already."""
        first = self.inputs[0]
        return first if isinstance(first, np.ndarray) and first.ndim == 2 else None

    def take(self, which: Sequence[int] | Sequence[bool] | np.ndarray) -> Self:
        """The rows that a mask marks, or those at some indices."""
        which = np.asarray(which)
        if which.dtype == bool and len(which) == len(self) and which.all():
            return self
        at = np.flatnonzero(which) if which.dtype == bool else which.astype(np.int64)
        parts = {
            f.name: _taken(getattr(self, f.name), at) for f in fields(self) if f.name != "inputs"
        }
        return replace(self, inputs=tuple(_taken(one, at) for one in self.inputs), **parts)


def wanted_rows(
    count: int, labels: Sequence[RowLabel | None] | None, weights: np.ndarray | None
) -> np.ndarray:
    """bool [count]: the rows that have a label, if any is read, and a weight above zero."""
    wanted = np.ones(count, bool) if weights is None else weights > 0
    if labels is not None and None in labels:
        wanted &= np.array([label is not None for label in labels])
    return wanted


def input_key(role: Role, item: Any) -> bytes:
    """The SHA-256 of a text or a picture: part of a row's identity, and its key in the cache."""
    if role == "text":
        return hashlib.sha256(tidy(item).encode()).digest()
    try:
        return hashlib.sha256(b"" if item is None else read_content(item)).digest()
    except UnreadablePicture:
        return b""


def _no_featuriser(rows: Rows) -> np.ndarray:
    raise TypeError("Only `open_source` joins a reader to a featuriser.")


@dataclass(frozen=True)
class Source:
    """Data that has been opened.

    Attributes:
        name: the file's or folder's own name, without its path.
        description: what a model that learns this data should remember.
        header: the names of the rows' cells.
        labelled: whether the rows carry labels.
        rows: reads the data from its start, each time that it is called. No encoder runs.
        featurise: floats [rows, features] for usable rows, finite but for NaN in an empty cell of
            numbers. They are float32, or float64 where float32 would lose digits.
        unit: what a message calls one of its rows.
        length: how many rows it has, if it is in memory.
        has_ids: whether the rows carry ids.
        is_features: whether it is an array of features, which needs no featuriser.
    """

    name: str
    description: InputDescription
    header: tuple[str, ...]
    labelled: bool
    rows: Callable[[], Iterator[Rows]]
    featurise: Callable[[Rows], np.ndarray] = _no_featuriser
    unit: Literal["row", "item"] = "row"
    length: int | None = None
    has_ids: bool = False
    is_features: bool = False

    def identities(self, rows: Rows) -> list[bytes]:
        """What identifies each row, whether it came from a file or from memory.

        That is its numbers' and categories' features as float64, then the `input_key` of each text
        and picture, then its id. Model files hold digests of these, so they may never change.
        """
        description, keys = self.description, list[list[bytes]]()
        if rows.block is not None:
            features, is_number = rows.block.astype("<f8"), description.is_number
        else:
            plain, marks = [np.zeros((len(rows), 0))], list[bool]()
            for column, values in zip(description.inputs, rows.inputs, strict=True):
                if column.role in ENCODED_ROLES:
                    keys.append([input_key(column.role, item) for item in values])
                else:
                    plain.append(plain_features(column, values))
                    marks += [column.role != "category"] + [False] * (column.width - 1)
            features, is_number = np.hstack(plain).astype("<f8"), np.array(marks, bool)
        if not description.verbatim:
            features = np.where(is_number, _as_any_format_keeps(features), features)
        if rows.ids is not None:
            keys.append([one.encode() for one in rows.ids])
        numbers = (row.tobytes() for row in features)
        return [b"".join(parts) for parts in zip(numbers, *keys, strict=True)]

    def require_ids(self) -> None:
        if self.description.id and not self.has_ids:
            raise PerdureError(
                f"{self.name} lacks the column {self.description.id!r}, by which the model knows "
                "its rows. Give --id if it has another name here."
            )


def _as_any_format_keeps(numbers: np.ndarray) -> np.ndarray:
    """Fractions rounded to nine or ten digits, with one kind of zero and one of NaN.

    A spreadsheet keeps 15 digits and drops the sign of 0, and pandas misreads the 17th digit.
    """
    _, bits = np.frexp(numbers)
    scale = _POWERS_OF_TEN[((33 - bits) * 3 // 10).clip(0, len(_POWERS_OF_TEN) - 1)]
    return np.where(np.isnan(numbers), np.nan, np.rint(numbers * scale) / scale + 0.0)

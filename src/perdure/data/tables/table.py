"""A table's header and its rows, without what people put around them.

No format's reader guesses a type or passes over a line: `007` stays `007`, and rows carry the
numbers that a spreadsheet would show. What the rows mean is decided here, once.
"""

import os
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.description import TEXT_NAMES, InputDescription
from perdure.data.limits import MAX_CELL_CHARACTERS, MAX_FEATURES, check_cell, check_features
from perdure.data.options import COLUMN_OPTIONS
from perdure.data.pictures import Picture, is_picture, picture_name
from perdure.data.rows import Cells, Notices, Request, as_before_inert
from perdure.errors import PerdureError, listed
from perdure_runtime.cells import cell_text, column_key, is_number

Line = tuple[int, Sequence[Any]]
Lines = Generator[Line, None, None]
NumberedCells = tuple[np.ndarray, Cells]
"""Consecutive rows: their numbers, and a cell for each name in the header."""

LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent")
NAMES_ROW = -1
"""The number of the header, where it is no row of the data."""

_SAMPLE_ROWS = 500
_PART_CHARACTERS = 2_000_000
_ROWS_ABOVE_HEADER = 30
_WORDS_IN_A_SENTENCE = 4
_RULE = re.compile(r"[-=:+\s]{3,}")
_ADDED = re.compile(
    r"(label|confidence) \d+|confidence|novelty|guess|group( size)?|likely|doubt|because"
    r"|example \d+( label| row)?"
)
_TAUGHT = ["label", "time", "source", "by", "replaced"]


class TableFile:
    """A format's way to give rows, and what it declares about its columns.

    Attributes:
        name: what messages call it.
        folder: where the pictures that it names are looked for. None if no file may be opened.
        done: the share of it that the latest reading has covered.
        categories: the columns that it declares to be categories.
        not_inputs: those that it declares to be something else, such as an index or a duration.
        label: the column that it declares to hold the classes.
        faults: by position, why a column cannot be used.
    """

    names_columns = True
    """Whether its first line is the columns' names and the others hold values. Otherwise all
    hold text, and the header must be looked for."""

    options: tuple[str, ...] = ()
    """Those of `decimal`, `quotes` and `sheet` that apply to it."""

    separator: str | None = None
    length: int | None = None
    """How many rows it has, if it is in memory."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.name, self.folder = name, folder
        self.done = 0.0
        self.categories: set[str] = set()
        self.not_inputs: set[str] = set()
        self.label: str | None = None
        self.faults: dict[int, str] = {}

    def lines(self) -> Lines:
        raise NotImplementedError

    def first_lines(self) -> Lines:
        """Lines in which to look for the header."""
        return self.lines()

    def settle(self, header_row: int) -> None:
        """Decide whatever depends on where the header is."""

    def parts(self, size: int) -> Iterator[NumberedCells]:
        """The rows of a format that names its columns, up to `size` at a time."""
        with closing(self.lines()) as lines:
            next(lines)
            for numbers, columns in _in_columns(lines, size):
                yield numbers, Cells([typed_column(values) for values in columns])


class PictureCell(str):
    """A cell that holds a picture itself, and shows as its name."""

    picture: Picture


def typed_column(values: Sequence[Any]) -> Sequence[str] | np.ndarray:
    """Values that are all numbers as an array, with NaN for a missing one, and others as text."""
    kinds = set(map(type, values))
    is_numeric = kinds & {int, float} and kinds <= {int, float, type(None)}
    # A long id has more digits than a float holds.
    if is_numeric and all(abs(value) < 2**53 for value in values if type(value) is int):
        return np.array(values, np.float64)
    return [_cell(value) for value in values]


def _cell(value: Any) -> str:
    name = None
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # Hugging Face's pictures.
        name, value = value["path"], value["bytes"] or value["path"]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str) or not is_picture(value):
        text = cell_text(value)
        # JSON that was cut in the middle of an emoji holds half of it, which UTF-8 cannot write.
        return text if text.isascii() else text.encode(errors="ignore").decode()
    cell = PictureCell(name or picture_name(value))
    cell.picture = value
    return cell


def _in_columns(lines: Iterable[Line], size: int) -> Iterator[tuple[np.ndarray, list[Any]]]:
    remaining = iter(lines)
    while True:
        numbers, rows, characters = [], [], 0
        for number, cells in islice(remaining, size):
            numbers.append(number)
            rows.append(cells)
            if (characters := characters + sum(map(length_hint, cells))) > _PART_CHARACTERS:
                break
        if not rows:
            return
        yield np.array(numbers, np.int64), list(zip(*rows, strict=True))


@dataclass(frozen=True)
class OwnColumns:
    """What `predict`, `suggest`, `audit`, `explain` or `labels` added to a table.

    Attributes:
        added: the positions of the columns that are neither inputs nor labels.
        label: the position of the labels that it wrote, if it wrote any.
        are_answers: whether those are a model's, among which `UNSURE` may stand.
    """

    added: frozenset[int] = frozenset()
    label: int | None = None
    are_answers: bool = False


def recognise_sheet(header: Sequence[str]) -> OwnColumns:
    keys = [column_key(name) for name in header]
    if keys[-len(_TAUGHT) :] == _TAUGHT:
        label = len(keys) - len(_TAUGHT)
        renamed = [
            at
            for at in range(label)
            if keys[at].startswith("input ")
            and re.sub("^(input )+", "", keys[at]) in (*_TAUGHT, *LABEL_NAMES)
        ]
        return OwnColumns(frozenset([*renamed, *range(label + 1, len(keys))]), label)
    for at, (before, key) in enumerate(zip(["", *keys], keys, strict=False)):
        predicted = (before, key) == ("label", "confidence")
        if predicted or (at and key == "guess") or keys[at : at + 2] == ["likely", "doubt"]:
            added = {p for p in range(at, len(keys)) if _ADDED.fullmatch(keys[p])}
            # The input's own column of one of these names comes out as `input_label`.
            displaced = {p: re.sub("^(input )+", "", keys[p]) for p in range(at)}
            added |= {p for p, key in displaced.items() if key != keys[p] and key in keys[at - 1 :]}
            return OwnColumns(frozenset(added), at - 1 if predicted else None, predicted)
    return OwnColumns()


@dataclass(frozen=True)
class Table:
    """A table whose header has been found.

    Attributes:
        header: the columns' names. One with no name is "".
        header_row: the number of the row that they stand in.
        shortest, longest: how many cells a line of text may have.
        keeps_empty: whether a line with nothing in it is kept, where it is a row and not spacing.
    """

    file: TableFile
    header: list[str]
    header_row: int = NAMES_ROW
    shortest: int = 0
    longest: int = 0
    keeps_empty: bool = False

    @property
    def name(self) -> str:
        return self.file.name

    def place(self, number: int) -> str:
        return f"Row {number} of {self.name}"

    def columns_are(self) -> str:
        return f"Its columns are: {listed([repr(name[:60]) for name in self.header], shown=20)}."

    def named(self, name: str) -> list[int]:
        """The columns with a name. An exact match wins over one in another case or spacing."""
        return self._positions.get((name, True)) or self._positions.get(
            (column_key(name), False), []
        )

    def find(self, name: str) -> int | None:
        if len(found := self.named(name)) > 1:
            raise PerdureError(f"{self.name} has {len(found)} columns named {name!r}. Rename them.")
        return found[0] if found else None

    def require(self, name: str, option: str) -> int:
        """The position of the column that an option names."""
        if (position := self.find(name)) is None:
            raise PerdureError(
                f"{self.name} has no column {name!r} (--{option}). "
                f"{self.columns_are()}{self.layout_hint()}"
            )
        return position

    @cached_property
    def _positions(self) -> dict[tuple[str, bool], list[int]]:
        positions: dict[tuple[str, bool], list[int]] = {}
        for position, name in enumerate(self.header):
            for spelling in ((name, True), (column_key(name), False)):
                positions.setdefault(spelling, []).append(position)
        return positions

    @property
    def starts_with_example(self) -> bool:
        return self.header_row > 0 and any(
            is_number(name) or count_words(name) >= _WORDS_IN_A_SENTENCE for name in self.header
        )

    def layout_hint(self, lacks_inputs: bool = False) -> str:
        """What may be wrong with a file that lacks a column, or all of a model's inputs."""
        if not self.file.names_columns and len(self.header) == 1 and not lacks_inputs:
            return (
                " Each example needs a row with the input and the label in cells of their own, and "
                "the first row must name the columns, as in `text,label`."
            )
        if self.starts_with_example or (lacks_inputs and self.header_row > 0):
            return " The first row must name the columns. If it is an example, give --no-header."
        return ""

    @cached_property
    def sheet(self) -> OwnColumns:
        return recognise_sheet(self.header)

    @cached_property
    def sample(self) -> Cells:
        """The first rows, from which the columns' roles are judged."""
        return next(self.parts(_SAMPLE_ROWS, Notices()))[1]

    def filled(self, position: int) -> list[str]:
        """The cells of a column in the sample that are not blank."""
        return [text for cell in self.sample.text(position) if (text := cell.strip())]

    def parts(self, size: int, notices: Notices) -> Iterator[NumberedCells]:
        """The rows below the header, up to `size` at a time."""
        if self.file.names_columns:
            parts = self.file.parts(size)
        else:
            parts = ((at, Cells(cells)) for at, cells in _in_columns(self._lines(notices), size))
        cells = None
        for numbers, cells in parts:
            for column in (one for one in cells.columns if not isinstance(one, np.ndarray)):
                if len(longest := max(column, key=len)) > MAX_CELL_CHARACTERS:
                    check_cell(len(longest), self.place(numbers[column.index(longest)]))
            yield numbers, cells
        if cells is None and self.keeps_empty and self.file.length == 0:
            yield np.zeros(0, np.int64), Cells([[] for _ in self.header])
        elif cells is None:
            hint = " If that row is an example, give --no-header." * (not self.file.names_columns)
            raise PerdureError(f"{self.name} has a header but no rows. {self.columns_are()}{hint}")

    def _lines(self, notices: Notices) -> Lines:
        width = len(self.header)
        is_first, following = True, max(self.header_row, 0) + 1
        with closing(self.file.lines()) as lines:
            for number, cells in lines:
                content = "".join(cells)
                # In a lone column, an empty line is an empty cell if a row follows it.
                is_cell = self.keeps_empty and width == 1 and number > self.header_row
                is_spacing = not content.strip() and not (
                    is_cell and cells == [""] and self.file.separator
                )
                if number == self.header_row or is_spacing:
                    continue
                if number < self.header_row:
                    notices.add("Skipped rows above the header", f"row {number}")
                    continue
                if is_cell:
                    yield from ((empty, [""]) for empty in range(following, number))
                following = number + 1
                if is_first and self.header_row > 0 and _RULE.fullmatch(content):
                    notices.add("Skipped the line under the header", f"row {number}")
                    continue
                if len(cells) != width:
                    cells = self._fitted(number, cells, notices)
                if self.header_row > 0 and self._repeats_header(cells):
                    notices.add("Skipped repeats of the header", f"row {number}")
                    continue
                is_first = False
                yield number, cells

    def _repeats_header(self, cells: Sequence[str]) -> bool:
        # Joining files end to end leaves their headers in. A lone cell may be just a text.
        return (
            cells[-1].strip() == self.header[-1]
            and len(cells) > 1
            and list(map(_column_name, cells)) == self.header
        )

    def _fitted(self, number: int, cells: Sequence[str], notices: Notices) -> list[str]:
        width, separator = len(self.header), self.file.separator
        spills = bool("".join(cells[width:]).strip())
        if spills and not separator:
            raise PerdureError(f"{self.place(number)} has a value in a column with no name.")
        if separator and (spills or not self.shortest <= len(cells) <= self.longest):
            advice = (
                f"A cell that holds {separator!r} must be in quotes."
                if len(cells) > width
                else "Complete the row, or remove it if it is a note or was cut short."
            )
            raise PerdureError(
                f"{self.place(number)} has {len(cells)} cell{'s' * (len(cells) > 1)} where the "
                f"header has {width}: {listed([repr(cell[:40]) for cell in cells])}. {advice}"
            )
        if separator and len(cells) < width:
            notices.add("Took as empty the last cells that rows leave out", f"row {number}")
        return [*cells[:width], *[""] * (width - len(cells))]


def count_words(text: str) -> float:
    """Chinese, Japanese and Thai put no spaces between words, so their letters are counted."""
    unspaced = 0 if text.isascii() else len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", text))
    return max(len(text.split()), unspaced / 3)


def _column_name(cell: str) -> str:
    name = cell.replace("\ufeff", "").strip()  # Joined or re-saved files keep byte-order marks.
    return as_before_inert(name) if name.startswith("'") else name


_Candidate = tuple[tuple[int, ...], Table]
"""How well a reading of the file fits, and its table."""


def find_table(readings: Sequence[TableFile], request: Request) -> Table:
    """The header is the row that names the wanted columns, in the reading that shows it."""
    file = readings[0]
    request.refuse_options(file.name, *{"decimal", "quotes", "sheet"}.difference(file.options))
    if file.names_columns:
        request.refuse_options(f"{file.name}, which names its columns", "no_header")
        with closing(file.lines()) as lines:
            table = Table(file, [_column_name(_cell(name)) for name in next(lines)[1]])
        if not table.header:
            raise PerdureError(f"{file.name} is empty.")
    else:
        table = _search(readings, request)
    if len(table.header) > MAX_FEATURES:
        check_features(len(table.header) - 1, file.name)
    table.file.settle(table.header_row)
    return table


def _search(files: Sequence[TableFile], request: Request) -> Table:
    known = request.known
    readings = [(file, lines) for file in files if (lines := _first(file.first_lines()))]
    if not readings:
        _first(files[0].lines())  # Says what stopped the first row, if something did.
        raise PerdureError(f"{files[0].name} is empty.")
    if "\0" in "".join(readings[0][1][0][1]):
        raise PerdureError(
            f"{files[0].name} is not UTF-8 text. If it is a table, give --encoding, such as "
            "utf-16-le."
        )
    # The sheets that perdure writes have a header, even for a model whose own files have none.
    is_ours = any(recognise_sheet(lines[0][1]).added for _, lines in readings)
    if request.options.no_header or (known and known.no_header and not is_ours):
        candidates = [_numbered(file, lines, request) for file, lines in readings]
    else:
        weights = dict.fromkeys(LABEL_NAMES + TEXT_NAMES, 1) | dict.fromkeys(
            expected_keys(request), 2
        )
        labels = [*LABEL_NAMES, *request.columns("label"), (known and known.label) or ""]
        needed = {*map(column_key, labels), *TEXT_NAMES}
        candidates = [_best_header(file, lines, weights, needed) for file, lines in readings]
    return max(candidates, key=lambda candidate: candidate[0])[1]


def expected_keys(request: Request) -> set[str]:
    """The keys of the columns that the user names or that the model remembers."""
    names, known = request.columns(*COLUMN_OPTIONS), request.known
    if known:
        names += filter(None, [known.label, *(column.name for column in known.inputs)])
    return set(map(column_key, names))


def _first(lines: Lines) -> list[Line]:
    with closing(lines):
        filled = (line for line in lines if _column_name("".join(line[1])))
        return list(islice(filled, 2 * _ROWS_ABOVE_HEADER))


def _numbered(file: TableFile, lines: list[Line], request: Request) -> _Candidate:
    """A table with no header. Its columns are numbered, unless they are a model's inputs alone."""
    width, fitting = Counter(len(cells) for _, cells in lines).most_common(1)[0]
    names = _inputs_alone(request.known, width) if not request.needs_labels else None
    is_split = width > 1 and file.separator != " "  # Spaces separate only where nothing else does.
    fit = (names is not None and fitting == len(lines), is_split, width > 1, fitting, width)
    return fit, Table(file, names or [str(at) for at in range(width)], NAMES_ROW, width, width)


def _inputs_alone(known: InputDescription | None, width: int) -> list[str] | None:
    if known is None:
        return None
    names = [column.name or str(at) for at, column in enumerate(known.inputs)]
    if len(names) == width:
        return names
    numbered = [name for at in range(width + 1) if (name := str(at)) != known.label]
    without_label = known.no_header and len(names) + len(known.left_out) == width
    return numbered[:width] if without_label else None


def _best_header(
    file: TableFile, lines: list[Line], weights: dict[str, int], needed: set[str]
) -> _Candidate:
    """The likeliest header under one way of splitting the file. No row may omit a `needed` cell."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in lines]
    usual_filled = Counter(filled).most_common(1)[0][0]

    def score(at: int) -> int:
        keys = {column_key(_column_name(cell)) for cell in lines[at][1]}
        total = sum(weights.get(key, 0) for key in keys)
        # One customary word below a row as full as its own is a value, such as the label "class".
        return 0 if total == 1 and max(filled[:at], default=0) >= filled[at] else total

    def fit(at: int) -> tuple[int, bool, int]:
        points = score(at)
        return points, filled[at] >= min(usual_filled, 2), points or filled[at] >= usual_filled - 1

    at = max(range(min(len(lines), _ROWS_ABOVE_HEADER + 1)), key=fit)
    (number, cells), below = lines[at], [row for _, row in lines[at + 1 :] or lines]
    names = [_column_name(cell) for cell in cells]
    longest = max(len(names), Counter(map(len, below)).most_common(1)[0][0])
    while not names[-1]:
        names.pop()
    # Some programs leave out empty last cells. Where a column is usually filled, a row was cut.
    shortest = len(names)
    while shortest > 2 and column_key(names[shortest - 1]) not in needed:
        if 2 * sum(bool("".join(row[shortest - 1 :])) for row in below) > len(below):
            break
        shortest -= 1
    fitting = sum(len(names) <= len(row) <= len(cells) for _, row in lines[at:])
    return (score(at), len(names), fitting), Table(file, names, number, shortest, longest)

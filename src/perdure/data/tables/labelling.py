"""Which columns of a table hold the labels and the weights, and each row's values of them."""

import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from perdure.data.labels import LabelReader, RowLabel, mark, marked_labels, row_weights
from perdure.data.notices import listed
from perdure.data.numerals import NumberReader
from perdure.data.rows import Request
from perdure.data.spreadsheets import UNSURE, as_before_inert, recognise_sheet
from perdure.data.tables.headers import LABEL_NAMES
from perdure.data.tables.roles import count_words
from perdure.data.tables.table import Block, Table
from perdure.errors import PerdureError, PerdureWarning
from perdure_runtime.cells import column_key, is_number

_LABELS_NAMED = 100
_WORDS_IN_A_SENTENCE = 4


class Labelling:
    """The labels and weights of one table.

    Attributes:
        column: the position of the one column of labels, if there is one.
        marks: or else the positions of columns of 0 and 1, each named after a label.
        weight, id: the positions of the weights and of the ids.
        sheet: what perdure itself added to the table.
    """

    def __init__(self, table: Table, request: Request) -> None:
        self._table, self._request = table, request
        self.sheet = recognise_sheet(table.header)
        self.column: int | None = None
        self.marks: list[int] = []
        self.weight, self.id = self._remembered("weight"), self._remembered("id")
        if (
            self.id is not None
            and request.known
            and not request.known.id
            and request.known.identifies_rows
        ):
            raise PerdureError(
                "The model knows its rows by their texts or pictures, and would not recognise "
                "them with an id. Leave out --id, or start a new model."
            )
        if request.labels is None or request.options.names("label"):
            self._find_labels()
        if self.column is not None and request.label_use != "ignored":
            _notice_missing_header(table, self.column)

    @property
    def name(self) -> str | None:
        return None if self.column is None else self._table.header[self.column]

    @cached_property
    def positions(self) -> set[int]:
        return {at for at in (self.column, self.weight, self.id, *self.marks) if at is not None}

    @property
    def labelled(self) -> bool:
        found = self.column is not None or bool(self.marks) or self._request.labels is not None
        return found and self._request.label_use != "ignored"

    def _remembered(self, option: str) -> int | None:
        for name in self._request.options.names(option):
            return given_column(self._table, name, option)
        name = getattr(self._request.known, option, None)
        return self._table.find(name) if name else None

    def _find_labels(self) -> None:
        table, request = self._table, self._request
        options, known = request.options, request.known
        if given := [given_column(table, name, "label") for name in options.names("label")]:
            if len(given) > 1 and not request.multi_label:
                raise PerdureError(
                    "Several columns of labels need a multi-label model (--multi-label), and each "
                    "must hold 0 and 1."
                )
            is_list = column_key(table.header[given[0]]) in (*LABEL_NAMES, known and known.label)
            if len(given) > 1 or (request.multi_label and not is_list and self._marks(given)):
                self.marks = given
            else:
                self.column = given[0]
            return
        if known and known.label:
            self.column = table.find(known.label)
        if self.column is None:
            self.column = self.sheet.predicted
        if self.column is not None or (known and not request.needs_labels and known.label):
            return
        taken = options.names("text", "image", "category", "number", "ignore")
        if known:
            taken += [*(column.name for column in known.inputs), *known.left_out]
        keys = set(map(column_key, taken))
        free = [
            at
            for at, name in enumerate(table.header)
            if column_key(name) not in keys
            and at not in (self.weight, self.id)
            and at not in self.sheet.added
        ]
        named = [at for at in free if column_key(table.header[at]) in LABEL_NAMES]
        named = [at for at in named if column_key(table.header[at]) == LABEL_NAMES[0]] or named
        if request.multi_label and not named and request.label_use != "ignored":
            self.marks = self._marks(free)
        if self.marks:
            if not known:
                names = listed([repr(table.header[at]) for at in self.marks], shown=_LABELS_NAMED)
                message = f"Took the columns of 0 and 1 as labels; --label chooses them: {names}."
                warnings.warn(message, PerdureWarning, stacklevel=2)
        elif known and known.label:
            raise PerdureError(
                f"{table.name} lacks the label column {known.label!r}. Give --label if it has "
                f"another name here. {table.columns_are()}{layout_hint(table)}"
            )
        elif len(named) == 1:
            self.column = named[0]
        elif request.needs_labels or (named and request.label_use == "optional"):
            advice = " Name it with --label." * (len(table.header) > 1)
            raise PerdureError(
                f"Cannot tell which column of {table.name} holds the classes.{advice} "
                f"{table.columns_are()}{layout_hint(table)}"
            )

    def _marks(self, positions: Sequence[int]) -> list[int]:
        """Those of the columns that hold only 0 and 1."""
        table = self._table
        marks = {at: {mark(cell) for cell in table.filled(at)} for at in positions}
        return [at for at in positions if table.header[at] and marks[at] and None not in marks[at]]

    @cached_property
    def _reader(self) -> LabelReader:
        cells = [cell for cell in self._table.filled(self.column or 0) if not self._is_open(cell)]
        return LabelReader(cells, self._request.multi_label, self._request.classes)

    def _is_open(self, cell: str) -> bool:
        """Whether a label is yet to be given."""
        request = self._request
        predicted = self.column is not None and self.column == self.sheet.predicted
        if cell := cell.strip():
            return predicted and cell == UNSURE and UNSURE not in request.classes
        partly_filled = request.label_use == "partial" or self.sheet.partly_filled
        return partly_filled or (predicted and not request.multi_label)

    def labels(self, block: Block) -> Sequence[RowLabel | None] | None:
        table, given = self._table, self._request.labels
        if not self.labelled:
            return None
        if given is not None:
            return [given[number] for number in block.numbers]
        if self.marks:
            cells = ["".join(row[at] for at in self.marks) for row in block.cells]
        else:
            cells = block.column(self.column or 0)
        still_open = {cell for cell in set(cells) if self._is_open(cell)}
        rows = [at for at, cell in enumerate(cells) if cell not in still_open]

        def place(at: int) -> str:
            return table.place(block.numbers[rows[at]])

        if self.marks:
            marks = ([block.cells[row][at] for at in self.marks] for row in rows)
            read = marked_labels([table.header[at] for at in self.marks], marks, place)
        else:
            read = self._reader.read([cells[row] for row in rows], place)
        by_row = dict(zip(rows, read, strict=True))
        return [by_row.get(row) for row in range(len(cells))]

    def ids(self, block: Block, wanted: np.ndarray) -> list[str] | None:
        if self.id is None:
            return None
        # A program that holds whole numbers as floats writes 17.0 for the id 17.
        ids = [
            re.sub(r"^(\d+)\.0$", r"\1", as_before_inert(cell.strip()))
            for cell in block.column(self.id)
        ]
        for at, one in enumerate(ids):
            if not one and wanted[at] and self._request.needs_labels:
                raise PerdureError(
                    f"{self._table.place(block.numbers[at])} has no id in the column "
                    f"{self._table.header[self.id]!r}. Fill it in, or remove the row."
                )
        return ids

    def weights(self, block: Block, numbers: NumberReader) -> np.ndarray | None:
        if self._request.weights is not None:
            return self._request.weights[block.numbers]
        if self.weight is None or not self.labelled:
            return None

        def place(at: int) -> str:
            return self._table.place(block.numbers[at])

        return row_weights(numbers.read(block.column(self.weight), place, gaps=True), place)


def given_column(table: Table, name: str, option: str) -> int:
    position = table.find(name)
    if position is None:
        raise PerdureError(
            f"{table.name} has no column {name!r} (--{option}). "
            f"{table.columns_are()}{layout_hint(table)}"
        )
    return position


def _looks_like_example(table: Table) -> bool:
    return table.header_row > 0 and any(
        is_number(name) or count_words(name) >= _WORDS_IN_A_SENTENCE for name in table.header
    )


def layout_hint(table: Table, lacks_inputs: bool = False) -> str:
    """What may be wrong with a file in which a column is not found, or none of a model's inputs."""
    if not table.file.names_columns and len(table.header) == 1 and not lacks_inputs:
        return (
            " Each example needs a row with the input and the label in cells of their own, and the "
            "first row must name the columns, as in `text,label`."
        )
    if _looks_like_example(table) or (lacks_inputs and table.header_row > 0):
        return " The first row must name the columns. If it is an example, give --no-header."
    return ""


def _notice_missing_header(table: Table, label: int) -> None:
    """With no header, `--label 0` finds a first row whose class is 0."""
    name = table.header[label]
    if not _looks_like_example(table) or column_key(name) in LABEL_NAMES:
        return
    numbers = [int(one) for one in table.header if one.isdecimal() and len(one) < 10]
    is_numbered = len(numbers) >= len(table.header) - 1 and len(numbers) > 1
    if is_numbered and name.isdecimal() and all(a + 1 == b for a, b in pairwise(numbers)):
        return  # As pandas names columns, or years.
    doubt = (
        f"Row {table.header_row} of {table.name} looks like an example of the class {name!r}, not "
        "like a header. If the table has none, give --no-header: its columns are then called 0, "
        "1, 2 and so on."
    )
    if is_number(name):
        raise PerdureError(f"{doubt} Otherwise rename that column.")
    if name in table.filled(label):
        warnings.warn(doubt, PerdureWarning, stacklevel=2)

"""Which columns of a table hold the labels, and each row's labels."""

import warnings
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from perdure.data.labels import LabelReader, label_text, mark, marked_labels
from perdure.data.options import ROLE_OPTIONS
from perdure.data.rows import UNSURE, Cells, Request, RowLabel
from perdure.data.tables.roles import is_label_studios
from perdure.data.tables.table import LABEL_NAMES, Table
from perdure.errors import PerdureError, PerdureWarning, listed
from perdure_runtime.cells import column_key, is_number

_LABELS_NAMED = 100
_LABEL_STUDIO_NAMES = ("choice", "choices", "sentiment", "taxonomy")
"""What its templates call the answer."""


class LabelColumns:
    """The labels of one table.

    Args:
        taken: the positions of columns that have another use.

    Attributes:
        column: the position of the one column of labels, if there is one.
        marks: or else the positions of columns of 0 and 1, each named after a label.
    """

    def __init__(self, table: Table, request: Request, taken: Collection[int]) -> None:
        self._table, self._request = table, request
        self.column: int | None = None
        self.marks: list[int] = []
        if names := request.columns("label"):
            self._take_given(names)
        elif request.labels is None:
            self._find(taken)
        if self.column is not None and request.label_use != "ignored":
            _notice_missing_header(table, self.column)

    @property
    def name(self) -> str | None:
        return None if self.column is None else self._table.header[self.column]

    @property
    def positions(self) -> set[int]:
        return set(self.marks) if self.column is None else {self.column}

    def _take_given(self, names: list[str]) -> None:
        table, request, known = self._table, self._request, self._request.known
        if names == ["annotations"] and table.file.label and not table.named(names[0]):
            names = [table.file.label]  # Label Studio's JSON keeps its answers under that key.
        given = [table.require(name, "label") for name in names]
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

    def _find(self, taken: Collection[int]) -> None:
        table, request, known = self._table, self._request, self._request.known
        if known and known.label:
            self.column = table.find(known.label)
        if self.column is None:
            self.column = table.sheet.label
        if self.column is not None or (known and not request.needs_labels and known.label):
            return
        names = request.columns(*ROLE_OPTIONS, "ignore")
        if known:
            names += [*(column.name for column in known.inputs), *known.left_out]
        keys = set(map(column_key, names))
        free = {
            at: key
            for at, key in enumerate(map(column_key, table.header))
            if key not in keys and at not in taken and at not in table.sheet.added
        }
        customary = LABEL_NAMES + _LABEL_STUDIO_NAMES * is_label_studios(table)
        declared = [at for at in free if table.header[at] == table.file.label]
        named = [at for at in free if free[at] == "label"]
        named = named or [at for at in free if free[at] in customary]
        # A declared column of answers wins over an input that happens to be called `category`.
        if declared and (not named or table.file.label in table.file.not_inputs - {"name"}):
            named = declared
        if request.multi_label and not named and request.label_use != "ignored":
            self.marks = self._marks(list(free))
        if self.marks:
            if not known:
                marks = listed([repr(table.header[at]) for at in self.marks], shown=_LABELS_NAMED)
                message = f"Took the columns of 0 and 1 as labels; --label chooses them: {marks}."
                warnings.warn(message, PerdureWarning, stacklevel=2)
        elif known and known.label and not declared:
            raise PerdureError(
                f"{table.name} lacks the label column {known.label!r}. Give --label if it has "
                f"another name here. {table.columns_are()}{table.layout_hint()}"
            )
        elif len(named) == 1:
            self.column = named[0]
        elif request.needs_labels or (named and request.label_use == "optional"):
            advice = " Name it with --label." * (len(table.header) > 1)
            raise PerdureError(
                f"Cannot tell which column of {table.name} holds the classes.{advice} "
                f"{table.columns_are()}{table.layout_hint()}"
            )

    def _marks(self, positions: Sequence[int]) -> list[int]:
        """Those of the columns that hold only 0 and 1."""
        table = self._table
        marks = {at: {mark(cell) for cell in table.filled(at)} for at in positions}
        return [at for at in positions if table.header[at] and marks[at] and None not in marks[at]]

    def _texts(self, cells: Cells) -> Sequence[str]:
        """The column of labels. In `predict`'s own sheet, `UNSURE` is a label yet to be given."""
        texts = cells.text(self.column or 0)
        if self.column != self._table.sheet.label or not self._table.sheet.are_answers:
            return texts
        none = "[]" * self._request.multi_label  # There, an empty cell is the model's answer.
        unsure = UNSURE not in self._request.classes
        return ["" if unsure and text.strip() == UNSURE else text.strip() or none for text in texts]

    @cached_property
    def _reader(self) -> LabelReader:
        return LabelReader(self._texts(self._table.sample), self._request)

    def labels(self, numbers: np.ndarray, cells: Cells) -> Sequence[RowLabel | None]:
        table, request = self._table, self._request
        if request.labels is not None:
            return [request.labels[number] for number in numbers.tolist()]
        if not self.marks:
            return self._reader.read(self._texts(cells), lambda at: table.place(numbers[at]))
        names = [label_text(table.header[at], "A column of 0 and 1") for at in self.marks]
        rows = zip(numbers.tolist(), *map(cells.text, self.marks), strict=True)
        read = (marked_labels(names, marks, table.place(number)) for number, *marks in rows)
        return [(labels or None) if request.options.skip_empty else labels for labels in read]


def _notice_missing_header(table: Table, label: int) -> None:
    """With no header, `--label 0` finds a first row whose class is 0."""
    name = table.header[label]
    if not table.starts_with_example or column_key(name) in LABEL_NAMES:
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

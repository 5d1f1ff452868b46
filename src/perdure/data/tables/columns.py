"""Which of a table's columns has which use, and the table as typed rows."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perdure.data.description import TEXT_NAMES, InputDescription, Role
from perdure.data.labels import row_weights
from perdure.data.numerals import NumberReader
from perdure.data.options import ROLE_OPTIONS
from perdure.data.rows import (
    Cells,
    Notices,
    Request,
    RowLabel,
    Rows,
    Source,
    as_before_inert,
    rows_at_once,
    wanted_rows,
)
from perdure.data.tables.labelling import LabelColumns
from perdure.data.tables.roles import LEAKING, inferred_roles, matched_roles, picture_finder, shown
from perdure.data.tables.table import PictureCell, Table, TableFile, find_table
from perdure.errors import PerdureError, PerdureWarning, listed
from perdure_runtime.cells import column_key, is_number

TEXTS_ALONE = "Took as empty the columns that the model has beside its text"

_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average):?", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"^0*(0|[1-9]\d*)(?:\.0)?$")


class Input(NamedTuple):
    """One of the model's inputs, and its position in the header if this table has it."""

    name: str
    role: Role
    position: int | None


def open_table(readings: Sequence[TableFile], request: Request) -> Source:
    """The table that one of these readings of a file shows."""
    table = find_table(readings, request)
    table = replace(table, keeps_empty=not request.needs_labels or request.labels is not None)
    reader = _TableReader(table, request)
    return Source(
        Path(table.name).name,
        reader.description,
        tuple(table.header),
        reader.labelling is not None,
        reader.rows,
        length=table.file.length,
        has_ids=reader.id is not None,
    )


class _TableReader:
    """Settles the use of each column, and then reads the rows.

    Attributes:
        inputs: in the order of the features: those given, those remembered, or those that suit.
        labelling: None if no labels are read.
        weight, id: the positions of those columns, where the table has them.
    """

    def __init__(self, table: Table, request: Request) -> None:
        self._table, self._request, known = table, request, request.known
        self.weight, self.id = self._position("weight"), self._position("id")
        if self.id is not None and known and not known.id and known.identifies_rows:
            raise PerdureError(
                "The model knows its rows by their texts or pictures, and would not recognise "
                "them with an id. Leave out --id, or start a new model."
            )
        given = self._given_roles()
        remembered = _remembered(table, known, given, request) if known else None
        taken = {at for at in (self.weight, self.id) if at is not None}
        is_read, labelling = request.label_use != "ignored", None
        if is_read or not remembered or request.options.label:
            labelling = LabelColumns(table, request, taken)
            taken |= labelling.positions
        label = labelling.name if labelling else None
        has_labels = labelling and (labelling.positions or request.labels is not None)
        self.labelling = labelling if is_read and has_labels else None
        self.inputs = self._choose(remembered, given, taken, label or "")

        used = {one.position for one in self.inputs} | taken
        if faults := [why for at, why in table.file.faults.items() if at in used]:
            raise PerdureError(faults[0])
        description = request.describe(table.name, [one[:2] for one in self.inputs])
        names = [None if at is None else table.header[at] for at in (self.weight, self.id)]
        self.description = replace(
            description,
            label=description.label or (label if is_read else None),
            weight=description.weight or names[0],
            id=description.id or names[1],
        )
        if not known:
            left_out = tuple(
                name for at, name in enumerate(table.header) if name and at not in used
            )
            no_header = request.options.no_header
            self.description = replace(self.description, no_header=no_header, left_out=left_out)
        roles = {one.role for one in self.inputs}
        self._finder = picture_finder(table) if "image" in roles else None
        if self.labelling and table.file.length is None and roles & {"text", "image"}:
            next(self.rows(quietly=True))  # Most mistakes show here, before an encoder is loaded.

    def _position(self, option: str) -> int | None:
        if names := self._request.columns(option):
            return self._table.require(names[0], option)
        remembered = getattr(self._request.known, option, None)
        return self._table.find(remembered) if remembered else None

    def _given_roles(self) -> dict[int, Role]:
        given: dict[int, Role] = {}
        for role in ROLE_OPTIONS:
            for name in self._request.columns(role):
                if given.setdefault(self._table.require(name, role), role) != role:
                    raise PerdureError(f"The column {name!r} was given two roles. Choose one.")
        return given

    def _choose(
        self, inputs: list[Input] | None, given: dict[int, Role], taken: set[int], label: str
    ) -> list[Input]:
        table, request = self._table, self._request
        known, notices, header = request.known, request.columns_said, table.header
        ignored = {
            at
            for name in request.columns("ignore")
            for at in table.named(name) or [table.require(name, "ignore")]
        }
        others = [
            at
            for at, name in enumerate(header)
            if at not in taken
            and at not in ignored
            and (at in given or at not in table.sheet.added)
            and (name or (not known and table.filled(at)))
        ]
        if known is None:
            for at in sorted(table.sheet.added - given.keys() - taken - ignored):
                notices.add("Left out columns that perdure adds to a sheet", repr(header[at]))
            for name in request.leaking:
                notices.add(LEAKING, repr(name))
            others = [at for at in others if header[at] not in request.leaking]
            roles = inferred_roles(table, others, given, label, notices)
            inputs = [Input(header[at], role, at) for at, role in roles.items()]
        elif inputs is None:
            found = matched_roles(table, known, others, given)
            inputs = [Input(header[at], known.inputs[0].role, at) for at in found]
        used = {one.position for one in inputs if one.position is not None}
        if clashing := used & (taken | ignored):
            at = min(clashing)
            other = "ignored" if at in ignored else "the label, the weight or the id"
            raise PerdureError(
                f"The column {header[at]!r} is the model's input, so it cannot be {other}."
            )
        if known and request.needs_labels:
            told = set(map(column_key, [*known.left_out, f"input_{known.label}"]))  # From a sheet.
            for at in others:
                if (
                    at != table.sheet.label
                    and at not in used
                    and column_key(header[at]) not in told
                ):
                    notices.add("Left out columns that the model does not use", shown(table, at))
        return inputs

    def rows(self, quietly: bool = False) -> Iterator[Rows]:
        table, request, file = self._table, self._request, self._table.file
        notices = Notices() if quietly else request.notices
        is_numeric = any(one.role in ("number", "either") for one in self.inputs)
        needs_numbers = is_numeric or self.weight is not None or request.options.decimal
        reader = NumberReader(request.options.decimal, file.separator) if needs_numbers else None
        activity = f"Reading {Path(table.name).name}"
        counts: Counter[RowLabel | None] = Counter()
        size = rows_at_once(self.description, len(table.header))
        for numbers, cells in table.parts(size, notices):
            labels = self.labelling.labels(numbers, cells) if self.labelling else None
            counts.update(labels or ())
            weights = self._weights(numbers, cells, reader, labels)
            wanted = wanted_rows(len(numbers), labels, weights)
            read = self._numbers(numbers, cells, wanted, reader) if reader and is_numeric else None
            if self.description.kind == "numbers":
                inputs: tuple[Any, ...] = (read,)
            else:
                values = iter(() if read is None else read.T)
                inputs = tuple(self._typed(one, cells, values) for one in self.inputs)
            ids = self._ids(numbers, cells, wanted)
            yield Rows(numbers, cells, inputs, wanted, labels, weights, ids)
            request.progress(activity, min(max(file.done, 0.001), 0.999), 1)
        request.progress(activity, 1, 1)
        if not file.names_columns and any(one.role == "number" for one in self.inputs):
            self._check_for_summary(int(numbers[-1]), cells, counts)

    def _typed(self, one: Input, cells: Cells, numbers: Iterator[np.ndarray]) -> Any:
        if one.role == "number":
            return next(numbers)
        texts = [""] * len(cells) if one.position is None else cells.text(one.position)
        if not self._table.file.names_columns:  # It may be a sheet that perdure wrote.
            texts = [as_before_inert(text) if text.startswith("'") else text for text in texts]
        if one.role == "either":
            pairs = zip(texts, next(numbers).tolist(), strict=True)
            return [text if np.isnan(number) else number for text, number in pairs]
        if self._finder and one.role == "image":
            return [
                t.picture if isinstance(t, PictureCell) else self._finder.picture(t) for t in texts
            ]
        return texts

    def _numbers(
        self, numbers: np.ndarray, cells: Cells, wanted: np.ndarray, reader: NumberReader
    ) -> np.ndarray:
        """float64 [rows, numeric inputs]. The cells of a row that is skipped are not judged."""
        numeric = [one for one in self.inputs if one.role in ("number", "either")]
        rows = np.flatnonzero(wanted)
        cells = cells if wanted.all() else cells.take(rows)
        columns = []
        for _, role, position in numeric:
            column = [""] * len(rows) if position is None else cells.columns[position]
            if role == "either" and not isinstance(column, np.ndarray):
                column = [cell if is_number(cell) else "" for cell in column]
            columns.append(column)

        def place(row: int, at: int) -> str:
            return f"{self._table.place(numbers[rows[row]])}, column {numeric[at].name!r},"

        read = np.full((len(numbers), len(numeric)), np.nan)
        read[rows] = reader.read(columns, place, self.description.takes_gaps)
        return read

    def _weights(
        self,
        numbers: np.ndarray,
        cells: Cells,
        reader: NumberReader | None,
        labels: Sequence[Any] | None,
    ) -> np.ndarray | None:
        if self._request.weights is not None:
            return np.take(self._request.weights, numbers)
        if self.weight is None or labels is None or reader is None:
            return None

        def place(row: int, _: int = 0) -> str:
            return self._table.place(numbers[row])

        weights = reader.read([cells.columns[self.weight]], place, gaps=True)[:, 0]
        weights[[label is None for label in labels]] = 1  # A row with no label needs no weight.
        return row_weights(weights, place)

    def _ids(self, numbers: np.ndarray, cells: Cells, wanted: np.ndarray) -> list[str] | None:
        if self.id is None:
            return None
        # A spreadsheet saves the id 0017 as 17, and a program that holds floats as 17.0.
        written = (as_before_inert(one.strip()) for one in cells.text(self.id))
        ids = [_WHOLE_NUMBER.sub(r"\1", one) for one in written]
        for row, one in enumerate(ids):
            if not one and wanted[row] and self._request.needs_labels:
                raise PerdureError(
                    f"{self._table.place(numbers[row])} has no id in the column "
                    f"{self._table.header[self.id]!r}. Fill it in, or remove the row."
                )
        return ids

    def _check_for_summary(
        self, number: int, last: Cells, labels: Counter[RowLabel | None]
    ) -> None:
        """A spreadsheet's row of totals has a number in every column, so nothing else stops it."""
        row = [column[-1] for column in last.columns]
        # `average` is a fair category, as long as the row's other words are filled in too.
        worded = [one.position for one in self.inputs if one.role in ("category", "text")]
        are_filled = all(at is not None and row[at].strip() for at in worded)
        for position, cell in enumerate(row):
            if len(last) == 1 or not _SUMMARY.fullmatch(cell.strip()):
                continue
            is_common = labels[cell.strip()] > 1 or cell in last.columns[position][:-1]
            if not is_common and not (
                position in worded and are_filled and "total" not in cell.lower()
            ):
                doubt = f"{self._table.place(number)} looks like a summary ({cell!r})."
                if labels:
                    raise PerdureError(f"{doubt} Remove it or, if it is an example, move it up.")
                warnings.warn(f"{doubt} It was read as an example.", PerdureWarning, stacklevel=2)


def _remembered(
    table: Table, known: InputDescription, given: dict[int, Role], request: Request
) -> list[Input] | None:
    """The model's inputs by their names. None if it has no names, and none is customary here."""
    columns, is_lone = known.inputs, known.kind in ("text", "images")
    found = [table.find(column.name) if column.name else None for column in columns]
    if known.kind == "images" and found == [None]:  # As the sheets for a folder call it.
        found = [table.find("path")]
    elif known.kind == "text" and not known.text:
        customary = [at for name in TEXT_NAMES for at in table.named(name)]
        found = [customary[0] if len(customary) == 1 else None]
    if not columns[0].name and not (is_lone and (given or found != [None])):
        return None
    for position, role in given.items():
        if position in found:
            fits = columns[found.index(position)].role in (role, "either")
        else:  # A text or a picture may have another name here.
            free = [at for at, c in enumerate(columns) if c.role == role and found[at] not in given]
            free.sort(key=lambda at: found[at] is not None)
            fits = bool(free) and role in ("text", "image")
            if fits:
                found[free[0]] = position
        if not fits:
            raise PerdureError(
                f"The column {table.header[position]!r} cannot be given another role (--{role}), "
                f"since the first lesson fixed the roles. The model takes {known}."
            )
    present = [column for column, at in zip(columns, found, strict=True) if at is not None]
    missing = [repr(column.name) for column, at in zip(columns, found, strict=True) if at is None]
    if missing and present == [known.main_text]:
        for name in missing:
            request.columns_said.add(TEXTS_ALONE, name)
    elif missing:
        flag = {"text": "--text", "images": "--image"}.get(known.kind)
        advice = f" Give {flag} if it has another name here." if flag else ""
        raise PerdureError(
            f"{table.name} lacks the column{'s' * (len(missing) > 1)} {listed(missing)}, which the "
            f"model needs.{advice} {table.columns_are()}{table.layout_hint(not present)}"
        )
    if len(set(found) - {None}) < len(present):
        raise PerdureError(
            f"The model has columns that differ only in case or spacing, and {table.name} lacks "
            f"one of them. {table.columns_are()}"
        )
    return [
        Input(column.name or table.header[at or 0], column.role, at)
        for column, at in zip(columns, found, strict=True)
    ]

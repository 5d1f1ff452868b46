"""A table of any mix of columns, as chunks."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.labels import RowLabel
from perdure.data.numerals import NumberReader
from perdure.data.rows import Request, Rows, Source, rows_at_once, wanted_rows
from perdure.data.tables.columns import Input, choose_inputs
from perdure.data.tables.files import Stored, TableFile
from perdure.data.tables.headers import find_table
from perdure.data.tables.labelling import Labelling
from perdure.data.tables.picture_names import PictureFinder
from perdure.data.tables.roles import judge
from perdure.data.tables.table import Block, Table
from perdure.errors import PerdureError, PerdureWarning
from perdure_runtime.cells import is_number

_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average):?", re.IGNORECASE)
_ROWS_FOR_EACH_GIVEAWAY = 3


def open_table(data: Stored | TableFile, request: Request) -> Source:
    table = find_table(data, request)
    table = replace(table, keeps_empty=not request.needs_labels or request.labels is not None)
    file, known = table.file, request.known
    labelling, finder = Labelling(table, request), PictureFinder(file)
    inputs, left_out = choose_inputs(table, labelling, finder, request)
    roles = [(one.name, one.role) for one in inputs]
    encoded = [repr(name) for name, role in roles if role in ("text", "image")]
    if encoded and file.length is None:
        labelling.labels(table.sample)  # Most mistakes show here, before the slow loading.
    description = request.describe(table.name, roles)
    if labelling.labelled and not description.label:
        description = replace(description, label=labelling.name)
    if labelling.weight is not None and not description.weight:
        description = replace(description, weight=table.header[labelling.weight])
    if labelling.id is not None and not description.id:
        description = replace(description, id=table.header[labelling.id])
    if not known:
        no_header = request.options.no_header
        description = replace(description, no_header=no_header, left_out=tuple(left_out))
    name = Path(table.name).name

    def typed(
        block: Block, columns: list[list[str]], wanted: np.ndarray, numbers: NumberReader
    ) -> tuple[Any, ...]:
        """The inputs. All numbers are read as one column, since a file has one decimal mark."""
        numeric = [at for at, one in enumerate(inputs) if one.role in ("number", "either")]
        rows = np.flatnonzero(wanted)
        cells = [
            cell if inputs[at].role == "number" or is_number(cell) else ""
            for at in numeric
            for cell in compress(columns[at], wanted.tolist())
        ]

        def place(cell: int) -> str:
            column, row = divmod(cell, len(rows))
            return (
                f"{table.place(block.numbers[rows[row]])}, column {inputs[numeric[column]].name!r},"
            )

        read = np.full((len(wanted), len(numeric)), np.nan)
        gaps = description.gaps or bool(description.mixed)
        read[rows] = numbers.read(cells, place, gaps).reshape(len(numeric), len(rows)).T
        if description.kind == "numbers":
            return (read,)
        values: list[Any] = list(columns)
        for at, found in zip(numeric, read.T, strict=True):
            pairs = zip(columns[at], found.tolist(), strict=True)
            is_either = inputs[at].role == "either"
            values[at] = [cell if np.isnan(n) else n for cell, n in pairs] if is_either else found
        for at, one in enumerate(inputs):
            if one.role == "image":
                values[at] = [finder.picture(cell) for cell in columns[at]]
        return tuple(values)

    def rows() -> Iterator[Rows]:
        notices, numbers = request.notices, NumberReader(request.options.decimal, file.separator)
        counts: Counter[RowLabel | None] = Counter()
        giveaways = _Giveaways(() if known or request.multi_label else inputs)
        for block in table.blocks(rows_at_once(description, len(table.header)), notices):
            labels, count = labelling.labels(block), len(block.cells)
            columns = [
                [""] * count if one.position is None else block.column(one.position)
                for one in inputs
            ]
            if labels is not None and not request.multi_label:
                counts.update(labels)
                giveaways.watch(columns, labels)
            weights = labelling.weights(block, numbers)
            wanted = wanted_rows(count, labels, weights)
            yield Rows(
                np.array(block.numbers, np.int64),
                block.cells,
                typed(block, columns, wanted, numbers),
                wanted,
                labels,
                weights,
                labelling.ids(block, wanted),
            )
            request.progress(f"Reading {name}", min(max(file.done, 0.001), 0.999), 1)
        request.progress(f"Reading {name}", 1, 1)
        if not file.names_columns and any(role == "number" for _, role in roles):
            _check_for_summary(table, block, counts, inputs)
        for column in giveaways.found(counts.total()):
            notices.add("Used columns that give the label away; --ignore leaves one out", column)

    header, has_ids = tuple(table.header), labelling.id is not None
    return Source(
        name, description, header, labelling.labelled, rows, length=file.length, has_ids=has_ids
    )


def labels_pictures(stored: Stored, request: Request) -> bool:
    """Whether a table in a folder of pictures has a column that names them."""
    try:
        table = find_table(stored, request)
        finder = PictureFinder(table.file)
        positions = range(len(table.header))
        return any(judge(table, at, finder, alone=True).role == "image" for at in positions)
    except PerdureError:  # It is some other file, which the folder's reader will mention.
        return False


class _Giveaways:
    """Finds the inputs that are the label in other words: each value has one class, and back."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._names = [one.name for one in inputs]
        self._pairs: dict[int, set[tuple[str, RowLabel | None]]] = {
            at: set() for at, one in enumerate(inputs) if one.role != "image"
        }

    def watch(self, columns: Sequence[Sequence[str]], labels: Sequence[RowLabel | None]) -> None:
        for at, pairs in list(self._pairs.items()):
            pairs.update(pair for pair in zip(columns[at], labels, strict=True) if pair[1])
            if any(len({pair[side] for pair in pairs}) < len(pairs) for side in (0, 1)):
                del self._pairs[at]

    def found(self, rows: int) -> list[str]:
        return [
            repr(self._names[at])
            for at, pairs in self._pairs.items()
            if pairs
            and rows >= _ROWS_FOR_EACH_GIVEAWAY * len(pairs)
            and (len(pairs) > 1 or all(cell.strip() == label for cell, label in pairs))
        ]


def _check_for_summary(
    table: Table, last: Block, labels: Counter[RowLabel | None], inputs: Sequence[Input]
) -> None:
    """A spreadsheet's row of totals has a number in every column, so nothing else would stop it."""
    *above, row = last.cells
    # `average` is a fair category, as long as the row's other words are filled in too.
    worded = [one.position for one in inputs if one.role in ("category", "text")]
    are_filled = all(at is not None and row[at].strip() for at in worded)
    for position, cell in enumerate(row):
        is_common = labels[cell.strip()] > 1 or any(other[position] == cell for other in above)
        is_value = position in worded and are_filled and "total" not in cell.lower()
        if above and not is_common and not is_value and _SUMMARY.fullmatch(cell.strip()):
            doubt = f"{table.place(last.numbers[-1])} looks like a summary ({cell!r})."
            if labels:
                raise PerdureError(f"{doubt} Remove it or, if it is an example, move it up.")
            warnings.warn(f"{doubt} It was read as an example.", PerdureWarning, stacklevel=2)

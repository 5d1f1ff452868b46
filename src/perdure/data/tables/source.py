"""A table of any mix of columns, as chunks."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from perdure.data.chunks import Chunk, Request, Source
from perdure.data.labels import RowLabel
from perdure.data.notices import Notices, listed
from perdure.data.numerals import NumberReader
from perdure.data.tables.columns import Input, choose_inputs
from perdure.data.tables.files import Stored, TableFile
from perdure.data.tables.headers import find_table
from perdure.data.tables.labelling import Labelling
from perdure.data.tables.picture_names import PictureFinder
from perdure.data.tables.roles import judge
from perdure.data.tables.table import Block, Table
from perdure.encoders.featuriser import Batch, Featuriser
from perdure.errors import PerdureError, PerdureWarning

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
    try:
        featuriser = Featuriser(table.name, roles, request, file.length)
    except PerdureError as error:
        if known or len(roles) == 1 or not encoded:
            raise
        # Someone with a table of numbers and one column of names expects no encoder.
        raise PerdureError(
            f"{error}\nAn encoder is needed for the texts or pictures in {listed(encoded)}. To do "
            "without, leave those columns out (--ignore)."
        ) from error
    description = featuriser.description
    if labelling.labelled and not description.label:
        description = replace(description, label=labelling.name)
    if labelling.weight is not None and not description.weight:
        description = replace(description, weight=table.header[labelling.weight])
    if not known:
        no_header = request.options.no_header
        description = replace(description, no_header=no_header, left_out=tuple(left_out))
    name = Path(table.name).name

    def values(block: Block, one: Input) -> Sequence[Any]:
        cells = [""] * len(block.cells) if one.position is None else block.column(one.position)
        return [finder.picture(cell) for cell in cells] if one.role == "image" else cells

    def reached(start: float, stop: float, share: float) -> None:
        request.progress(
            f"Reading {name}", min(max(start + share * (stop - start), 0.001), 0.999), 1
        )

    def batches(notices: Notices, numbers: NumberReader) -> Iterator[Batch]:
        counts: Counter[RowLabel | None] = Counter()
        giveaways = _Giveaways(() if known or request.multi_label else inputs)
        done = 0.0
        for block in table.blocks(featuriser.rows_at_once(len(table.header)), notices):
            labels = labelling.labels(block)
            columns = [values(block, one) for one in inputs]
            if labels is not None and not request.multi_label:
                counts.update(labels)
                giveaways.watch(columns, labels)
            weights = labelling.weights(block, numbers)
            progress, done = partial(reached, done, file.done), file.done
            yield Batch(block.cells, columns, block.place, progress, labels, weights)
        request.progress(f"Reading {name}", 1, 1)
        if not file.names_columns and any(role == "number" for _, role in roles):
            _check_for_summary(table, block, counts, inputs)
        for column in giveaways.found(counts.total()):
            notices.add("Used columns that give the label away; --ignore leaves one out", column)

    def chunks() -> Iterator[Chunk]:
        notices, numbers = Notices(), NumberReader(request.options.decimal, file.separator)
        return featuriser.chunks(batches(notices, numbers), notices, numbers)

    return Source(name, description, tuple(table.header), labelling.labelled, chunks)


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

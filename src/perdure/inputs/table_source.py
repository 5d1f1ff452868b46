"""A table of numbers or of texts, as chunks."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from perdure.errors import PerdureError, PerdureWarning
from perdure.inputs.chunks import Chunk, Request, Source, rows_per_chunk
from perdure.inputs.columns import LABEL_NAMES, TEXT_NAMES, Roles, assign_roles
from perdure.inputs.description import InputDescription
from perdure.inputs.labels import label_text
from perdure.inputs.notices import Notices
from perdure.inputs.numerals import NumberReader
from perdure.inputs.table_files import DelimitedFile, WorkbookFile
from perdure.inputs.tables import Block, Table, find_table
from perdure.inputs.text_source import TEXTS_PER_CHUNK, Texts, text_chunks, text_encoder

_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average):?", re.IGNORECASE)


def open_table(path: Path, request: Request) -> Source:
    options, known = request.options, request.known
    if known and known.kind == "images":
        raise PerdureError(f"The model takes images, but {path} is a table.")
    expected = [options.label, options.text, *options.ignore]
    if known:
        expected += [known.label, known.text, *(known.columns or ())]
    table = find_table(
        path, options.encoding, options.sheet, [n for n in expected if n], LABEL_NAMES + TEXT_NAMES
    )
    if not isinstance(table.file, DelimitedFile):
        request.refuse_options(f"{path}, which stores numbers as numbers", "decimal")
    if not isinstance(table.file, WorkbookFile):
        request.refuse_options(path, "sheet")
    roles = assign_roles(table, request)
    if roles.text is None:
        source = _open_numbers(table, roles, request)
    else:
        source = _open_text(table, roles.text, roles.label, request)
    label = None if roles.label is None else table.header[roles.label]
    found = source.description
    if known:  # The names of the first lesson stay, so that its files can still be read.
        label = known.label or label
        found = replace(
            found, text=known.text or found.text, columns=known.columns or found.columns
        )
    return replace(source, description=replace(found, label=label))


def _blocks(table: Table, size: int, notices: Notices, request: Request) -> Iterator[Block]:
    activity = f"Reading {table.path.name}"
    for block in table.blocks(size, notices):
        yield block
        request.progress(activity, min(max(table.file.done, 0.001), 0.999), 1)
    request.progress(activity, 1, 1)


def _labels(table: Table, block: Block, position: int | None) -> list[str] | None:
    if position is None:
        return None
    cells = block.column(position)
    spelled: dict[str, str] = {}
    for number, cell in zip(block.numbers, cells, strict=True):
        if cell not in spelled:
            spelled[cell] = label_text(cell, table.place(number))
    return [spelled[cell] for cell in cells]


def _open_numbers(table: Table, roles: Roles, request: Request) -> Source:
    request.refuse_options(
        "a table of numbers (--text names a text column)", "encoder", "image_size"
    )
    names = tuple(table.header[position] for position in roles.features)
    if request.known and request.known.n_features != len(names):
        raise PerdureError(
            f"{table.path} has {len(names):,} numeric columns, but the model takes "
            f"{request.known.n_features:,}. Leave others out with --ignore. {table.columns_are()}"
        )

    def features(block: Block, reader: NumberReader) -> np.ndarray:
        def place(cell: int) -> str:
            row, column = divmod(cell, len(names))
            return f"{table.place(block.numbers[row])}, column {names[column]!r},"

        cells = [row[position] for row in block.cells for position in roles.features]
        return reader.read(cells, place).reshape(-1, len(names))

    def chunks() -> Iterator[Chunk]:
        separator = table.file.separator if isinstance(table.file, DelimitedFile) else None
        # Spreadsheets write semicolons exactly where the comma is the decimal mark.
        reader = NumberReader(request.options.decimal, separator != ";", typed=separator is None)
        notices = Notices()
        counts: Counter[str] = Counter()
        for block in _blocks(table, rows_per_chunk(4 * len(table.header)), notices, request):
            labels = _labels(table, block, roles.label)
            counts.update(labels or ())
            usable = np.ones(len(block.cells), bool)
            yield Chunk(block.cells, usable, features(block, reader), labels)
        _check_for_summary(table, block, counts)
        notices.warn()

    description = InputDescription("numbers", len(names), columns=names)
    return Source(
        table.path.name, description, tuple(table.header), roles.label is not None, chunks
    )


def _check_for_summary(table: Table, last: Block, labels: Counter[str]) -> None:
    """A spreadsheet's row of totals has a number in every column, so nothing else would stop it."""
    *above, row = last.cells
    for position, cell in enumerate(row):
        is_common = labels[cell.strip()] > 1 or any(other[position] == cell for other in above)
        if above and not is_common and _SUMMARY.fullmatch(cell.strip()):
            doubt = f"{table.place(last.numbers[-1])} looks like a summary ({cell!r})."
            if labels:
                raise PerdureError(f"{doubt} Remove it or, if it is an example, move it up.")
            warnings.warn(f"{doubt} It was read as an example.", PerdureWarning, stacklevel=2)


def _open_text(table: Table, text: int, label: int | None, request: Request) -> Source:
    _labels(table, table.sample(), label)  # Most mistakes show here, before the slow loading.
    encoder = text_encoder(str(table.path), request)

    def read(notices: Notices) -> Iterator[Texts]:
        for block in _blocks(table, TEXTS_PER_CHUNK, notices, request):
            places = [f"row {number}" for number in block.numbers]
            yield Texts(block.column(text), places, block.cells, _labels(table, block, label))

    return Source(
        table.path.name,
        InputDescription("text", encoder.width, text=table.header[text], encoder=encoder.identity),
        tuple(table.header),
        label is not None,
        lambda: text_chunks(str(table.path), encoder, read),
    )

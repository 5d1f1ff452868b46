"""Finding a table's header, and with it the separator."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from itertools import islice

from perdure.data.description import InputDescription
from perdure.data.limits import check_features
from perdure.data.rows import COLUMN_OPTIONS, Request
from perdure.data.spreadsheets import recognise_sheet
from perdure.data.tables.binary_files import ParquetFile, WorkbookFile
from perdure.data.tables.files import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    NAMES_ROW,
    Row,
    Rows,
    Stored,
    TableFile,
)
from perdure.data.tables.table import Table, column_name
from perdure.data.tables.text_files import DelimitedFile, JsonFile
from perdure.errors import PerdureError
from perdure_runtime.cells import column_key

LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent")
TEXT_NAMES = ("text", "sentence", "utterance")

_ROWS_ABOVE_HEADER = 30

_Candidate = tuple[tuple[int, ...], Table]
"""How well a reading of the file fits, and its table."""


def find_table(data: Stored | TableFile, request: Request) -> Table:
    """The header is the row that names the wanted columns, under the separator that shows it."""
    files = _readings(data, request) if isinstance(data, Stored) else [data]
    file = files[0]
    if not file.separator:
        request.refuse_options(f"{file.name}, which is no CSV or TSV file", "decimal", "quotes")
    if not isinstance(file, WorkbookFile):
        request.refuse_options(file.name, "sheet")
    if file.names_columns:
        request.refuse_options(f"{file.name}, which names its columns", "no_header")
        with closing(file.rows()) as rows:
            header = [column_name(cell) for cell in next(rows)[1]]
        if not header:
            raise PerdureError(f"{file.name} is empty.")
        table = Table(file, header, NAMES_ROW, len(header))
    else:
        table = _search(files, request)
    check_features(len(table.header) - 1, file.name)
    if isinstance(table.file, DelimitedFile):
        table.file.settle_quotes(table.header_row)
    return table


def _readings(stored: Stored, request: Request) -> list[TableFile]:
    """The ways to split a file into cells: one, or one for each separator."""
    options, known = request.options, request.known
    if stored.suffix in DELIMITED_SUFFIXES:
        separators = "\t,;|" if stored.suffix == ".tsv" else ",;\t|"
        return [DelimitedFile(stored, options.encoding, one, options.quotes) for one in separators]
    if stored.suffix in JSON_SUFFIXES:
        return [JsonFile(stored, options.encoding)]
    if stored.suffix == ".xlsx":
        return [WorkbookFile(stored, options.sheet)]
    labels = options.names("label") or ([known.label] if known and known.label else LABEL_NAMES)
    return [ParquetFile(stored, set(map(column_key, labels)))]


def _search(files: Sequence[TableFile], request: Request) -> Table:
    options, known = request.options, request.known
    readings = [
        (file, rows)
        for file in files
        if (
            rows := _first_rows(
                file.rows(False) if isinstance(file, DelimitedFile) else file.rows()
            )
        )
    ]
    if not readings:
        _first_rows(files[0].rows())  # Says what stopped the first row, if something did.
        raise PerdureError(f"{files[0].name} is empty.")
    if "\0" in "".join(readings[0][1][0][1]):
        raise PerdureError(
            f"{files[0].name} is not UTF-8 text. If it is a table, give --encoding, such as "
            "utf-16-le."
        )
    # The sheets that perdure writes have a header, even for a model whose own files have none.
    is_ours = any(recognise_sheet(rows[0][1]).added for _, rows in readings)
    if options.no_header or (known and known.no_header and not is_ours):
        candidates = [_numbered(file, rows, request) for file, rows in readings]
    else:
        expected = options.names(*COLUMN_OPTIONS)
        if known:
            expected += filter(None, [known.label, *(column.name for column in known.inputs)])
        weights = dict.fromkeys(LABEL_NAMES + TEXT_NAMES, 1)
        weights |= dict.fromkeys(map(column_key, expected), 2)
        candidates = [_best_header(file, rows, weights) for file, rows in readings]
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _numbered(file: TableFile, rows: list[Row], request: Request) -> _Candidate:
    """A table with no header. Its columns are numbered, unless they are a model's inputs alone."""
    width, fitting = Counter(len(cells) for _, cells in rows).most_common(1)[0]
    names = _inputs_alone(request.known, width) if not request.needs_labels else None
    fit = (names is not None and fitting == len(rows), width > 1, fitting, width)
    return fit, Table(file, names or [str(at) for at in range(width)], NAMES_ROW, width)


def _inputs_alone(known: InputDescription | None, width: int) -> list[str] | None:
    if known is None:
        return None
    names = [column.name or str(at) for at, column in enumerate(known.inputs)]
    if len(names) == width:
        return names
    numbered = [name for at in range(width + 1) if (name := str(at)) != known.label]
    without_label = known.no_header and len(names) + len(known.left_out) == width
    return numbered[:width] if without_label else None


def _first_rows(rows: Rows) -> list[Row]:
    with closing(rows):
        filled = (row for row in rows if column_name("".join(row[1])))
        return list(islice(filled, 2 * _ROWS_ABOVE_HEADER))


def _best_header(file: TableFile, rows: list[Row], weights: dict[str, int]) -> _Candidate:
    """The likeliest header under one way of splitting the file."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual_filled = Counter(filled).most_common(1)[0][0]

    def score(at: int) -> int:
        total = sum(
            weights.get(key, 0) for key in {column_key(column_name(cell)) for cell in rows[at][1]}
        )
        # One customary word below a row as full as its own is a value, such as the label "class".
        return 0 if total == 1 and max(filled[:at], default=0) >= filled[at] else total

    def is_full(at: int) -> bool:
        return filled[at] >= min(usual_filled, 2)

    searched = range(min(len(rows), _ROWS_ABOVE_HEADER + 1))
    at = max(
        searched,
        key=lambda at: (score(at), is_full(at), score(at) or filled[at] >= usual_filled - 1),
    )
    number, cells = rows[at]
    names = [column_name(cell) for cell in cells]
    usual_length = Counter(len(row) for _, row in rows[at + 1 :] or rows).most_common(1)[0][0]
    longest = max(len(names), usual_length)
    while not names[-1]:
        names.pop()
    fitting = sum(len(names) <= len(row) <= len(cells) for _, row in rows[at:])
    return (score(at), len(names), fitting), Table(file, names, number, longest)

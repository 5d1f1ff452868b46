"""Each table format as numbered rows of text. What the rows mean is decided elsewhere, once.

No reader here guesses a type or passes over a line: `007` stays `007`, and rows carry the numbers
that a spreadsheet would show. That is why delimited text goes through the standard `csv` reader:
DuckDB's sniffer takes a last row with a stray comma for the header, and drops all rows above it.
"""

import codecs
import csv
import glob
import io
import json
import math
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from perdure.errors import PerdureError, PerdureWarning, unknown
from perdure.inputs.labels import without_half_characters
from perdure.inputs.limits import (
    MAX_CELL_CHARACTERS,
    MAX_LINE_CHARACTERS,
    check_cell,
    check_features,
)
from perdure.inputs.notices import listed

Row = tuple[int, list[str]]
Rows = Generator[Row, None, None]

_JSON_LINES_FOR_HEADER = 1_000
_PARQUET_ROWS_AT_ONCE = 256


class TableFile:
    """A file of rows. `done` is the share of it that the latest call of `rows` has read."""

    header_is_first = False
    """Whether the format itself names the columns, so that no title can stand above them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.done = 0.0

    def rows(self) -> Rows:
        raise NotImplementedError


class _TextFile(TableFile):
    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path)
        self._encoding = encoding or "UTF-8"

    def _lines(self) -> Iterator[str]:
        size = max(self.path.stat().st_size, 1)
        try:
            is_utf8 = codecs.lookup(self._encoding).name == "utf-8"
            encoding = "utf-8-sig" if is_utf8 else self._encoding
            with self.path.open("rb") as stored, io.TextIOWrapper(stored, encoding) as file:
                for count, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")):
                    if len(line) == MAX_LINE_CHARACTERS:
                        raise PerdureError(
                            f"Line {count + 1} of {self.path} is longer than the limit of "
                            f"{MAX_LINE_CHARACTERS:,} characters."
                        )
                    if count % 256 == 0:
                        self.done = stored.tell() / size
                    yield line
        except LookupError as error:
            raise PerdureError(
                f"Unknown --encoding {self._encoding!r}. Examples: cp1252, utf-16, shift_jis."
            ) from error
        except UnicodeError as error:
            raise PerdureError(
                f"{self.path} is not {self._encoding} text. Save it as UTF-8, or give --encoding: "
                "Excel writes cp1252 for CSV in Western Europe and the Americas, and utf-16 for "
                '"Unicode text".'
            ) from error


class DelimitedFile(_TextFile):
    def __init__(self, path: Path, encoding: str | None, separator: str) -> None:
        super().__init__(path, encoding)
        self.separator = separator

    def rows(self, strict: bool = True) -> Rows:
        """Without `strict`, broken quoting is let through: the separator may be the wrong one."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS + 1))
        reader = csv.reader(
            self._lines(), delimiter=self.separator, skipinitialspace=True, strict=strict
        )
        number = 0
        try:
            for number, cells in enumerate(reader, 1):
                yield number, cells
        except csv.Error as error:
            if not strict:
                return
            where = f"Row {number + 1} of {self.path}"
            if "field limit" in str(error):
                check_cell(MAX_CELL_CHARACTERS + 1, f"{where} leaves a quote open, or")
            raise PerdureError(
                f"{where} has a quote that does not close at the end of its cell. Put the whole "
                'cell in quotes, and write each quote inside it twice: "a ""b"" c".'
            ) from error


class JsonLinesFile(_TextFile):
    header_is_first = True

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(self._lines(), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise PerdureError(
                    f"Row {number} of {self.path} is not one whole JSON object. JSON Lines has an "
                    'object on each line, such as {"text": "Hello", "label": "greeting"}.'
                )
            yield number, record

    def rows(self) -> Rows:
        first = islice(self._records(), _JSON_LINES_FOR_HEADER)
        keys = dict.fromkeys(key for _, record in first for key in record)
        yield 0, list(map(without_half_characters, keys))
        said = False
        for number, record in self._records():
            if not said and (late := [key for key in record if key not in keys]):
                said = True
                warnings.warn(
                    f"Skipped keys that the first {_JSON_LINES_FOR_HEADER:,} rows of {self.path} "
                    f"lack, such as {late[0]!r} in row {number}.",
                    PerdureWarning,
                    stacklevel=2,
                )
            yield number, [without_half_characters(_cell_text(record.get(key))) for key in keys]


class ParquetFile(TableFile):
    header_is_first = True

    def rows(self) -> Rows:
        import duckdb

        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": 1,
        }
        # DuckDB takes a path as a pattern, in which brackets make a character stand for itself.
        pattern = glob.escape(str(self.path.resolve()))
        try:
            with duckdb.connect(config=settings) as database:
                database.execute("SET enable_progress_bar = false")
                # Otherwise it holds a whole row group, and pandas writes a million rows to one.
                database.execute("SET disable_parquet_prefetching = true")
                database.execute("SET streaming_buffer_size = '1MB'")
                source = "read_parquet(?, hive_partitioning = false)"
                columns = database.execute(f"DESCRIBE FROM {source}", [pattern]).fetchall()
                check_features(len(columns) - 1, str(self.path))
                ((total,),) = database.execute(
                    f"SELECT count(*) FROM {source}", [pattern]
                ).fetchall()
                yield 0, [name for name, *_ in columns]
                texts = (_sql_text(at, kind) for at, (_, kind, *_) in enumerate(columns, 1))
                result = database.execute(f"SELECT {', '.join(texts)} FROM {source}", [pattern])
                batches = iter(lambda: result.fetchmany(_PARQUET_ROWS_AT_ONCE), [])
                for number, values in enumerate(chain.from_iterable(batches), 1):
                    self.done = number / total
                    yield number, [_cell_text(value) for value in values]
        except (duckdb.Error, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            raise PerdureError(f"{self.path} is damaged, or is not Parquet ({cause}).") from error


def _sql_text(position: int, kind: str) -> str:
    """Fetch a column as text, unless Python's own spelling of its values is needed."""
    if kind in ("DOUBLE", "BOOLEAN"):
        return f"#{position}"
    if kind == "FLOAT":  # Through text, the float32 nearest to 0.1 becomes 0.1.
        return f"#{position}::VARCHAR::DOUBLE"
    return f"decode(#{position})" if kind == "BLOB" else f"#{position}::VARCHAR"


class WorkbookFile(TableFile):
    def __init__(self, path: Path, sheet: str | None) -> None:
        super().__init__(path)
        self._sheet = sheet

    def rows(self) -> Rows:
        import openpyxl

        # openpyxl remarks on styles and extensions, which no value depends on.
        warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
        with self.path.open("rb") as file:
            try:
                with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                    stated_rows = {sheet.title: sheet.max_row for sheet in book.worksheets}
                    for sheet in book.worksheets:
                        sheet.reset_dimensions()  # Some programs state a range that is too small.
                    sheet = book[self._sheet_name(book)]
                    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                        self.done = number / max(stated_rows[sheet.title] or 0, number + 1)
                        yield number, [_cell_text(value) for value in values]
            except (PerdureError, Warning):
                raise
            except Exception as error:  # The zip, XML and cell layers each raise their own types.
                raise PerdureError(
                    f"{self.path} is damaged, has a password, or is not an xlsx file ({error})."
                ) from error

    def _sheet_name(self, book: Any) -> str:
        if self._sheet is None:
            filled = [
                sheet.title
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
                and any(v is not None for row in sheet.iter_rows(values_only=True) for v in row)
            ]
            self._sheet = str(filled[0] if filled else book.worksheets[0].title)
            if len(filled) > 1:
                warnings.warn(
                    f"Read only the sheet {self._sheet!r} of {self.path}, and skipped "
                    f"{listed([repr(name) for name in filled[1:]])}. Give --sheet to choose.",
                    PerdureWarning,
                    stacklevel=2,
                )
        if self._sheet not in book.sheetnames:
            raise unknown("sheet", self._sheet, book.sheetnames)
        return self._sheet


def _cell_text(value: object) -> str:
    """A stored value as a CSV file would hold it. The number 7.0 is "7"."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


_DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*_DELIMITED_SUFFIXES, *_JSON_SUFFIXES, ".parquet", ".xlsx")


def readings(path: Path, encoding: str | None, sheet: str | None) -> list[TableFile]:
    """The ways to split a file into cells: one, or one for each separator."""
    suffix = path.suffix.lower()
    if suffix in _DELIMITED_SUFFIXES:
        separators = "\t,;|" if suffix == ".tsv" else ",;\t|"
        return [DelimitedFile(path, encoding, separator) for separator in separators]
    if suffix in _JSON_SUFFIXES:
        return [JsonLinesFile(path, encoding)]
    return [ParquetFile(path) if suffix == ".parquet" else WorkbookFile(path, sheet)]

"""CSV, TSV and JSON files as rows of text.

Delimited text goes through the standard `csv` reader: DuckDB's sniffer takes a last row with a
stray comma for the header, and drops all rows above it.
"""

import codecs
import csv
import io
import json
import lzma
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice
from typing import Any

from perdure.data.labels import without_half_characters
from perdure.data.limits import (
    MAX_CELL_CHARACTERS,
    MAX_JSON_ARRAY_CHARACTERS,
    MAX_LINE_CHARACTERS,
    check_cell,
)
from perdure.data.tables.files import (
    NAMES_ROW,
    UNPACKERS,
    Rows,
    Stored,
    TableFile,
    key_spellings,
    record_values,
)
from perdure.errors import PerdureError, PerdureWarning, unknown
from perdure_runtime.cells import cell_text

_JSON_RECORDS_FOR_HEADER = 1_000
_QUOTING = {"csv": csv.QUOTE_MINIMAL, "literal": csv.QUOTE_NONE}


class _TextFile(TableFile):
    def __init__(self, stored: Stored, encoding: str | None) -> None:
        super().__init__(stored.name, stored.folder)
        self._stored, self._encoding = stored, encoding or "UTF-8"

    @contextmanager
    def _opened(self) -> Iterator[tuple[io.TextIOWrapper, io.BufferedReader]]:
        """The text, and the bytes on disk under it."""
        packing = self._stored.packing
        with self._stored.path.open("rb") as raw:
            try:
                is_utf8 = codecs.lookup(self._encoding).name == "utf-8"
                content = UNPACKERS[packing](raw) if packing else raw
                with io.TextIOWrapper(content, "utf-8-sig" if is_utf8 else self._encoding) as text:
                    yield text, raw
            except LookupError as error:
                raise PerdureError(
                    f"Unknown --encoding {self._encoding!r}. Examples: cp1252, utf-16, shift_jis."
                ) from error
            except UnicodeError as error:
                raise PerdureError(
                    f"{self.name} is not {self._encoding} text. Save it as UTF-8, or give "
                    "--encoding: Excel writes cp1252 for CSV in Western Europe and the Americas, "
                    'and utf-16 for "Unicode text".'
                ) from error
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise PerdureError(f"{self.name} is damaged or cut short ({error}).") from error

    def _lines(self) -> Iterator[str]:
        size = max(self._stored.path.stat().st_size, 1)
        with self._opened() as (text, raw):
            for count, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), "")):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise PerdureError(
                        f"Line {count + 1} of {self.name} is longer than the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters."
                    )
                if count % 256 == 0:
                    self.done = raw.tell() / size
                yield line
        self.done = 1.0


class DelimitedFile(_TextFile):
    separator: str

    def __init__(
        self, stored: Stored, encoding: str | None, separator: str, quotes: str | None
    ) -> None:
        super().__init__(stored, encoding)
        if quotes is not None and quotes not in _QUOTING:
            raise unknown("way of quoting", quotes, _QUOTING)
        self.separator, self._quotes = separator, quotes

    def _reader(self, quotes: str | None, strict: bool = True) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS + 1))
        dialect: dict[str, Any] = {"quoting": _QUOTING[quotes or "csv"], "strict": strict}
        return csv.reader(self._lines(), delimiter=self.separator, skipinitialspace=True, **dialect)

    def rows(self, strict: bool = True) -> Rows:
        """Without `strict`, broken quoting is let through: the separator may be the wrong one."""
        number = 0
        try:
            for number, cells in enumerate(self._reader(self._quotes, strict), 1):
                yield number, cells
        except csv.Error as error:
            if not strict:
                return
            where = f"Row {number + 1} of {self.name}"
            if "field limit" in str(error):
                check_cell(MAX_CELL_CHARACTERS + 1, f"{where} leaves a quote open, or")
            raise PerdureError(
                f"{where} has a quote that does not close at the end of its cell. Put the whole "
                'cell in quotes, and write each quote inside it twice: "a ""b"" c". If no quote in '
                "the file wraps a cell, give --quotes literal."
            ) from error

    def settle_quotes(self, header_row: int) -> None:
        """Some programs quote the cells of a TSV file and some never do, so try both readings."""
        if self._quotes or (self.separator != "\t" and self._stored.suffix != ".tsv"):
            return
        as_csv = self._rows_of_one_width("csv", header_row)
        literally = self._rows_of_one_width("literal", header_row)
        if literally and not as_csv:
            self._quotes = "literal"
        elif literally and literally != as_csv:
            raise PerdureError(
                f"{self.name} has {literally - 1:,} rows if its quotes are part of the texts "
                f"(--quotes literal), but {as_csv - 1:,} if they wrap cells of several lines "
                "(--quotes csv). Say which is meant."
            )

    def _rows_of_one_width(self, quotes: str, header_row: int) -> int:
        """How many rows this reading gives from the header on, or 0 if it does not fit."""
        count, widths = 0, set()
        try:
            for cells in filter(None, islice(self._reader(quotes), max(header_row - 1, 0), None)):
                count += 1
                widths.add(len(cells))
        except csv.Error:
            return 0
        return count if len(widths) == 1 else 0


class JsonFile(_TextFile):
    """An object on each line, or one array of objects."""

    names_columns = True

    @cached_property
    def _array(self) -> list[Any] | None:
        with self._opened() as (text, _):
            start = text.read(4_096)
            if not start.lstrip().startswith("["):
                return None
            content = start + text.read(MAX_JSON_ARRAY_CHARACTERS + 1 - len(start))
        if len(content) > MAX_JSON_ARRAY_CHARACTERS:
            raise PerdureError(
                f"{self.name} is longer than the limit of {MAX_JSON_ARRAY_CHARACTERS:,} characters "
                "for a JSON array. Save it as JSON Lines, which may have any length."
            )
        try:
            return list(json.loads(content))
        except (ValueError, RecursionError) as error:
            raise PerdureError(f"{self.name} is not one whole JSON array ({error}).") from error

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        array = self._array
        for number, item in enumerate(self._lines() if array is None else array, 1):
            if array is not None:
                record, self.done = item, number / len(array)
            elif item.strip():
                record = _parsed(item)
            else:
                continue
            if not isinstance(record, dict):
                raise PerdureError(
                    f"Row {number} of {self.name} is not one whole JSON object. Give an object for "
                    'each example, such as {"text": "Hello", "label": "greeting"}: one on each '
                    "line, or all in one array."
                )
            yield number, record

    def rows(self) -> Rows:
        first = islice(self._records(), _JSON_RECORDS_FOR_HEADER)
        columns = key_spellings(record for _, record in first)
        yield NAMES_ROW, [without_half_characters(spellings[0]) for spellings in columns]
        keys, said = set(chain.from_iterable(columns)), False
        for number, record in self._records():
            if not said and (late := [key for key in record if key not in keys]):
                said = True
                warnings.warn(
                    f"Skipped keys that the first {_JSON_RECORDS_FOR_HEADER:,} rows of {self.name} "
                    f"lack, such as {late[0]!r} in row {number}.",
                    PerdureWarning,
                    stacklevel=2,
                )
            cells = map(cell_text, record_values(record, columns))
            yield number, list(map(without_half_characters, cells))


def _parsed(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None

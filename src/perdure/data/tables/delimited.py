"""Files of text, and among them CSV and TSV.

Cells are split by the standard `csv` reader: DuckDB's sniffer takes a last row with a stray comma
for the header, and drops all rows above it.
"""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from perdure.data.limits import MAX_CELL_CHARACTERS, MAX_LINE_CHARACTERS, check_cell
from perdure.data.options import ReadOptions
from perdure.data.tables.table import Lines, TableFile
from perdure.errors import PerdureError, unknown

UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": ",;\t|", ".data": ",;\t| "}
"""Those that a file may have, with the likeliest first."""

_QUOTING = {"csv": csv.QUOTE_MINIMAL, "literal": csv.QUOTE_NONE}


@dataclass(frozen=True)
class DataFile:
    """A file on disk.

    Attributes:
        name, folder: as in `TableFile`.
        suffix: the ending that stands for its format.
        packing: one of `UNPACKERS`, if it is compressed.
    """

    path: Path
    name: str
    folder: Path
    suffix: str
    packing: str | None = None


class TextFile(TableFile):
    def __init__(self, stored: DataFile, options: ReadOptions) -> None:
        super().__init__(stored.name, stored.folder)
        self._stored, self._encoding = stored, options.encoding or "UTF-8"

    @contextmanager
    def opened(self) -> Iterator[tuple[io.TextIOWrapper, io.BufferedReader]]:
        """The text, and the bytes on disk under it."""
        packing = self._stored.packing
        try:
            is_utf8 = codecs.lookup(self._encoding).name == "utf-8"
        except LookupError as error:
            raise PerdureError(
                f"Unknown --encoding {self._encoding!r}. Examples: cp1252, utf-16, shift_jis."
            ) from error
        with self._stored.path.open("rb") as raw:
            try:
                content = UNPACKERS[packing](raw) if packing else raw
                with io.TextIOWrapper(content, "utf-8-sig" if is_utf8 else self._encoding) as text:
                    yield text, raw
            except (UnicodeError, LookupError) as error:
                raise PerdureError(
                    f"{self.name} is not {self._encoding} text. Save it as UTF-8, or give "
                    "--encoding: Excel writes cp1252 for CSV in Western Europe and the Americas, "
                    'and utf-16 for "Unicode text".'
                ) from error
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise PerdureError(f"{self.name} is damaged or cut short ({error}).") from error

    def text_lines(self) -> Iterator[str]:
        size = max(self._stored.path.stat().st_size, 1)
        with self.opened() as (text, raw):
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


class DelimitedFile(TextFile):
    names_columns = False
    options = ("decimal", "quotes")
    separator: str

    def __init__(self, stored: DataFile, options: ReadOptions, separator: str) -> None:
        super().__init__(stored, options)
        if options.quotes is not None and options.quotes not in _QUOTING:
            raise unknown("way of quoting", options.quotes, _QUOTING)
        self.separator, self._quotes = separator, options.quotes

    def _reader(self, quotes: str | None, strict: bool = True) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS + 1))
        dialect: dict[str, Any] = {"quoting": _QUOTING[quotes or "csv"], "strict": strict}
        lines = map(str.strip, self.text_lines()) if self.separator == " " else self.text_lines()
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, **dialect)

    def first_lines(self) -> Lines:
        """Broken quoting is let through, since the separator may be the wrong one."""
        try:
            yield from enumerate(self._reader(self._quotes, strict=False), 1)
        except csv.Error:
            return

    def lines(self) -> Lines:
        number = 0
        try:
            for number, cells in enumerate(self._reader(self._quotes), 1):
                yield number, cells
        except csv.Error as error:
            where = f"Row {number + 1} of {self.name}"
            if "field limit" in str(error):
                check_cell(MAX_CELL_CHARACTERS + 1, f"{where} leaves a quote open, or")
            raise PerdureError(
                f"{where} has a quote that does not close at the end of its cell. Put the whole "
                'cell in quotes, and write each quote inside it twice: "a ""b"" c". If no quote in '
                "the file wraps a cell, give --quotes literal."
            ) from error

    def settle(self, header_row: int) -> None:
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

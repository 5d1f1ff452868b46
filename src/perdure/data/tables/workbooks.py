"""The sheets of xlsx files."""

import warnings
from contextlib import closing
from itertools import islice
from typing import Any
from xml.parsers import expat

from perdure.data.description import TEXT_NAMES
from perdure.data.rows import Request
from perdure.data.tables.delimited import DataFile
from perdure.data.tables.table import LABEL_NAMES, Lines, TableFile, expected_keys
from perdure.errors import PerdureError, PerdureWarning, listed, unknown
from perdure_runtime.cells import cell_text, column_key

_ROWS_SEARCHED = 30


class WorkbookFile(TableFile):
    names_columns = False
    options = ("sheet",)

    def __init__(self, stored: DataFile, request: Request) -> None:
        super().__init__(stored.name, stored.folder)
        self._stored, self._sheet = stored, request.options.sheet
        self._expected = expected_keys(request).union(LABEL_NAMES, TEXT_NAMES)
        self._merged: dict[int, list[tuple[int, int, int]]] | None = None
        self._header_row: int | None = None

    def settle(self, header_row: int) -> None:
        self._header_row = header_row

    def lines(self) -> Lines:
        import openpyxl

        # openpyxl remarks on styles and extensions, which no value depends on.
        warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
        with self._stored.path.open("rb") as file:
            try:
                with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                    stated_rows = {sheet.title: sheet.max_row for sheet in book.worksheets}
                    for sheet in book.worksheets:
                        sheet.reset_dimensions()  # Some programs state a range that is too small.
                    sheet = book[self._sheet_name(book)]
                    yield from self._lines(sheet, stated_rows[sheet.title] or 0)
            except (PerdureError, Warning):
                raise
            except Exception as error:  # The zip, XML and cell layers each raise their own types.
                raise PerdureError(
                    f"{self.name} is damaged, has a password, or is not an xlsx file ({error})."
                ) from error

    def _lines(self, sheet: Any, stated_rows: int) -> Lines:
        from openpyxl.utils.escape import unescape

        if self._merged is None:
            self._merged = self._survey(sheet)
        spans: list[tuple[int, int, int, str]] = []
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            self.done = number / max(stated_rows, number + 1)
            cells = [cell_text(value) for value in values]
            # XML cannot hold a carriage return, so Excel writes _x000D_.
            cells = [
                unescape(cell).replace("\r\n", "\n").replace("\r", "\n") if "_x00" in cell else cell
                for cell in cells
            ]
            # Above the rows, a merged cell is a title.
            if self._header_row is not None and number > self._header_row:
                spans = [span for span in spans if span[2] >= number]
                for left, right, bottom in self._merged.get(number, ()):
                    spans.append((left, right, bottom, "".join(cells[left : left + 1])))
                for left, right, _, value in spans if any(cells) else ():
                    cells += [""] * (right - len(cells))
                    cells[left:right] = [value] * (right - left)
            yield number, cells

    def _survey(self, sheet: Any) -> dict[int, list[tuple[int, int, int]]]:
        """Note formulas with no stored value, and give the merged ranges by their first row.

        While it streams, openpyxl shows both as empty cells.
        """
        from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

        merged: dict[int, list[tuple[int, int, int]]] = {}
        cell: dict[str, str] = {}
        last_tag, lacks_value = "", False

        def start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal cell, last_tag, lacks_value
            last_tag = tag.rpartition(":")[2]
            if last_tag == "c":
                cell = attributes
            elif last_tag == "f":  # A formula that gives an empty text has the type str.
                lacks_value = "r" in cell and cell.get("t") != "str"
            elif last_tag == "mergeCell":
                left, top, right, bottom = range_boundaries(attributes["ref"])
                if bottom > top:  # Within one row it is a heading or a note.
                    merged.setdefault(top, []).append((left - 1, right, bottom))

        def text(_: str) -> None:
            nonlocal lacks_value
            lacks_value &= last_tag not in ("v", "t")

        def end(tag: str) -> None:
            nonlocal cell, lacks_value
            if tag.rpartition(":")[2] != "c":
                return
            if lacks_value:
                self.faults.setdefault(
                    coordinate_to_tuple(cell["r"])[1] - 1,
                    f"The formula in {cell['r']} of {self.name} has no stored value. Open the file "
                    "in a spreadsheet and save it, or leave the column out (--ignore).",
                )
            cell, lacks_value = {}, False

        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler = text
        with sheet._get_source() as source:
            parser.ParseFile(source)
        return merged

    def _sheet_name(self, book: Any) -> str:
        """The one asked for, or the first that names a wanted column, or that holds anything."""
        if self._sheet is None:
            starts = {
                sheet.title: list(
                    islice(filter(any, sheet.iter_rows(values_only=True)), _ROWS_SEARCHED)
                )
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
            filled = sorted(
                filter(starts.get, starts),
                key=lambda name: self._expected.isdisjoint(
                    column_key(str(cell)) for row in starts[name] for cell in row
                ),
            )
            self._sheet = str(filled[0] if filled else book.worksheets[0].title)
            if len(filled) > 1:
                warnings.warn(
                    f"Read only the sheet {self._sheet!r} of {self.name}, and skipped "
                    f"{listed([repr(name) for name in filled[1:]])}. Give --sheet to choose.",
                    PerdureWarning,
                    stacklevel=2,
                )
        if self._sheet not in book.sheetnames:
            raise unknown("sheet", self._sheet, book.sheetnames)
        return self._sheet

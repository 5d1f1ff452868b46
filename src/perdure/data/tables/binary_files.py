"""Parquet files and workbooks as rows of text. Each library is imported when it is needed."""

import glob
import warnings
from collections.abc import Collection
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from perdure.data.limits import check_features
from perdure.data.notices import listed
from perdure.data.tables.files import NAMES_ROW, Rows, Stored, TableFile, pandas_index
from perdure.errors import PerdureError, PerdureWarning, unknown
from perdure_runtime.cells import cell_text, column_key

_PARQUET_ROWS_AT_ONCE = 256


class ParquetFile(TableFile):
    """One Parquet file, or the parts of a data set in a folder.

    Args:
        label_keys: the columns that may hold labels. A list in one of them is given as JSON.
    """

    names_columns = True

    def __init__(self, stored: Stored, label_keys: Collection[str]) -> None:
        super().__init__(stored.name, stored.folder)
        self._stored, self._label_keys = stored, label_keys

    def rows(self) -> Rows:
        import duckdb

        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": 1,
        }
        # DuckDB takes a path as a pattern, in which brackets make a character stand for itself.
        path = self._stored.path
        parts = parquet_parts(path) if path.is_dir() else [path]
        pattern = [glob.escape(str(part.resolve())) for part in parts]
        try:
            with duckdb.connect(config=settings) as database:
                database.execute("SET enable_progress_bar = false")
                # Otherwise it holds a whole row group, and pandas writes a million rows to one.
                database.execute("SET disable_parquet_prefetching = true")
                database.execute("SET streaming_buffer_size = '1MB'")
                source = (
                    f"read_parquet(?, hive_partitioning = {path.is_dir()}, union_by_name = true)"
                )
                columns = database.execute(f"DESCRIBE FROM {source}", [pattern]).fetchall()
                check_features(len(columns) - 1, self.name)
                ((total,),) = database.execute(
                    f"SELECT count(*) FROM {source}", [pattern]
                ).fetchall()
                about = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'pandas'"
                for (written,) in database.execute(about, pattern[:1]).fetchall():
                    self.index = pandas_index(written)
                yield NAMES_ROW, [name for name, *_ in columns]
                texts = (
                    _sql_text(at, kind, column_key(name) in self._label_keys)
                    for at, (name, kind, *_) in enumerate(columns, 1)
                )
                result = database.execute(f"SELECT {', '.join(texts)} FROM {source}", [pattern])
                batches = iter(lambda: result.fetchmany(_PARQUET_ROWS_AT_ONCE), [])
                for number, values in enumerate(chain.from_iterable(batches), 1):
                    self.done = number / total
                    yield number, [cell_text(value) for value in values]
        except (duckdb.Error, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            raise PerdureError(f"{self.name} is damaged, or is not Parquet ({cause}).") from error


def parquet_parts(folder: Path) -> list[Path]:
    """The files of a data set, without the notes and checksums that its writer leaves."""
    return sorted(
        part
        for part in folder.rglob("*.parquet")
        if part.is_file() and not any(name[0] in "._" for name in part.relative_to(folder).parts)
    )


def _sql_text(position: int, kind: str, may_be_labels: bool) -> str:
    """Fetch a column as text, unless Python's own spelling of its values is needed."""
    if kind in ("DOUBLE", "BOOLEAN"):
        return f"#{position}"
    if may_be_labels and kind.endswith(("]", ")")) and not kind.startswith(("DECIMAL", "ENUM")):
        return f"to_json(#{position})::VARCHAR"
    if kind == "FLOAT":  # Through text, the float32 nearest to 0.1 becomes 0.1.
        return f"#{position}::VARCHAR::DOUBLE"
    return f"decode(#{position})" if kind == "BLOB" else f"#{position}::VARCHAR"


class WorkbookFile(TableFile):
    def __init__(self, stored: Stored, sheet: str | None) -> None:
        super().__init__(stored.name, stored.folder)
        self._stored, self._sheet = stored, sheet

    def rows(self) -> Rows:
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
                    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                        self.done = number / max(stated_rows[sheet.title] or 0, number + 1)
                        yield number, [cell_text(value) for value in values]
            except (PerdureError, Warning):
                raise
            except Exception as error:  # The zip, XML and cell layers each raise their own types.
                raise PerdureError(
                    f"{self.name} is damaged, has a password, or is not an xlsx file ({error})."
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
                    f"Read only the sheet {self._sheet!r} of {self.name}, and skipped "
                    f"{listed([repr(name) for name in filled[1:]])}. Give --sheet to choose.",
                    PerdureWarning,
                    stacklevel=2,
                )
        if self._sheet not in book.sheetnames:
            raise unknown("sheet", self._sheet, book.sheetnames)
        return self._sheet

"""Data frames and records as rows of text, so that they are read exactly as a file is."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.labels import without_half_characters
from perdure.data.pictures import Picture, is_picture, picture_name
from perdure.data.tables.files import (
    NAMES_ROW,
    Rows,
    TableFile,
    key_spellings,
    pandas_index,
    record_values,
)
from perdure.errors import PerdureError
from perdure_runtime.cells import cell_text

_FRAME_LIBRARIES = ("pandas", "polars", "pyarrow", "modin", "cudf")
_FRAME_ROWS_AT_ONCE = 2_048


class PictureCell(str):
    """A cell that holds a picture itself, and shows as its name."""

    picture: Picture


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isascii() else without_half_characters(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not is_picture(value):
        return without_half_characters(cell_text(value))
    cell = PictureCell(picture_name(value))
    cell.picture = value
    return cell


class Records(TableFile):
    """A mapping for each row. A key that a record lacks is an empty cell."""

    names_columns = True

    def __init__(self, records: Sequence[Mapping[Any, Any] | None], folder: Path | None) -> None:
        super().__init__("the list of records", folder)
        self._records, self.length = [record or {} for record in records], len(records)

    def rows(self) -> Rows:
        columns = key_spellings(self._records)
        yield NAMES_ROW, [_cell(keys[0]) for keys in columns]
        for number, record in enumerate(self._records):
            self.done = number / len(self._records)
            yield number, [_cell(value) for value in record_values(record, columns)]


def as_frame(data: object) -> Any | None:
    """A data frame of any library as one of narwhals, or None if `data` is something else."""
    if not any(name in sys.modules for name in _FRAME_LIBRARIES) or isinstance(data, list):
        return None
    import narwhals.stable.v1 as narwhals

    try:
        frame = narwhals.from_native(data, pass_through=True)
    except ValueError as error:  # Columns that share a name.
        raise PerdureError(f"Cannot read the data frame. {error}") from error
    if isinstance(frame, narwhals.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, narwhals.DataFrame) else None


def is_mixed_frame(data: object) -> bool:
    """Whether `data` is a data frame with a column that is not of plain numbers."""
    frame = as_frame(data)
    return frame is not None and not all(
        kind.is_numeric() or str(kind) == "Boolean" for kind in frame.schema.values()
    )


class Frame(TableFile):
    """A pandas or Polars frame, or an Arrow table. An index is no column."""

    names_columns = True

    def __init__(self, frame: Any) -> None:
        super().__init__("the data frame", Path())
        self._frame, self.length = frame, len(frame)
        kinds = {str(name): type(kind).__name__ for name, kind in frame.schema.items()}
        self.categories = frozenset(n for n in kinds if kinds[n] in ("Categorical", "Enum"))
        about = getattr(getattr(frame.to_native(), "schema", None), "metadata", None)
        if isinstance(about, dict):
            self.index = pandas_index(about.get(b"pandas", b""))

    def rows(self) -> Rows:
        yield NAMES_ROW, [_cell(name) for name in self._frame.columns]
        for start in range(0, len(self._frame), _FRAME_ROWS_AT_ONCE):
            self.done = start / len(self._frame)
            part = self._frame[start : start + _FRAME_ROWS_AT_ONCE]
            columns = [_cells(part.get_column(name)) for name in part.columns]
            yield from enumerate(map(list, zip(*columns, strict=True)), start)


def _cells(column: Any) -> Iterable[str]:
    pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
    if str(column.dtype) == "Float32":  # Python would show it with digits that it never had.
        return ["" if gap else cell_text(np.float32(value)) for value, gap in pairs]
    return ["" if gap else _cell(value) for value, gap in pairs]

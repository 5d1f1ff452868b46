"""Tables that declare their columns' types: data frames, Hugging Face data sets and Parquet."""

import glob
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from perdure.data.description import InputDescription
from perdure.data.folders import SPLIT_NAMES
from perdure.data.rows import Cells, Request
from perdure.data.tables.delimited import DataFile
from perdure.data.tables.table import (
    LABEL_NAMES,
    NAMES_ROW,
    Lines,
    NumberedCells,
    TableFile,
    typed_column,
)
from perdure.errors import PerdureError, listed
from perdure_runtime.cells import column_key

_FRAME_LIBRARIES = ("pandas", "polars", "pyarrow", "modin", "cudf")
_ROWS_AT_ONCE = 256
_PICTURES_AT_ONCE = 64
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")


class _Declaring(TableFile):
    """A table with the notes that pandas or Hugging Face keep beside their columns."""

    def __init__(self, name: str, folder: Path, known: InputDescription | None) -> None:
        super().__init__(name, folder)
        self._numbers = (
            {one.name for one in known.inputs if one.role == "number"} if known else set()
        )

    def _declare(self, notes: Mapping[bytes, bytes]) -> dict[str, Callable[[Any], Any]]:
        """Take in the notes, and give what turns each column of class numbers into names."""
        namers: dict[str, Callable[[Any], Any]] = {}
        unusable = ValueError, KeyError, TypeError, AttributeError, RecursionError
        with suppress(*unusable):
            pandas = json.loads(notes[b"pandas"])
            self.not_inputs |= {name for name in pandas["index_columns"] if isinstance(name, str)}
            for column in pandas["columns"]:
                if column["pandas_type"] == "categorical":
                    self.categories.add(column["field_name"])
                elif column["numpy_type"].startswith(("timedelta", "duration", "period")):
                    self.not_inputs.add(column["field_name"])
        with suppress(*unusable):
            for name, feature in json.loads(notes[b"huggingface"])["info"]["features"].items():
                item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
                if item.get("_type") == "ClassLabel" and name not in self._numbers:
                    namers[name] = partial(self._class_names, list(item["names"]))
        # Classes of a coarser or a finer kind are no more to be had in use than the label is.
        self.not_inputs |= namers.keys()
        self.label = next(iter(namers)) if len(namers) == 1 else None
        return namers

    def _class_names(self, names: Sequence[str], value: Any) -> Any:
        if isinstance(value, list):
            if len(value) == len(names) > 2 and set(value) <= {0, 1}:
                return [name for name, marked in zip(names, value, strict=True) if marked]
            return [self._class_names(names, item) for item in value]
        if not isinstance(value, int):
            return value
        if value >= len(names):
            raise PerdureError(f"{self.name} has the class {value}, but only {len(names)} names.")
        return names[value] if value >= 0 else None  # The rows of a test set have -1.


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


def frame_file(data: Any, known: InputDescription | None) -> "Frame | None":
    """The table that `data` is, if it is a data frame or a `datasets.Dataset`."""
    if type(data).__module__.partition(".")[0] != "datasets" or type(data).__name__ == "Column":
        frame = as_frame(data)
        return None if frame is None else Frame(frame.__getitem__, len(frame), known)
    if isinstance(data, dict):
        raise PerdureError(f"Give one split of the data set: {listed([*map(repr, data)])}.")
    if not hasattr(data, "__len__"):
        raise PerdureError("A streamed data set can be read only once. Load it without streaming.")
    arrow = data.with_format("arrow")  # Its slices follow a shuffle or a filter.
    notes = json.dumps({"info": {"features": data.features.to_dict()}}).encode()
    return Frame(lambda rows: as_frame(arrow[rows]), len(data), known, {b"huggingface": notes})


class Frame(_Declaring):
    """A pandas or Polars frame, or an Arrow table. An index is no column.

    Args:
        sliced: gives some of its rows as a frame of narwhals.
    """

    length: int

    def __init__(
        self,
        sliced: Callable[[slice], Any],
        length: int,
        known: InputDescription | None,
        notes: Mapping[bytes, bytes] | None = None,
    ) -> None:
        super().__init__("the data frame", Path(), known)
        self._sliced, self.length, self._first = sliced, length, sliced(slice(0, 1))
        own = getattr(getattr(self._first.to_native(), "schema", None), "metadata", None)
        self._namers = self._declare(notes or (own if isinstance(own, dict) else {}))
        kinds = {str(name): type(kind).__name__ for name, kind in self._first.schema.items()}
        self.categories |= {name for name in kinds if kinds[name] in ("Categorical", "Enum")}
        self.not_inputs |= {name for name in kinds if kinds[name] == "Duration"}

    def lines(self) -> Lines:
        yield NAMES_ROW, self._first.columns

    def parts(self, size: int) -> Iterator[NumberedCells]:
        for start in range(0, self.length, size):
            part = self._sliced(slice(start, min(start + size, self.length)))
            self.done = (start + len(part)) / self.length
            columns = [self._column(part.get_column(name)) for name in part.columns]
            yield np.arange(start, start + len(part)), Cells(columns)

    def _column(self, column: Any) -> Sequence[str] | np.ndarray:
        if (kind := str(column.dtype)) in ("Float32", "Float64"):
            numbers: np.ndarray = column.to_numpy()
            # The float32 nearest to 0.1 is the 0.1 of the same table in a file of text.
            return (numbers.astype(str) if kind == "Float32" else numbers).astype(np.float64)
        pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
        values = [None if gap else value for value, gap in pairs]
        namer = self._namers.get(column.name)
        return typed_column([*map(namer, values)] if namer else values)


def parquet_parts(folder: Path) -> list[Path]:
    """The files of a data set, without the notes and checksums that its writer leaves."""
    found = (part.relative_to(folder) for part in folder.rglob("*.parquet") if part.is_file())
    parts = sorted(part for part in found if not any(name[0] in "._" for name in part.parts))
    starts = {re.split(r"[-_.]", name.lower())[0] for part in parts for name in part.parts}
    if len(splits := sorted(starts & SPLIT_NAMES)) > 1:
        raise PerdureError(
            f"{folder} holds the parts {' and '.join(splits)} of a data set. Give the files of "
            f"one, as in '{folder / '**' / 'train*.parquet'}'."
        )
    return [folder / part for part in parts]


class ParquetFile(_Declaring):
    """One Parquet file, or the parts in a folder, whose partitions (`label=cat/`) are columns."""

    def __init__(self, stored: DataFile, request: Request) -> None:
        super().__init__(stored.name, stored.folder, known := request.known)
        labels = request.columns("label") or (
            [known.label] if known and known.label else LABEL_NAMES
        )
        self._label_keys = set(map(column_key, labels))
        self._stored, self._has_bytes = stored, False

    def parts(self, size: int) -> Iterator[NumberedCells]:
        return super().parts(min(size, _PICTURES_AT_ONCE) if self._has_bytes else size)

    def lines(self) -> Lines:
        import duckdb

        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": 1,
        }
        try:
            with duckdb.connect(config=settings) as database:
                database.execute("SET enable_progress_bar = false")
                # Otherwise it holds a whole row group, and pandas writes a million rows to one.
                database.execute("SET disable_parquet_prefetching = true")
                database.execute("SET streaming_buffer_size = '1MB'")
                yield from self._lines(database)
        except (duckdb.Error, UnicodeError) as error:
            cause = str(error).partition("\n")[0].partition("\\x")[0]
            raise PerdureError(f"{self.name} is damaged, or is not Parquet ({cause}).") from error

    def _lines(self, database: Any) -> Lines:
        root = self._stored.path
        # DuckDB would take partitions from every folder above the file, the user's home included.
        source = "read_parquet(?, hive_partitioning = false)"
        parts = []
        for path in parquet_parts(root) if root.is_dir() else [root]:
            pattern = [glob.escape(str(path.resolve()))]  # DuckDB takes a path as a pattern.
            described = database.execute(f"DESCRIBE FROM {source}", pattern).fetchall()
            about = "SELECT key, value FROM parquet_kv_metadata(?)"
            namers = self._declare(dict(database.execute(about, pattern).fetchall()))
            pairs = (name.partition("=") for name in path.relative_to(root).parent.parts)
            fixed = {
                unquote(k): "" if v in _NULL_PARTITIONS else unquote(v)
                for k, is_pair, v in pairs
                if is_pair
            }
            parts.append((pattern, {name: kind for name, kind, *_ in described}, namers, fixed))
        self._has_bytes = any("BLOB" in kind for _, kinds, *_ in parts for kind in kinds.values())
        header = list(
            dict.fromkeys(name for _, kinds, _, fixed in parts for name in (*kinds, *fixed))
        )
        yield NAMES_ROW, header
        number = 0
        for done, (pattern, kinds, namers, fixed) in enumerate(parts):
            ((total,),) = database.execute(f"SELECT count(*) FROM {source}", pattern).fetchall()
            selected = (
                _selected(
                    name, kinds.get(name), name in namers, column_key(name) in self._label_keys
                )
                for name in header
            )
            result = database.execute(f"SELECT {', '.join(selected)} FROM {source}", pattern)
            changes = {name: _text_or_bytes for name in kinds if kinds[name] == "BLOB"} | namers
            changed = [(at, changes[name]) for at, name in enumerate(header) if name in changes]
            constants = [(header.index(name), value) for name, value in fixed.items()]
            fetch = partial(
                result.fetchmany, _PICTURES_AT_ONCE if self._has_bytes else _ROWS_AT_ONCE
            )
            for count, row in enumerate(map(list, chain.from_iterable(iter(fetch, []))), 1):
                for at, change in changed:
                    row[at] = change(row[at])
                for at, value in constants:
                    row[at] = value
                self.done = (done + count / total) / len(parts)
                yield (number := number + 1), row


def _selected(name: str, kind: str | None, is_classes: bool, may_be_labels: bool) -> str:
    """SQL for a column: numbers and bytes as they are, labels' lists as JSON, the rest as text."""
    column = '"' + name.replace('"', '""') + '"'
    if kind is None:
        return "NULL"
    if (
        is_classes
        or kind in ("DOUBLE", "BOOLEAN", "BLOB")
        or re.fullmatch(r"U?[A-Z]*INT|U?INTEGER", kind)
    ):
        return column
    if "BLOB" in kind:
        is_picture = re.fullmatch(r'STRUCT\((?:"?(?:bytes|path)"? [\w"]+(?:, )?){2}\)', kind)
        return column if is_picture else "'[bytes]'"
    if may_be_labels and kind.endswith(("]", ")")) and not kind.startswith(("DECIMAL", "ENUM")):
        return f"to_json({column})::VARCHAR"
    # Through text, the float32 nearest to 0.1 becomes 0.1.
    return f"{column}::VARCHAR" + "::DOUBLE" * (kind == "FLOAT")


def _text_or_bytes(value: bytes | None) -> str | bytes | None:
    """Older writers store text as plain bytes."""
    try:
        return value and value.decode()
    except UnicodeDecodeError:
        return value

"""Each table format as numbered rows of text. What the rows mean is decided elsewhere, once.

No reader guesses a type or passes over a line: `007` stays `007`, and rows carry the numbers that
a spreadsheet would show.
"""

import bz2
import gzip
import json
import lzma
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

from perdure_runtime.cells import column_key

Row = tuple[int, list[str]]
Rows = Generator[Row, None, None]

NAMES_ROW = -1
"""The number of the header, where it is no row of the data."""

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".xlsx")
UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class TableFile:
    """Something that gives rows.

    Attributes:
        name: what messages call it.
        folder: where the pictures that it names are looked for. None if no file may be opened.
        done: the share of it that the latest call of `rows` has read.
        index: the columns that hold a data frame's index.
        categories: the columns that it declares to be categories.
    """

    names_columns = False
    """Whether the format itself names the columns, so that all its rows are examples."""

    separator: str | None = None
    length: int | None = None
    """How many rows it has, if it is in memory."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.name, self.folder = name, folder
        self.done = 0.0
        self.index: frozenset[str] = frozenset()
        self.categories: frozenset[str] = frozenset()

    def rows(self) -> Rows:
        raise NotImplementedError


def key_spellings(records: Iterable[Mapping[Any, Any]]) -> list[list[Any]]:
    """Each column's keys. `City` and `city` are one column, unless a record has them both."""
    shapes = list(dict.fromkeys(tuple(record) for record in records))
    alike: dict[str, list[Any]] = {}
    for key in dict.fromkeys(chain.from_iterable(shapes)):
        alike.setdefault(column_key(str(key)), []).append(key)
    columns: list[list[Any]] = []
    for keys in alike.values():
        are_one = len(keys) == 1 or all(len(set(keys).intersection(one)) < 2 for one in shapes)
        columns += [keys] if are_one else [[key] for key in keys]
    return columns


def record_values(record: Mapping[Any, Any], columns: Sequence[Sequence[Any]]) -> list[Any]:
    return [
        record.get(keys[0] if len(keys) == 1 else next((k for k in keys if k in record), None))
        for keys in columns
    ]


def pandas_index(metadata: bytes) -> frozenset[str]:
    """The columns that pandas noted as its index when it wrote a table."""
    try:
        return frozenset(n for n in json.loads(metadata)["index_columns"] if isinstance(n, str))
    except (ValueError, KeyError, TypeError, RecursionError):
        return frozenset()


@dataclass(frozen=True)
class Stored:
    """A table on disk.

    Attributes:
        name, folder: as in `TableFile`.
        suffix: its format, as one of `TABLE_SUFFIXES`.
        packing: one of `UNPACKERS`, if it is compressed.
    """

    path: Path
    name: str
    folder: Path
    suffix: str
    packing: str | None = None


def stored_table(path: Path) -> Stored | None:
    """The table at `path`, if its name says that it is one."""
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return Stored(path, str(path), path.parent, suffix)
    inner = Path(path.stem).suffix.lower()
    if suffix in UNPACKERS and inner in DELIMITED_SUFFIXES + JSON_SUFFIXES:
        return Stored(path, str(path), path.parent, inner, suffix)
    return None


def spooled_table(stream: IO[bytes], name: str) -> Stored:
    """A copy of a pipe, which can be read only once. It is deleted with the last use of it.

    A pipe has no file name, so its first bytes tell its format.
    """
    handle, copy = tempfile.mkstemp(prefix="perdure-")
    path = Path(copy)
    try:
        with os.fdopen(handle, "w+b") as file:
            shutil.copyfileobj(stream, file)
            file.seek(0)
            start = file.read(64).lstrip(b"\xef\xbb\xbf \t\r\n")
    except BaseException:
        path.unlink()
        raise
    starts = {b"PAR1": ".parquet", b"PK\3\4": ".xlsx", b"{": ".json", b"[": ".json"}
    suffix = next((suffix for first, suffix in starts.items() if start.startswith(first)), ".csv")
    stored = Stored(path, name, Path(), suffix)
    weakref.finalize(stored, path.unlink, missing_ok=True)
    return stored

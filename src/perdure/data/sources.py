"""The one way in for users' data: `read_source` finds its reader, and checks what that gives."""

import difflib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.array_source import open_npz
from perdure.data.description import ENCODED_ROLES, InputDescription
from perdure.data.folders import all_pictures, subfolders
from perdure.data.labels import warn_of_lookalikes
from perdure.data.limits import check_classes, check_image_size
from perdure.data.list_source import open_folder, open_pictures
from perdure.data.memory_source import open_in_memory
from perdure.data.notices import Notices
from perdure.data.pictures import PICTURE_SUFFIXES, unreadable
from perdure.data.rows import Request, Rows, Source
from perdure.data.tables.binary_files import parquet_parts
from perdure.data.tables.files import (
    TABLE_SUFFIXES,
    UNPACKERS,
    Stored,
    spooled_table,
    stored_table,
)
from perdure.data.tables.source import labels_pictures, open_table
from perdure.errors import PerdureError
from perdure_runtime.cells import tidy

Data = Any
"""A path, `-`, a data frame, an array, or a list of texts, pictures, records or rows."""


def read_source(data: Data, request: Request, labels: Any = None, weights: Any = None) -> Source:
    """The data's rows. A first lesson's texts and pictures have yet to be given their encoders."""
    options = request.options
    check_image_size(options.image_size)
    if options.multi_label and not request.multi_label:
        raise PerdureError(
            "The model was set up with one label in a row. Start a new model to change that."
        )
    if not isinstance(data, str | os.PathLike):
        source = open_in_memory(data, labels, weights, request)
    elif labels is None and weights is None:
        source = _open_path(data, request)
    else:
        raise PerdureError(
            "Labels and weights go with a list, an array or a data frame. A file holds its own. "
            "For one text, give a list of one."
        )
    if request.teaching and source.labelled and source.description.id and not source.has_ids:
        raise PerdureError(
            f"{source.name} lacks the column {source.description.id!r}, by which the model knows "
            "its rows. Give --id if it has another name here."
        )
    return replace(source, rows=lambda: _checked(source, request))


def _open_path(given: str | os.PathLike[str], request: Request) -> Source:
    if os.fspath(given) == "-":
        return open_table(spooled_table(sys.stdin.buffer, "standard input"), request)
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's methods raise on odd names.)
    if not os.fspath(given) or not os.path.exists(path):  # noqa: PTH110
        raise _no_file(given, path, request.known)
    if path.is_dir():
        table = _table_in(path, request)
        return open_table(table, request) if table else open_folder(path, request)
    if not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")):
        with path.open("rb") as pipe:
            return open_table(spooled_table(pipe, str(path)), request)
    if table := stored_table(path):
        return open_table(table, request)
    if path.suffix.lower() == ".npz":
        return open_npz(path, request)
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return open_pictures(path.name, [path], request)
    raise PerdureError(
        f"Cannot tell how to read {path}. Give a table with a row for each example and a column "
        f"for the label ({', '.join(TABLE_SUFFIXES)}; one of text may be packed as "
        f"{', '.join(UNPACKERS)}), a folder of pictures, one picture, or an .npz file. Convert "
        "another layout to such a table, and unpack an archive."
    )


def _no_file(given: object, path: Path, known: InputDescription | None) -> PerdureError:
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []  # noqa: PTH112, PTH208
    nearest = difflib.get_close_matches(path.name[:255], beside, n=1)
    hint = f" Did you mean {path.with_name(nearest[0])}?" if nearest else ""
    takes_text = known is None or "text" in known.encoders
    if isinstance(given, str) and takes_text and path.suffix.lower() not in TABLE_SUFFIXES:
        hint += f" If it is a text, give it in a list: [{given[:60]!r}]."
    return PerdureError(f"There is no file or folder {str(path)[:300]}.{hint}")


def _table_in(folder: Path, request: Request) -> Stored | None:
    """The table that a folder stands for: its Parquet parts, or the list of its pictures."""
    if next(all_pictures(folder, Notices()), None) is None:
        return Stored(folder, str(folder), folder, ".parquet") if parquet_parts(folder) else None
    tables = [table for file in sorted(folder.iterdir()) if (table := stored_table(file))]
    names_columns = bool(request.options.names("label", "image"))
    is_needed = request.label_use != "ignored" or (request.known and request.known.mixed)
    # Several folders are classes, unless the user speaks of columns.
    if not names_columns and not (is_needed and len(subfolders(folder)) <= 1):
        return None
    tables = [table for table in tables if table.path.is_file() and labels_pictures(table, request)]
    if len(tables) > 1:
        raise PerdureError(
            f"{tables[0].name} and {tables[1].name} both name the pictures. Give one of them."
        )
    return tables[0] if tables else None


def _checked(source: Source, request: Request) -> Iterator[Rows]:
    """The reader's rows, with labels under their classes' names and only sound rows usable."""
    notices, classes, description = request.notices, request.classes, source.description
    seen: set[str] = set()
    any_usable = False
    notices.clear()
    notices.is_held = True
    try:
        for rows in source.rows():
            if rows.labels is not None:
                named = {label: _under_names(label, classes) for label in set(rows.labels)}
                rows = replace(rows, labels=[named[label] for label in rows.labels])
                labels = set(named.values()) - {None}
                seen.update(chain.from_iterable(labels) if description.multi_label else labels)
                check_classes(len(seen), source.name)
            rows = replace(rows, usable=_usable(rows, source, request))
            any_usable |= bool(rows.usable.any())
            yield rows
    finally:
        notices.is_held = False
    of_pictures = description.kind == "images" and not source.is_features
    # Predicting gives an empty answer for each row, but not for files that are all unreadable.
    if not any_usable and (
        request.label_use != "ignored" or (of_pictures and source.length is None)
    ):
        nothing = "No picture could be read" if of_pictures else "No row can be used"
        raise PerdureError(f"{nothing} in {source.name}. {notices}".strip())
    notices.warn()
    if seen:
        warn_of_lookalikes(seen, set(classes.values()))


def _under_names(label: Any, classes: Mapping[str, str]) -> Any:
    if isinstance(label, tuple):
        return tuple(sorted({classes.get(name, name) for name in label}))
    return classes.get(label, label)


def _usable(rows: Rows, source: Source, request: Request) -> np.ndarray:
    """Of the rows that the reader wants, those with something to classify by."""
    notices, description, usable = request.notices, source.description, rows.usable.copy()

    def skip(what: str, mask: np.ndarray) -> None:
        for position in rows.positions[mask].tolist():
            notices.add(f"Skipped {what}", f"{source.unit} {position}")
        usable[mask] = False

    if rows.weights is not None:
        skip("rows of weight 0", rows.weights <= 0)
    if rows.labels is not None and None in rows.labels:
        skip("rows that have no label yet", np.array([one is None for one in rows.labels]))
    # Among numbers and categories alone, even a row of empty cells says something.
    if source.is_features or not any(one.role in ENCODED_ROLES for one in description.inputs):
        return usable
    filled = np.zeros(len(rows), bool)
    for column, values in zip(description.inputs, rows.inputs, strict=True):
        if column.role == "number":
            filled |= ~np.isnan(values)
        elif column.role == "image":
            filled |= np.array([value is not None for value in values], bool)
            for row in np.flatnonzero(usable):
                if error := unreadable(values[row]):
                    error.note_in(notices)
                    usable[row] = False
        else:
            filled |= np.array([not isinstance(v, str) or bool(tidy(v)) for v in values], bool)
    skip("empty texts" if description.kind == "text" else "rows with no input", usable & ~filled)
    return usable

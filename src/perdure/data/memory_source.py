"""Telling apart the data that a program holds, and reading lists of texts or pictures."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.arrays import open_array
from perdure.data.description import InputDescription, Role
from perdure.data.labels import plain_values, row_labels, row_weights
from perdure.data.limits import MAX_CELL_CHARACTERS, check_cell
from perdure.data.options import COLUMN_OPTIONS
from perdure.data.pictures import Picture, has_picture_suffix, is_picture, picture_name
from perdure.data.rows import (
    Cells,
    Notices,
    Request,
    RowLabel,
    Rows,
    Source,
    rows_at_once,
    wanted_rows,
)
from perdure.data.tables.columns import TEXTS_ALONE, open_table
from perdure.data.tables.delimited import DataFile, TextFile
from perdure.data.tables.frames import frame_file
from perdure.data.tables.records import Records, from_columns
from perdure.errors import PerdureError

Listing = Callable[[Notices], Iterable[tuple[Any, RowLabel | None]]]
"""Lists the items with their labels anew, and notes what it passes over."""


@dataclass(frozen=True)
class Inline:
    """Texts, records, rows of numbers or pictures' bytes from someone who may not name files.

    No string in them is ever taken for a path.
    """

    items: Sequence[Any]


def open_in_memory(data: Any, labels: Any, weights: Any, request: Request) -> Source:
    if request.label_use != "ignored":
        request = _with_answers(request, labels, weights, is_strict=isinstance(data, Inline))
    if not isinstance(data, list | Inline) and (frame := frame_file(data, request.known)):
        request.require_rows(frame.length)
        return open_table([frame], request)
    if isinstance(data, np.ndarray) and data.ndim == 2 and _takes_array(data, request.known):
        request.require_rows(len(data))
        return open_array(data, request)
    may_open = not isinstance(data, Inline)
    items = _items(data if may_open else data.items)
    request.require_rows(len(items))
    given = [item for item in items if item is not None]
    known = request.known
    if not given:
        if known is None or request.needs_labels:
            raise PerdureError(
                "The list is empty." if not items else "The list holds only empty items."
            )
        return _open_nothing(len(items), known)
    if all(isinstance(item, Mapping) for item in given):
        return open_table([Records(items, Path() if may_open else None)], request)
    if all(map(_is_row, given)):
        return _open_rows(items, Path() if may_open else None, request)
    for position, item in enumerate(items):
        if not (item is None or isinstance(item, str | os.PathLike) or _is_pixels(item)):
            raise PerdureError(
                f"Item {position} is of type {type(item).__name__}. Give a list of one kind of "
                "thing: texts, pictures, records, or rows of numbers."
            )
    if not _are_pictures(given, known, may_open):
        return _open_texts([item or "" for item in items], request)
    if not may_open and not all(map(_is_pixels, given)):
        raise PerdureError("Give a picture as its bytes, not as a text.")
    pictures = [Path(item) if isinstance(item, str | os.PathLike) else item for item in items]
    return open_pictures("the list of pictures", pictures, request)


def _with_answers(request: Request, labels: Any, weights: Any, is_strict: bool) -> Request:
    if labels is not None:
        request.refuse_options("data whose labels are given beside it", "label")
        read = row_labels(labels, request)
        if is_strict and None in read:  # A request is no half-filled sheet.
            raise PerdureError(f"Item {read.index(None)} has no label. Fill it in, or remove it.")
        request = replace(request, labels=read)
    if weights is not None:
        request.refuse_options("data whose weights are given beside it", "weight")
        try:
            numbers = np.array(plain_values(weights), np.float64).reshape(-1)
        except (TypeError, ValueError) as error:
            raise PerdureError(f"The weights must be a number for each row ({error}).") from error
        request = replace(request, weights=row_weights(numbers, lambda at: f"Item {at}"))
    return request


def _items(data: Any) -> list[Any]:
    """The rows of `data`, with None for each missing one. One record or picture is one row."""
    if is_picture(data):
        return [data]
    if isinstance(data, Mapping):
        return [*from_columns(data)] if data and all(map(_is_row, data.values())) else [data]
    if data is None:
        return [None]
    if not isinstance(data, Iterable):
        raise PerdureError(
            f"Cannot read data of type {type(data).__name__}. Give a path, a data frame, an array, "
            "or a list of texts, pictures or records."
        )
    items = data if isinstance(data, list) else plain_values(data)
    return [None if _is_missing(item) else item for item in items]


def _is_missing(item: object) -> bool:
    return (isinstance(item, float) and math.isnan(item)) or (
        isinstance(item, Mapping) and not item
    )


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)


def _is_pixels(item: object) -> bool:
    if isinstance(item, np.ndarray):
        is_plane = item.ndim == 2 or (item.ndim == 3 and item.shape[2] in (3, 4))
        return item.dtype == np.uint8 and is_plane and item.size > 0
    return is_picture(item)


def _takes_array(x: np.ndarray, known: InputDescription | None) -> bool:
    """Whether `x` holds features, and not the cells of a mixed table."""
    are_cells = known is not None and len(known.mixed) == x.shape[1] != known.n_features
    return x.dtype.kind in "biuf" and x.shape[1] > 0 and not are_cells


def _open_rows(rows: Sequence[Any], folder: Path | None, request: Request) -> Source:
    """Rows without names: their cells are the model's inputs in order."""
    known, widths = request.known, {len(row) for row in rows if row is not None}
    if len(widths) > 1 or widths == {0}:
        raise PerdureError("The rows must all have the same number of values, and at least one.")
    (width,) = widths
    is_numeric = all(
        row is not None and all(isinstance(value, int | float | np.number | None) for value in row)
        for row in rows
    )
    try:
        if is_numeric and _takes_array(x := np.array(rows, np.float64), known):
            return open_array(x, request)
    except OverflowError as error:
        raise PerdureError("A number in the rows is too large.") from error
    if known and len(known.inputs) != width:
        raise PerdureError(f"A row has {width:,} values, but the model takes {known}.")
    names = [(known and known.inputs[at].name) or str(at) for at in range(width)]
    records = [None if row is None else dict(zip(names, row, strict=True)) for row in rows]
    return open_table([Records(records, folder)], request)


def _open_nothing(count: int, known: InputDescription) -> Source:
    """An empty list, or one of None alone: there is nothing to encode, and nothing to answer."""
    inputs = tuple(_empty(column.role, count) for column in known.inputs)
    rows = Rows(np.arange(count), [("",)] * count, inputs, np.zeros(count, bool))
    return Source(
        "the list", known, ("input",), False, lambda: iter([rows]), length=count, is_features=True
    )


def _empty(role: Role, count: int) -> Any:
    return np.full(count, np.nan) if role == "number" else [None if role == "image" else ""] * count


def _are_pictures(items: Sequence[Any], known: InputDescription | None, may_open: bool) -> bool:
    if not all(isinstance(item, str) for item in items) or (known and known.kind == "images"):
        return True
    named = [item for item in items if may_open and has_picture_suffix(item)]
    # A folder's listing has strays such as Thumbs.db, and a text may end in ".png".
    return 2 * len(named) > len(items) and (known is None or any(map(os.path.isfile, named)))


def open_pictures(name: str, pictures: Sequence[Picture | None], request: Request) -> Source:
    if request.labels is None and request.needs_labels:
        raise PerdureError(
            f"There is no label for {name}. Give a folder that holds a folder for each class, a "
            "table of pictures and labels or, in Python, a list of pictures and a list of labels."
        )
    return _open_list(name, "image", pictures, request)


def _open_texts(texts: Sequence[str], request: Request) -> Source:
    if request.labels is None and request.needs_labels:
        raise PerdureError("A list of texts needs a list of labels.")
    for position, text in enumerate(texts):
        check_cell(len(text), f"Item {position}")
    return _open_list("the list of texts", "text", texts, request)


def _open_list(name: str, role: Role, items: Sequence[Any], request: Request) -> Source:
    def listing(notices: Notices) -> Iterable[tuple[Any, RowLabel | None]]:
        return zip(items, request.labels or repeat(None), strict=False)

    on_disk = any(isinstance(item, Path) for item in items)
    return open_items(name, role, listing, len(items), request.labels is not None, request, on_disk)


def open_items(
    name: str,
    role: Role,
    listing: Listing,
    count: int,
    labelled: bool,
    request: Request,
    on_disk: bool,
) -> Source:
    """`count` pictures or texts, each of which is a whole example. Texts `on_disk` are paths."""
    known, kind = request.known, "text" if role == "text" else "images"
    filled = known.main_text if known and role == "text" else None
    if known and known.kind != kind and not filled:
        raise PerdureError(f"The model takes {known.holds}, but {name} holds {kind}.")
    request.refuse_options(name, *COLUMN_OPTIONS, "no_header")
    roles = [(column.name, column.role) for column in known.inputs] if known else [("", role)]
    description = request.describe(name, roles)
    absent = [one.name for one in description.inputs if filled and one.name != filled.name]
    header = ("path",) * (on_disk or role == "image") + ("text",) * (role == "text")

    def rows() -> Iterator[Rows]:
        for column in absent:
            request.notices.add(TEXTS_ALONE, repr(column))
        remaining, start = iter(listing(request.notices)), 0
        while block := list(islice(remaining, rows_at_once(description))):
            items, stop = [item for item, _ in block], start + len(block)
            cells = [[_shown(item) for item in items]]
            if len(header) > 1:
                items = [_text_in(path, request) for path in items]
                cells.append(items)
            labels = [label for _, label in block] if labelled else None
            weights = None if request.weights is None else request.weights[start:stop]
            inputs = tuple(
                _empty(one.role, len(items)) if one.name in absent else items
                for one in description.inputs
            )
            wanted = wanted_rows(len(items), labels, weights)
            yield Rows(np.arange(start, stop), Cells(cells), inputs, wanted, labels, weights)
            request.progress(f"Encoding {name}", stop, count)
            start = stop

    length = None if on_disk else count
    return Source(name, description, header, labelled, rows, unit="item", length=length)


def _text_in(path: Path, request: Request) -> str:
    file = TextFile(DataFile(path, str(path), path.parent, ".txt"), request.options)
    with file.opened() as (stream, _):
        text = stream.read(MAX_CELL_CHARACTERS + 1)
    check_cell(len(text), str(path))
    return text.strip()


def _shown(item: str | Picture | None) -> str:
    return "" if item is None else item if isinstance(item, str) else picture_name(item)

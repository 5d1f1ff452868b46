"""Telling apart the data that a program holds: frames, records, arrays, texts and pictures."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.array_source import open_array
from perdure.data.description import InputDescription
from perdure.data.labels import plain_values, row_labels, row_weights
from perdure.data.list_source import open_pictures, open_texts
from perdure.data.pictures import is_picture
from perdure.data.rows import Request, Rows, Source
from perdure.data.tables.memory import Frame, Records, as_frame
from perdure.data.tables.picture_names import has_picture_suffix
from perdure.data.tables.source import open_table
from perdure.errors import PerdureError


@dataclass(frozen=True)
class Inline:
    """Texts, records, rows of numbers or pictures' bytes from someone who may not name files.

    No string in them is ever taken for a path.
    """

    items: Sequence[Any]


def open_in_memory(data: Any, labels: Any, weights: Any, request: Request) -> Source:
    if request.label_use != "ignored":
        request = _with_answers(request, labels, weights)
    if (frame := as_frame(data)) is not None:
        request.require_rows(len(frame))
        return open_table(Frame(frame), request)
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
        return open_table(Records(items, Path() if may_open else None), request)
    if all(map(_is_row, given)):
        return _open_rows(items, Path() if may_open else None, request)
    for position, item in enumerate(items):
        if not (item is None or isinstance(item, str | os.PathLike) or _is_pixels(item)):
            raise PerdureError(
                f"Item {position} is of type {type(item).__name__}. Give a list of one kind of "
                "thing: texts, pictures, records, or rows of numbers."
            )
    if not _are_pictures(given, known, may_open):
        return open_texts([item or "" for item in items], request)
    if not may_open and not all(map(_is_pixels, given)):
        raise PerdureError("Give a picture as its bytes, not as a text.")
    pictures = [Path(item) if isinstance(item, str | os.PathLike) else item for item in items]
    return open_pictures("the list of pictures", pictures, request)


def _with_answers(request: Request, labels: Any, weights: Any) -> Request:
    if labels is not None:
        request.refuse_options("data whose labels are given beside it", "label")
        request = replace(request, labels=row_labels(labels, request.multi_label, request.classes))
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
        columns = list(data.values())
        if not columns or not all(map(_is_row, columns)):
            return [data]
        if len(set(map(len, columns))) > 1:
            raise PerdureError("The columns in the dictionary must all have the same length.")
        return [dict(zip(data, row, strict=True)) for row in zip(*columns, strict=True)]
    if data is None:
        return [None]
    if not isinstance(data, Iterable):
        raise PerdureError(
            f"Cannot read data of type {type(data).__name__}. Give a path, a data frame, an array, "
            "or a list of texts, pictures or records."
        )
    return [None if _is_missing(item) else item for item in plain_values(data)]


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
    return open_table(Records(records, folder), request)


def _open_nothing(count: int, known: InputDescription) -> Source:
    """An empty list, or one of None alone: there is nothing to encode, and nothing to answer."""
    empty = {"number": np.full(count, np.nan), "image": [None] * count}
    inputs = tuple(empty.get(column.role, [""] * count) for column in known.inputs)
    rows = Rows(np.arange(count), [("",)] * count, inputs, np.zeros(count, bool))
    return Source(
        "the list", known, ("input",), False, lambda: iter([rows]), length=count, is_features=True
    )


def _are_pictures(items: Sequence[Any], known: InputDescription | None, may_open: bool) -> bool:
    if not all(isinstance(item, str) for item in items) or (known and known.kind == "images"):
        return True
    named = [item for item in items if may_open and has_picture_suffix(item)]
    # A folder's listing has strays such as Thumbs.db, and a text may end in ".png".
    return 2 * len(named) > len(items) and (known is None or any(map(os.path.isfile, named)))

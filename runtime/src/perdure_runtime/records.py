"""From a program's texts, pictures or records to typed columns, without perdure's readers."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perdure_runtime.cells import (
    MAX_CHARACTERS,
    cell_number,
    cell_text,
    column_key,
    is_number,
    is_picture,
    tidy,
)
from perdure_runtime.errors import InputError, Undecodable
from perdure_runtime.features import Column


def as_rows(inputs: Any, columns: Sequence[Column], bare: int | None) -> list[list[Any]]:
    """Each input as its values in the order of the columns. A bare one fills the column `bare`."""
    keys = [column_key(column.name) for column in columns]
    is_lone = len(keys) == 1 and bare == 0
    rows, unseen = [], None
    for position, item in enumerate(_items(inputs)):
        if isinstance(item, Mapping) and item:
            record = {column_key(str(name)): value for name, value in item.items()}
            if is_lone and len(record) == 1:  # One text or picture may have any name.
                record = {keys[0]: record.popitem()[1]}
            unseen = (set(keys) if unseen is None else unseen) - record.keys()
            rows.append([record.get(key) for key in keys])
        elif _is_row(item) and len(item) == len(keys):
            rows.append(list(item))
        elif _is_missing(item) or isinstance(item, Mapping):
            rows.append([None] * len(keys))
        elif is_lone or (bare is not None and isinstance(item, str)):
            rows.append([item if at == bare else None for at in range(len(keys))])
        else:
            raise InputError(f"Item {position} is not a record, or a row of {len(keys)} values.")
    # One record may leave out an empty cell, but all of them hardly do.
    missing = [one.name for one, key in zip(columns, keys, strict=True) if key in (unseen or ())]
    if not all(missing):
        raise InputError("The model's inputs have no names, so give them without any.")
    if missing:
        raise InputError(f"No record has the column {missing[0]!r}. For an empty cell, give None.")
    return rows


def _items(inputs: Any) -> Iterable[Any]:
    if hasattr(inputs, "to_pydict"):  # Arrow
        inputs = inputs.to_pydict()
    elif hasattr(inputs, "columns"):  # pandas or Polars
        inputs = {name: _cells(inputs[name].to_numpy()) for name in inputs.columns}
    if isinstance(inputs, Mapping) and inputs and all(map(_is_row, inputs.values())):
        return [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    if isinstance(inputs, Mapping) or is_picture(inputs):
        return [inputs]
    if isinstance(inputs, str) or not isinstance(inputs, Iterable):
        raise InputError("Give a list of inputs, even of one.")
    return inputs


def _cells(column: np.ndarray) -> list[Any]:
    return [None if type(cell).__name__ == "NAType" else cell for cell in column]


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)


def typed(
    rows: Sequence[Sequence[Any]],
    columns: Sequence[Column],
    first: int,
    gaps: bool,
    picture: Callable[[Any], Any],
) -> tuple[list[list[Any]], np.ndarray]:
    """The rows as columns for `featurise`, and which can be used. Messages count from `first`."""
    inputs: list[list[Any]] = [[] for _ in columns]
    # Among numbers and categories alone, even a row of empty cells says something.
    has_encoder = any(column.role in ("text", "image") for column in columns)
    filled, broken = np.full(len(rows), not has_encoder), np.zeros(len(rows), bool)
    for at, row in enumerate(rows):
        for column, cell, values in zip(columns, row, inputs, strict=True):
            try:
                value = _value(column.role, cell, gaps, picture)
            except (Undecodable, OSError) as error:
                value, broken[at] = None, True
                warnings.warn(f"Cannot read item {first + at}: {error}.", stacklevel=2)
            except ValueError as error:
                name = f", column {column.name!r}" if column.name else ""
                raise InputError(f"Item {first + at}{name}: {error}.") from error
            values.append(value)
            filled[at] |= not _is_missing(value)
    return inputs, filled & ~broken


def _value(role: str, cell: Any, gaps: bool, picture: Callable[[Any], Any]) -> Any:
    if role == "image":
        return None if _is_missing(cell) else picture(cell)
    if is_picture(cell) or isinstance(cell, os.PathLike | np.ndarray):
        raise ValueError("the model takes no picture here")
    if len(text := cell_text(cell)) > MAX_CHARACTERS:
        raise ValueError(f"the text has more than the limit of {MAX_CHARACTERS:,} characters")
    if role != "number" and not (role == "either" and is_number(text)):
        return text
    if math.isnan(number := cell_number(text)) and not gaps:
        raise ValueError("the model takes no empty cells")
    return number


def picture_content(cell: Any, paths: bool) -> Any:
    """What `decode` takes. Without `paths`, no file is opened."""
    if paths and isinstance(cell, str | os.PathLike):
        return Path(cell).read_bytes()
    if not (is_picture(cell) or isinstance(cell, np.ndarray)):
        raise ValueError("give a picture as " + "its path or " * paths + "its bytes")
    return cell


def _is_missing(value: object) -> bool:
    return isinstance(value, str | float | None) and not tidy(cell_text(value))

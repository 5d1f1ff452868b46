"""Features that are already numbers: an array in memory, or an `.npz` file with `x` and `y`."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np

from perdure.data.arrays import array_names, check_finite, check_labels, check_numeric, find_array
from perdure.data.description import InputDescription
from perdure.data.labels import RowLabel, label_text, row_labels, row_weights
from perdure.data.limits import check_features
from perdure.data.rows import (
    COLUMN_OPTIONS,
    IMAGE_OPTIONS,
    TEXT_OPTIONS,
    Request,
    Rows,
    Source,
    rows_per_chunk,
)
from perdure.errors import PerdureError

_UNSUITED = ("encoder", "no_header", *TEXT_OPTIONS, *IMAGE_OPTIONS)

_Part = tuple[np.ndarray, Sequence[RowLabel | None] | None, np.ndarray | None]
"""Some rows' features, labels and weights."""


def open_array(x: np.ndarray, request: Request) -> Source:
    """`x` is [rows, features], with NaN for an empty cell."""
    name, labels, weights = "the array", request.labels, request.weights
    request.refuse_options(name, *COLUMN_OPTIONS, *_UNSUITED)
    if labels is None and request.needs_labels:
        raise PerdureError("An array of features needs a list of labels.")
    check_features(x.shape[1], name)
    description = request.known or InputDescription(
        "numbers", x.shape[1], gaps=bool(np.isnan(x).any()), multi_label=request.multi_label
    )

    def parts(size: int) -> Iterator[_Part]:
        for start in range(0, max(len(x), 1), size):
            rows = slice(start, start + size)
            yield x[rows], labels and labels[rows], None if weights is None else weights[rows]

    return _open(name, "x", x.shape, description, parts, labels is not None, request)


def open_npz(path: Path, request: Request) -> Source:
    present = {name.lower() for name in array_names(path)}
    if "x_train" in present and "x" not in present:
        raise PerdureError(
            f"{path} holds a training and a test part, which is what `perdure run` takes. Save "
            "one part on its own: numpy.savez(name, x=x_train, y=y_train)."
        )
    request.refuse_options(path, *(name for name in COLUMN_OPTIONS if name != "weight"), *_UNSUITED)
    x = find_array(path, "x")
    check_numeric(x)
    if len(x.shape) != 2:
        raise PerdureError(f"{x.name!r} in {path} must be [rows, features], not {x.shape}.")
    check_features(x.shape[1], str(path))
    stored = _stored_description(path) if "description" in present else None
    bare = InputDescription("numbers", x.shape[1], multi_label=request.multi_label)
    description = request.known or stored or bare
    # A model that was taught bare arrays knows nothing to compare with.
    comparable = description.encoder or description.inputs[0].name
    same_width = x.shape[1] == description.n_features
    if stored and comparable and same_width and (why := description.difference(stored)):
        raise PerdureError(f"The features in {path} do not fit the model: {why}.")
    y = weights = None
    if request.needs_labels or (request.label_use == "optional" and "y" in present):
        y = find_array(path, "y")
        check_labels(y, x, description.multi_label)
        if request.options.weight or (stored and "weights" in present):
            weights = find_array(path, request.options.weight or "weights")
            check_numeric(weights)
            if weights.shape != (len(x),):
                raise PerdureError(f"{weights.name!r} in {path} must hold a weight for each row.")

    def labels_in(block: np.ndarray, start: int) -> list[RowLabel]:
        if description.multi_label:
            return row_labels(block, True, request.classes, start)
        rows = enumerate(block.reshape(-1), start)
        return [label_text(raw, f"In {path}, y[{row}]") for row, raw in rows]

    def weights_in(block: np.ndarray, start: int) -> np.ndarray:
        return row_weights(block.astype(np.float64), lambda at: f"Row {start + at} of {path}")

    def parts(size: int) -> Iterable[_Part]:
        starts = range(0, len(x), size)
        return zip(
            x.blocks(size),
            map(labels_in, y.blocks(size), starts) if y else repeat(None),
            map(weights_in, weights.blocks(size), starts) if weights else repeat(None),
            strict=False,
        )

    return _open(str(path), x.name, x.shape, description, parts, y is not None, request)


def _open(
    name: str,
    array: str,
    shape: tuple[int, ...],
    description: InputDescription,
    parts: Callable[[int], Iterable[_Part]],
    labelled: bool,
    request: Request,
) -> Source:
    if shape[1] != description.n_features:
        raise PerdureError(
            f"{name} has {shape[1]:,} features in a row, but {description.n_features:,} are "
            "expected."
        )
    numeric = [block.kind == "numbers" for block in description.blocks]
    gaps = np.repeat(numeric, [block.width for block in description.blocks]) if numeric else False

    def rows() -> Iterator[Rows]:
        start = 0
        for block, labels, weights in parts(rows_per_chunk(shape[1])):
            check_finite(block, f"In {name}, {array}", start, gaps)
            precision = np.float32 if np.can_cast(block.dtype, np.float32) else np.float64
            yield Rows.of_features(block.astype(precision, copy=False), labels, weights, start)
            start += len(block)
            request.progress(f"Reading {Path(name).name}", start, shape[0])

    return Source(Path(name).name, description, ("row",), labelled, rows, is_features=True)


def _stored_description(path: Path) -> InputDescription | None:
    """What `embed` wrote. Anything else of that name is the user's own, and is left alone."""
    try:
        stored = json.loads(str(find_array(path, "description").read().item()))
    except (ValueError, RecursionError):
        return None
    is_ours = isinstance(stored, dict) and "n_features" in stored
    return InputDescription.from_json(stored) if is_ours else None

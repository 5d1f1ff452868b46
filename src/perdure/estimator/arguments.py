"""An estimator's `X`, `y` and `sample_weight`, checked by scikit-learn's conventions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.utils import check_array, column_or_1d

from perdure.classifier import plain_label
from perdure.core.history import RowLabel
from perdure.core.rows import Rows
from perdure.data.arrays import check_finite
from perdure.data.description import InputDescription
from perdure.data.labels import label_text, row_weights
from perdure.data.rows import rows_per_chunk
from perdure.errors import PerdureError
from perdure.store.schema import Label


class Targets(NamedTuple):
    """What `y` says.

    Attributes:
        by_row: each row's class name, or its names.
        given: the labels as they were written.
        declared: the labels that it makes known, whether any row has them or not.
    """

    by_row: Sequence[RowLabel]
    given: Sequence[Label]
    declared: Sequence[Label] = ()


def blocks(x: Any, description: InputDescription) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of rows, dense and checked."""
    parts = description.blocks
    gaps = np.repeat([part.kind == "numbers" for part in parts], [part.width for part in parts])
    size = rows_per_chunk(x.shape[1])
    for start in range(0, x.shape[0], size):
        rows = slice(start, start + size)
        block = x[rows].toarray() if scipy.sparse.issparse(x) else x[rows]
        check_finite(block, "X", start, gaps if parts else False)
        yield rows, block


def lesson(
    x: Any, description: InputDescription, labels: Sequence[RowLabel], sample_weight: Any
) -> Iterator[Rows]:
    count = x.shape[0]
    if len(labels) != count:
        raise PerdureError(
            f"X and y have inconsistent numbers of samples: {count} and {len(labels)}."
        )
    weights = None
    if sample_weight is not None:
        given = np.full(count, sample_weight) if np.isscalar(sample_weight) else sample_weight
        weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
        if weights.shape != (count,):
            raise PerdureError(f"sample_weight has the shape {weights.shape}, but X {count} rows.")
        row_weights(weights, lambda row: f"Row {row}")
    for rows, block in blocks(x, description):
        yield Rows(block, labels[rows], None, None if weights is None else weights[rows])


def require_y(y: Any) -> None:
    if y is None:
        raise PerdureError("The classifier requires y to be passed, but the target y is None.")


def single_labels(y: Any) -> Targets:
    require_y(y)
    # In a list that mixes them, NumPy would turn numbers and NaN into text.
    y = column_or_1d(np.array(y, dtype=object) if isinstance(y, list | tuple) else y, warn=True)
    names: list[str] = []
    spelled: dict[tuple[type, Any], str] = {}
    given: dict[str, Label] = {}
    for row, label in enumerate(y.tolist()):
        key = (type(label), label if np.isscalar(label) else None)
        if key not in spelled:
            spelled[key] = label_text(label := plain_label(label), f"Row {row} of y")
            if isinstance(label, float) and not label.is_integer():
                raise PerdureError(
                    f"Unknown label type: continuous. Row {row} of y is {label}, which is a "
                    "measurement and not a class. Give such labels as text."
                )
            given.setdefault(spelled[key], label)
        names.append(spelled[key])
    return Targets(names, list(given.values()))

"""An estimator's `X`, `y` and `sample_weight`, checked by scikit-learn's conventions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.utils import check_array, column_or_1d

from perdure.classifier import plain_label
from perdure.core.state import Label
from perdure.data.arrays import check_finite
from perdure.data.description import InputDescription
from perdure.data.labels import label_text, row_weights
from perdure.data.rows import RowLabel, Rows, Source, rows_per_chunk
from perdure.errors import PerdureError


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


def array_source(x: Any, description: InputDescription) -> Source:
    """An array or a sparse matrix of features, in runs of rows that are dense and checked."""
    gaps = description.is_number & description.takes_gaps

    def rows() -> Iterator[Rows]:
        for start in range(0, x.shape[0], size := rows_per_chunk(x.shape[1])):
            block = x[start : start + size]
            block = block.toarray() if scipy.sparse.issparse(block) else block
            check_finite(block, "X", start, gaps)
            yield Rows.of_features(block, first=start)

    return Source("X", description, ("row",), False, rows, lambda x: x.inputs[0], length=x.shape[0])


def labelled(source: Source, labels: Sequence[RowLabel], sample_weight: Any) -> Source:
    """`source` with the labels exactly as they are given, which a reader would tidy."""
    count = source.length
    if len(labels) != count:
        raise PerdureError(
            f"X and y have inconsistent numbers of samples: {count} and {len(labels)}."
        )
    weights = np.ones(count)
    if sample_weight is not None:
        given = np.full(count, sample_weight) if np.isscalar(sample_weight) else sample_weight
        weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
        if weights.shape != (count,):
            raise PerdureError(f"sample_weight has the shape {weights.shape}, but X {count} rows.")
        row_weights(weights, lambda row: f"Row {row}")

    def rows() -> Iterator[Rows]:
        start = 0
        for read in source.rows():
            run, start = slice(start, start + len(read)), start + len(read)
            usable = read.usable & (weights[run] > 0)
            yield replace(read, labels=labels[run], weights=weights[run], usable=usable)

    return replace(source, labelled=True, rows=rows)


def are_texts(X: Any) -> bool:
    """Whether `X` is a list, a series or a flat array that holds strings."""
    is_flat = isinstance(X, list | tuple) or len(getattr(X, "shape", ())) == 1
    return is_flat and any(isinstance(one, str) for one in X)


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

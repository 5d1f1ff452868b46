"""Rows in batches that are small enough to score against any number of classes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from perdure.data.labels import RowLabel
from perdure.data.notices import listed
from perdure.data.rows import Chunk, Source
from perdure.errors import PerdureError

SCORES_AT_ONCE = 1 << 22
_REPLAYED_ROWS = 20_000
_REPLAYED_BYTES = 64 << 20


@dataclass(frozen=True)
class Batch:
    """Usable rows of a `Chunk`, of which there is at least one, and their positions in the data."""

    rows: np.ndarray
    cells: Sequence[Sequence[str]]
    features: np.ndarray
    labels: Sequence[RowLabel]
    weights: np.ndarray | None


def spans(rows: int, classes: int) -> Iterator[slice]:
    step = max(1, SCORES_AT_ONCE // max(classes, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def batches(source: Source, classes: int) -> Iterator[Batch]:
    start = 0
    for chunk in source.chunks():
        rows, labels = start + np.flatnonzero(chunk.usable), chunk.labels or []
        cells = list(compress(with_whole_paths(chunk), chunk.usable))
        for span in spans(len(rows), classes):
            weights = None if chunk.weights is None else chunk.weights[span]
            yield Batch(rows[span], cells[span], chunk.features[span], labels[span], weights)
        start += len(chunk.usable)


def with_whole_paths(chunk: Chunk) -> Sequence[Sequence[str]]:
    """A sheet of pictures can then be saved in any folder, and still be taught."""
    if (pictures := chunk.pictures) is None:
        return chunk.cells
    return [
        [str(path.absolute()) if path and Path(cell).name == path.name else cell for cell in cells]
        for cells, path in zip(chunk.cells, pictures, strict=True)
    ]


def replayable(source: Source) -> Source:
    """For work of several passes: small data is read once, and large data each time."""
    whole: list[list[Chunk]] = []

    def chunks() -> Iterator[Chunk]:
        if whole:
            yield from whole[0]
            return
        kept, rows, size = [], 0, 0
        for chunk in source.chunks():
            rows, size = rows + len(chunk.usable), size + chunk.features.nbytes
            kept.append(chunk)
            if rows > _REPLAYED_ROWS or size > _REPLAYED_BYTES:
                kept.clear()
            yield chunk
        if kept:
            whole.append(kept)

    return replace(source, chunks=chunks)


def label_set(label: str | Sequence[str]) -> set[str]:
    return {label} if isinstance(label, str) else set(label)


def columns_of(names: Sequence[str]) -> dict[str, int]:
    return {name: column for column, name in enumerate(names)}


def marked(labels: Sequence[RowLabel], columns: Mapping[str, int]) -> np.ndarray:
    """bool [rows, classes]: which classes each row has. A label without a column is left out."""
    truth = np.zeros((len(labels), len(columns)), bool)
    for row, label in enumerate(labels):
        for name in label_set(label):
            if name in columns:
                truth[row, columns[name]] = True
    return truth


def require_a_class(labels: Iterable[str], classes: Sequence[str], where: str) -> None:
    """Refuse labelled data on which a model cannot be right even once."""
    if (held := set(labels)).isdisjoint(classes):
        raise PerdureError(
            f"None of the labels in {where} ({listed(sorted(held))}) is one of the model's "
            f"classes ({listed(classes)})."
        )

"""The unlabelled items that the page offers, held in memory with their features."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from perdure.analysis.batches import with_whole_paths
from perdure.analysis.sheets import as_cell, write_sheet
from perdure.core.record import row_keys
from perdure.data.pictures import Picture, open_picture, picture_name
from perdure.data.rows import Chunk, Source
from perdure.errors import PerdureError
from perdure.service.limits import MAX_POOL_BYTES, MAX_POOL_ITEMS, Refusal
from perdure_runtime.cells import column_key

PICTURE_SIDE = 480
SHOWN_CHARACTERS = 5_000
_ROWS_AT_ONCE = 2_048


@dataclass(frozen=True, slots=True)
class _Item:
    id: str
    cells: Sequence[str]
    text: str | None
    picture: Picture | None


class Pool:
    """Rows with the same input are one item, whose id is a hash of that input.

    So an item keeps its label when the pool is sorted, moved or added to.

    Attributes:
        features: [items, features].
        ids, places: each item's id, and each id's position.
    """

    def __init__(self, source: Source, chunks: Iterable[Chunk]) -> None:
        self._source = source
        self._items: list[_Item] = []
        self._rows: list[tuple[Sequence[str], int | None]] = []
        self.places: dict[str, int] = {}
        parts, size = [], 0
        for chunk, rows in zip(chunks, source.rows(), strict=False):
            parts.append(chunk.features[self._add(chunk, row_keys(source, rows)[rows.usable])])
            size += parts[-1].nbytes
            if len(self._rows) > MAX_POOL_ITEMS or size > MAX_POOL_BYTES:
                raise PerdureError(
                    f"A pool may have {MAX_POOL_ITEMS:,} rows, with {MAX_POOL_BYTES / 1e9:.0f} GB "
                    f"of features, and {source.name} has more. `perdure suggest` picks from a pool "
                    "of any size."
                )
        if not self._items:
            raise PerdureError(f"{source.name} has no row that can be used.")
        self.features = np.concatenate(parts)
        self.ids = list(self.places)

    def _add(self, chunk: Chunk, found: np.ndarray) -> list[int]:
        """Take in a chunk, and give the places of its new items among its usable rows."""
        first = {column.role: values for column, values in reversed(chunk.encoded)}
        keys, new = enumerate(found.tolist()), []
        for row, cells in enumerate(with_whole_paths(chunk)):
            place = None
            if chunk.usable[row]:
                at, key = next(keys)
                name = f"{key:016x}"
                place = self.places.setdefault(name, len(self._items))
                if place == len(self._items):
                    text, picture = (
                        first[x][row] if x in first else None for x in ("text", "image")
                    )
                    self._items.append(_Item(name, cells, text, picture))
                    new.append(at)
            self._rows.append((chunk.cells[row], place))
        return new

    def find(self, ids: Iterable[str]) -> list[int]:
        try:
            return [self.places[name] for name in ids]
        except KeyError as error:
            raise Refusal(404, f"The pool has no item {error}.") from None

    def shown(self, place: int) -> dict[str, Any]:
        """What the model reads of an item: its first text, its first picture and other cells."""
        item, inputs = self._items[place], self._source.description.inputs
        first = {column.role: column for column in reversed(inputs) if column.encoder}
        others = {column_key(column.name) for column in inputs if column not in first.values()}
        is_bare = others == {""}  # An array has nothing to show but the row's number.
        cells = [
            (name, cell[:SHOWN_CHARACTERS])
            for name, cell in zip(self._source.header, item.cells, strict=True)
            if is_bare or column_key(name) in others
        ]
        return {
            "id": item.id,
            "text": item.text[:SHOWN_CHARACTERS] if item.text else None,
            "picture": None if item.picture is None else _name_of(item.picture),
            "cells": cells,
        }

    def picture(self, name: str) -> bytes:
        """An item's picture as a small JPEG, since browsers cannot show every format."""
        picture = self._items[self.find([name])[0]].picture
        if picture is None:
            raise Refusal(404, f"The item {name!r} has no picture.")
        image, content = open_picture(picture), io.BytesIO()
        image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        image.save(content, "JPEG", quality=88)
        return content.getvalue()

    def source_of(self, places: Sequence[int]) -> Source:
        """These items, as data that needs no encoder."""
        return self._as_source([((), place) for place in places])

    def whole(self) -> Source:
        """Every row as it was read, with the duplicates and those that cannot be used."""
        return self._as_source(self._rows)

    def _as_source(self, rows: Sequence[tuple[Sequence[str], int | None]]) -> Source:
        def chunks() -> Iterator[Chunk]:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                part = rows[start : start + _ROWS_AT_ONCE]
                usable = np.array([place is not None for _, place in part])
                places = [place for _, place in part if place is not None]
                yield Chunk([cells for cells, _ in part], usable, self.features[places], None)

        return replace(self._source, chunks=chunks)

    def write_labels(self, file: io.StringIO, labels: Mapping[str, Sequence[str] | None]) -> None:
        """CSV that `learn` takes: each labelled item's cells, and then its label."""
        header, column = self._source.header, self._source.description.label or "label"
        kept = [column_key(name) != column_key(column) for name in header]
        rows = (
            [*compress(self._items[self.places[name]].cells, kept), as_cell(given)]
            for name, given in labels.items()
            if given is not None
        )
        write_sheet(file, list(compress(header, kept)), [column], rows)


def _name_of(picture: Picture) -> str:
    name = picture.name if isinstance(picture, Path) else picture_name(picture)
    return name.encode(errors="replace").decode()  # A file's name can hold any bytes.

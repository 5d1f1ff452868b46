"""A source of data as the rows of a lesson, and what tells one row from another."""

import json
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from perdure.core.rows import Rows
from perdure.data.description import Column, InputDescription
from perdure.data.pictures import read_content
from perdure.data.rows import Chunk, Source
from perdure.encoders.feature_cache import content_key
from perdure.encoders.running import text_key


def lesson_rows(source: Source) -> Iterator[Rows]:
    for chunk in source.chunks():
        contents = _contents(source.description, chunk)
        yield Rows(chunk.features, chunk.labels or [], contents, chunk.weights)


def _contents(description: InputDescription, chunk: Chunk) -> list[bytes] | None:
    """What went into the encoder, whose output rounds differently from one batch to the next.

    Model files hold digests of these, so they may never change.
    """
    if not chunk.encoded:
        return None
    if description.kind != "text":
        return row_keys(description, chunk)
    rows = compress(chunk.cells, chunk.usable)
    return [json.dumps(sorted(cell.strip() for cell in cells)).encode() for cells in rows]


def row_keys(description: InputDescription, chunk: Chunk) -> list[bytes]:
    """What identifies each usable row's input, whether it came from a file or from memory."""
    exact = chunk.features
    if chunk.encoded:
        inputs = description.inputs
        is_exact = [column.encoder is None for column in inputs]
        exact = exact[:, np.repeat(is_exact, [column.width for column in inputs])]
    parts = zip((row.tobytes() for row in exact.astype("<f8")), *_encoded_keys(chunk), strict=True)
    return [b"".join(row) for row in parts]


def cache_keys(source: Source) -> set[bytes]:
    """The keys under which the feature cache may hold this data's texts and pictures."""
    return {key for chunk in source.chunks() for keys in _encoded_keys(chunk) for key in keys}


def _encoded_keys(chunk: Chunk) -> list[list[bytes]]:
    """For each column that an encoder read, the key of each usable row."""
    return [
        [_key(column, item) for item in compress(items, chunk.usable)]
        for column, items in chunk.encoded
    ]


def _key(column: Column, item: Any) -> bytes:
    if column.role == "text":
        return text_key(item)
    return content_key(b"" if item is None else read_content(item))

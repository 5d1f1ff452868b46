"""A source of data as the rows of a lesson."""

import hashlib
import json
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

from perdure.inputs.chunks import Chunk, Source
from perdure.teaching.rows import Rows


def lesson_rows(source: Source) -> Iterator[Rows]:
    for chunk in source.chunks():
        yield Rows(chunk.features, chunk.labels or [], _contents(source, chunk))


def _contents(source: Source, chunk: Chunk) -> list[bytes] | None:
    """What went into the encoder, whose output rounds differently from one batch to the next."""
    if source.description.encoder is None or source.header == ("row",):  # Stored features.
        return None
    rows = compress(chunk.cells, chunk.usable)
    if source.description.kind == "images":
        return [hashlib.sha256(Path(path).read_bytes()).digest() for (path,) in rows]
    return [json.dumps(sorted(cell.strip() for cell in cells)).encode() for cells in rows]

"""The one way in for users' data: `open_source` turns it into chunks of features.

    # learn: the first lesson has known=None
    source = open_source(data, ReadOptions(label=..., text=...), known=remembered,
                         classes=taught_so_far, encoders=kept, progress=progress)
    for chunk in source.chunks():
        learner.add(chunk.features, chunk.labels, chunk.weights)
    remembered = source.description      # save its to_json(); load with InputDescription.from_json

    # predict: a row of output for every row of input
    source = open_source(data, options, known=remembered, label_use="ignored", encoders=kept)
    write(source.header)
    for chunk in source.chunks():
        answers = iter(predict(chunk.features) if len(chunk.features) else [])
        for cells, usable in zip(chunk.cells, chunk.usable):
            write(cells, next(answers) if usable else "")

- `evaluate` reads as `learn` does. `embed` passes `label_use="optional"` and saves the description
  with the features, so a model taught from them remembers the encoder, and another refuses them.
- `a.difference(b)` says why two descriptions cannot be merged, and `str(description)` is a line
  for the user that gives each column's role.
- A mistake in the data raises `PerdureError`, possibly after earlier chunks have been given, so
  save nothing until the stream has ended. A lesson with no usable row is such a mistake.
- What was skipped or cut is counted, and said in a `PerdureWarning` when the stream ends.
- Features are float32, or float64 where float32 would lose digits. A chunk has at most 2,048 rows.
"""

import difflib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.array_source import open_npz
from perdure.data.chunks import Chunk, LabelUse, ReadOptions, Request, Source
from perdure.data.description import InputDescription
from perdure.data.folders import all_pictures, subfolders
from perdure.data.labels import warn_of_lookalikes
from perdure.data.limits import check_classes, check_image_size
from perdure.data.list_source import open_folder, open_pictures
from perdure.data.memory_source import Inline, open_in_memory
from perdure.data.notices import Notices
from perdure.data.pictures import PICTURE_SUFFIXES
from perdure.data.tables.binary_files import parquet_parts
from perdure.data.tables.files import (
    TABLE_SUFFIXES,
    UNPACKERS,
    Stored,
    spooled_table,
    stored_table,
)
from perdure.data.tables.memory import is_mixed_frame
from perdure.data.tables.source import labels_pictures, open_table
from perdure.encoders.identity import EncoderIdentity
from perdure.encoders.kept import Encoders
from perdure.errors import PerdureError
from perdure.progress import Progress, silent

__all__ = [
    "Chunk",
    "Data",
    "EncoderIdentity",
    "Encoders",
    "Inline",
    "InputDescription",
    "ReadOptions",
    "Source",
    "frame_features",
    "is_mixed_frame",
    "open_source",
]

Data = Any
"""A path, `-`, a data frame, an array, or a list of texts, pictures, records or rows."""


def open_source(
    data: Data,
    options: ReadOptions | None = None,
    *,
    labels: Any = None,
    weights: Any = None,
    known: InputDescription | None = None,
    classes: Sequence[str] = (),
    label_use: LabelUse = "required",
    encoders: Encoders | None = None,
    progress: Progress = silent,
) -> Source:
    """Open data, check it against what a model remembers, and load its encoders if it needs any.

    Args:
        data: a file, a folder, `-` for standard input, or anything in memory.
        options: the user's flags.
        labels, weights: one for each row, beside data in memory.
        known: what the model remembers. Its columns and its encoders are then used.
        classes: the model's classes, to warn of a label that nearly spells one of them.
        label_use: whether every row must have a label, those of a table without one are skipped
            (`partial`), the data may have labels, or has them left unread.
        encoders: those that the model has loaded already.
        progress: told how far the reading has come.
    """
    options = options or ReadOptions()
    request = Request(options, known, label_use, progress, encoders or Encoders(), classes)
    check_image_size(options.image_size)
    if options.multi_label and not request.multi_label:
        raise PerdureError(
            "The model was set up with one label in a row. Start a new model to change that."
        )
    if not isinstance(data, str | os.PathLike):
        source = open_in_memory(data, labels, weights, request)
    elif labels is None and weights is None:
        source = _open_path(data, request)
    else:
        raise PerdureError(
            "Labels and weights go with a list, an array or a data frame. A file holds its own. "
            "For one text, give a list of one."
        )
    return replace(source, chunks=lambda: _checked(source, classes))


def frame_features(
    frame: Any, known: InputDescription | None = None, encoders: Encoders | None = None
) -> tuple[InputDescription, np.ndarray]:
    """A data frame's description, and float64 features for every row. No column is the label."""
    request = Request(ReadOptions(), known, "ignored", silent, encoders or Encoders())
    source = open_in_memory(frame, None, None, replace(request, labels=[None] * len(frame)))
    parts = []
    for chunk in source.chunks():
        parts.append(np.zeros((len(chunk.usable), source.description.n_features)))
        parts[-1][chunk.usable] = chunk.features
    return source.description, np.concatenate(parts)


def _open_path(given: str | os.PathLike[str], request: Request) -> Source:
    if os.fspath(given) == "-":
        return open_table(spooled_table(sys.stdin.buffer, "standard input"), request)
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's methods raise on odd names.)
    if not os.fspath(given) or not os.path.exists(path):  # noqa: PTH110
        raise _no_file(given, path, request.known)
    if path.is_dir():
        table = _table_in(path, request)
        return open_table(table, request) if table else open_folder(path, request)
    if not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")):
        with path.open("rb") as pipe:
            return open_table(spooled_table(pipe, str(path)), request)
    if table := stored_table(path):
        return open_table(table, request)
    if path.suffix.lower() == ".npz":
        return open_npz(path, request)
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return open_pictures(path.name, [path], request)
    raise PerdureError(
        f"Cannot tell how to read {path}. Give a table with a row for each example and a column "
        f"for the label ({', '.join(TABLE_SUFFIXES)}; one of text may be packed as "
        f"{', '.join(UNPACKERS)}), a folder of pictures, one picture, or an .npz file. Convert "
        "another layout to such a table, and unpack an archive."
    )


def _no_file(given: object, path: Path, known: InputDescription | None) -> PerdureError:
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []  # noqa: PTH112, PTH208
    nearest = difflib.get_close_matches(path.name[:255], beside, n=1)
    hint = f" Did you mean {path.with_name(nearest[0])}?" if nearest else ""
    takes_text = known is None or "text" in known.encoders
    if isinstance(given, str) and takes_text and path.suffix.lower() not in TABLE_SUFFIXES:
        hint += f" If it is a text, give it in a list: [{given[:60]!r}]."
    return PerdureError(f"There is no file or folder {str(path)[:300]}.{hint}")


def _table_in(folder: Path, request: Request) -> Stored | None:
    """The table that a folder stands for: its Parquet parts, or the list of its pictures."""
    if next(all_pictures(folder, Notices()), None) is None:
        return Stored(folder, str(folder), folder, ".parquet") if parquet_parts(folder) else None
    tables = [table for file in sorted(folder.iterdir()) if (table := stored_table(file))]
    names_columns = bool(request.options.names("label", "image"))
    is_needed = request.label_use != "ignored" or (request.known and request.known.mixed)
    # Several folders are classes, unless the user speaks of columns.
    if not names_columns and not (is_needed and len(subfolders(folder)) <= 1):
        return None
    tables = [table for table in tables if table.path.is_file() and labels_pictures(table, request)]
    if len(tables) > 1:
        raise PerdureError(
            f"{tables[0].name} and {tables[1].name} both name the pictures. Give one of them."
        )
    return tables[0] if tables else None


def _checked(source: Source, classes: Sequence[str]) -> Iterator[Chunk]:
    seen: set[str] = set()
    for chunk in source.chunks():
        labels = chunk.labels or ()
        seen.update(chain.from_iterable(labels) if source.description.multi_label else labels)
        check_classes(len(seen), source.name)
        yield chunk
    if seen:
        warn_of_lookalikes(seen, classes)

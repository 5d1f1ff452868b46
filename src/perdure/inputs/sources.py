"""The one way in for users' data: `open_source` turns it into chunks of features.

    # learn: the first lesson has known=None
    source = open_source(data, ReadOptions(label=..., text=...), known=remembered,
                         classes=taught_so_far, progress=progress)
    for chunk in source.chunks():
        learner.add(chunk.features, chunk.labels)
    remembered = source.description      # save its to_json(); load with InputDescription.from_json

    # predict: a row of output for every row of input
    source = open_source(data, options, known=remembered, label_use="ignored")
    write(source.header)
    for chunk in source.chunks():
        answers = iter(predict(chunk.features) if len(chunk.features) else [])
        for cells, usable in zip(chunk.cells, chunk.usable):
            write(cells, next(answers) if usable else "")

- `evaluate` reads as `learn` does. `embed` passes `label_use="optional"` and saves `x`, `y` if
  `source.labelled`, and `description=[json.dumps(source.description.to_json())]`. A model taught
  from such a file remembers the encoder, and a model with another encoder refuses it.
- `a.difference(b)` says why two descriptions cannot be merged, and `str(description)` is a line
  for the user, such as "text in column 'text' through ..., labelled by column 'category'".
- A mistake in the data raises `PerdureError`, possibly after earlier chunks have been given, so
  save nothing until the stream has ended. Data with no usable row is such a mistake.
- What was skipped or cut is counted, and said in a `PerdureWarning` when the stream ends.
- Features are float32, or float64 where float32 would lose digits. A chunk has at most 2,048 rows.
"""

import difflib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from perdure.errors import PerdureError
from perdure.inputs.array_source import open_arrays
from perdure.inputs.chunks import Chunk, LabelUse, ReadOptions, Request, Source
from perdure.inputs.description import EncoderIdentity, InputDescription
from perdure.inputs.labels import label_text, warn_of_lookalikes
from perdure.inputs.limits import check_classes, check_image_size
from perdure.inputs.picture_source import open_folder, open_pictures
from perdure.inputs.pictures import PICTURE_SUFFIXES
from perdure.inputs.table_files import TABLE_SUFFIXES
from perdure.inputs.table_source import open_table
from perdure.inputs.text_source import open_texts
from perdure.progress import Progress, silent

__all__ = [
    "Chunk",
    "Data",
    "EncoderIdentity",
    "InputDescription",
    "ReadOptions",
    "Source",
    "open_source",
]

Data = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def open_source(
    data: Data,
    options: ReadOptions | None = None,
    *,
    labels: Iterable[object] | None = None,
    known: InputDescription | None = None,
    classes: Sequence[str] = (),
    label_use: LabelUse = "required",
    progress: Progress = silent,
) -> Source:
    """Open data, check it against what a model remembers, and load its encoder if it needs one.

    Args:
        data: a folder or a file; or a list of texts; or a list of pictures' paths.
        options: the user's flags.
        labels: one for each item, when `data` is a list.
        known: what the model remembers. Its columns and its encoder are then used.
        classes: the model's classes, to warn of a label that nearly spells one of them.
        label_use: whether the data must have labels, may have them, or has them left unread.
        progress: told how far the reading has come.
    """
    request = Request(options or ReadOptions(), known, label_use, progress)
    check_image_size(request.options.image_size)
    if not isinstance(data, str | os.PathLike):
        source = _open_list(data, labels, request)
    elif labels is None:
        source = _open_path(Path(data).expanduser(), request)
    else:
        raise PerdureError("Labels go with a list of texts or pictures. A file holds its own.")
    return replace(source, chunks=lambda: _checked(source, classes))


def _open_path(path: Path, request: Request) -> Source:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long.)
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []  # noqa: PTH112, PTH208
        nearest = difflib.get_close_matches(path.name, beside, n=1)
        hint = f" Did you mean {path.with_name(nearest[0])}?" if nearest else ""
        raise PerdureError(f"There is no file or folder {path}.{hint}")
    suffix = path.suffix.lower()
    if path.is_dir():
        return open_folder(path, request)
    if suffix in TABLE_SUFFIXES:
        return open_table(path, request)
    if suffix == ".npz":
        return open_arrays(path, request)
    if suffix in PICTURE_SUFFIXES:
        return open_pictures(path.name, [path], None, request)
    raise PerdureError(
        f"Cannot tell how to read {path}. Give a folder of pictures, one picture, or a file that "
        f"ends in {', '.join(TABLE_SUFFIXES)} or .npz. Unpack an archive first, and save another "
        "kind of spreadsheet as .xlsx or .csv."
    )


def _open_list(data: Iterable[object], labels: Iterable[object] | None, request: Request) -> Source:
    if getattr(data, "ndim", 1) != 1 or isinstance(data, dict | bytes):
        raise PerdureError(
            "Give a path, or a flat list of texts or of pictures' paths, such as one column of a "
            "data frame. For features in memory, use ContinualClassifier."
        )
    items: list[str | os.PathLike[str]] = []
    for position, item in enumerate(data):
        if not isinstance(item, str | os.PathLike):
            raise PerdureError(
                f"Item {position} is of type {type(item).__name__}, not a text or a picture's path."
            )
        items.append(item)
    if not items:
        raise PerdureError("The list is empty.")
    names = None
    if labels is not None and request.label_use != "ignored":
        given = [labels] if isinstance(labels, str) else list(labels)
        if len(given) != len(items):
            raise PerdureError(f"There are {len(items):,} items but {len(given):,} labels.")
        names = [label_text(label, f"Item {position}") for position, label in enumerate(given)]
    if _are_pictures(items, request.known):
        return open_pictures("the list of pictures", [Path(i) for i in items], names, request)
    return open_texts([str(item) for item in items], names, request)


def _are_pictures(items: Sequence[str | os.PathLike[str]], known: InputDescription | None) -> bool:
    if any(isinstance(item, os.PathLike) for item in items) or (known and known.kind == "images"):
        return True
    named = [item for item in items if Path(item).suffix.lower() in PICTURE_SUFFIXES]
    # A folder's listing has strays such as Thumbs.db, and a text may end in ".png".
    return 2 * len(named) > len(items) and (known is None or any(map(os.path.isfile, named)))


def _checked(source: Source, classes: Sequence[str]) -> Iterator[Chunk]:
    seen: set[str] = set()
    for chunk in source.chunks():
        seen.update(chunk.labels or ())
        check_classes(len(seen), source.name)
        yield chunk
    warn_of_lookalikes(seen, classes)

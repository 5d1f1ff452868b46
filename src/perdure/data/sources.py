"""The one way in for users' data: `read_source` finds its reader, and checks what that gives."""

import difflib
import glob
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np

from perdure.data.arrays import open_libsvm, open_npz
from perdure.data.description import ENCODED_ROLES, InputDescription, Role
from perdure.data.folders import (
    TEXT_SUFFIXES,
    all_files,
    labelled_files,
    refuse_wrong_level,
    subfolders,
)
from perdure.data.labels import ClassNames
from perdure.data.limits import check_image_size
from perdure.data.memory_source import open_in_memory, open_items, open_pictures
from perdure.data.options import ROLE_OPTIONS, ReadOptions
from perdure.data.pictures import PICTURE_SUFFIXES, has_picture_suffix, unreadable_among
from perdure.data.rows import Cells, Notices, Request, RowLabel, Rows, Source
from perdure.data.tables.columns import open_table
from perdure.data.tables.delimited import SEPARATORS, UNPACKERS, DataFile, DelimitedFile
from perdure.data.tables.frames import ParquetFile, parquet_parts
from perdure.data.tables.records import ArffFile, JsonFile
from perdure.data.tables.roles import judge, leaking_inputs, picture_finder
from perdure.data.tables.table import LABEL_NAMES, TableFile, find_table
from perdure.data.tables.workbooks import WorkbookFile
from perdure.errors import PerdureError
from perdure_runtime.cells import column_key, tidy

Data = Any
"""A path or a pattern, a list of paths, `-`, a data frame, a `datasets.Dataset`, an array, or a
list of texts, pictures, records or rows."""

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LIBSVM_SUFFIXES = (".libsvm", ".svm", ".svmlight")
_TEXT_FORMATS = (*SEPARATORS, *_JSON_SUFFIXES, ".arff", *_LIBSVM_SUFFIXES)
_FORMATS = (*_TEXT_FORMATS, ".parquet", ".xlsx", ".npz")
_FILES_COUNTED = 1_000
_CLASSES_AT_ONCE = 1_000
_LINE_END = re.compile("\r\n?")


def read_source(data: Data, request: Request, labels: Any = None, weights: Any = None) -> Source:
    """The data's rows. A first lesson's texts and pictures have yet to be given their encoders."""
    options = request.options
    if options.image_size is not None:
        check_image_size(options.image_size)
    if options.multi_label and not request.multi_label:
        raise PerdureError(
            "The model was set up with one label in a row. Start a new model to change that."
        )
    if isinstance(data, Iterator):  # It may have to be opened twice.
        data = list(data)
    labels, weights = (list(one) if isinstance(one, Iterator) else one for one in (labels, weights))
    files = _files(data, request, is_alone=labels is None and weights is None)

    def opened(request: Request) -> list[Source]:
        if files is None:
            return [open_in_memory(data, labels, weights, request)]
        first = _open_file(files[0], request)
        later = replace(request, known=first.description)
        return [first, *(_open_file(file, later) for file in files[1:])]

    parts = opened(request)
    first = parts[0]
    is_table = len(first.description.inputs) > 1 and not first.is_features
    if is_table and first.labelled and not request.known and not request.multi_label:
        given = set(map(column_key, request.columns(*ROLE_OPTIONS)))
        lesson = (rows for part in parts for rows in part.rows())
        if leaking := leaking_inputs(first.description, lesson, given):
            request.columns_said.clear()
            parts = opened(replace(request, leaking=leaking))
        request.notices.clear()
    request.columns_said.warn()
    for part in parts:
        if request.teaching and part.labelled:
            part.require_ids()
    source = _as_one(parts) if len(parts) > 1 else parts[0]
    return replace(source, rows=lambda: _checked(source, parts, request))


def read_class_table(
    path: str | os.PathLike[str], encoding: str | None
) -> Iterator[tuple[str, str]]:
    """Each class's name and description, from a table that lists classes and not examples."""
    request = Request(ReadOptions(encoding=encoding), None, "ignored")
    table = find_table(_readings(_file(_matches(Path(path), None)[0]), request), request)
    found = [at for name in LABEL_NAMES for at in table.named(name)]
    described = table.find("description")
    if not found:
        raise PerdureError(
            "A list of classes needs the column 'label', and may have a 'description'. "
            f"{table.name} has no such column. {table.columns_are()}"
        )
    if described is None and len(table.header) > 1:
        request.notices.add("Read only the labels, for lack of a column 'description'", table.name)
    for _, cells in table.parts(_CLASSES_AT_ONCE, request.notices):
        texts = repeat("") if described is None else cells.text(described)
        pairs = zip(cells.text(found[0]), texts, strict=False)
        yield from (pair for pair in pairs if pair[0].strip())
    request.notices.warn()


def _files(
    data: Data, request: Request, is_alone: bool
) -> list[DataFile | Path | list[Path]] | None:
    """The files, folders or list of pictures that `data` names, or None if it is in memory."""
    if isinstance(data, str | os.PathLike):
        if not is_alone:
            raise PerdureError(
                "Labels and weights go with a list, an array or a data frame. A file holds its "
                "own. For one text, give a list of one."
            )
        data = [data]
    elif not (is_alone and isinstance(data, list | tuple) and data and _are_files(data, request)):
        return None
    if [*map(os.fspath, data)] == ["-"]:
        return [_spooled(sys.stdin.buffer, "standard input")]
    paths = list(dict.fromkeys(path for one in data for path in _matches(one, request.known)))
    takes_pictures = request.known is not None and request.known.kind == "images"
    if all(
        path.is_file()
        and (path.suffix.lower() in PICTURE_SUFFIXES or (takes_pictures and not _stored(path)))
        for path in paths
    ):
        return [paths]
    return [path if path.is_dir() else _file(path) for path in paths]


def _are_files(items: Sequence[Any], request: Request) -> bool:
    """Whether a list names files of examples, and holds neither texts nor a picture each."""
    if all(isinstance(item, os.PathLike) for item in items):
        return len(items) == 1 or not any(has_picture_suffix(os.fspath(item)) for item in items)
    # A text that is to be answered never names a file.
    if not request.needs_labels or not all(isinstance(item, str | os.PathLike) for item in items):
        return False
    return bool(_stored(Path(items[0]))) or os.path.isdir(items[0])  # noqa: PTH112


def _matches(given: str | os.PathLike[str], known: InputDescription | None) -> list[Path]:
    """The path itself or, where nothing has that name, those that fit it as a pattern."""
    name = os.path.expanduser(given)  # noqa: PTH111 (Path's methods raise on odd names.)
    if os.path.exists(name):  # noqa: PTH110
        return [Path(name)]
    if "\0" not in name and (found := sorted(glob.glob(name, recursive=True))):  # noqa: PTH207
        return [Path(one) for one in found]
    path = Path(name)
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []  # noqa: PTH112, PTH208
    nearest = difflib.get_close_matches(path.name[:255], beside, n=1)
    hint = f" Did you mean {path.with_name(nearest[0])}?" if nearest else ""
    takes_text = known is None or "text" in known.encoders
    if isinstance(given, str) and takes_text and not _stored(path):
        hint += f" If it is a text, give it in a list: [{given[:60]!r}]."
    raise PerdureError(f"There is no file or folder {str(path)[:300]}.{hint}")


def _stored(path: Path) -> DataFile | None:
    """The file at `path`, if its name says which format it has."""
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    if suffix in _FORMATS:
        return DataFile(path, str(path), path.parent, suffix)
    if suffix in UNPACKERS and inner in _TEXT_FORMATS:
        return DataFile(path, str(path), path.parent, inner, suffix)
    return None


def _file(path: Path) -> DataFile:
    if not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")):
        with path.open("rb") as pipe:
            return _spooled(pipe, str(path))
    if stored := _stored(path):
        return stored
    raise PerdureError(
        f"Cannot tell how to read {path}. Give a table with a row for each example and a column "
        f"for the label ({', '.join(_FORMATS)}; one of text may be packed as "
        f"{', '.join(UNPACKERS)}), a folder of pictures or texts, or one picture. Convert another "
        "layout to such a table, and unpack an archive."
    )


def _spooled(stream: IO[bytes], name: str) -> DataFile:
    """A copy of a pipe, which can be read only once. It is deleted with the last use of it.

    A pipe has no file name, so its first bytes tell its format.
    """
    handle, copy = tempfile.mkstemp(prefix="perdure-")
    path = Path(copy)
    try:
        with os.fdopen(handle, "w+b") as file:
            shutil.copyfileobj(stream, file)
            file.seek(0)
            start = file.read(64).lstrip(b"\xef\xbb\xbf \t\r\n")
    except BaseException:
        path.unlink()
        raise
    starts = {b"PAR1": ".parquet", b"PK\3\4": ".xlsx", b"{": ".json", b"[": ".json"}
    suffix = next((suffix for first, suffix in starts.items() if start.startswith(first)), ".csv")
    stored = DataFile(path, name, Path(), suffix)
    weakref.finalize(stored, path.unlink, missing_ok=True)
    return stored


def _open_file(file: DataFile | Path | list[Path], request: Request) -> Source:
    if isinstance(file, list):
        return open_pictures(file[0].name if len(file) == 1 else "the pictures", file, request)
    if isinstance(file, Path):
        return _open_folder(file, request)
    if file.suffix == ".npz":
        return open_npz(file.path, request)
    if file.suffix in _LIBSVM_SUFFIXES:
        return open_libsvm(file, request)
    return open_table(_readings(file, request), request)


def _readings(stored: DataFile, request: Request) -> list[TableFile]:
    """The ways to split a file into cells: one, or one for each separator."""
    options = request.options
    if stored.suffix in _JSON_SUFFIXES:
        return [JsonFile(stored, request)]
    if stored.suffix == ".arff":
        return [ArffFile(stored, options)]
    if stored.suffix == ".xlsx":
        return [WorkbookFile(stored, request)]
    if stored.suffix == ".parquet":
        return [ParquetFile(stored, request)]
    return [DelimitedFile(stored, options, one) for one in SEPARATORS.get(stored.suffix, ",")]


def _open_folder(folder: Path, request: Request) -> Source:
    """Its pictures or texts, the table that labels its pictures, or its Parquet parts."""
    known = request.known
    pictures, texts = (
        len(list(islice(all_files(folder, Notices(), suffixes), _FILES_COUNTED)))
        for suffixes in (PICTURE_SUFFIXES, TEXT_SUFFIXES)
    )
    if not pictures and parquet_parts(folder):
        return _open_file(DataFile(folder, str(folder), folder, ".parquet"), request)
    # Pictures may have a caption or a file of boxes each, and texts a stray picture.
    are_texts = texts > 2 * pictures
    if known and known.kind != "mixed":
        are_texts = texts > 0 and known.kind == "text"
    if pictures and not are_texts and (table := _table_of_pictures(folder, request)):
        return _open_file(table, request)
    suffixes = TEXT_SUFFIXES if are_texts else PICTURE_SUFFIXES
    labelled = request.needs_labels or (
        request.label_use == "optional"
        and all(file.parent != folder for file in all_files(folder, Notices(), suffixes))
    )

    def listing(notices: Notices) -> Iterable[tuple[Path, RowLabel | None]]:
        if not labelled:
            return zip(all_files(folder, notices, suffixes), repeat(None))
        found = labelled_files(folder, notices, suffixes)
        return ((path, (name,)) for path, name in found) if request.multi_label else found

    if labelled:
        refuse_wrong_level(folder, suffixes)
    skipped = Notices()
    if not (count := sum(1 for _ in listing(skipped))):
        what, hint = "texts" if are_texts else "pictures", ""
        if labelled:
            first = next((one.name for one in subfolders(folder)), "cat")
            example = folder / first / ("1.txt" if are_texts else "1.jpg")
            hint = f" Each class needs a folder of its own, as in {example}."
        if not pictures and (tables := _tables_in(folder)):
            ending = tables[0].suffix + (tables[0].packing or "")
            hint += f" For tables, give a pattern: '{folder}/*{ending}'."
        raise PerdureError(f"Found no {what} to use in {folder}.{hint} {skipped}".strip())
    role: Role = "text" if are_texts else "image"
    return open_items(folder.resolve().name, role, listing, count, labelled, request, on_disk=True)


def _tables_in(folder: Path) -> list[DataFile]:
    return [
        table for path in sorted(folder.iterdir()) if path.is_file() and (table := _stored(path))
    ]


def _table_of_pictures(folder: Path, request: Request) -> DataFile | None:
    """The table in a folder that has a column which names its pictures."""
    is_needed = request.label_use != "ignored" or (request.known and request.known.mixed)
    # Several folders are classes, unless the user speaks of columns.
    if not request.columns("label", "image") and not (is_needed and len(subfolders(folder)) <= 1):
        return None
    tables = []
    for stored in _tables_in(folder):
        try:
            table = find_table(_readings(stored, request), request)
            finder, positions = picture_finder(table), range(len(table.header))
            if any(judge(table, at, finder, alone=True).role == "image" for at in positions):
                tables.append(stored)
        except PerdureError:
            # Notes and other files are left to the folder's reader, which mentions them.
            is_only_clue = stored.suffix != ".txt" and not any(labelled_files(folder, Notices()))
            if is_only_clue or stored.path.stem == "metadata":
                raise
    if len(tables) > 1:
        raise PerdureError(
            f"{tables[0].name} and {tables[1].name} both name the pictures. Give one of them."
        )
    return tables[0] if tables else None


def _as_one(parts: Sequence[Source]) -> Source:
    """Several files as one source, with every column that any of them has."""
    header = {column_key(name): name for part in reversed(parts) for name in part.header}
    own = set(map(column_key, parts[0].header))
    return replace(
        parts[0],
        name=f"{parts[0].name} and {len(parts) - 1:,} more",
        header=parts[0].header + tuple(name for key, name in header.items() if key not in own),
        labelled=all(part.labelled for part in parts),
        has_ids=all(part.has_ids for part in parts),
        is_features=all(part.is_features for part in parts),
    )


def _within(rows: Rows, part: Source, whole: Source, first: int) -> Rows:
    """A file's rows as those of the whole, numbered on from the files before it."""
    cells = rows.cells
    if part.header != whole.header:
        columns = dict(zip(map(column_key, part.header), zip(*cells, strict=True), strict=False))
        cells = Cells([columns.get(column_key(name), [""] * len(rows)) for name in whole.header])
    labels, ids = rows.labels if whole.labelled else None, rows.ids if whole.has_ids else None
    return replace(rows, positions=rows.positions + first, cells=cells, labels=labels, ids=ids)


def _checked(source: Source, parts: Sequence[Source], request: Request) -> Iterator[Rows]:
    """The readers' rows, with labels under their classes' names and only sound rows usable."""
    notices = request.notices
    names = ClassNames(source.name, request) if source.labelled else None
    any_usable, last = False, -1
    notices.clear()
    notices.is_held = True
    try:
        for part in parts:
            unit, first = part.unit if part is source else f"{part.name} {part.unit}", last + 1
            for rows in part.rows():
                labels = names(rows.labels) if names and rows.labels is not None else None
                rows = replace(rows, labels=labels, usable=_usable(rows, part, unit, notices))
                if rows.block is None and not source.description.verbatim:
                    rows = _with_plain_line_ends(rows, source.description)
                any_usable |= bool(rows.usable.any())
                if part is not source:
                    rows = _within(rows, part, source, first)
                    last = int(rows.positions[-1])
                yield rows
    finally:
        notices.is_held = False
    of_pictures = source.description.kind == "images" and not source.is_features
    # Predicting gives an empty answer for each row, but not for files that are all unreadable.
    if not any_usable and (
        request.label_use != "ignored" or (of_pictures and source.length is None)
    ):
        nothing = "No picture could be read" if of_pictures else "No row can be used"
        raise PerdureError(f"{nothing} in {source.name}. {notices}".strip())
    if names:
        names.finish(notices)
    notices.warn()


def _with_plain_line_ends(rows: Rows, description: InputDescription) -> Rows:
    """As in a CSV file or a workbook, so that a text is the same row in every format."""
    inputs = (
        [_LINE_END.sub("\n", text) for text in values] if column.role == "text" else values
        for column, values in zip(description.inputs, rows.inputs, strict=True)
    )
    return replace(rows, inputs=tuple(inputs))


def _usable(rows: Rows, source: Source, unit: str, notices: Notices) -> np.ndarray:
    """Of the rows that the reader wants, those with something to classify by."""
    description, usable = source.description, rows.usable.copy()

    def skip(what: str, mask: np.ndarray) -> None:
        for position in rows.positions[mask].tolist():
            notices.add(f"Skipped {what}", f"{unit} {position}")
        usable[mask] = False

    if rows.weights is not None:
        skip("rows of weight 0", rows.weights <= 0)
    if rows.labels is not None and None in rows.labels:
        skip("rows that have no label yet", np.array([one is None for one in rows.labels]))
    # Among numbers and categories alone, even a row of empty cells says something.
    if source.is_features or not any(one.role in ENCODED_ROLES for one in description.inputs):
        return usable
    filled = np.zeros(len(rows), bool)
    for column, values in zip(description.inputs, rows.inputs, strict=True):
        if column.role == "number":
            filled |= ~np.isnan(values)
        elif column.role == "image":
            given = np.array([value is not None for value in values], bool)
            filled |= given
            tried = np.flatnonzero(usable & given).tolist()
            errors = unreadable_among([values[at] for at in tried])
            for row, error in zip(tried, errors, strict=True):
                if error:
                    error.note_in(notices)
                    usable[row] = False
        else:
            filled |= np.array([not isinstance(v, str) or bool(tidy(v)) for v in values], bool)
    skip("empty texts" if description.kind == "text" else "rows with no input", usable & ~filled)
    return usable

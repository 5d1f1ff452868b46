"""Features that are numbers already: arrays, `.npz` files (never through pickle) and LIBSVM."""

import io
import json
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from perdure.data.description import InputDescription
from perdure.data.labels import label_text, row_labels, row_weights
from perdure.data.limits import MAX_LABEL_CHARACTERS, check_features
from perdure.data.options import COLUMN_OPTIONS, IMAGE_OPTIONS, TEXT_OPTIONS
from perdure.data.rows import Request, RowLabel, Rows, Source, rows_per_chunk
from perdure.data.tables.delimited import DataFile, TextFile
from perdure.errors import PerdureError, listed

_UNSUITED = ("encoder", "no_header", *TEXT_OPTIONS, *IMAGE_OPTIONS)

_Part = tuple[np.ndarray, Sequence[RowLabel | None] | None, np.ndarray | None]
"""Some rows' features, labels and weights."""

_LINES_AT_ONCE = 2_048
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_HEADER_DAMAGE = (tokenize.TokenError, SyntaxError, TypeError, ValueError)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except PerdureError:
            raise
        except (*_ZIP_DAMAGE, *_HEADER_DAMAGE) as error:
            raise PerdureError(
                f"{path} is damaged, or is not an .npz file from numpy.savez ({error})."
            ) from error


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first_version = npy.read_magic(member) == (1, 0)
    return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(member)


@dataclass(frozen=True)
class StoredArray:
    """An array inside an `.npz` file, known by its header."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        """The array, `rows` rows at a time."""
        with _opened(self.path) as archive, archive.open(f"{self.name}.npy") as member:
            _, by_column, _ = _read_header(member)
            if by_column and rows < len(self):
                # Arrays from data frames are stored so, and a zip's member is slow to seek in.
                with tempfile.TemporaryFile() as unzipped:
                    shutil.copyfileobj(member, unzipped)
                    unzipped.flush()
                    whole = np.memmap(unzipped, self.dtype, "r", shape=self.shape, order="F")
                    for start in range(0, len(self), rows):
                        yield np.array(whole[start : start + rows], order="C")
                return
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            for start in range(0, len(self), rows):
                count = min(rows, len(self) - start)
                block = np.frombuffer(bytearray(member.read(count * row_bytes)), self.dtype)
                yield block.reshape(count, *self.shape[1:], order="F" if by_column else "C")

    def read(self) -> np.ndarray:
        (whole,) = self.blocks(len(self))
        return whole


def array_names(path: Path) -> list[str]:
    with _opened(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def find_array(path: Path, name: str) -> StoredArray:
    """The array called `name`, in either case, with its size checked against the file's."""
    present = array_names(path)
    matches = [name] if name in present else [n for n in present if n.lower() == name.lower()]
    if not matches:
        raise PerdureError(
            f"{path} has no array {name!r}. It holds: {listed(present, shown=12) or 'nothing'}."
        )
    name = matches[0]
    with _opened(path) as archive, archive.open(f"{name}.npy") as member:
        shape, _, dtype = _read_header(member)
        if dtype.hasobject:
            raise PerdureError(
                f"{name!r} in {path} holds Python objects, which only pickle can read, and pickle "
                f"can run code. Save it as numbers or text: {name}=numpy.asarray({name}, dtype=str)"
                " for labels, or dtype=float for features."
            )
        stored = archive.getinfo(f"{name}.npy").file_size - member.tell()
        if math.prod(shape) * dtype.itemsize != stored:
            raise ValueError(f"{name!r} is not as long as its header says")
    if not shape or not stored:
        raise PerdureError(f"{name!r} in {path} has no rows: its shape is {shape}.")
    return StoredArray(path, name, shape, dtype)


def check_numeric(x: StoredArray) -> None:
    if x.dtype.kind not in "biuf":
        raise PerdureError(f"{x.name!r} in {x.path} must hold numbers, not {x.dtype}.")


def check_labels(y: StoredArray, x: StoredArray, multi_label: bool = False) -> None:
    """Refuse anything but one label for each row of `x`, or one row of labels."""
    if multi_label and len(y) == len(x) and len(y.shape) <= 2:
        return
    if y.dtype.itemsize > 4 * MAX_LABEL_CHARACTERS:
        raise PerdureError(
            f"{y.name!r} in {y.path} has labels longer than the limit of "
            f"{MAX_LABEL_CHARACTERS:,} characters."
        )
    if y.shape not in ((len(x),), (len(x), 1)):
        hint = " For one-hot labels, save their argmax(axis=1)." if len(y) == len(x) else ""
        raise PerdureError(
            f"{y.name!r} in {y.path} must hold one label for each of the {len(x):,} rows of "
            f"{x.name!r}, but its shape is {y.shape}.{hint}"
        )


def check_finite(
    block: np.ndarray, where: str, start: int = 0, gaps: np.ndarray | bool = False
) -> None:
    """Name the first infinity or value too large for float32 in `block` [rows, features].

    NaN is named too, except in the features that `gaps` marks.
    """
    if block.dtype.kind != "f":
        return
    usable = np.abs(block) <= min(np.finfo(np.float32).max, np.finfo(block.dtype).max)
    if np.any(gaps):
        usable |= np.isnan(block) & gaps
    if not usable.all():
        row, column = np.argwhere(~usable)[0]
        raise PerdureError(
            f"{where}[{start + row}, {column}] is {block[row, column]}. "
            "Features must be finite numbers: fill it in, or remove the row."
        )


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

    def labels_in(block: np.ndarray, start: int) -> Sequence[RowLabel | None]:
        if description.multi_label:
            return row_labels(block, replace(request, known=description), start)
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


def open_libsvm(stored: DataFile, request: Request) -> Source:
    """Lines such as `+1 3:0.5 7:1`. A feature is named by its index, and is 0 if left out."""
    from sklearn.datasets import load_svmlight_file

    name, known, multi_label = stored.name, request.known, request.multi_label
    request.refuse_options(name, *COLUMN_OPTIONS, *_UNSUITED, "decimal", "quotes", "sheet")

    def sparse() -> Iterator[Any]:
        lines = TextFile(stored, request.options).text_lines()
        while text := "".join(islice(lines, _LINES_AT_ONCE)):
            try:
                yield load_svmlight_file(
                    io.BytesIO(text.encode()), multilabel=multi_label, zero_based=True
                )
            except (ValueError, OverflowError) as error:
                raise PerdureError(
                    f"{name} is not in LIBSVM's format, `1 3:0.5 7:1` ({str(error)[:100]})."
                ) from error

    count, first, last = 0, 1, 0
    for x, _ in sparse():
        count += x.shape[0]
        first, last = int(x.indices.min(initial=first)), int(x.indices.max(initial=last))
    if not count or last < first:
        raise PerdureError(f"{name} is empty.")
    check_features(last - first + 1, name)
    if known and known.kind != "numbers":
        raise PerdureError(f"The model takes {known.holds}, but {name} holds numbers.")
    indices = tuple(map(str, range(first, last + 1)))
    description = known or InputDescription(
        "numbers", len(indices), columns=indices, multi_label=multi_label
    )
    if description.inputs[0].name in ("0", "1"):  # The first lesson settled where indices start.
        first = int(description.inputs[0].name)
    stop = first + description.n_features

    def parts(size: int) -> Iterator[_Part]:
        for index in range(stop, last + 1):
            request.notices.add("Left out features that the model's first lesson lacked", index)
        for x, y in sparse():
            x.resize(x.shape[0], stop)
            labels = row_labels(
                [[*map(label_text, row)] for row in y] if multi_label else y, request
            )
            for start in range(0, x.shape[0], size):
                rows = slice(start, start + size)
                yield x[rows, first:].toarray(), labels[rows] if labelled else None, None

    labelled = request.label_use != "ignored"
    return _open(name, "x", (count, stop - first), description, parts, labelled, request)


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
    gaps = description.is_number & description.takes_gaps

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

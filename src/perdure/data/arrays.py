"""Reading `.npz` files a few rows at a time, never through pickle."""

import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from perdure.data.limits import MAX_LABEL_CHARACTERS
from perdure.data.notices import listed
from perdure.errors import PerdureError

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except PerdureError:
            raise
        except _DAMAGE as error:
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
                yield from self._blocks_from_columns(member, rows)
                return
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            for start in range(0, len(self), rows):
                count = min(rows, len(self) - start)
                block = np.frombuffer(bytearray(member.read(count * row_bytes)), self.dtype)
                yield block.reshape(count, *self.shape[1:], order="F" if by_column else "C")

    def _blocks_from_columns(self, member: IO[bytes], rows: int) -> Iterator[np.ndarray]:
        """Arrays from data frames are stored by column, and a zip's member is slow to seek in."""
        with tempfile.TemporaryFile() as unzipped:
            shutil.copyfileobj(member, unzipped)
            for start in range(0, len(self), rows):
                count = min(rows, len(self) - start)
                columns = np.empty((math.prod(self.shape[1:]), count), self.dtype)
                for number, column in enumerate(columns):
                    unzipped.seek((number * len(self) + start) * self.dtype.itemsize)
                    column[:] = np.frombuffer(unzipped.read(column.nbytes), self.dtype)
                yield np.ascontiguousarray(columns.T.reshape(count, *self.shape[1:], order="F"))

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

"""Pictures that stay on disk, so that memory does not grow with the data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.cache import cache_folder
from perdure.data.pictures import UnreadablePicture
from perdure.data.rows import Notices
from perdure.errors import PerdureError
from perdure.formats.results import key_of
from perdure.storage import replacing, write_atomically


@dataclass(frozen=True, eq=False)
class RowsOnDisk:
    """Some rows of `width` bytes each in a file. Indexing reads them, as it would from an array."""

    path: Path
    width: int
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> np.ndarray:
        # A mapping counts as the process's memory for as long as it is open, so none is kept.
        return np.array(np.memmap(self.path, mode="r").reshape(-1, self.width)[self.rows[which]])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def only(self, which: np.ndarray) -> "RowsOnDisk":
        """These rows, still on disk."""
        return replace(self, rows=self.rows[which])


def decoded_once(
    files: Sequence[Path],
    decode: Callable[[Path], np.ndarray],
    recipe: object,
    on_progress: Callable[[int, int], None],
) -> tuple[RowsOnDisk, np.ndarray]:
    """The readable files' pixels, and which files those are.

    They are decoded into the cache, and again only if a file or the `recipe` of `decode` changes.
    """
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    path = cache_folder() / "pictures" / f"{key_of([recipe, stamps])}.bytes"
    index, notices = path.with_suffix(".readable"), Notices()
    if not (path.exists() and index.exists()):
        readable = np.ones(len(files), bool)
        with replacing(path) as scratch, scratch.open("wb") as pixels:
            for number, file in enumerate(files):
                on_progress(number + 1, len(files))
                try:
                    pixels.write(decode(file).tobytes())
                except UnreadablePicture:
                    readable[number] = False
        write_atomically(index, readable.tobytes())
    readable = np.fromfile(index, bool)
    for number in np.flatnonzero(~readable).tolist():
        notices.add("Skipped unreadable pictures", str(files[number]))
    if not (count := int(readable.sum())):
        raise PerdureError(f"{files[0].parent.parent} has no readable picture. {notices}")
    notices.warn()
    return RowsOnDisk(path, path.stat().st_size // count, np.arange(count)), readable

"""From the names in a table's column to the pictures that they stand for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from perdure.data.folders import subfolders
from perdure.data.pictures import PICTURE_SUFFIXES, Picture
from perdure.data.tables.files import TableFile
from perdure.data.tables.memory import PictureCell
from perdure.errors import PerdureError

_NAMES_TRIED = 20


def has_picture_suffix(name: str) -> bool:
    return name.lower().endswith(tuple(PICTURE_SUFFIXES))


class PictureFinder:
    """Looks beside the table, then in the working folder, then in the folders beside the table."""

    def __init__(self, file: TableFile) -> None:
        self._name, self._folder = file.name, file.folder
        self._searches = file.length is None

    def share_found(self, cells: Sequence[str]) -> float:
        """Of the first names, the share that have their file."""
        tried = cells[:_NAMES_TRIED] if self._folder else ()
        return sum(bool(self._files(name)) for name in tried) / max(len(tried), 1)

    def picture(self, cell: str) -> Picture | None:
        """None for an empty cell. A name with no file gives a path that will prove unreadable."""
        if isinstance(cell, PictureCell):
            return cell.picture
        if not (name := cell.strip()):
            return None
        if self._folder is None:
            raise PerdureError(f"Give a picture as its bytes, not as the text {name[:60]!r}.")
        files = self._files(name)
        # train.csv and test.csv may both name a 1.jpg, in train/ and in test/.
        stem = Path(self._name).name.partition(".")[0]
        files = [file for file in files if stem in file.parent.name] or files
        if len(files) > 1:
            raise PerdureError(
                f"{name!r} in {self._name} may be {files[0]} or {files[1]}. Write the whole path."
            )
        path = files[0] if files else self._folder / name.replace("\0", "")
        if not files and os.path.exists(path):  # noqa: PTH110 (Reading a pipe may never end.)
            raise PerdureError(f"{name!r} in {self._name} is not a picture's file.")
        return path

    def _files(self, name: str) -> list[Path]:
        name = name.replace("\\", "/")  # Written on Windows.
        for folder in (self._folder or Path(), Path()):
            if os.path.isfile(folder / name):  # noqa: PTH113 (Path's method raises on odd names.)
                return [folder / name]
        return self._nearby.get(name, []) if self._searches else []

    @cached_property
    def _nearby(self) -> dict[str, list[Path]]:
        """The pictures beside the table and one folder down, by name with and without ending."""
        found: dict[str, list[Path]] = {}
        top = self._folder or Path()
        for folder in (top, *subfolders(top)):
            for file in sorted(folder.glob("*")):
                if has_picture_suffix(file.name):
                    for name in (file.name, file.stem):
                        found.setdefault(name, []).append(file)
        return found

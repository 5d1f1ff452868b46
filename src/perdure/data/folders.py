"""Finding the pictures or texts in a folder with their classes, and those that a table names."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from perdure.data.labels import label_text
from perdure.data.pictures import PICTURE_SUFFIXES, has_picture_suffix
from perdure.data.rows import Notices
from perdure.errors import PerdureError

TEXT_SUFFIXES = frozenset({".txt", ".md"})
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}

_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_NAMES_TRIED = 20
_LABEL_STUDIO_PATH = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/?\?d=|(?=upload/))(.+)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def _is_hidden(entry: Path) -> bool:
    return entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES


def subfolders(folder: Path) -> list[Path]:
    return sorted(e for e in folder.iterdir() if e.is_dir() and not _is_hidden(e))


def all_files(
    folder: Path,
    notices: Notices,
    suffixes: Collection[str] = PICTURE_SUFFIXES,
    above: frozenset[Path] = frozenset(),
) -> Iterator[Path]:
    """Every such file under `folder`, in name order. Links are followed unless they lead up."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):
        notices.add("Skipped links that loop", folder)
        return
    for name in sorted(entry.name for entry in folder.iterdir()):
        entry = folder / name
        if _is_hidden(entry):
            notices.add("Skipped hidden and system files", entry)
        elif entry.is_dir():
            yield from all_files(entry, notices, suffixes, above | {real})
        elif not entry.is_file():
            notices.add("Skipped broken links and special files", entry)
        elif entry.suffix.lower() in suffixes:
            yield entry
        else:
            notices.add(f"Skipped files that are not {_kind(suffixes)}", entry)


def _kind(suffixes: Collection[str]) -> str:
    return "texts" if suffixes == TEXT_SUFFIXES else "pictures"


def labelled_files(
    folder: Path, notices: Notices, suffixes: Collection[str] = PICTURE_SUFFIXES
) -> Iterator[tuple[Path, str]]:
    """Each such file under `folder/<class>/`, at any depth, with its class."""
    classes = {entry.name for entry in subfolders(folder)}
    unseen = set(classes)
    for file in all_files(folder, notices, suffixes):
        top = file.relative_to(folder).parts[0]
        if top in classes:
            unseen.discard(top)
            yield file, label_text(top, f"The folder {folder / top}")
        else:
            notices.add(f"Skipped {_kind(suffixes)} that are in no class folder", file)
    for name in sorted(unseen):
        notices.add(f"Skipped folders with no {_kind(suffixes)}", folder / name)


def refuse_wrong_level(folder: Path, suffixes: Collection[str]) -> None:
    """Stop a data set's outer folder from being learnt as the classes `train` and `test`."""
    inside = subfolders(folder)
    splits = [entry for entry in inside if entry.name.lower() in SPLIT_NAMES]
    # One such name can be a real class (a train), unless it holds class folders itself.
    if len(splits) > 1 or (splits and subfolders(splits[0])):
        training = max(splits, key=lambda split: split.name.lower().startswith("train"))
        raise PerdureError(
            f"{folder} holds {' and '.join(f'{split.name}/' for split in splits)}: parts of a data "
            f"set, not classes. Give one of them, such as {training}."
        )
    is_wrapper = len(inside) == 1 and len(subfolders(inside[0])) > 1
    if is_wrapper and not any(entry.suffix.lower() in suffixes for entry in inside[0].iterdir()):
        raise PerdureError(
            f"{folder} holds only {inside[0].name}/, which holds only folders. If those are the "
            f"classes, give {inside[0]}. If it is one class, move its {_kind(suffixes)} up into it."
        )


class PictureFinder:
    """Looks beside a table, then in the working folder, then in the folders beside the table.

    Args:
        folder: the table's, or None if no file may be opened.
        searches: whether a bare name is looked for in other folders.
    """

    def __init__(self, table: str, folder: Path | None, searches: bool) -> None:
        self._table, self._folder, self._searches = table, folder, searches

    def share_found(self, cells: Sequence[str]) -> float:
        """Of the first names, the share that have their file."""
        tried = cells[:_NAMES_TRIED] if self._folder else ()
        return sum(bool(self._files(name)) for name in tried) / max(len(tried), 1)

    def picture(self, cell: str) -> Path | None:
        """None for an empty cell. A name with no file gives a path that will prove unreadable."""
        if not (name := cell.strip()):
            return None
        if self._folder is None:
            raise PerdureError(f"Give a picture as its bytes, not as the text {name[:60]!r}.")
        files = self._files(name)
        # train.csv and test.csv may both name a 1.jpg, in train/ and in test/.
        stem = Path(self._table).name.partition(".")[0]
        files = [file for file in files if stem in file.parent.name] or files
        if len(files) > 1:
            raise PerdureError(
                f"{name!r} in {self._table} may be {files[0]} or {files[1]}. Write the whole path."
            )
        path = files[0] if files else self._folder / name.replace("\0", "")
        if not files and os.path.exists(path):  # noqa: PTH110 (Reading a pipe may never end.)
            raise PerdureError(f"{name!r} in {self._table} is not a picture's file.")
        return path

    def _files(self, name: str) -> list[Path]:
        paths = bare = [name.replace("\\", "/")]  # Written on Windows.
        if served := _LABEL_STUDIO_PATH.fullmatch(name):
            # The file is in a copy of Label Studio's media folder, or is the one that was uploaded.
            inner = unquote(served[1])
            paths, last = [name, inner, f"media/{inner}"], inner.rpartition("/")[2]
            bare = [last, _UPLOAD_PREFIX.sub("", last)]
        for path in paths:
            for folder in (self._folder or Path(), Path()):
                if os.path.isfile(folder / path):  # noqa: PTH113 (Path's method raises on odd names.)
                    return [folder / path]
        return next(
            (self._nearby[one] for one in bare if self._searches and one in self._nearby), []
        )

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

"""Finding the pictures in a folder, and the class that each belongs to."""

from collections.abc import Iterator
from pathlib import Path

from perdure.data.labels import label_text
from perdure.data.notices import Notices
from perdure.data.pictures import PICTURE_SUFFIXES
from perdure.errors import PerdureError

_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


def _is_hidden(entry: Path) -> bool:
    return entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES


def _walk(folder: Path, above: frozenset[Path], notices: Notices) -> Iterator[Path]:
    """Every picture under `folder`, in name order. Links are followed unless they lead back up."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):
        notices.add("Skipped links that loop", folder)
        return
    for name in sorted(entry.name for entry in folder.iterdir()):
        entry = folder / name
        if _is_hidden(entry):
            notices.add("Skipped hidden and system files", entry)
        elif entry.is_dir():
            yield from _walk(entry, above | {real}, notices)
        elif not entry.is_file():
            notices.add("Skipped broken links and special files", entry)
        elif entry.suffix.lower() in PICTURE_SUFFIXES:
            yield entry
        else:
            notices.add("Skipped files that are not pictures", entry)


def subfolders(folder: Path) -> list[Path]:
    return sorted(e for e in folder.iterdir() if e.is_dir() and not _is_hidden(e))


def all_pictures(folder: Path, notices: Notices) -> Iterator[Path]:
    return _walk(folder, frozenset(), notices)


def labelled_pictures(folder: Path, notices: Notices) -> Iterator[tuple[Path, str]]:
    """Each picture under `folder/<class>/`, at any depth, with its class."""
    classes = {entry.name for entry in subfolders(folder)}
    unseen = set(classes)
    for picture in all_pictures(folder, notices):
        top = picture.relative_to(folder).parts[0]
        if top in classes:
            unseen.discard(top)
            yield picture, label_text(top, f"The folder {folder / top}")
        else:
            notices.add("Skipped pictures that are in no class folder", picture)
    for name in sorted(unseen):
        notices.add("Skipped folders with no pictures", folder / name)


def refuse_wrong_level(folder: Path) -> None:
    """Stop a data set's outer folder from being learnt as the classes `train` and `test`."""
    inside = subfolders(folder)
    splits = [entry for entry in inside if entry.name.lower() in _SPLIT_NAMES]
    # One such name can be a real class (a train), unless it holds class folders itself.
    if len(splits) > 1 or (splits and subfolders(splits[0])):
        raise PerdureError(
            f"{folder} holds {' and '.join(f'{split.name}/' for split in splits)}: parts of a data "
            f"set, not classes. Give one of them, such as {max(splits, key=_is_for_training)}."
        )
    if len(inside) == 1 and len(subfolders(inside[0])) > 1:
        loose = (entry.suffix.lower() in PICTURE_SUFFIXES for entry in inside[0].iterdir())
        if not any(loose):
            raise PerdureError(
                f"{folder} holds only {inside[0].name}/, which holds only folders. If those are "
                f"the classes, give {inside[0]}. If it is one class, move its pictures up into it."
            )


def _is_for_training(split: Path) -> bool:
    return split.name.lower().startswith("train")

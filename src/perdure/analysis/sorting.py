"""Copying pictures into a folder for each class."""

import filecmp
import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from perdure.analysis.answers import Answer, Answers
from perdure.analysis.batches import label_set
from perdure.data.rows import Chunk
from perdure.errors import PerdureError
from perdure.storage import PathLike

# What some system forbids in a name, would hide the folder, or takes for a device.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f<>:"/\\|?*]|^[. ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).', re.I
)
_NAME_BYTES = 200


def sorted_into(answers: Answers, data: object, folder: PathLike, unknown: str) -> Answers:
    """The same answers, which copy each picture into its class's folder as they are read."""
    target = Path(folder).expanduser()
    answers.require_free(unknown)
    if isinstance(data, str | os.PathLike):
        read = Path(data).expanduser().resolve()
        if target.resolve().is_relative_to(read):
            raise PerdureError(
                f"{folder} is inside {data}, so the copies would be sorted too. Choose a folder "
                "outside it."
            )

    def copy(chunk: Chunk, found: Sequence[Answer]) -> None:
        if (pictures := chunk.pictures) is None:
            raise PerdureError("Only pictures can be sorted into folders, and this data has none.")
        for picture, answer in zip(pictures, found, strict=True):
            if picture and answer.ranking and picture.is_file():
                for name in label_set(answer.label or unknown):
                    _copy(picture, target / folder_name(name))

    return replace(answers, _watch=copy)


def folder_name(label: str) -> str:
    """One folder's name, which cannot lead elsewhere. What is unsafe is spelt as in a URL."""
    name = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", label)
    if len(whole := name.encode()) <= _NAME_BYTES:
        return name
    return f"{whole[:_NAME_BYTES].decode(errors='ignore')}-{hashlib.sha256(whole).hexdigest()[:8]}"


def _copy(picture: Path, folder: Path) -> None:
    """Under its own name or a numbered one, unless it is there already."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        target = folder / (
            picture.name if number == 1 else f"{picture.stem}-{number}{picture.suffix}"
        )
        try:
            target.touch(exist_ok=False)
        except FileExistsError:
            if target.is_file() and filecmp.cmp(picture, target, shallow=False):
                return
        else:
            try:
                shutil.copy2(picture, target)
            except BaseException:
                target.unlink()
                raise
            return

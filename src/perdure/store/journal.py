"""The file beside a served model that holds its latest changes, so that it need not be rewritten.

Each line is a CRC-32, a space and JSON: first a `Heading`, and then each `Entry`.
"""

import errno
import os
import secrets
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from perdure.core.changes import JOURNALLED, apply
from perdure.core.state import Place, State
from perdure.errors import PerdureError, PerdureWarning
from perdure.storage import beside, duplicate, flush, replacing
from perdure.store.model_file import ModelFile, Notes

NOTES_KEPT = {"receipts": 10_000}


class Heading(msgspec.Struct, frozen=True):
    """Says which model file the entries follow.

    Attributes:
        follows: that file's checksum.
        id: by which a later model file says that it holds the entries. The first format had none.
        first: the number of the first entry.
        model_time, inode: the model file's time of change, and the journal's own inode, at the
            start. If only the first differs now, a backup was copied over the model.
    """

    follows: str
    id: str = ""
    first: Place = 0
    model_time: int = 0
    inode: int = 0

    @property
    def name(self) -> str:
        return self.id or self.follows


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one request did.

    Attributes:
        number: counts the entries, so that a missing or a doubled line shows.
        version: the model's, afterwards.
        notes: values to set, where None removes one.
    """

    number: Place
    version: Place
    changes: list[JOURNALLED] = []
    notes: dict[str, dict[str, Any]] = {}


class _Array(msgspec.Struct, array_like=True):
    dtype: Literal["<f4", "<f8", "<u8"]
    shape: tuple[Place, ...]
    content: bytes


def _encoded(array: np.ndarray) -> _Array:
    dtype: Any = {"uint64": "<u8", "float32": "<f4"}.get(array.dtype.name, "<f8")
    return _Array(dtype, array.shape, array.astype(dtype).tobytes())


def _decoded(_: type, stored: Any) -> np.ndarray:
    array = msgspec.convert(stored, _Array)
    return np.frombuffer(array.content, array.dtype).reshape(array.shape)


@dataclass(frozen=True)
class Journal:
    """As much of a journal as follows a model file.

    Attributes:
        lines: the JSON of each entry that the model file lacks.
        first: the number of the first of those.
        size: the bytes that count. Any beyond them are from a write that never finished.
        damage: what is wrong with the line after the last of `lines`.
    """

    model: Path
    heading: Heading
    lines: tuple[bytes, ...] = ()
    first: int = 0
    size: int = 0
    damage: str | None = None

    @property
    def end(self) -> tuple[str, int]:
        """What a model file that holds all of it has as `folded`."""
        return self.heading.name, self.first + len(self.lines)

    def replayed(self, at: int, state: State, notes: Notes) -> tuple[State, Notes]:
        """After the entry `lines[at]`."""
        try:
            if not self.heading.id:
                from perdure.store.migrate import replayed_first_journal

                state, changed = replayed_first_journal(self.lines[at], state, notes)
                return state, noted(notes, changed)
            entry = msgspec.json.decode(self.lines[at], type=Entry, dec_hook=_decoded)
            if entry.number != self.first + at:
                raise PerdureError("a line before it is missing, or it is there twice")
            for change in entry.changes:
                state = apply(state, change)
        except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise self.damaged(at, str(error).rstrip(".")) from error
        return state.as_version(entry.version), noted(notes, entry.notes)

    def damaged(self, at: int, why: str) -> "DamagedJournal":
        line = self.first - self.heading.first + at + 1 + bool(self.size)
        return DamagedJournal(
            f"Line {line} of {path_for(self.model)} is damaged: {why}. `perdure revert` keeps the "
            "changes before that line, and sets the journal aside."
        )

    def appended(self, version: int, changes: Sequence[Any], notes: Notes) -> "Journal":
        """Add an entry, and wait until it is on the disk. Hold the model's lock."""
        plain = {topic: dict(values) for topic, values in notes.items()}
        entry = Entry(self.end[1], version, list(changes), plain)
        line, path = msgspec.json.encode(entry, enc_hook=_encoded), path_for(self.model)
        if not self.size:
            return started(self.model, self.heading.follows, self.first, [line])
        try:
            with path.open("ab") as file:
                file.truncate(self.size)
                size = self.size + file.write(_checked(line))
            flush(path)
        except OSError:  # The caller is told of a failure, so no reader may count the line.
            os.truncate(path, self.size)
            raise
        return replace(self, lines=(*self.lines, line), size=size)


class DamagedJournal(PerdureError):
    pass


def started(model: Path, checksum: str, first: int = 0, lines: Sequence[bytes] = ()) -> Journal:
    """A new journal, in place of one that the model file holds. Without lines it has no file."""
    path, heading = path_for(model), Heading(checksum, secrets.token_hex(8), first)
    if not lines:
        path.unlink(missing_ok=True)
        return Journal(model, heading, first=first)
    os.utime(model)  # No earlier copy has this time, even one that kept the file's.
    with replacing(path, like=model) as scratch:
        marks = {"model_time": model.stat().st_mtime_ns, "inode": scratch.stat().st_ino}
        heading = msgspec.structs.replace(heading, **marks)
        size = scratch.write_bytes(b"".join(map(_checked, [msgspec.json.encode(heading), *lines])))
    return Journal(model, heading, tuple(lines), first, size)


def path_for(model: Path) -> Path:
    return beside(model, "journal")


def read(model: Path) -> bytes:
    """Call this before reading the model file, so that a fold in between loses nothing."""
    try:
        return path_for(model).read_bytes()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        return b""


def following(model: Path, file: ModelFile, content: bytes) -> Journal | None:
    """What `content` adds to the model file, or None if it is the journal of another."""
    *whole, _unfinished = content.split(b"\n")
    sound = list(takewhile(_is_sound, whole))
    lines = [line.partition(b" ")[2] for line in sound]
    damage = "its checksum does not match" if len(sound) < len(whole) else None
    if not lines:
        return empty(model, file.checksum, damage)
    try:
        heading = msgspec.json.decode(lines[0], type=Heading)
    except msgspec.DecodeError:
        return empty(model, file.checksum, "the line before it is missing")
    folded, first = file.header.folded
    if heading.follows == file.checksum and not _was_copied_over(model, heading):
        first = heading.first
    elif folded != heading.name:
        return None
    entries = tuple(lines[1 + first - heading.first :])
    if not (entries or damage):
        return empty(model, file.checksum)
    return Journal(model, heading, entries, first, sum(len(line) + 1 for line in sound), damage)


def empty(model: Path, checksum: str, damage: str | None = None) -> Journal:
    """A journal with no entry. It gets its file and its own id with the first one."""
    return Journal(model, Heading(checksum, "none"), damage=damage)


def _was_copied_over(model: Path, heading: Heading) -> bool:
    try:
        now, journal = model.stat(), path_for(model).stat()
    except FileNotFoundError:  # It has been folded in since it was read.
        return False
    is_as_started = now.st_mtime_ns == heading.model_time or journal.st_ino != heading.inode
    return not is_as_started and now.st_ctime_ns >= journal.st_mtime_ns


def set_aside(model: Path, why: str, keep: bool = False) -> None:
    """Move a journal that cannot be folded in to a name of its own, or with `keep` copy it."""
    if not read(model):
        return
    names = (beside(model, f"journal.{number}") for number in count(1))
    duplicate(path_for(model), aside := next(name for name in names if not name.exists()))
    if not keep:
        path_for(model).unlink()
    warnings.warn(f"The model's journal {why}. It is set aside as {aside}.", PerdureWarning, 2)


def noted(notes: Notes, changed: Notes) -> Notes:
    after = dict(notes)
    for topic, values in changed.items():
        kept = {**notes.get(topic, {}), **values}
        items = [(key, value) for key, value in kept.items() if value is not None]
        after[topic] = dict(items[-NOTES_KEPT.get(topic, len(items)) :])
    return after


def _is_sound(line: bytes) -> bool:
    return _checked(line.partition(b" ")[2]) == line + b"\n"


def _checked(line: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(line), line)

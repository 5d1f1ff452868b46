"""The file beside a model that holds its latest changes, as docs/how-to/serve.md lays out.

Each line is a CRC-32, a space and JSON. The first names the model file that the others follow, by
its checksum. So once a new model file is in place, an old journal is void without being touched.
"""

import errno
import os
import stat
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from perdure.errors import PerdureError
from perdure.storage import flush


def path_for(model: Path) -> Path:
    target = model.resolve()
    return target.with_name(f"{target.name}.journal")


@dataclass(frozen=True)
class Journal:
    """How far the journal of a model file has come.

    Attributes:
        model: the model file.
        base: that file's checksum.
        size: the bytes that count. Any beyond them are from a write that never finished.
    """

    model: Path
    base: str
    size: int = 0

    def appended(self, entry: bytes) -> "Journal":
        """Add one line of JSON, and wait until it is on the disk. Hold the model's lock."""
        path = path_for(self.model)
        lines = _line(entry) if self.size else _line(_heading(self.base)) + _line(entry)
        if not self.size:  # A reader may still have a void journal open.
            path.unlink(missing_ok=True)
        mode = stat.S_IMODE(self.model.stat().st_mode)  # The model may be private.
        path.touch(mode)
        try:
            with path.open("ab") as file:
                file.truncate(self.size)
                file.write(lines)
            flush(path)
        except OSError:  # The caller is told of a failure, so no reader may count the line.
            os.truncate(path, self.size)
            raise
        if not self.size:
            with suppress(OSError):  # Windows and some network drives cannot flush a folder.
                flush(path.parent, os.O_RDONLY)
        return Journal(self.model, self.base, self.size + len(lines))


def read(model: Path) -> bytes:
    """Call this before reading the model file, so that a fold in between loses nothing."""
    try:
        return path_for(model).read_bytes()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        return b""


def parsed(model: Path, base: str, content: bytes) -> tuple[Journal, list[bytes]]:
    """The entries of `content` that follow the model file whose checksum is `base`."""
    *lines, _unfinished = content.split(b"\n")
    entries = [line.partition(b" ")[2] for line in lines]
    for number, (line, entry) in enumerate(zip(lines, entries, strict=True), 1):
        if _line(entry) != line + b"\n":
            raise damaged(model, number, "its checksum does not match")
    if entries[:1] != [_heading(base)]:
        return Journal(model, base), []
    return Journal(model, base, sum(len(line) + 1 for line in lines)), entries[1:]


def damaged(model: Path, line: int, why: str) -> PerdureError:
    return PerdureError(
        f"Line {line} of {path_for(model)} is damaged: {why}. Remove that line and those after it "
        "to open the model without their changes."
    )


def _heading(base: str) -> bytes:
    return b'{"follows":"%s"}' % base.encode()


def _line(entry: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(entry), entry)

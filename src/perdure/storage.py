"""Files that are replaced in one step, locked against other writers, and kept a version back."""

import filecmp
import glob
import os
import secrets
import shutil
import stat
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from perdure.errors import PerdureError, PerdureWarning

PathLike = str | os.PathLike[str]
_PATIENCE_SECONDS = 2
_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 2)
_BEING_WRITTEN: set[Path] = set()


class Busy(PerdureError):
    """Another writer has held a file for longer than the caller would wait."""


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _scratch_beside(target: Path) -> Path:
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")


def beside(path: Path, ending: str) -> Path:
    """A file that belongs to `path`, or to the file that `path` links to."""
    target = _real(path)
    return target.with_name(f"{target.name}.{ending}")


def previous_version(path: Path) -> Path:
    """Where `replacing(path, keep_previous=True)` leaves the content that it replaces."""
    return beside(path, "previous")


def copy_access(source: Path, target: Path) -> None:
    """Give `target` the mode of the file `source`, and its group and owner as far as allowed."""
    status = source.stat()
    for owner in (-1, status.st_uid):
        with suppress(AttributeError, OSError):  # Windows has no owners, and only root gives away.
            os.chown(target, owner, status.st_gid)
    mode = stat.S_IMODE(status.st_mode)
    target.chmod(mode | (mode & 0o444) >> 2 if target.is_dir() else mode)


@contextmanager
def replacing(path: Path, keep_previous: bool = False, like: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` in one step when the block ends without error.

    A link at `path` stays a link. The new file has the owner, group and mode of `like`, which is
    the old file by default.
    """
    target = _real(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch, like = _scratch_beside(target), like or target
    _BEING_WRITTEN.add(scratch)
    try:
        if like.exists():  # The file may be private, so its new content starts out private too.
            scratch.touch(0o600)
        yield scratch
        flush(scratch)
        if like.exists():
            copy_access(like, scratch)
        if keep_previous and target.exists():
            duplicate(target, _outgoing(target))  # It is the previous version once replaced.
        _replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)
        _BEING_WRITTEN.discard(scratch)
        if keep_previous:
            _settle_previous(target)
    # The rename is durable once its folder is flushed. Windows and some network drives cannot do
    # that, and the file has been replaced all the same.
    with suppress(OSError):
        flush(target.parent, os.O_RDONLY)


def _replace(source: Path, target: Path) -> None:
    for pause in _RETRY_SECONDS:  # Windows refuses while a reader or a scanner has the file open.
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def flush(path: Path, access: int = os.O_RDWR) -> None:
    """Wait until a file, or with `os.O_RDONLY` a folder, is on the disk."""
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _outgoing(target: Path) -> Path:
    return target.with_name(f".{target.name}.outgoing")


def duplicate(source: Path, target: Path) -> None:
    """Give a file a second name, or else copy it."""
    try:
        target.hardlink_to(source)
    except OSError:  # FAT and some network drives have no hard links.
        with replacing(target, like=source) as copy:
            shutil.copy2(source, copy)


def _settle_previous(target: Path) -> None:
    """Finish a replacement, or one that a kill cut short at either side of its rename."""
    outgoing = _outgoing(target)
    if not outgoing.exists():
        return
    filecmp.clear_cache()
    if target.exists() and (outgoing.samefile(target) or filecmp.cmp(outgoing, target, False)):
        outgoing.unlink()
    else:
        with suppress(OSError):  # The change itself is done, and the next writer tries again.
            _replace(outgoing, previous_version(target))


def require_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse to write over a file that holds something else than `kind`, such as "a PNG plot"."""
    if path.is_file() and path.stat().st_size and not is_of_kind(path):
        raise PerdureError(
            f"{path} exists and is not {kind}, so it was left alone. Move it, or write elsewhere."
        )


def write_atomically(path: Path, content: bytes, keep_previous: bool = False) -> None:
    """Leave `path` with its whole old content or the whole of `content`, whatever happens."""
    with replacing(path, keep_previous) as scratch:
        scratch.write_bytes(content)


@contextmanager
def locked(path: Path, most_seconds: float | None = None) -> Iterator[None]:
    """Wait until no other process or thread holds `path`. A killed holder releases it."""
    target = _real(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # One object for each file, so that a holder can take its own lock again.
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), is_singleton=True)
    try:
        lock.acquire(timeout=most_seconds or _PATIENCE_SECONDS)
    except filelock.Timeout:
        if most_seconds:
            raise Busy(f"Another change has held {path} for over {most_seconds:g} s.") from None
        warnings.warn(f"Waiting for another change to {path} to end.", PerdureWarning, stacklevel=3)
        lock.acquire()
    try:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Whoever may write the file must be able to lock it.
                if target.is_file() and target.stat().st_mode & stat.S_IWUSR:
                    copy_access(target, Path(lock.lock_file))
            for part in target.parent.glob(f".{glob.escape(target.name)}.*{'[0-9a-f]' * 8}.part"):
                owner = part.name[1:-14].removesuffix(".previous").removesuffix(".journal")
                if owner == target.name and part not in _BEING_WRITTEN:
                    part.unlink(missing_ok=True)
            _settle_previous(target)
        yield
    finally:
        lock.release()

"""Files that are replaced in one step, locked against other writers, and kept a version back."""

import filecmp
import glob
import os
import secrets
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from perdure.errors import PerdureError, PerdureWarning

_PATIENCE_SECONDS = 2
_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 2)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _scratch_beside(target: Path) -> Path:
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")


def previous_version(path: Path) -> Path:
    """Where `replacing(path, keep_previous=True)` leaves the content that it replaces."""
    target = _real(path)
    return target.with_name(f"{target.name}.previous")


@contextmanager
def replacing(path: Path, keep_previous: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` in one step when the block ends without error.

    A link at `path` stays a link, and an existing file's mode survives.
    """
    target = _real(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_beside(target)
    try:
        if target.exists():  # The file may be private, so its new content starts out private too.
            scratch.touch(0o600)
        yield scratch
        flush(scratch)
        if target.exists():
            shutil.copymode(target, scratch)
        if keep_previous and target.exists():
            _set_aside(target)
        _replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)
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


def _set_aside(target: Path) -> None:
    """Keep the present content, which is the previous version only once it has been replaced."""
    try:
        _outgoing(target).hardlink_to(target)
    except OSError:  # FAT and some network drives have no hard links.
        with replacing(_outgoing(target)) as copy:
            shutil.copy(target, copy)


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
def locked(path: Path) -> Iterator[None]:
    """Wait until no other process or thread holds `path`. A killed holder releases it."""
    target = _real(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # One object for each file, so that a holder can take its own lock again.
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), is_singleton=True)
    try:
        lock.acquire(timeout=_PATIENCE_SECONDS)
    except filelock.Timeout:
        warnings.warn(f"Waiting for another change to {path} to end.", PerdureWarning, stacklevel=3)
        lock.acquire()
    try:
        for abandoned in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.part"):
            abandoned.unlink()
        _settle_previous(target)
        yield
    finally:
        lock.release()

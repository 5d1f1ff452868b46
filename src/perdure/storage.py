"""Files that are replaced in one step, locked against other writers, and kept a version back."""

import glob
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from perdure.errors import PerdureWarning

_PATIENCE_SECONDS = 2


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
        _flush(scratch)
        if target.exists():
            shutil.copymode(target, scratch)
        if keep_previous:
            _keep_as_previous(target)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
    if os.name == "posix":  # The rename itself is durable only once its folder is flushed.
        _flush(target.parent, os.O_RDONLY)


def _flush(path: Path, access: int = os.O_RDWR) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _keep_as_previous(target: Path) -> None:
    if not target.exists():  # What is there belongs to an earlier file of this name.
        previous_version(target).unlink(missing_ok=True)
        return
    spare = _scratch_beside(target)
    try:
        try:
            spare.hardlink_to(target)
        except OSError:  # FAT and some network drives have no hard links.
            shutil.copy(target, spare)
            _flush(spare)
        spare.replace(previous_version(target))
    finally:
        spare.unlink(missing_ok=True)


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
        yield
    finally:
        lock.release()

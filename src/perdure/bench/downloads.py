"""Checked downloads, and unpacking them."""

import logging
import shutil
import tarfile
import zlib
from pathlib import Path

import pooch
from filelock import FileLock

from perdure.errors import PerdureError
from perdure.progress import Progress, silent

TIMEOUT_SECONDS = 30.0
"""How long a server may stay silent."""


class _Bar:
    """What pooch expects of a progress bar."""

    def __init__(self, activity: str, progress: Progress) -> None:
        self._activity, self._progress = activity, progress
        self._done = self.total = 0

    def update(self, size: int) -> None:
        self._done += size
        if self.total:
            self._progress(self._activity, min(self._done, self.total), self.total)

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass


def download(url: str, checksum: str, folder: Path, progress: Progress = silent) -> Path:
    """The file at `url`, fetched into `folder` unless a copy with that checksum is there."""
    name = url.rsplit("/", 1)[1]
    bar = _Bar(f"Downloading {name}", progress)
    downloader = pooch.HTTPDownloader(bar, chunk_size=1 << 18, timeout=TIMEOUT_SECONDS)
    pooch.get_logger().setLevel(logging.WARNING)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / f".{name}.lock"):
            return Path(pooch.retrieve(url, checksum, name, folder, downloader=downloader))
    except (OSError, ValueError) as error:
        cause = str(error) if isinstance(error, OSError) else "what arrived has the wrong checksum"
        raise PerdureError(
            f"Could not download {url}: {cause}. Try again, or get the file another way and "
            f"save it as {folder / name} (its checksum is {checksum})."
        ) from error


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack a tar archive as `folder`, whole or not at all, unless that has been done."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():
            return folder
        scratch = folder.with_name(f".{folder.name}.part")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            _copy_files(archive, scratch.resolve())
            return scratch.rename(folder)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise PerdureError(f"{archive} is damaged: {error}.") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _copy_files(archive: Path, folder: Path) -> None:
    # Only plain files are made, so no link can lead a later member out of the folder.
    with tarfile.open(archive) as members:
        for member in members:
            if member.isdir():
                continue
            target = (folder / member.name).resolve()
            content = members.extractfile(member) if member.isfile() else None
            if content is None or not target.is_relative_to(folder):
                raise PerdureError(
                    f"Refused to unpack {archive}: {member.name!r} is a link or a device, or lies "
                    "outside the archive's own folder."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as copy:
                shutil.copyfileobj(content, copy)

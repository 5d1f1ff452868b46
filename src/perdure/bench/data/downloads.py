"""The data sets that have a name: their addresses, checked downloads, and unpacking."""

import logging
import shutil
import tarfile
import zlib
from pathlib import Path

from filelock import FileLock

from perdure.data.cache import cache_folder
from perdure.errors import PerdureError, import_extra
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
    pooch = import_extra("pooch", "research")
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


def _idx_files(address: str, *md5s: str) -> dict[str, str]:
    names = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
    return {
        f"{address}/{name}-ubyte.gz": f"md5:{md5}" for name, md5 in zip(names, md5s, strict=True)
    }


DOWNLOADS: dict[str, dict[str, str]] = {
    "mnist": _idx_files(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": _idx_files(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    "kmnist": _idx_files(
        "http://codh.rois.ac.jp/kmnist/dataset/kmnist",
        "bdb82020997e1d708af4cf47b453dcf7",
        "e144d726b3acfaa3e44228e80efcd344",
        "5c965bf0a639b31b8f53240b1b52f4d7",
        "7320c461ea6c1c855c0b718fb2a4b134",
    ),
    "cifar10": {
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz": (
            "md5:c32a1d4ab5d03f1284b67883e8d87530"
        )
    },
    "cifar100": {
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz": (
            "md5:03b5dce01913d631647c71ecec9e9cb8"
        )
    },
    "cub200": {
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz": (
            "sha256:0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081"
        )
    },
}
"""For each name, the addresses of its files and their checksums."""


def fetch(name: str, progress: Progress = silent) -> Path:
    """The folder that holds a named data set in its official layout."""
    folder = cache_folder() / "data" / name
    unpacked = folder / "unpacked"
    if unpacked.is_dir():
        return unpacked
    files = [download(url, checksum, folder, progress) for url, checksum in DOWNLOADS[name].items()]
    return unpack(files[0], unpacked) if len(files) == 1 else folder

"""The data sets that can be downloaded by name."""

from pathlib import Path

from perdure.bench.downloads import download, unpack
from perdure.data.cache import cache_folder
from perdure.progress import Progress, silent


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

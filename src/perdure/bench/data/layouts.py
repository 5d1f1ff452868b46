"""The ways in which a data set with a training and a test part lies on disk."""

import gzip
import math
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.arrays import check_finite, check_labels, check_numeric, find_array
from perdure.data.folders import labelled_files, subfolders
from perdure.data.labels import label_text
from perdure.data.rows import Notices
from perdure.errors import PerdureError


@dataclass(frozen=True)
class Split:
    """The training or the test examples, as they are stored.

    Attributes:
        examples: picture files, features [rows, width], or pixels [rows, height, width(, 3)].
        labels: numbers or text [rows].
    """

    examples: list[Path] | np.ndarray
    labels: np.ndarray


def read_npz(path: Path) -> tuple[Split, Split]:
    return _npz_split(path, "train"), _npz_split(path, "test")


def _npz_split(path: Path, split: str) -> Split:
    x, y = find_array(path, f"x_{split}"), find_array(path, f"y_{split}")
    check_numeric(x)
    check_labels(y, x)
    if not 2 <= len(x.shape) <= 4:
        raise PerdureError(
            f"{x.name!r} in {path} has the shape {x.shape}. Give features as [rows, features], or "
            "pictures as [rows, height, width] or [rows, height, width, channels]."
        )
    examples, labels = x.read(), y.read().reshape(-1)
    check_finite(examples.reshape(len(x), -1), f"In {path}, {x.name}")
    distinct, first_rows, inverse = np.unique(labels, return_index=True, return_inverse=True)
    names = [
        label_text(label, f"In {path}, {y.name}[{row}]")
        for label, row in zip(distinct, first_rows, strict=True)
    ]
    return Split(examples, labels if labels.dtype.kind in "biuf" else np.array(names)[inverse])


def read_folder(folder: Path) -> tuple[Split, Split]:
    """Read whichever layout is in `folder`, or in the subfolder that its archive unpacks to."""
    inner = ("raw", "cifar-10-batches-bin", "cifar-100-binary", "CUB_200_2011")
    for root in (folder, *(folder / name for name in inner)):
        if any(root.glob("*idx[13][-.]ubyte*")):
            return _idx_split(root, "train"), _idx_split(root, "t10k")
        if (root / "train.bin").is_file():
            return _cifar_split([root / "train.bin"], 2), _cifar_split([root / "test.bin"], 2)
        if (root / "test_batch.bin").is_file():
            batches = [root / f"data_batch_{n}.bin" for n in range(1, 6)]
            return _cifar_split(batches, 1), _cifar_split([root / "test_batch.bin"], 1)
        if (root / "train_test_split.txt").is_file():
            return _read_cub(root)
    splits = {entry.name.lower(): entry for entry in subfolders(folder)}
    if {"train", "test"} <= splits.keys():
        return _folder_split(splits["train"]), _folder_split(splits["test"])
    if {"cifar-100-python", "cifar-10-batches-py"} & {folder.name, *splits}:
        raise PerdureError(
            f"{folder} holds CIFAR's Python version, which only pickle can read. "
            "Use its binary version, or --data cifar10 or cifar100 to download that."
        )
    raise PerdureError(
        f"{folder} holds no data set. It should hold train/ and test/ with a folder for each "
        "class, the four IDX files of MNIST, CIFAR's binary version, or CUB_200_2011."
    )


def _idx_split(folder: Path, split: str) -> Split:
    pixels, labels = (
        _read_idx(folder, f"{split}-images", 3),
        _read_idx(folder, f"{split}-labels", 1),
    )
    if len(pixels) != len(labels):
        raise PerdureError(
            f"The {split} files in {folder} hold {len(pixels):,} pictures "
            f"but {len(labels):,} labels."
        )
    return Split(pixels, labels)


def _read_idx(folder: Path, name: str, axes: int) -> np.ndarray:
    found = (folder.glob(f"{name}[-.]idx{axes}-ubyte{suffix}") for suffix in ("", ".gz"))
    path = next((path for paths in found for path in paths if path.is_file()), None)
    if path is None:
        raise PerdureError(f"{folder} lacks {name}-idx{axes}-ubyte, with or without .gz.")
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        magic, *shape = struct.unpack_from(f">{1 + axes}I", content)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise PerdureError(f"{path} is damaged: {error}.") from error
    values = np.frombuffer(content, np.uint8, offset=4 * (1 + axes))
    if magic != 0x800 + axes or values.size != math.prod(shape) or not values.size:
        raise PerdureError(f"{path} is cut short, or is not an IDX file of bytes.")
    return values.reshape(shape).copy()  # PyTorch shares only arrays that are writable.


def _cifar_split(paths: list[Path], labels: int) -> Split:
    record = labels + 3 * 32 * 32  # The labels, with the finest last, then a plane for each colour.
    for path in paths:
        if not path.is_file() or not path.stat().st_size or path.stat().st_size % record:
            raise PerdureError(f"{path} is missing, cut short, or not CIFAR's binary version.")
    records = np.concatenate([np.fromfile(path, np.uint8) for path in paths]).reshape(-1, record)
    pictures = records[:, labels:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Split(pictures, records[:, labels - 1])


def _read_cub(folder: Path) -> tuple[Split, Split]:
    def by_image_id(name: str) -> dict[str, str]:
        lines = (folder / name).read_text(encoding="utf-8").splitlines()
        return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())

    try:
        files, classes = by_image_id("images.txt"), by_image_id("image_class_labels.txt")
        for_training = by_image_id("train_test_split.txt")
        train, test = ([i for i in files if for_training[i] == flag] for flag in "10")
        train_split, test_split = (
            Split(
                [folder / "images" / files[i] for i in ids],
                np.array([classes[i] for i in ids], int),
            )
            for ids in (train, test)
        )
    except (FileNotFoundError, KeyError, ValueError) as error:
        raise PerdureError(
            f"The lists of CUB_200_2011 in {folder} are damaged: {error}."
        ) from error
    return train_split, test_split


def _folder_split(folder: Path) -> Split:
    notices = Notices()
    found = list(labelled_files(folder, notices))
    if not found:
        raise PerdureError(f"{folder} has no pictures in class folders. {notices}".strip())
    notices.warn()
    return Split([path for path, _ in found], np.array([label for _, label in found]))


def every_fifth(whole: Split) -> tuple[Split, Split]:
    """Every fifth example of each class is for testing, so no generator decides the split."""
    examples, labels = np.asarray(whole.examples), whole.labels
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        held[np.flatnonzero(labels == label)[4::5]] = True
    return Split(examples[~held], labels[~held]), Split(examples[held], labels[held])


def read_items(items: Any) -> Split:
    """A PyTorch data set, whose items start with an example and its label."""
    each = items if isinstance(items, Iterable) else map(items.__getitem__, range(len(items)))
    examples: list[np.ndarray] = []
    labels = []
    for number, item in enumerate(each):
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise PerdureError(
                f"Item {number} of {type(items).__name__} is a {type(item).__name__}, but it "
                "should be a pair of an example and its label."
            )
        x, y = (np.asarray(one.detach().cpu() if hasattr(one, "cpu") else one) for one in item[:2])
        if y.size != 1 or (examples and x.shape != examples[0].shape):
            raise PerdureError(
                f"Item {number} of {type(items).__name__} has an example of the shape {x.shape} "
                f"and {y.size} labels. Every item needs one label, and the shape of the first."
            )
        examples.append(x)
        labels.append(y.item())
    if not examples:
        raise PerdureError(f"{type(items).__name__} has no items.")
    return Split(np.stack(examples), np.array(labels))

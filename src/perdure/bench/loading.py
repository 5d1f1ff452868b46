"""From a name or a path to a data set."""

import difflib
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from perdure.bench.data import downloads
from perdure.bench.data.dataset import PARTS, Dataset, as_pixels
from perdure.bench.data.layouts import Split, every_fifth, read_folder, read_items, read_npz
from perdure.bench.data.on_disk import decoded_once
from perdure.data.limits import MAX_FEATURES, check_classes, check_features, check_image_size
from perdure.data.pictures import UnreadablePicture, open_picture, read_pixels
from perdure.data.rows import Notices
from perdure.devices import resolve_device
from perdure.encoders.base import ImageEncoder
from perdure.encoders.loading import load_image_encoder
from perdure.encoders.pictures import encode_pictures
from perdure.errors import PerdureError
from perdure.progress import Progress, silent

if TYPE_CHECKING:
    from perdure.backbones.library import Published

NAMES = ("digits", *downloads.DOWNLOADS)


def load_dataset(
    data: Any,
    encoder: str | None = None,
    image_size: int | None = None,
    device: str = "cpu",
    progress: Progress = silent,
    *,
    publisher: "Published | None" = None,
) -> Dataset:
    """Load a data set as pixels, or as the features that a frozen encoder gives.

    Args:
        data: one of `NAMES`, a folder, or an `.npz` with x_train, y_train, x_test and y_test.
            A name wins over a folder of that name, which `./mnist` or a `Path` reaches.
            It may also be a pair of PyTorch data sets for training and testing, or a single one,
            of which every fifth example of each class is held out.
        encoder: an image model such as `timm/resnet18.a1_in1k`, or None for pixels.
        image_size: the side of the square that pictures are resized to.
        device: where the encoder runs.
        progress: told about downloading, reading and encoding.
        publisher: that of a pretrained backbone, from `perdure.backbones.published`. Picture files
            are then cropped as it does, and stay on disk. Arrays keep their size.
    """
    check_image_size(image_size)
    device = resolve_device(device)
    name, parts = _read(data, progress)
    if not isinstance(data, str | Path) and not (encoder or image_size):
        return _assemble(name, *parts)  # Its own transforms have prepared it.
    if publisher and not encoder:
        _require_pictures(parts[0], name)
        if isinstance(parts[0].examples, list):
            return _streamed(name, parts, publisher, progress)
        image_size = None  # The backbone enlarges each batch.
    if encoder is not None or image_size is not None:
        _require_pictures(parts[0], name)
    if encoder is None:
        train, test = (_as_pixels(part, image_size, name, progress) for part in parts)
    else:
        loaded = load_image_encoder(encoder, image_size, device, crop=True)
        train, test = (
            _encoded(part, loaded, f"{name} ({split})", progress)
            for part, split in zip(parts, PARTS, strict=True)
        )
    return _assemble(name, train, test)


def _read(data: Any, progress: Progress) -> tuple[str, tuple[Split, Split]]:
    if not isinstance(data, str | Path):
        if not is_torch_data(data):
            raise PerdureError(f"A {type(data).__name__} is no data set. See perdure.Dataset.")
        if isinstance(data, tuple | list):
            return type(data[0]).__name__, (read_items(data[0]), read_items(data[1]))
        return type(data).__name__, every_fifth(read_items(data))
    if data == "digits":
        return "digits", _digits()
    if isinstance(data, str) and data in downloads.DOWNLOADS:
        return data, read_folder(downloads.fetch(data, progress))
    path = Path(data).expanduser()
    if path.is_dir():
        return path.resolve().name, read_folder(path)
    if path.is_file() and path.suffix.lower() == ".npz":
        return path.stem, read_npz(path)
    if path.is_file() and path.suffix.lower() in (".gz", ".tgz", ".tar", ".zip"):
        raise PerdureError(f"{path} is an archive. Unpack it, and give the folder.")
    beside = [str(entry) for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(str(path), [*NAMES, *beside], n=1)
    problem = "is not a data set" if path.exists() else "is neither a known name nor a path"
    hint = f" Did you mean {nearest[0]!r}?" if nearest and not path.exists() else ""
    raise PerdureError(
        f"{str(data)!r} {problem}.{hint} Choose from: {', '.join(NAMES)}, a folder of IDX files, "
        "a folder with train/ and test/, or an .npz with x_train, y_train, x_test and y_test."
    )


def _digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return every_fifth(Split(digits.images / 16, digits.target))


def is_torch_data(data: object) -> bool:
    """Whether it is a PyTorch data set, or a pair of them."""
    from torch.utils.data import Dataset as TorchDataset

    parts = data if isinstance(data, tuple | list) and len(data) == 2 else [data]
    return all(isinstance(one, TorchDataset) for one in parts)


def _require_pictures(part: Split, name: str) -> None:
    if isinstance(part.examples, np.ndarray) and part.examples.ndim == 2:
        raise PerdureError(
            f"{name} holds features, not pictures. Leave out --encoder and --image-size."
        )


def _channels_last(pixels: np.ndarray, name: str) -> np.ndarray:
    """uint8, or floats in [0, 1], as [rows, height, width] or [rows, height, width, channels]."""
    pixels = as_pixels(pixels)
    low, high = pixels.min(), pixels.max()
    if pixels.dtype == np.uint8 or 0 <= low <= high <= 1:
        return pixels
    raise PerdureError(
        f"The pixels of {name} run from {low:g} to {high:g}. Give whole numbers from 0 to 255, or "
        "fractions from 0 to 1. To use the values as they are, flatten them to [rows, features]."
    )


def _pictures(part: Split, name: str) -> list[Path] | np.ndarray:
    if isinstance(part.examples, list):
        return part.examples
    pixels = _channels_last(part.examples, name)
    if pixels.ndim == 4 and pixels.shape[3] > 4:
        raise PerdureError(f"The pictures of {name} have {pixels.shape[3]} channels, not 1 to 4.")
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)


def _as_pixels(part: Split, size: int | None, name: str, progress: Progress) -> Split:
    if isinstance(part.examples, np.ndarray):
        if part.examples.ndim == 2:
            return part
        pixels = _channels_last(part.examples, name)
        if size is None or pixels.shape[1:3] == (size, size):
            return Split(pixels, part.labels)
    notices = Notices()
    decoded: dict[int, np.ndarray] = {}
    pictures = _pictures(part, name)
    is_grey = isinstance(pictures, np.ndarray) and pictures.ndim == 3
    shape = None
    for row, picture in enumerate(pictures):
        progress(f"Reading {name}", row + 1, len(pictures))
        try:
            pixels = read_pixels(picture, size)
        except UnreadablePicture as error:
            error.note_in(notices)
            continue
        decoded[row] = pixels[..., 0] if is_grey else pixels
        shape = shape or pixels.shape
        if pixels.shape != shape or pixels.size > MAX_FEATURES * (3 if is_grey else 1):
            raise PerdureError(
                f"The pictures of {name} differ in size, or are too large to use as pixels: one is "
                f"{pixels.shape[1]} × {pixels.shape[0]}. Give --encoder, or a small --image-size."
            )
    if not decoded:
        raise PerdureError(f"{name} has no readable picture. {notices}")
    notices.warn()
    return Split(np.stack(list(decoded.values())), part.labels[list(decoded)])


def _streamed(
    name: str, parts: tuple[Split, Split], publisher: "Published", progress: Progress
) -> Dataset:
    arrays: list[Any] = []
    for part, split in zip(parts, PARTS, strict=True):
        rows, readable = decoded_once(
            list(part.examples),
            lambda file: publisher.crop(open_picture(file)),
            [publisher.weights, publisher.side],
            partial(progress, f"Reading {name} ({split})"),
        )
        arrays += [rows, _wide(part.labels[readable])]
    x_train, y_train, x_test, y_test = arrays
    return Dataset(name, x_train, y_train, x_test, y_test, (publisher.side, publisher.side, 3))


def _encoded(part: Split, encoder: ImageEncoder, name: str, progress: Progress) -> Split:
    notices = Notices()
    features = np.empty((len(part.labels), encoder.width), np.float32)
    usable = np.zeros(len(features), bool)
    for row, encoded in enumerate(encode_pictures(encoder, _pictures(part, name), notices)):
        progress(f"Encoding {name}", row + 1, len(features))
        if encoded is not None:
            features[row], usable[row] = encoded, True
    if not usable.any():
        raise PerdureError(f"{name} has no readable picture. {notices}")
    notices.warn()
    return Split(features[usable], part.labels[usable])


def _assemble(name: str, train: Split, test: Split) -> Dataset:
    x_train, x_test = (_as_stored(np.asarray(part.examples)) for part in (train, test))
    check_features(x_train[0].size, name)
    dataset = Dataset(name, x_train, _wide(train.labels), x_test, _wide(test.labels))
    check_classes(dataset.n_classes, name)
    return dataset


def _as_stored(examples: np.ndarray) -> np.ndarray:
    is_bytes = examples.ndim > 2 and examples.dtype == np.uint8
    return examples if is_bytes else examples.astype(np.float32, copy=False)


def _wide(labels: np.ndarray) -> np.ndarray:
    """One type for whole numbers, so that a file's choice of it does not change the fingerprint."""
    return labels.astype(np.int64) if labels.dtype.kind == "i" else labels

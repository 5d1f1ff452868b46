"""A labelled data set."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from perdure.bench.data.on_disk import RowsOnDisk
from perdure.data.labels import label_text
from perdure.errors import PerdureError, listed
from perdure.streams import stream

PARTS = ("train", "test")
_ROWS_AT_ONCE = 1000
_VALUES_AT_ONCE = 1 << 23


class _Pixels:
    """A field that may hold pixels as bytes, and turns them into floats only if it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: "Dataset | None", owner: type) -> np.ndarray:
        if dataset is None:
            raise AttributeError(self._name)  # This tells `dataclass` that there is no default.
        floats = vars(dataset)[self._name] = _as_floats(np.asarray(vars(dataset)[self._name]))
        return floats

    def __set__(self, dataset: "Dataset", rows: np.ndarray | RowsOnDisk) -> None:
        vars(dataset)[self._name] = rows


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Training and test rows with their labels.

    Give features as [rows, features], or pictures as [rows, height, width] with any channels
    first or last. Labels may be any numbers or texts. The attributes then hold them as follows.

    Attributes:
        name: what results call it: a known name or a file's name, never a whole path.
        x_train, x_test: floats [rows, features]. Pixels that were bytes lie in [0, 1], and flat
            rows of bytes are divided by their largest training value.
        y_train, y_test: each row's place in `classes`. Every class has training rows.
        image_shape: (height, width) or (height, width, channels) if the features are pixels,
            and None if they come from an encoder or a table.
        classes: the labels as they were given, sorted.
        domains: for data sets that were `joined`, each one's numbers of training and test rows.
    """

    name: str
    x_train: _Pixels = _Pixels()
    y_train: np.ndarray  # type: ignore[misc]
    x_test: _Pixels = _Pixels()
    y_test: np.ndarray  # type: ignore[misc]
    image_shape: tuple[int, ...] | None = None
    _: KW_ONLY
    classes: tuple[Any, ...] = ()
    domains: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.stored("train"), RowsOnDisk):
            self._flatten_the_rows()
        self._number_the_labels()

    def _flatten_the_rows(self) -> None:
        train, test = (self._checked_rows(part) for part in PARTS)
        if train.shape[1:] != test.shape[1:]:
            raise PerdureError(
                f"The examples of {self.name} have the shape {train.shape[1:]} for training, but "
                f"{test.shape[1:]} for testing."
            )
        shape = train.shape[1:] if train.ndim > 2 else self.image_shape
        if shape is not None and np.prod(shape) != train[0].size:
            self._refuse(f"{train[0].size:,} features, which are no picture of {shape}")
        if shape is None and np.uint8 in (train.dtype, test.dtype):
            largest = np.float32(max(train.max(), 1))
            train, test = train / largest, test / largest
        x_train, x_test = (np.ascontiguousarray(x).reshape(len(x), -1) for x in (train, test))
        vars(self).update(x_train=x_train, x_test=x_test, image_shape=shape and tuple(shape))

    def _refuse(self, what: str) -> NoReturn:
        raise PerdureError(f"{self.name} has {what}.")

    def _checked_rows(self, part: str) -> np.ndarray:
        x, y = np.asarray(self.stored(part)), np.asarray(getattr(self, f"y_{part}"))
        if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4 or not x.size:
            self._refuse(f"x_{part} of {x.dtype} {list(x.shape)}, not rows of numbers or pictures")
        if y.shape not in ((len(x),), (len(x), 1)):
            self._refuse(f"{len(x):,} rows in x_{part}, but y_{part} of the shape {list(y.shape)}")
        if not np.isfinite([x.min(), x.max()]).all():
            self._refuse(f"a value in x_{part} that is not a finite number")
        x = as_pixels(x) if x.ndim > 2 else x
        return x if x.dtype in (np.uint8, np.float32, np.float64) else x.astype(np.float32)

    def _number_the_labels(self) -> None:
        train, test = (np.asarray(y).reshape(-1) for y in (self.y_train, self.y_test))
        try:
            labels, y_train = np.unique(train, return_inverse=True)
            tested, y_test = np.unique(test, return_inverse=True)
        except TypeError:
            self._refuse("labels that are missing, or are not all numbers or all texts")
        places = {label_text(one, f"A row of {self.name}"): n for n, one in enumerate(labels)}
        texts = [label_text(one, f"A test row of {self.name}") for one in tested]
        if untrained := [text for text in texts if text not in places]:
            self._refuse(f"test classes with no training rows: {listed(untrained)}")
        y_test = np.array([places[text] for text in texts])[y_test]
        were_places = train.dtype.kind == "i" and np.array_equal(train, y_train)
        if were_places and test.dtype.kind == "i":  # Their type counts in the fingerprint.
            y_train, y_test = train, test
        vars(self).update(y_train=y_train, y_test=y_test)
        if not were_places or len(self.classes) != len(labels):
            plain = labels.tolist() if labels.dtype.kind in "iu" else places
            vars(self).update(classes=tuple(plain))

    def __repr__(self) -> str:
        return (
            f"<Dataset {self.name}: {len(self.y_train):,} training rows, {self.n_classes} classes>"
        )

    def stored(self, part: str) -> np.ndarray | RowsOnDisk:
        """`x_train` or `x_test` as it is kept, which for pixels may be bytes from 0 to 255."""
        rows: np.ndarray | RowsOnDisk = vars(self)[f"x_{part}"]
        return rows

    @property
    def n_features(self) -> int:
        return int(self.stored("train").shape[1])

    @property
    def n_classes(self) -> int:
        return len(self.classes)

    @property
    def rows_at_once(self) -> int:
        """How many rows are few enough to hold as floats."""
        return max(_VALUES_AT_ONCE // self.n_features, 1)

    def pieces(self, part: str) -> Iterator[np.ndarray]:
        """The rows of `train` or `test` as floats, a few at a time."""
        rows = self.stored(part)
        count = -(-len(rows) // min(_ROWS_AT_ONCE, self.rows_at_once))
        return (_as_floats(rows[some]) for some in np.array_split(range(len(rows)), count))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, so that results follow the data and not its location."""
        outline = (self.stored("train").shape, self.image_shape, *self.domains)
        digest = hashlib.sha256(repr(outline).encode())
        for part, y in zip(PARTS, (self.y_train, self.y_test), strict=True):
            for piece in self.pieces(part):
                digest.update(piece.data)
            digest.update(np.ascontiguousarray(y).data)
        return digest.hexdigest()[:16]

    @cached_property
    def pixel_statistics(self) -> tuple[float, float]:
        """The mean and the standard deviation of all training values."""
        sums = (
            np.array([piece.sum(dtype=np.float64), np.square(piece, dtype=np.float64).sum()])
            for piece in self.pieces("train")
        )
        mean, mean_square = sum(sums, np.zeros(2)) / (len(self.y_train) * self.n_features)
        return float(mean), float(np.sqrt(max(mean_square - mean**2, 0))) or 1.0

    def span(self, part: str, domain: int) -> np.ndarray:
        """The numbers of one domain's rows in the part `train` or `test`."""
        sizes = [both[PARTS.index(part)] for both in self.domains]
        return np.arange(sizes[domain]) + sum(sizes[:domain])

    def for_validation(self, share: float) -> "Dataset":
        """The test rows replaced by a fixed `share` of each class's training rows."""
        if not 0 < share < 1:
            raise PerdureError(f"validation is a share between 0 and 1, not {share}.")
        random = stream(0, "validation")
        held = np.zeros(len(self.y_train), bool)
        spans = [self.span("train", domain) for domain in range(len(self.domains))]
        for span in spans or [np.arange(len(held))]:
            for label in range(self.n_classes):
                rows = random.permutation(span[self.y_train[span] == label])
                held[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
        if not held.any():
            self._refuse(f"too few rows in each class to hold out {share:g} of them")
        x = self.stored("train")
        select = x.only if isinstance(x, RowsOnDisk) else x.__getitem__
        return replace(
            self,
            name=f"{self.name} (validation)",
            x_train=select(~held),
            y_train=self.y_train[~held],
            x_test=select(held),
            y_test=self.y_train[held],
            domains=tuple((int((~held[span]).sum()), int(held[span].sum())) for span in spans),
        )

    def in_memory(self) -> "Dataset":
        """Without any reference to this machine's disk."""
        if not isinstance(rows := self.stored("train"), RowsOnDisk):
            return self
        return replace(self, x_train=rows[:], x_test=self.stored("test")[:])

    def padded(self, border: int) -> "Dataset":
        """The pictures with `border` black pixels on each side. Experiments share the one copy."""
        made: dict[int, Dataset] = vars(self).setdefault("_padded", {})
        if border in made:
            return made[border]
        if self.image_shape is None:
            raise PerdureError(f"pad needs pictures, but {self.name} holds features.")
        widths = [(0, 0), (border, border), (border, border), (0, 0)][: 1 + len(self.image_shape)]
        train, test = (
            np.pad(self.stored(p)[:].reshape(-1, *self.image_shape), widths) for p in PARTS
        )
        return made.setdefault(border, replace(self, x_train=train, x_test=test))


def joined(datasets: Sequence[Dataset]) -> Dataset:
    """One data set with each of `datasets` as a domain. Equal labels are one class."""
    first = datasets[0]
    for other in datasets:
        shapes = [one.image_shape or (one.n_features,) for one in (first, other)]
        if shapes[0] != shapes[1]:
            raise PerdureError(
                f"The examples of {first.name} have the shape {shapes[0]} and those of "
                f"{other.name} {shapes[1]}, so one network cannot read both. An encoder gives "
                "any pictures one shape, and an image size gives them one size."
            )
    labels = [np.array(one.classes) for one in datasets]
    if len({one.dtype.kind for one in labels}) > 1:
        labels = [one.astype(str) for one in labels]
    arrays: list[Any] = []
    for part in PARTS:
        rows = [one.stored(part)[:] for one in datasets]
        if len({one.dtype for one in rows}) > 1:
            rows = [_as_floats(one) for one in rows]
        y = [own[getattr(one, f"y_{part}")] for own, one in zip(labels, datasets, strict=True)]
        arrays += [np.concatenate(rows), np.concatenate(y)]
    name = ", ".join(one.name for one in datasets)
    sizes = tuple((len(one.y_train), len(one.y_test)) for one in datasets)
    x_train, y_train, x_test, y_test = arrays
    return Dataset(name, x_train, y_train, x_test, y_test, first.image_shape, domains=sizes)


def as_pixels(pictures: np.ndarray) -> np.ndarray:
    """[rows, height, width] or [rows, height, width, channels], as bytes if they run to 255."""
    if pictures.ndim == 4 and pictures.shape[1] in (1, 3) and pictures.shape[3] > 4:
        pictures = pictures.transpose(0, 2, 3, 1)
    if pictures.ndim == 4 and pictures.shape[3] == 1:
        pictures = pictures[..., 0]
    if pictures.dtype == np.uint8 or pictures.min() < 0 or not 1 < pictures.max() <= 255:
        return pictures
    return pictures.astype(np.uint8) if np.array_equal(pictures, np.rint(pictures)) else pictures


def _as_floats(rows: np.ndarray) -> np.ndarray:
    return np.divide(rows, 255, dtype=np.float32) if rows.dtype == np.uint8 else rows

"""A labelled data set in memory."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from perdure.errors import PerdureError
from perdure.streams import stream


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test rows, with labels that count from 0.

    Attributes:
        name: what results call it: a known name or a file's name, never a whole path.
        x_train, x_test: float32 [rows, features]. Pixels lie in [0, 1].
        y_train, y_test: int64 [rows]. Every class has training rows.
        image_shape: (height, width) or (height, width, channels) if the features are pixels,
            and None if they come from an encoder or a table.
    """

    name: str
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    image_shape: tuple[int, ...] | None = None

    @property
    def n_features(self) -> int:
        return int(self.x_train.shape[1])

    @property
    def n_classes(self) -> int:
        return int(self.y_train.max()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, so that results follow the data and not its location."""
        digest = hashlib.sha256(repr((self.x_train.shape, self.image_shape)).encode())
        for array in (self.x_train, self.y_train, self.x_test, self.y_test):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    @cached_property
    def pixel_statistics(self) -> tuple[float, float]:
        """The mean and the standard deviation of all training values."""
        pieces = np.array_split(self.x_train, -(-len(self.x_train) // 1000))
        mean = sum(piece.sum(dtype=np.float64) for piece in pieces) / self.x_train.size
        squares = sum(np.square(piece, dtype=np.float64).sum() for piece in pieces)
        return float(mean), float(np.sqrt(max(squares / self.x_train.size - mean**2, 0))) or 1.0

    def for_validation(self, share: float) -> "Dataset":
        """The test rows replaced by a fixed `share` of each class's training rows."""
        if not 0 < share < 1:
            raise PerdureError(f"validation is a share between 0 and 1, not {share}.")
        random = stream(0, "validation")
        held = np.zeros(len(self.y_train), bool)
        for label in range(self.n_classes):
            rows = random.permutation(np.flatnonzero(self.y_train == label))
            held[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
        return replace(
            self,
            name=f"{self.name} (validation)",
            x_train=self.x_train[~held],
            y_train=self.y_train[~held],
            x_test=self.x_train[held],
            y_test=self.y_train[held],
        )

"""A labelled data set in memory."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np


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

"""What lets one formula run on NumPy arrays to predict, and on PyTorch tensors to be exported.

Such a formula keeps to the operators that ONNX Runtime has in float64.
"""

import sys
from typing import Any

import numpy as np

Array = Any
"""A float64 NumPy array or PyTorch tensor."""


def namespace(x: Array) -> Any:
    """`numpy` or `torch`, whichever `x` belongs to. The two name their functions alike."""
    return np if hasattr(x, "__array_function__") else sys.modules["torch"]


def like(x: Array, constant: np.ndarray) -> Array:
    """`constant` as the kind of array that `x` is."""
    return constant if namespace(x) is np else namespace(x).tensor(constant, dtype=x.dtype)


def asinh(x: Array) -> Array:
    """The inverse hyperbolic sine, which ONNX Runtime has only in float32."""
    xp = namespace(x)
    return xp.sign(x) * xp.log(abs(x) + xp.sqrt(x * x + 1))


def is_empty(x: Array) -> Array:
    """Where `x` is NaN."""
    return ~(x == x)

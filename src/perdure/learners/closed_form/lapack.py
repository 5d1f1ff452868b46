"""The BLAS and LAPACK routines that NumPy lacks, called so that other threads run meanwhile.

SciPy's Python wrappers hold the interpreter's lock, so a solve of seconds would stop every
prediction in a server. Its Cython interface has the same routines, and `ctypes` releases the lock.
A symmetric or triangular matrix is the upper triangle of a square array in Fortran's order.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np


def add_products(upper: np.ndarray, rows: np.ndarray, sign: float) -> None:
    """upper += sign rowsᵀ rows."""
    size, count = len(upper), len(rows)
    _call("dsyrk", "U", "N", size, count, sign, _columns(rows), size, 1.0, upper, size)


def packed_plus_products(
    packed: np.ndarray | None, size: int, parts: list[tuple[float, np.ndarray]]
) -> np.ndarray:
    """A new packed triangle, with sign rowsᵀ rows added for each sign and rows of `parts`."""
    # The rectangular packing has full-speed products in half of a square's memory.
    half, result = np.zeros(size * (size + 1) // 2), np.empty(size * (size + 1) // 2)
    if packed is not None:
        _call("dtpttf", "N", "U", size, packed, half, 0)
    for sign, rows in parts:
        _call("dsfrk", "N", "U", "N", size, len(rows), sign, _columns(rows), size, 1.0, half)
    _call("dtfttp", "N", "U", size, half, result, 0)
    return result


def times_symmetric(rows: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """`rows` [n, size] times the matrix."""
    size, columns, product = len(upper), _columns(rows), np.zeros(rows.shape)
    if (count := len(rows)) > 4:
        _call("dsymm", "L", "U", size, count, 1.0, upper, size, columns, size, 0.0, product.T, size)
    else:  # The routine for matrices would first repack all of `upper`.
        for row, out in zip(columns.T, product, strict=True):
            _call("dsymv", "U", size, 1.0, upper, size, row, 1, 0.0, out, 1)
    return product


def solved_below(factor: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """R⁻ᵀ `rows`, for a triangular `factor` R [n, n] and `rows` [n, size]."""
    result, (count, size) = np.array(rows, order="C"), rows.shape
    _call("dtrsm", "R", "U", "N", "N", size, count, 1.0, factor, count, result.T, size)
    return result


def factorise(upper: np.ndarray) -> bool:
    """Overwrite the matrix with R, where RᵀR equals it. False if it is not positive definite."""
    return not _call("dpotrf", "U", len(upper), upper, len(upper), 0)[-1]


def factorise_pivoted(upper: np.ndarray, noise: float) -> tuple[int, np.ndarray]:
    """The same for any rank, down to pivots of `noise`. It gives the rank and the new order."""
    size = len(upper)
    pivots, work = np.zeros(size, np.intc), np.zeros(2 * size)
    rank = _call("dpstrf", "U", size, upper, size, pivots, 0, noise or -1.0, work, 0)[-2]
    return rank, pivots.astype(np.int64) - 1


def invert_from_factor(factor: np.ndarray) -> None:
    """Overwrite R with (RᵀR)⁻¹."""
    _call("dpotri", "U", len(factor), factor, len(factor), 0)


def invert_factor(factor: np.ndarray) -> None:
    """Overwrite R with R⁻¹."""
    _call("dtrtri", "U", "N", len(factor), factor, len(factor), 0)


def _columns(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows, np.float64).T


def _call(name: str, *arguments: str | float | np.ndarray) -> list[int]:
    """Pass each argument by reference, and give the whole numbers as the routine has left them."""
    kinds = {str: "S1", int: "intc", float: "float64"}
    held = [a if isinstance(a, np.ndarray) else np.array(a, kinds[type(a)]) for a in arguments]
    assert all(array.flags.f_contiguous and array.dtype.char in "Sid" for array in held)
    _routine(name, len(held))(*(array.ctypes.data for array in held))
    return [int(array) for array, given in zip(held, arguments, strict=True) if type(given) is int]


@cache
def _routine(name: str, arguments: int) -> Callable[..., None]:
    from scipy.linalg import cython_blas, cython_lapack  # Predicting needs no SciPy.

    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    assert b" int *" in signature, "this SciPy's routines take other integers than C's int"
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)

"""What the functions of sampled data share: conversion, checks of the values, and weighted sums of table entries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.indexing import getitem
from funcgrad.numpy.arrays.operands import array, operand
from funcgrad.ops.casts import cast
from funcgrad.ops.checks import fail
from funcgrad.ops.families import common_dtype, types_of


def doubles(x: Any) -> Array:
    """`x` in float64 or complex128, in which SciPy's compiled kernels work."""
    x = array(x)
    return cast(x, np.dtype(complex if x.dtype.kind == "c" else float))


def floats(*values: Any) -> list[Array]:
    """The values in their common dtype, or in float64 if that is whole. Python's numbers are weak."""
    operands = [*map(operand, values)]
    dtype = common_dtype(*types_of(operands))
    return [cast(x, dtype if dtype.kind in "fc" else np.dtype(float)) for x in operands]


@functools.cache  # equal checks then make equal graphs
def _error(message: str) -> Callable[[], ValueError]:
    return functools.partial(ValueError, message)


def check(ok: Array, message: str) -> None:
    """Raise `ValueError` unless all of `ok` holds. Staged code does so when it runs."""
    fail(~np.all(ok), error=_error(message))


def leading(x: Array, rank: int) -> Array:
    """`x` with axes of length 1 after its own, so that it broadcasts against the first axes of an array."""
    return x if x.ndim == rank else x.reshape(x.shape + (1,) * (rank - x.ndim))


def clamped(x: Array, low: Any, high: Any) -> Array:
    """`np.clip`, but a point on a bound counts as inside, with its whole slope."""
    return np.where(x < low, low, np.where(x > high, high, x))


def weighted(table: Array, stencils: Sequence[tuple[Array, Array]]) -> Array:
    """A tensor product's value at some points. The table's other axes follow those of the points.

    For each leading axis of the table, a stencil has indices and their weights, of shape `(taps, *points)`.
    """
    count = len(stencils)

    def spread(x: Array, before: int, after: int) -> Array:
        return x.reshape(*(1,) * before, len(x), *(1,) * after, *x.shape[1:])

    out = getitem(table, tuple(spread(indices, i, count - 1 - i) for i, (indices, _) in enumerate(stencils)))
    for i, (_, weights) in enumerate(stencils):
        out = np.sum(leading(spread(weights, 0, count - 1 - i), out.ndim) * out, 0)
    return out

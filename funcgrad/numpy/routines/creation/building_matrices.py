"""Diagonals and triangles."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import transposed
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.arrays.views import linked, view_of
from funcgrad.ops import indexing, shapes


def _positions(rows: int, columns: int, offset: int) -> list[np.ndarray]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(rows - row, columns - column))
    return [row + steps, column + steps]


def diagonal_view(a: Array, offset: int, axis1: int, axis2: int) -> Array:
    """A writable view of a diagonal, which is on its last axis."""
    if a.ndim < 2:
        raise ShapeError(f"a diagonal needs two axes, but the array has shape {a.shape}. np.diag makes a matrix.")
    axes = normalize_axis_tuple((axis1, axis2), a.ndim)
    source = transposed(a, (*axes, *(axis for axis in range(a.ndim) if axis not in axes)))
    positions = _positions(source.shape[0], source.shape[1], offset)
    out = linked(indexing.getitem(source, *positions, index=()), source, indexing.getitem, positions, {"index": ()})
    return transposed(out, (*range(1, out.ndim), 0))


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    entries = diagonal_view(array(a), offset, axis1, axis2)
    return view_of(entries, shapes.broadcast, shape=entries.shape)  # read-only, as NumPy's is


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return np.sum(diagonal_view(array(a), offset, axis1, axis2), -1, dtype)


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Array:
    v = array(v)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, but got shape {v.shape}. Use np.diagonal for a stack.")
    size = len(v) + abs(k)
    return indexing.setitem(np.zeros((size, size), v.dtype), v, *_positions(size, size, k), index=())


def _on_or_below(m: Array, k: int) -> np.ndarray:
    if not m.shape:
        raise ShapeError("a triangle needs a matrix, but got a scalar. Give it two axes with np.atleast_2d.")
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


@implements(np.tril)
def tril(m: Array, k: int = 0) -> Array:
    return np.where(_on_or_below(m, k), m, m.dtype.type(0))


@implements(np.triu)
def triu(m: Array, k: int = 0) -> Array:
    return np.where(_on_or_below(m, k - 1), m.dtype.type(0), m)

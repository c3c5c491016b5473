"""Sums, products and reductions of `Entries`, as gathers and scatters of their values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import promoted
from funcgrad.scipy.sparse.entries import Entries, assembled, filled, looked_up, summed_at, take


def _outline(a: Entries) -> Any:
    """A matrix to give to SciPy, which may sort it. Its entries are positive, so none cancels in a sum or a product."""
    return a.pattern.copy()


def _broadcast_at(a: Entries | Array, out: Entries) -> Array:
    """What a matrix or a dense array has at the positions of `out`."""
    height, width = (1, 1, *a.shape)[-2:]
    rows, columns = out.coords[0] % height, out.coords[1] % width
    if isinstance(a, Entries):
        return looked_up(a.values, a.labels_at(rows, columns))
    return take(a.reshape(-1), rows.astype(np.intp) * width + columns)


def on_union(operation: Callable[[Array, Array], Array], a: Entries, b: Entries) -> Entries:
    """An elementwise operation that gives 0 where both operands do."""
    a, b = a.summed(), b.summed()
    out = filled(_outline(a) + _outline(b), lambda out: operation(_broadcast_at(a, out), _broadcast_at(b, out)))
    return out.but(loose=True)


def multiplied(a: Entries, b: Entries | Array) -> Entries:
    """The elementwise product, with broadcasting."""
    a, other = a.summed(), b.summed() if isinstance(b, Entries) else b
    sparse = isinstance(other, Entries)
    pattern = _outline(a).multiply(_outline(other) if isinstance(other, Entries) else np.broadcast_to(1.0, other.shape))
    if not scipy.sparse.issparse(pattern):
        dispatch.refuse(f"a sparse matrix times an array of shape {other.shape}", "Use .toarray().")
    return filled(pattern, lambda out: _broadcast_at(a, out) * _broadcast_at(other, out)).but(loose=sparse or a.loose)


def times_dense(a: Entries, x: Array) -> Array:
    """`a @ x`. Each stored entry scales a row of `x`, and adds it to a row of the result."""
    if x.ndim not in (1, 2):
        dispatch.refuse(f"a sparse array of shape {a.shape} times one of shape {x.shape}")
    if len(x) != a.shape[-1]:
        raise ShapeError(f"matmul: a sparse matrix of shape {a.shape} does not fit an array of shape {x.shape}.")
    (rows, columns), (weights, x) = a.coords, promoted((a.values, x))
    terms = (weights if x.ndim == 1 else weights[:, None]) * take(x, columns)
    return summed_at(a.shape[0], terms, rows) if len(a.shape) == 2 else np.sum(terms, 0)


def times_sparse(a: Entries, b: Entries) -> Entries:
    """`a @ b`. Each entry of `a` meets all those in one row of `b`."""
    if len(a.shape) != 2 or len(b.shape) != 2:
        dispatch.refuse("a product of sparse arrays of which one is a vector", "Use .toarray() on the vector.")
    a, b = a.summed(), b.asformat("csr").summed()
    pattern = _outline(a) @ _outline(b)
    (rows, inner), starts = a.coords, b.pattern.indptr
    counts = np.diff(starts)[inner]
    left = np.repeat(np.arange(inner.size), counts)
    right = np.arange(left.size) + (starts[inner] - (np.cumsum(counts) - counts))[left]
    terms = take(a.values, left) * take(b.values, right)
    return assembled(pattern, terms, rows[left], b.pattern.indices[right]).but(loose=True)


def matrix_power(a: Entries, power: int) -> Entries:
    if power <= 1 or a.shape[0] != a.shape[1]:  # SciPy raises, or gives the identity or a copy
        pattern = scipy.sparse.linalg.matrix_power(_outline(a), power)
        return a.copy() if power else filled(pattern, lambda out: np.ones(a.shape[0], a.values.dtype))
    half = matrix_power(a, power // 2)
    return times_sparse(times_sparse(a, half) if power % 2 else half, half)


def kron(a: Entries, b: Entries, pattern: Any) -> Entries:
    """The Kronecker product, whose structure SciPy has found."""
    sizes = (1, *b.shape)[-2:]
    rows, columns = (np.add.outer(i.astype(np.intp) * n, j) for i, j, n in zip(a.coords, b.coords, sizes, strict=True))
    terms = (a.values[:, None] * b.values).reshape(-1)
    return assembled(pattern, terms, rows.ravel(), columns.ravel()).but(loose=a.loose or b.loose)


def to_dense(a: Entries) -> Array:
    rows, columns = a.coords
    return summed_at(int(np.prod(a.shape)), a.values, rows.astype(np.intp) * a.shape[-1] + columns).reshape(a.shape)


def diagonal(a: Entries, k: int) -> Array:
    size, (rows, columns) = len(a.pattern.diagonal(k)), a.coords
    (on_it,) = np.nonzero(columns - rows == k)
    return summed_at(size, take(a.values, on_it), np.minimum(rows, columns)[on_it])


def total(a: Entries, axis: Any) -> Array:
    """The sum over an axis or all of them, in the shape that SciPy gives it."""
    shape = np.shape(_outline(a).sum(axis))
    if not shape:
        return np.sum(a.values)
    kept = 1 - np.ravel(axis)[0] % 2
    return summed_at(a.shape[kept], a.values, a.coords[kept]).reshape(shape)


def extreme(reduce: Callable[[Array], Array], a: Entries) -> Array:
    """The largest or the smallest entry, among which are the zeros that are not stored."""
    values = a.summed().values
    return reduce(np.concatenate([values, np.zeros(int(values.size < np.prod(a.shape)), values.dtype)]))

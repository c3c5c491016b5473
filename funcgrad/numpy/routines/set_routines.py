"""Unique entries and set operations. Among equal entries, the first gets the derivative."""

from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, concrete, is_abstract, nonzero

_NEED = "a set operation", "The result's size would depend on it: use np.sort and np.where."


def _plain(x: Any) -> Any:
    return concrete(array(x), *_NEED)


def _groups(x: Array, axis: int | None, equal_nan: bool) -> tuple[Array, ...]:
    """The indices and counts that `np.unique` gives. Of an abstract array only the number of groups is needed."""
    if not is_abstract(x) or axis is not None or x.dtype.kind == "c" or not x.size:
        return np.unique(_plain(x), True, True, True, axis, equal_nan=equal_nan)[1:]
    order = np.argsort(entries := np.ravel(x), stable=True)
    ranked = entries[order]
    differs = ranked[1:] != ranked[:-1]
    begins = np.concatenate([[True], differs & ~np.isnan(ranked[:-1]) if equal_nan else differs])
    (starts,) = nonzero(begins, *_NEED)
    inverse = np.zeros_like(order)
    inverse[order] = np.cumsum(begins) - 1
    return order[starts], inverse.reshape(x.shape), np.diff(starts, append=x.size)


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    first, inverse, counts = _groups(array(ar), axis, equal_nan)
    extras = [x for x, wanted in ((first, return_index), (inverse, return_inverse), (counts, return_counts)) if wanted]
    return (take(ar, first, axis), *extras) if extras else take(ar, first, axis)


@implements(np.unique_values)
def unique_values(x: Array) -> Array:
    return unique(x, equal_nan=False)


implements(np.unique_all)(lambda x: np.unique_all(_plain(x))._replace(values=unique_values(x)))
implements(np.unique_counts)(lambda x: np.unique_counts(_plain(x))._replace(values=unique_values(x)))
implements(np.unique_inverse)(lambda x: np.unique_inverse(_plain(x))._replace(values=unique_values(x)))


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Array:
    return unique(np.concatenate((ar1, ar2), axis=None))


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    values, left, right = np.intersect1d(_plain(ar1), _plain(ar2), assume_unique, True)
    common = take(ar1, left).astype(values.dtype)
    return (common, left, right) if return_indices else common


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    entries = np.ravel(array(ar1)) if assume_unique else unique(ar1)
    return entries[np.isin(entries, array(ar2), invert=True)]


@implements(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    return np.sort(np.concatenate((setdiff1d(ar1, ar2, assume_unique), setdiff1d(ar2, ar1, assume_unique))))

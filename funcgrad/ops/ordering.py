"""The positions that sort, partition or search along the last axis. They have no derivative."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops.families import batch_size, with_batch

_MAX_END = 32  # entries at one end of a row, as for the top k, that are found without sorting the rest
_MAX_SORTED = 512  # entries in a row. NumPy partitions a longer one sooner than it is sorted, even with the call


def _positions(name: str, forward: Rule, lower: Rule, on_device: Rule | None = None) -> Primitive:
    """An operation on the rows of stacks of one shape, with a position for each entry of the last."""

    def batch(batched: Sequence[bool], *args: Array, **params: Any) -> Array:
        size = batch_size(batched, args)
        return primitive(*(with_batch(x, flag, size) for x, flag in zip(args, batched, strict=True)), **params)

    primitive: Primitive = Primitive(
        name,
        forward,
        shape=lambda *types, **params: ArrayType(types[-1].shape, np.dtype(np.intp)),
        vjps=(),
        jvp=lambda tangents, *args, **params: (primitive(*args, **params), None),
        batch=batch,
        lower=lower,
        on_device=on_device,
    )
    return primitive


def _partition_sources(x: np.ndarray, *, kth: tuple[int, ...]) -> np.ndarray:
    """Where each entry of `np.partition` came from. `np.argpartition` may leave the sides in another order."""
    sources = np.empty(x.shape, np.intp)
    np.put_along_axis(sources, np.argsort(np.partition(x, kth), stable=True), np.argsort(x, stable=True), -1)
    return sources


def _searchsorted(table: np.ndarray, x: np.ndarray, *, side: Any) -> np.ndarray:
    out = np.empty(x.shape, np.intp)
    for row in np.ndindex(x.shape[:-1]):
        out[row] = np.searchsorted(table[row], x[row], side)
    return out


def _lower_argsort(e: Emitter, x: Lazy, kind: str | None = None, **descending: bool) -> Lazy | None:
    """NumPy reads only the first letter of a kind. Its heapsort, and a descending order, break ties otherwise."""
    letter = (kind or "quick")[0].lower()
    return e.argsort(x, stable=letter != "q") if letter in "qms" and not descending else None


def _lower_partition(e: Emitter, x: Lazy, *, kth: tuple[int, ...]) -> Lazy | None:
    """A sorted row is partitioned at every place. NumPy's rule raises for a place outside it."""
    length = x.shape[-1]
    if not kth or not all(-length <= k < length for k in kth):
        return None
    first, last = max(k % length for k in kth) + 1, length - min(k % length for k in kth)
    if min(first, last) <= min(_MAX_END, length // 8) and x.dtype.kind != "c" and all(x.shape):
        return e.argsort_end(x, min(first, last), last < first)
    return e.argsort(x, stable=True) if length <= _MAX_SORTED else None


def _lower_search(e: Emitter, table: Lazy, x: Lazy, *, side: Any) -> Lazy | None:
    return e.search(table, x, side == "right") if side in ("left", "right") else None


# CuPy's is always stable.
argsort = _positions("argsort", np.argsort, _lower_argsort, on_device=lambda x, kind: x.argsort(axis=-1))
argpartition = _positions("argpartition", lambda x, *, kth: np.argpartition(x, kth), _lower_partition)
partition_sources = _positions("partition_sources", _partition_sources, _lower_partition)
searchsorted = _positions("searchsorted", _searchsorted, _lower_search)

"""The positions that sort, partition or search along the last axis. They have no derivative."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops.families import batch_size, with_batch


def _positions(name: str, forward: Rule, on_device: Rule | None = None) -> Primitive:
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


argsort = _positions("argsort", np.argsort, on_device=lambda x, kind: x.argsort(axis=-1))  # CuPy's is always stable
argpartition = _positions("argpartition", lambda x, *, kth: np.argpartition(x, kth))
partition_sources = _positions("partition_sources", _partition_sources)
searchsorted = _positions("searchsorted", _searchsorted)

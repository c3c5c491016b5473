"""Reductions and products of windows, as loops."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.adaptation.staging.sequences import INDEX
from funcgrad.adaptation.staging.slices import bounds, extents, storage
from funcgrad.adaptation.staging.slices.extents import Extent
from funcgrad.adaptation.staging.slices.storage import At, Formula, Stride, Window, fold
from funcgrad.core.types import Array
from funcgrad.numpy.routines.mathematical.reductions import squared_magnitude
from funcgrad.ops import arithmetic, norms
from funcgrad.ops.casts import cast

Entry: TypeAlias = Callable[[At], Array]
Rule: TypeAlias = Callable[..., Array]  # from the sizes to reduce, the entries, their dtype and the result's


def _wide(dtype: np.dtype) -> np.dtype:
    """A running sum in float64 is as accurate as NumPy's pairwise one in float32."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def _accumulating(ufunc: np.ufunc) -> Rule:
    def rule(sizes: Sequence[Array], entry: Entry, given: np.dtype, dtype: np.dtype) -> Array:
        wide = _wide(dtype) if ufunc is np.add else dtype
        return fold(
            sizes, lambda total, at: ufunc(total, cast(cast(entry(at), dtype), wide)), wide.type(ufunc.identity)
        )

    return rule


_sum = _accumulating(np.add)


def _count(sizes: Sequence[Array]) -> Array:
    return cast(math.prod(sizes), np.dtype(float))


def _mean(sizes: Sequence[Array], entry: Entry, given: np.dtype, dtype: np.dtype) -> Array:
    return _sum(sizes, entry, given, _wide(dtype)) / _count(sizes)


def _var(sizes: Sequence[Array], entry: Entry, given: np.dtype, dtype: np.dtype, ddof: Any = 0) -> Array:
    centre = _mean(sizes, entry, given, np.promote_types(given, np.float64))
    total = _sum(sizes, lambda at: squared_magnitude(entry(at) - centre), given, _wide(dtype))
    return total / np.maximum(_count(sizes) - ddof, 0)


def _norm(sizes: Sequence[Array], entry: Entry, given: np.dtype, dtype: np.dtype) -> Array:
    wide = np.promote_types(given, np.float64)
    return norms.root(_sum(sizes, lambda at: squared_magnitude(cast(entry(at), wide)), given, _wide(dtype)))


def _extreme(beats: np.ufunc) -> Rule:
    def step(state: tuple[Array, Array], new: Array) -> tuple[Array, Array]:
        """Entries that tie share the derivative equally, through a running mean that leaves the value as it is."""
        best, ties = state
        better, tied = (ties == 0) | beats(new, best) | (new != new), new == best
        if new.dtype.kind == "f":
            best = arithmetic.where(tied & np.isfinite(new), best + (new - best) / cast(ties + 1, new.dtype), best)
        return arithmetic.where(better, new, best), arithmetic.where(better, np.float64(1), ties + tied)

    def rule(sizes: Sequence[Array], entry: Entry, given: np.dtype, dtype: np.dtype) -> Array:
        return fold(sizes, lambda state, at: step(state, entry(at)), (given.type(0), np.float64(0)))[0]

    return rule


def _position_of(beats: np.ufunc) -> Rule:
    def step(state: tuple[Array, Array, Array], new: Array) -> tuple[Array, Array, Array]:
        best, found, k = state
        better = (k == 0) | beats(new, best) | ((new != new) & (best == best))
        return arithmetic.where(better, new, best), arithmetic.where(better, k, found), k + 1

    def rule(sizes: Sequence[Array], entry: Entry, given: np.dtype, dtype: np.dtype) -> Array:
        return fold(sizes, lambda state, at: step(state, entry(at)), (given.type(0), np.int64(0), np.int64(0)))[1]

    return rule


_OF_SOME: dict[Any, Rule] = {  # those that have no value for no entries
    **dict.fromkeys((np.max, np.amax), _extreme(np.greater)),
    **dict.fromkeys((np.min, np.amin), _extreme(np.less)),
    np.argmax: _position_of(np.greater),
    np.argmin: _position_of(np.less),
}
RULES: dict[Any, Rule] = {
    **_OF_SOME,
    np.sum: _sum,
    np.prod: _accumulating(np.multiply),
    np.any: _accumulating(np.logical_or),
    np.all: _accumulating(np.logical_and),
    np.count_nonzero: lambda sizes, entry, given, dtype: _sum(sizes, lambda at: entry(at) != 0, given, INDEX),
    np.mean: _mean,
    np.var: _var,
    np.std: lambda *args, **options: norms.root(_var(*args, **options)),
    np.linalg.norm: _norm,
}


def _result(shape: Sequence[Extent], dtype: np.dtype, entry: Entry) -> Any:
    """Each entry is a loop, so it is computed once, however often it is read."""
    return storage.computed(shape, dtype, entry) if shape else cast(entry(()), dtype)


def reduce(function: Any, x: Window, axis: Any = None, dtype: Any = None, keepdims: bool = False, **ddof: Any) -> Any:
    x, rank = x.frozen(), len(x.extents)
    sample = function(np.ones((2,) * rank, x.dtype), axis=axis, **({} if dtype is None else {"dtype": dtype}))
    dtype, axes = np.result_type(sample), range(rank) if axis is None else sorted(normalize_axis_tuple(axis, rank))
    kept = [i for i in range(rank) if i not in axes]
    sizes, moved = [x.sizes[i] for i in axes], x.transposed([*kept, *axes])
    if function in _OF_SOME and x.dtype.kind == "c":
        extents.refuse("it orders the complex numbers of")
    for size in sizes if function in _OF_SOME else ():
        if not bounds.at_most(1, size):
            extents.require(size > 0, ValueError, f"{function.__name__} of an empty array has no value")

    def entry(outer: At) -> Array:
        outer = tuple(outer[i] for i in kept) if keepdims else outer
        return RULES[function](sizes, lambda at: moved.entry((*outer, *at)), x.dtype, dtype, **ddof)

    shape = [Extent(1, 1) if i in axes else n for i, n in enumerate(x.extents) if keepdims or i in kept]
    return _result(shape, dtype, entry)


def cumsum(x: Window) -> Window:
    dtype = np.cumsum(np.zeros(1, x.dtype)).dtype
    room = (total := storage.computed(x.extents, dtype, x.frozen().entry)).store.source

    def step(so_far: Array, at: At) -> Array:
        room[storage.key_of(at)] = so_far = so_far + room[storage.key_of(at)]
        return so_far

    fold(x.sizes, step, dtype.type(0), room)
    return total


def product(a: Window, b: Window) -> Any:
    """`a @ b`, for vectors and matrices."""
    a, b, dtype = a.frozen(), b.frozen(), np.result_type(a.dtype, b.dtype)
    extents.require_equal(a.sizes[-1], b.sizes[0], "the shapes in a product are not aligned")
    size, rows = b.sizes[0] if type(b.sizes[0]) is int else a.sizes[-1], len(a.extents) - 1

    def entry(outer: At) -> Array:
        return _sum([size], lambda k: a.entry((*outer[:rows], *k)) * b.entry((*k, *outer[rows:])), dtype, dtype)

    return _result([*a.extents[:-1], *b.extents[1:]], dtype, entry)


def outer(a: Window, b: Window) -> Window:
    shape = *a.extents, *b.extents
    operands = tuple(x.frozen().viewed([Stride(0, 1, axis)], shape) for axis, x in enumerate((a, b)))
    return Window.on(Formula(lambda _, x, y: x * y, operands, np.result_type(a.dtype, b.dtype), shape))

"""Functions that reshape, reorder, join, cut and repeat arrays. Those that give views in NumPy do here."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import ArrayTracer, is_traced, snapshot
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import getitem
from funcgrad.numpy.arrays.operands import (
    array,
    as_shape,
    copy_mode,
    operand,
    plain,
    promoted,
    refuse_abstract,
    reshaped,
    stretched,
)
from funcgrad.numpy.arrays.views import as_array, axis_order, laid_out, linked, memory_layout, view_of
from funcgrad.ops import indexing, shapes
from funcgrad.ops.casts import cast
from funcgrad.ops.families import common_dtype, types_of


def _outline(a: Array) -> np.ndarray:
    """An array of the same shape that takes no memory, on which NumPy can check arguments."""
    return np.broadcast_to(False, a.shape)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Array:
    if (copy := copy_mode(copy)) is not None:
        out = reshape(a, shape, order)
        np.reshape(memory_layout(a), shape, order, copy=copy)  # NumPy says if it can
        return np.copy(out) if copy else out
    a, shape = array(a), as_shape(shape)
    if min(shape, default=0) < 0 or math.prod(shape) != math.prod(a.shape):
        shape = _outline(a).reshape(shape).shape
    if order == "A":
        order = "F" if memory_layout(a).flags.fnc else "C"
    if order == "F":
        return transpose(reshape(transpose(a), shape[::-1]))
    if order not in ("C", None):
        dispatch.refuse(f"reshaping in order {order!r}")
    layout = memory_layout(a) if type(a) is ArrayTracer else None
    if layout is None or layout.flags.c_contiguous or np.may_share_memory(layout, layout.reshape(shape)):
        return view_of(a, shapes.reshape, shape=shape)
    return shapes.reshape(a, shape=shape)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Array:
    a = array(a)
    if order == "K":
        if is_traced(value := plain(a)):  # no guard checks a layout
            refuse_abstract(value, "np.ravel in order 'K'", "Name the order: 'C' or 'F'.")
        if 0 in memory_layout(a).strides:
            dispatch.refuse("order 'K' of a broadcast array", "Name the order: 'C' or 'F'.")
        return ravel(transpose(a, axis_order(a)))
    if order == "F" or (order == "A" and memory_layout(a).flags.fnc):
        return ravel(transpose(a))
    flat = reshape(a, (math.prod(a.shape),), order)
    return flat if memory_layout(a).flags.c_contiguous else snapshot(flat)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Array:
    a = array(a)
    axes = tuple(range(a.ndim - 1, -1, -1)) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(axes) != a.ndim:
        raise ShapeError(f"transpose: axes {axes} do not match an array of shape {a.shape}. Name each axis once.")
    return view_of(a, shapes.transpose, axes=axes)


@implements(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes, i, j = list(range(a.ndim)), normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[i], axes[j] = j, i
    return view_of(array(a), shapes.transpose, axes=tuple(axes))


@implements(np.matrix_transpose)
def matrix_transpose(x: Array) -> Array:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    moves = dict(zip(normalize_axis_tuple(destination, a.ndim), normalize_axis_tuple(source, a.ndim), strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in moves.values())
    return transpose(a, [moves[axis] if axis in moves else next(rest) for axis in range(a.ndim)])


@implements(np.squeeze)
def squeeze(a: Array, axis: Any = None) -> Array:
    return view_of(array(a), shapes.reshape, shape=np.squeeze(_outline(a), axis).shape)


@implements(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    return view_of(array(a), shapes.reshape, shape=np.expand_dims(_outline(a), axis).shape)


@implements(np.broadcast_to)
def broadcast_to(array_: Array, shape: Any) -> Array:
    return view_of(array(array_), shapes.broadcast, shape=np.broadcast_to(_outline(array_), shape).shape)


@implements(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return getitem(m, tuple(slice(None, None, -1 if i in axes else None) for i in range(m.ndim)))


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Array:
    if axis is None:  # the one way in which scalars are joined as they are, so Python's stay weak
        operands = [*map(operand, arrays)]
        common = common_dtype(*types_of(operands))
        arrays = [cast(x, common) for x in operands]
    pieces = promoted(arrays, dtype)
    if axis is None:
        pieces, axis = [reshaped(x, (x.size,)) for x in pieces], 0
    axis = normalize_axis_index(axis, pieces[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in pieces}) > 1:
        raise ShapeError(f"concatenate: shapes {[x.shape for x in pieces]} must agree on every axis but {axis}.")
    return shapes.concatenate(*pieces, axis=axis)


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Array:
    pieces = promoted(arrays, dtype)
    shape = pieces[0].shape
    if any(x.shape != shape for x in pieces):
        raise ShapeError(f"stack: the arrays must have one shape, but have {sorted({x.shape for x in pieces})}.")
    axis = normalize_axis_index(axis, len(shape) + 1)
    return shapes.concatenate(*(reshaped(x, (*shape[:axis], 1, *shape[axis:])) for x in pieces), axis=axis)


def with_rank(a: Any, rank: int) -> Array:
    """`a` with leading axes of length 1, until it has at least `rank` axes."""
    a = array(a)
    return a if a.ndim >= rank else view_of(a, shapes.reshape, shape=(1,) * (rank - a.ndim) + a.shape)


@implements(np.atleast_1d)
def atleast_1d(*arys: Any) -> Any:
    return with_rank(arys[0], 1) if len(arys) == 1 else tuple(map(np.atleast_1d, arys))


@implements(np.atleast_2d)
def atleast_2d(*arys: Any) -> Any:
    return with_rank(arys[0], 2) if len(arys) == 1 else tuple(map(np.atleast_2d, arys))


@implements(np.column_stack)
def column_stack(tup: Sequence[Any]) -> Array:
    return concatenate([x if x.ndim > 1 else reshaped(x, (x.size, 1)) for x in map(array, tup)], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Array:
    return concatenate((array(arr), array(values)), axis)


@implements(np.hstack)
def hstack(tup: Sequence[Any], *, dtype: Any = None) -> Array:
    pieces = [with_rank(x, 1) for x in tup]
    return concatenate(pieces, min(pieces[0].ndim - 1, 1), dtype=dtype)


@implements(np.vstack)
def vstack(tup: Sequence[Any], *, dtype: Any = None) -> Array:
    return concatenate([with_rank(x, 2) for x in tup], dtype=dtype)


@implements(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis = normalize_axis_index(axis, ary.ndim)
    length = ary.shape[axis]
    spans = [range(length)[span] for span in _spans(length, indices_or_sections)]
    indices = [(*(slice(None),) * axis, slice(span.start, span.stop)) for span in spans]
    if sum(map(len, spans)) != length:  # indices out of order give pieces that overlap
        return [getitem(ary, index) for index in indices]
    pieces = shapes.split(ary, axis=axis, sizes=tuple(map(len, spans)))
    return [linked(x, ary, indexing.getitem, (), {"index": i}) for x, i in zip(pieces, indices, strict=True)]


def _spans(length: int, indices_or_sections: Any) -> list[slice]:
    if np.ndim(indices_or_sections):
        bounds = [0, *map(operator.index, indices_or_sections), length]
    elif (count := int(indices_or_sections)) <= 0:
        raise ValueError("number sections must be larger than 0.")
    else:
        bounds = [i * (length // count) + min(i, length % count) for i in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


@implements(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    pieces = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and pieces[0].shape != pieces[-1].shape:
        raise ShapeError(
            f"split: an axis of length {ary.shape[axis]} has no equal division in {indices_or_sections}. "
            "Use np.array_split for unequal pieces."
        )
    return pieces


@implements(np.tile)
def tile(A: Any, reps: Any) -> Array:
    reps = as_shape(reps)
    a = with_rank(A, len(reps))
    if set(reps) <= {1}:
        return copy(a)
    pairs = list(zip((1,) * (a.ndim - len(reps)) + reps, a.shape, strict=True))
    spaced = reshaped(a, tuple(n for _, size in pairs for n in (1, size)))
    repeated = stretched(spaced, tuple(n for pair in pairs for n in pair))
    return laid_out(reshaped(repeated, tuple(count * size for count, size in pairs)))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    a = array(a)
    if axis is None:
        return copy(reshaped(roll(reshaped(a, (a.size,)), shift, 0), a.shape), "C")
    for steps, along in np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)):
        length = a.shape[along]
        if moved := int(steps) % (length or 1):
            head, tail = shapes.split(a, axis=int(along), sizes=(length - moved, moved))
            a = shapes.concatenate(tail, head, axis=int(along))
    return snapshot(a)


@implements(np.copy)
def copy(a: Array, order: str = "K") -> Array:
    a = array(a)
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if order == "F" or (order == "A" and memory_layout(a).flags.fnc):
        return as_array(laid_out(a, tuple(reversed(range(a.ndim)))))
    return as_array(laid_out(a, axis_order(a) if order == "K" else None))

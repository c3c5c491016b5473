"""Operations that rearrange, repeat, join and sum entries."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Subscripts, broadcast_subscripts
from funcgrad.core.types import Array, ArrayType, Shape, shape_of
from funcgrad.devices import workarounds
from funcgrad.ops import masks
from funcgrad.ops.families import align, batch_size, movement, shifted, types_of, with_batch
from funcgrad.ops.half_precision import widened
from funcgrad.ops.masks import Derivative


def _reshape_subscripts(*shapes: Shape, shape: Shape) -> Subscripts:
    """An axis survives if it keeps its length, and the product of the lengths before it."""
    old, new = ([(math.prod(sizes[:i]), size) for i, size in enumerate(sizes)] for sizes in shapes)
    return [[place if place in old and place in new else None for place in places] for places in (old, new)]


reshape: Primitive = movement(
    "reshape",
    lambda x, *, shape: np.asarray(x).reshape(shape),
    shape=lambda old, shape: shape,
    transpose=lambda g, old, shape: reshape(g, shape=old),
    batch=lambda batched, x, shape: reshape(x, shape=(x.shape[0], *shape)),
    lower=lambda e, x, shape: e.reshape(x, shape),
    subscripts=_reshape_subscripts,
    resized=lambda new, shape: {"shape": new},
    additive=True,
    on_device=lambda x, shape: x.reshape(shape),
)


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


transpose: Primitive = movement(
    "transpose",
    lambda x, *, axes: np.asarray(x).transpose(axes),
    shape=lambda old, axes: tuple(old[axis] for axis in axes),
    transpose=lambda g, old, axes: transpose(g, axes=inverse_permutation(axes)),
    batch=lambda batched, x, axes: transpose(x, axes=(0, *shifted(axes))),
    lower=lambda e, x, axes: e.transpose(x, axes),
    subscripts=lambda x, out, axes: (range(len(x)), axes),
    additive=True,
    on_device=lambda x, axes: x.transpose(axes),
)


def _broadcast(x: Array, *, shape: Shape) -> Array:
    x = np.asarray(x)
    if x.size == 1:  # the usual case, after a full sum, and several times quicker this way
        return np.ndarray(shape, x.dtype, x.tobytes(), strides=(0,) * len(shape))
    return np.broadcast_to(x, shape)


def unbroadcast(g: Array, shape: Shape) -> Array:
    """Sum away the axes that broadcasting from `shape` added or stretched."""
    g, added = widened(g), len(g.shape) - len(shape)
    axes = tuple(i for i, size in enumerate(g.shape) if i < added or shape[i - added] != size)
    if len(axes) == added:
        return total(g, axes=axes, keepdims=False)
    g = total(g, axes=axes, keepdims=True)
    return reshape(g, shape=shape) if added else g


broadcast: Primitive = movement(
    "broadcast",
    _broadcast,
    shape=lambda old, shape: shape,
    transpose=lambda g, old, shape: unbroadcast(g, old),
    batch=lambda batched, x, shape: broadcast(*align(batched, [x], len(shape)), shape=(x.shape[0], *shape)),
    lower=lambda e, x, shape: e.broadcast(x, shape),
    subscripts=broadcast_subscripts,
    resized=lambda new, shape: {"shape": new},
    additive=True,
    on_device=lambda x, shape: np.broadcast_to(x, shape),
)


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    return tuple(1 if i in axes else size for i, size in enumerate(shape) if keepdims or i not in axes)


def restore_axes(x: Array, shape: Shape, axes: Sequence[int]) -> Array:
    """A reduction's result, in a form that broadcasts against its argument of this shape."""
    if len(shape_of(x)) in (0, len(shape)):
        return x
    return reshape(x, shape=reduced_shape(shape, axes, keepdims=True))


def _sum(x: Array, *, axes: Shape, keepdims: Any) -> Array:
    if len(axes) == 1 and x.size > 4096 and 1 < x.shape[-1] < 8 and x.dtype.char in "fd" and x.flags.c_contiguous:
        # NumPy starts a loop for each short row, which makes a product with ones ten times quicker.
        (axis,), ones = axes, np.ones(x.shape[axes[0]], x.dtype)
        stack = x.reshape(-1, len(ones), math.prod(x.shape[axis + 1 :]))
        return (stack[..., 0] @ ones if axis == x.ndim - 1 else ones @ stack).reshape(
            reduced_shape(x.shape, axes, keepdims)
        )
    return np.add.reduce(x, axes, x.dtype.type, keepdims=keepdims)


def sum_subscripts(x: Shape, out: Shape, *, axes: Shape, keepdims: bool) -> Subscripts:
    return range(len(x)), [i for i in range(len(x)) if keepdims or i not in axes]


def _widen_tangent(primitive: Primitive) -> None:
    """Make a sum add up a float16 tangent in float32. Its value stays NumPy's."""

    def jvp(tangents: Sequence[Derivative], x: Array, **params: Any) -> tuple[Array, Derivative]:
        return primitive(x, **params), masks.moved(lambda t: primitive(t, **params), widened(tangents[0]))

    primitive.jvp = jvp


# It keeps the dtype, so that on booleans it is `any`, as a mask needs.
total: Primitive = movement(
    "sum",
    _sum,
    shape=reduced_shape,
    transpose=lambda g, old, axes, keepdims: broadcast(restore_axes(g, old, axes) if g.shape else g, shape=old),
    batch=lambda batched, x, axes, keepdims: total(x, axes=shifted(axes), keepdims=keepdims),
    lower=lambda e, x, axes, keepdims: e.reduce(x, axes, reduced_shape(x.shape, axes, keepdims), "add"),
    lower_add=lambda e, out, x, axes, keepdims: e.reduce_into(out, x, axes, "add"),
    subscripts=sum_subscripts,
    additive=True,
    on_device=workarounds.reduction("sum"),
)
_widen_tangent(total)


def _cumsum(x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    if reverse:
        return np.flip(_cumsum(np.flip(x, axis), axis=axis, reverse=False), axis)
    return np.cumsum(x, axis, x.dtype.type)


cumsum: Primitive = movement(
    "cumsum",
    _cumsum,
    shape=lambda old, axis, reverse: old,
    transpose=lambda g, old, axis, reverse: cumsum(widened(g), axis=axis, reverse=not reverse),
    batch=lambda batched, x, axis, reverse: cumsum(x, axis=axis + 1, reverse=reverse),
    lower=lambda e, x, axis, reverse: e.accumulate(lambda m, total, entry: total + entry, x, axis, reverse),
    on_device=workarounds.cumsum,
)
_widen_tangent(cumsum)


def sections(axis: int, sizes: Sequence[int]) -> list[tuple[slice, ...]]:
    """The index of each of consecutive pieces along an axis."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [(*(slice(None),) * axis, slice(start, stop)) for start, stop in bounds]


def _resized(of: Any, axis: int, size: int) -> ArrayType:
    return ArrayType((*of.shape[:axis], size, *of.shape[axis + 1 :]), of.dtype)


def _pieces_subscripts(*shapes: Shape, axis: int, **_: Any) -> Subscripts:
    return [[None if i == axis else i for i in range(len(shape))] for shape in shapes]


def _concatenate(*pieces: Array, axis: int) -> Array:
    return np.concatenate(pieces, axis)


def _concatenate_shape(*pieces: Any, axis: int) -> ArrayType:
    return _resized(pieces[0], axis, sum(piece.shape[axis] for piece in pieces))


def _concatenate_linearize(wanted: Sequence[bool], keep: Any, *pieces: Array, axis: int) -> Any:
    sizes = tuple(piece.shape[axis] for piece in pieces)
    return concatenate(*pieces, axis=axis), lambda g: masks.parted(lambda g: split(g, axis=axis, sizes=sizes), g)


def _concatenate_jvp(tangents: Sequence[Derivative], *pieces: Array, axis: int) -> tuple[Array, Derivative]:
    tangent = masks.joined(lambda *ts: concatenate(*ts, axis=axis), tangents, types_of(pieces))
    return concatenate(*pieces, axis=axis), tangent


def _concatenate_batch(batched: Sequence[bool], *pieces: Array, axis: int) -> Array:
    size = batch_size(batched, pieces)
    return concatenate(*(with_batch(x, flag, size) for x, flag in zip(pieces, batched, strict=True)), axis=axis + 1)


concatenate: Primitive = Primitive(
    "concatenate",
    _concatenate,
    shape=_concatenate_shape,
    linearize=_concatenate_linearize,
    jvp=_concatenate_jvp,
    batch=_concatenate_batch,
    lower=lambda e, *pieces, axis: e.concatenate(pieces, axis),
    subscripts=_pieces_subscripts,
    additive=True,
    on_device=_concatenate,
)


def _split(x: Array, *, axis: int, sizes: Shape) -> list[Array]:
    return [x[index] for index in sections(axis, sizes)]


def _split_linearize(wanted: Sequence[bool], keep: Any, x: Array, *, axis: int, sizes: Shape) -> Any:
    pieces = split(x, axis=axis, sizes=sizes)
    types = types_of(pieces)
    return pieces, lambda gs: (masks.joined(lambda *gs: concatenate(*gs, axis=axis), gs, types),)


split: Primitive = Primitive(
    "split",
    _split,
    shape=lambda x, axis, sizes: [_resized(x, axis, size) for size in sizes],
    linearize=_split_linearize,
    jvp=lambda ts, x, **params: (split(x, **params), masks.parted(lambda t: split(t, **params), ts[0])),
    batch=lambda batched, x, axis, sizes: (split(x, axis=axis + 1, sizes=sizes), [True] * len(sizes)),
    lower=lambda e, x, axis, sizes: [e.index(x, index) for index in sections(axis, sizes)],
    subscripts=_pieces_subscripts,
    additive=True,
    on_device=_split,
    multiple=True,
)


contiguous: Primitive = movement(
    "contiguous",
    lambda x: np.array(x, order="C"),
    shape=lambda old: old,
    transpose=lambda g, old: g,
    batch=lambda batched, x: x,
    lower=lambda e, x: x,
    subscripts=broadcast_subscripts,
    on_device=lambda x: x,
)

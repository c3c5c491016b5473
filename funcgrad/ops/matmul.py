"""The matrix product. Its operands share a dtype and have two or more axes; the others broadcast."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Subscripts
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType, Shape, shape_of
from funcgrad.ops import masks
from funcgrad.ops.families import align
from funcgrad.ops.masks import Derivative, Masked
from funcgrad.ops.shapes import reshape, total, transpose


def _rows(x: Array) -> Array:
    """A stack of matrices as one tall matrix."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _matmul(x: Array, y: Array) -> Array:
    if x.shape[-1] == 1:
        return x * y  # an outer product, which BLAS is slow at
    if x.ndim > 2 and y.ndim == 2:
        return (_rows(x) @ y).reshape(*x.shape[:-1], y.shape[-1])
    return x @ y


def _shape(x: Any, y: Any) -> ArrayType:
    return ArrayType((*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]), x.dtype)


def _subscripts(*shapes: Shape) -> Subscripts:
    return [[*range(-len(shape), -2), *ends] for shape, ends in zip(shapes, ("ik", "kj", "ij"), strict=True)]


def _swap(x: Array) -> Array:
    if type(x) is np.ndarray:
        return x.mT
    rank = len(x.shape)
    return transpose(x, axes=(*range(rank - 2), rank - 1, rank - 2))


def _product(d: Derivative, other: Array, summed: int, swapped: bool = False) -> Derivative:
    """`d @ other` if `summed` is -1 and `other @ d` if it is -2, without the terms that `d` discards.

    With `swapped`, the factor is the transpose of `other`. It is taken last, so a mask is applied in memory order.
    """

    def times(other: Array) -> Array:
        other = _swap(other) if swapped else other
        return matmul(masks.dense(d), other) if summed == -1 else matmul(other, masks.dense(d))

    if type(d) is not Masked:
        return times(other)
    rank = len(d.shape)
    mask = reshape(d.mask, shape=(1,) * (rank - len(shape_of(d.mask))) + shape_of(d.mask))
    kept = -3 - summed
    if is_traced(mask) and 1 not in mask.shape[-2:]:
        return times(other)  # finding whole discarded rows would cost every step of a compiled loop
    out = times(other)
    if mask.shape[summed] == d.shape[summed] and (is_traced(out) or np.isnan(out).any()):
        live = total(mask, axes=(rank + kept,), keepdims=True)
        if is_traced(live) or not live.all():
            out = times(np.where(live if swapped else _swap(live), other, 0))
    if is_traced(mask) and mask.shape[kept] == 1:
        return out
    return masks.masked(out, total(mask, axes=(rank + summed,), keepdims=True))


def _vjp_right(g: Derivative, x: Array, shape_in: Shape) -> Derivative:
    if len(shape_in) == 2 and x.ndim > 2:  # one product, not a stack of them to be summed
        g, x = masks.moved(_rows, g), _rows(x)
    return _product(g, x, -2, swapped=True)


def _jvp(tangents: Sequence[Derivative], x: Array, y: Array) -> tuple[Array, Derivative]:
    dx, dy = tangents
    terms = None if dx is None else _product(dx, y, -1), None if dy is None else _product(dy, x, -2)
    return matmul(x, y), masks.add(*terms)


matmul: Primitive = Primitive(
    "matmul",
    _matmul,
    shape=_shape,
    vjps=(lambda g, y: _product(g, y, -1, swapped=True), _vjp_right),
    jvp=_jvp,
    batch=lambda batched, x, y: matmul(*align(batched, (x, y))),
    lower=lambda e, x, y: e.matmul(_shape(x, y), x, y),
    lower_add=lambda e, out, x, y: e.add_matmul(out, x, y),
    subscripts=_subscripts,
    on_device=_matmul,
)

"""The largest and smallest entries along axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.primitive import Primitive, Subscripts
from funcgrad.core.types import Array, ArrayType, Shape
from funcgrad.devices import workarounds
from funcgrad.ops import masks
from funcgrad.ops.casts import cast
from funcgrad.ops.families import shifted
from funcgrad.ops.masks import Derivative
from funcgrad.ops.shapes import broadcast, reduced_shape, restore_axes, sum_subscripts, total


def _winners(x: Array, out: Array, axes: Shape) -> tuple[Array, Array]:
    """Where the extreme is reached, and by how many entries. A NaN result gives all of them a NaN slope."""
    reached = x == restore_axes(out, x.shape, axes)
    count = total(cast(reached, x.dtype), axes=axes, keepdims=True)
    unreached = count == 0
    return reached | unreached, np.where(unreached, np.nan, count)


def _subscripts(x: Shape, out: Shape, *, axes: Shape, keepdims: bool) -> Subscripts:
    """As a sum's, but the reduced axes are needed whole, since the extremes of their parts do not add up."""
    given, kept = sum_subscripts(x, out, axes=axes, keepdims=keepdims)
    return [None if i in axes else i for i in given], kept


def _extreme(name: str, ufunc: np.ufunc) -> Primitive:
    def shape(x: Any, *, axes: Shape, keepdims: bool) -> ArrayType:
        if any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"{name} over an empty axis of shape {x.shape} has no value. Check the size first.")
        return ArrayType(reduced_shape(x.shape, axes, keepdims), x.dtype)

    def vjp(g: Derivative, out: Array, x: Array, *, axes: Shape, keepdims: bool) -> Derivative:
        reached, count = _winners(x, out, axes)
        g = masks.moved(lambda g: restore_axes(g, x.shape, axes), g)
        return masks.restrict(masks.pointwise(lambda g: broadcast(g / count, shape=x.shape), g, (), {}), reached)

    def jvp(tangents: Sequence[Derivative], x: Array, *, axes: Shape, keepdims: bool) -> tuple[Array, Derivative]:
        out = primitive(x, axes=axes, keepdims=keepdims)
        reached, count = _winners(x, out, axes)
        shared = masks.restrict(masks.pointwise(lambda t: t / count, tangents[0], (), {}), reached)
        return out, masks.moved(lambda t: total(t, axes=axes, keepdims=keepdims), shared)

    primitive: Primitive = Primitive(
        name,
        lambda x, *, axes, keepdims: ufunc.reduce(x, axes, keepdims=keepdims),
        shape=shape,
        vjps=(vjp,),
        jvp=jvp,
        batch=lambda batched, x, axes, keepdims: primitive(x, axes=shifted(axes), keepdims=keepdims),
        lower=lambda e, x, axes, keepdims: e.reduce(x, axes, reduced_shape(x.shape, axes, keepdims), ufunc.__name__),
        subscripts=_subscripts,
        on_device=workarounds.reduction(name),
    )
    return primitive


largest = _extreme("max", np.maximum)
smallest = _extreme("min", np.minimum)

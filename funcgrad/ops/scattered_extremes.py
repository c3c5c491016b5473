"""`np.maximum.at` and `np.minimum.at` on vectors. As for `max`, entries that tie share the derivative equally."""

from collections.abc import Sequence

import numpy as np

from funcgrad.core.lowering import Combine
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.casts import cast
from funcgrad.ops.families import batch_size, types_of, with_batch
from funcgrad.ops.indexing import add_at, getitem, written
from funcgrad.ops.masks import Derivative


def _at(x: Array, positions: Array) -> Array:
    return getitem(x, positions, index=())


def _winners(out: Array, x: Array, values: Array, positions: Array) -> tuple[Array, Array, Array]:
    """Which entries of `x` and of `values` are the result, and how many are at each position."""
    kept, won = (x == out) | (x != x), (values == _at(out, positions)) | (values != values)
    return kept, won, add_at(cast(kept, x.dtype), cast(won, x.dtype), positions, index=())


def _shared(d: Derivative, count: Array) -> Derivative:
    return masks.pointwise(lambda d: d / count, d, (), {})


def _x_vjp(g: Derivative, out: Array, x: Array, y: Array, z: Array) -> Derivative:
    kept, _, count = _winners(out, x, y, z)
    return masks.restrict(_shared(g, count), kept)


def _values_vjp(g: Derivative, out: Array, x: Array, y: Array, z: Array) -> Derivative:
    _, won, count = _winners(out, x, y, z)
    return masks.restrict(masks.moved(lambda g: _at(g, z), _shared(g, count)), won)


def _extreme_at(name: Combine) -> Primitive:
    """Of a vector, values of its dtype, and a position for each that is in range and not negative."""

    def forward(x: np.ndarray, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        getattr(np, name).at(out := x.copy(), positions, values)
        return out

    def jvp(tangents: Sequence[Derivative], x: Array, values: Array, positions: Array) -> tuple[Array, Derivative]:
        out = primitive(x, values, positions)
        kept, won, count = _winners(out, x, values, positions)
        terms = masks.restrict(tangents[0], kept), masks.restrict(tangents[1], won)
        return out, _shared(written(add_at, terms, types_of((x, values)), [positions], ()), count)

    def batch(batched: Sequence[bool], *args: Array) -> Array:
        size = batch_size(batched, args)
        x, values, positions = (with_batch(arg, flag, size) for arg, flag in zip(args, batched, strict=True))
        positions = positions + x.shape[1] * np.arange(size)[:, None]
        return primitive(np.ravel(x), np.ravel(values), np.ravel(positions)).reshape(x.shape)

    primitive: Primitive = Primitive(
        f"{name}.at",
        forward,
        shape=lambda x, values, positions: x,
        vjps=(_x_vjp, _values_vjp, None),
        jvp=jvp,
        batch=batch,
        lower=lambda e, x, values, positions: e.update(x, values, [positions], (), name),
    )
    return primitive


BY_UFUNC: dict[np.ufunc, Primitive] = {np.maximum: _extreme_at("maximum"), np.minimum: _extreme_at("minimum")}

"""The primitive under recursive filters. Its derivatives are such filters too, so all cost time linear in the length.

With `B` and `A` for the convolutions with `b` and with `[1, *a]`, the result solves `A y = B x + state`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.signal

from funcgrad.control.scan import scan_p
from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType, Shape
from funcgrad.ops import masks
from funcgrad.ops.families import align, types_of
from funcgrad.ops.masks import Derivative
from funcgrad.ops.sliding import sliding_dot
from funcgrad.transforms.staging import derive

_MAX_NATIVE = 32  # the highest order whose delays are each a variable of a native loop


def resized(x: Array, length: int, before: int = 0) -> Array:
    """Each row after `before` zeros, cut off or filled with zeros to this length."""
    x = x if x.shape[-1] <= length - before else x[..., : length - before]
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, length - before - x.shape[-1])])


def _rows(*args: Any) -> Shape:
    return np.broadcast_shapes(*(x.shape[:-1] for x in args))


def _forward(*args: np.ndarray) -> np.ndarray:
    rows, filters = _rows(*args), _rows(*args[:2])
    b, a = (np.broadcast_to(v, (*filters, v.shape[-1])) for v in args[:2])
    x, state = (np.broadcast_to(v, (*rows, v.shape[-1])) for v in args[2:])
    out = np.empty(x.shape, x.dtype)
    for which in np.ndindex(filters) if out.size else ():
        part = ..., *(i if size > 1 else slice(None) for i, size in zip(which, filters, strict=True)), slice(None)
        out[part] = scipy.signal.lfilter(b[which], np.insert(a[which], 0, 1), x[part], zi=state[part])[0]
    return out


def _from_rest(b: Array, a: Array, x: Array) -> Array:
    return recursive_filter(b, a, x, masks.filled(a.shape[-1:], 0, x.dtype))


def _feedback(a: Array, x: Array) -> Array:
    """The inverse of `A`, applied to `x`."""
    return _from_rest(np.eye(1, a.shape[-1] + 1, dtype=x.dtype)[0], a, x)


def _linearize(wanted: Sequence[bool], keep: Any, *args: Array) -> Any:
    y = recursive_filter(*args)
    b, a = (args[i] if wanted[i] else keep(args[i]) for i in range(2))
    x = keep(args[2]) if wanted[0] and not wanted[2] else args[2]
    order, length = a.shape[-1], y.shape[-1]

    def pullback(g: Derivative) -> tuple[Derivative, ...]:
        backward = masks.dense(g)[..., ::-1]
        g_x = _from_rest(b, a, backward)[..., ::-1] if wanted[2] else None
        if not (wanted[0] or wanted[1] or wanted[3]):
            return None, None, g_x, None
        adjoint = resized(_feedback(a, backward)[..., ::-1], length + order)
        g_b = sliding_dot(adjoint, x) if wanted[0] else None
        g_a = -sliding_dot(adjoint[..., 1:], y) if wanted[1] else None
        return g_b, g_a, g_x, adjoint[..., :order] if wanted[3] else None

    return y, pullback


def _jvp(tangents: Sequence[Derivative], b: Array, a: Array, x: Array, state: Array) -> tuple[Array, Derivative]:
    y, (db, da, dx, dstate), total = recursive_filter(b, a, x, state), tangents, None
    if dx is not None or dstate is not None:
        total = recursive_filter(b, a, masks.dense(dx, x), masks.dense(dstate, state))
    if db is not None:
        total = masks.add(total, _from_rest(masks.dense(db), a, x))
    if da is not None:
        total = masks.add(total, _from_rest(resized(-masks.dense(da), b.shape[-1], before=1), a, y))
    return y, masks.spread(total, y.shape)


def _as_scan(b: Array, a: Array, x: Array, state: Array) -> Array:
    """The transposed direct form II, as SciPy computes it."""
    order, rows = a.shape[-1], _rows(b, a, x, state)

    def step(*args: Array) -> list[Array]:
        b, a, delays, x = args[: order + 1], args[order + 1 : 2 * order + 1], args[2 * order + 1 : -1], args[-1]
        y = delays[0] + b[0] * x
        fed = [*(z + tap * x for z, tap in zip(delays[1:], b[1:], strict=False)), b[-1] * x]
        return [*(z - tap * y for z, tap in zip(fed, a, strict=True)), y]

    consts = [*np.moveaxis(b, -1, 0), *np.moveaxis(a, -1, 0)]
    delays = [*np.moveaxis(np.broadcast_to(state, (*rows, order)), -1, 0)]
    xs = np.moveaxis(x, -1, 0)
    body = derive(step, [*types_of([*consts, *delays]), ArrayType(xs.shape[1:], x.dtype)])
    counts = {"consts": len(consts), "carries": order, "sums": 0, "length": len(xs)}
    return np.moveaxis(scan_p(*consts, *delays, xs, body=body, reverse=False, **counts)[-1], 0, -1)


def _lower(e: Emitter, *operands: Lazy) -> Lazy | None:
    return e.expand(_as_scan, *operands) if operands[1].shape[-1] <= _MAX_NATIVE else None


# `(b, a, x, state) -> y` along the last axis, where the others broadcast. All have one dtype. `a` is the denominator
# after its leading 1. `state` has as many entries, at least one, and `b` has one more.
recursive_filter: Primitive = Primitive(
    "recursive_filter",
    _forward,
    shape=lambda b, a, x, state: ArrayType((*_rows(b, a, x, state), x.shape[-1]), x.dtype),
    linearize=_linearize,
    jvp=_jvp,
    batch=lambda batched, *args: recursive_filter(*align(batched, args)),
    lower=_lower,
)

"""Elementwise functions, and NumPy's ufunc protocol."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.primitive import Primitive, registry
from funcgrad.core.tracer import ArrayTracer, bind, innermost, is_traced, snapshot
from funcgrad.core.types import Array, type_of
from funcgrad.numpy import dispatch, indexing, views
from funcgrad.numpy.dispatch import implements
from funcgrad.numpy.operands import array, concrete, operand, stretched
from funcgrad.ops import arithmetic, logic, norms, transcendental  # noqa: F401
from funcgrad.ops.casts import astype, attach, cast, weaken
from funcgrad.ops.families import common_dtype
from funcgrad.ops.indexing import add_at

_NO_PARAMS: dict[str, Any] = {}
_PRIMITIVES = {p.forward: p for p in registry.values() if isinstance(p.forward, np.ufunc)}


def _on_operands(primitive: Primitive) -> Callable[..., Array]:
    return lambda *args: bind(primitive, [*map(operand, args)], _NO_PARAMS)


dispatch.implementations.update({ufunc: _on_operands(p) for ufunc, p in _PRIMITIVES.items()})


def _expit(x: Any) -> Array:
    x = array(x)
    if x.dtype.char not in "fd":
        x = cast(x, sys.modules["scipy.special"].expit.resolve_dtypes((x.dtype, None))[0])
    return transcendental.sigmoid(x)


dispatch.scipy_special["expit"] = _expit


@implements(np.sign)
def sign(x: Any) -> Array:
    x = array(x)
    if x.dtype.kind != "c":
        return logic.sign(x)
    zero = x == 0  # elsewhere a complex sign turns with its argument, so it has a derivative
    return np.where(zero, 0, x / np.where(zero, 1, abs(x)))[()]


def array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method == "__call__" and not kwargs:
        return dispatch.lookup(ufunc)(*inputs)
    if method == "at" and ufunc is np.add:
        if not is_traced(inputs[0]):
            views.refuse_plain_target()
        return indexing.update(inputs[0], inputs[1], inputs[2], add_at)
    if method != "__call__":
        dispatch.refuse(f"{dispatch.name_of(ufunc)}.{method}")
    (out,), where = kwargs.pop("out", (None,)), kwargs.pop("where", True)
    if kwargs or (out is None and where is not True):
        dispatch.refuse(f"{dispatch.name_of(ufunc)} with {', '.join(kwargs) or 'where= but no out='}")
    result = dispatch.lookup(ufunc)(*inputs)
    return result if out is None else store(out, result, ufunc.__name__, where)


def store(out: Array, result: Array, name: str, where: Any = True) -> Array:
    """Write a ufunc's result into `out`, under NumPy's rules for its shape and dtype."""
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast ufunc '{name}' output from {result.dtype} to {out.dtype}")
    if result.shape != out.shape and np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} does not fit an output of shape {out.shape}.")
    result = stretched(cast(result, out.dtype), out.shape)
    if where is not True:
        result = arithmetic.where(stretched(operand(where), out.shape), result, out)
    if type(out) is ArrayTracer:
        views.write(out, result if is_traced(result) else attach(result, out))
    elif is_traced(out) or is_traced(result):
        views.refuse_plain_target()
    else:
        out[...] = result
    return out


@implements(np.positive)
def positive(x: Any) -> Array:
    x = array(x)
    np.positive.resolve_dtypes((x.dtype, None))
    return snapshot(x) if x.shape else x[()]


@implements(np.real)
def real(val: Array) -> Array:
    if val.dtype.kind != "c":
        return val
    params = {"dtype": np.finfo(val.dtype).dtype}
    out = astype(val, **params)
    return weaken(out) if val.weak else views.linked(out, val, astype, (), params)


@implements(np.where)
def where(condition: Any, *branches: Any) -> Any:
    if not branches:
        return np.nonzero(concrete(condition, "np.where with one argument", "Use np.where(condition, x, y)."))
    if len(branches) != 2:
        raise ValueError("either both or neither of x and y should be given")
    out = arithmetic.where(cast(operand(condition), np.dtype(bool)), *map(operand, branches))
    return views.as_array(out)


def _representable(bound: Any, dtype: np.dtype) -> Any:
    """A Python int as a bound may lie outside the range of what it clips."""
    if not isinstance(bound, int):
        return bound
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return cast(np.clip(bound, low, high), dtype) if is_traced(bound) else min(max(bound, low), high)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Array:
    a, low, high = array(a), min if a_min is None else a_min, max if a_max is None else a_max
    if a.dtype.kind == "f":
        low, high = -np.inf if low is None else low, np.inf if high is None else high
    elif a.dtype.kind in "iu":
        low, high = _representable(low, a.dtype), _representable(high, a.dtype)
    if low is None or high is None:
        clipped = a if low is None else np.maximum(a, low)
        clipped = snapshot(clipped) if high is None else np.minimum(clipped, high)
    else:
        clipped = arithmetic.clip(a, operand(low), operand(high))
    return clipped if out is None else store(out, clipped, "clip")


@implements(np.round, np.around)
def round_(a: Array, decimals: int = 0) -> Array:
    value = innermost(a)
    if not is_traced(value):
        return np.round(value, decimals)
    if a.dtype.kind in "biu" and decimals >= 0:
        return snapshot(a)
    scale = 10.0 ** abs(decimals)
    return cast(np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale, a.dtype)


@implements(np.divmod)
def divmod_(x: Any, y: Any) -> tuple[Array, Array]:
    return np.floor_divide(x, y), np.remainder(x, y)


@implements(np.copyto)
def copyto(dst: Array, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src = operand(src)
    of = type_of(src)
    if not np.can_cast(common_dtype(of, type_of(dst)) if of.weak else of.dtype, dst.dtype, casting):
        raise TypeError(f"Cannot cast array data from {of.dtype} to {dst.dtype} according to the rule {casting!r}")
    store(dst, indexing.fitted(src, dst.shape, dst.dtype), "copyto", where)

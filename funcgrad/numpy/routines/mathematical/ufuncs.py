"""Elementwise functions, and NumPy's ufunc protocol."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core.errors import TracingError
from funcgrad.core.primitive import Primitive, registry
from funcgrad.core.tracer import bind, innermost, is_traced, snapshot
from funcgrad.core.types import Array, type_of
from funcgrad.numpy.arrays import containers, dispatch, indexing, views
from funcgrad.numpy.arrays.array_likes import is_lazy, is_pandas, pandas_support, refuse_stripping_caller
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import READY, array, nonzero, operand
from funcgrad.numpy.arrays.outputs import store, store_exactly
from funcgrad.numpy.routines.mathematical.ufunc_methods import METHODS
from funcgrad.ops import arithmetic, floats, logic, norms, transcendental  # noqa: F401
from funcgrad.ops.casts import astype, cast, weaken
from funcgrad.ops.families import common_dtype, promotable, types_of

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


def loop_operands(ufunc: np.ufunc, args: Sequence[Any], dtype: Any = None, casting: Any = "same_kind") -> list[Array]:
    """A ufunc's arguments, cast to the dtypes that NumPy computes it in."""
    operands = [*map(operand, args)]
    types = types_of(operands)
    given = [of.dtype for of in types] if all(of.weak for of in types) else map(promotable, types)
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    dtypes = ufunc.resolve_dtypes((*given, *(None,) * ufunc.nout), signature=signature, casting=casting)
    return [cast(x, dtype) for x, dtype in zip(operands, dtypes, strict=False)]


def _call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    **core_axes: Any,
) -> Any:
    if unsupported := [name for name in core_axes if not ufunc.signature]:
        dispatch.refuse(f"{dispatch.name_of(ufunc)} with {', '.join(unsupported)}", "Leave that out.")
    if dtype is not None or casting != "same_kind":
        inputs = tuple(loop_operands(ufunc, inputs, dtype, casting))
    with np.errstate(all=None if where is True else "ignore"):  # NumPy never computes the entries that it skips
        result = dispatch.call(ufunc, inputs, core_axes)

    def deliver(result: Array, out: Array) -> Array:
        if out is not None:
            return store(out, result, ufunc.__name__, where, casting)
        result = result if order == "K" else np.copy(result, order)[()]
        return result if where is True else np.where(where, result, result.dtype.type(0))[()]

    results = tuple(map(deliver, result if ufunc.nout > 1 else (result,), out or (None,) * ufunc.nout))
    return results if ufunc.nout > 1 else results[0]


def array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    for x in inputs:
        if x is self:
            continue
        if type(x) is np.ndarray:
            refuse_stripping_caller()
        elif type(x) not in READY and is_pandas(type(x)):
            return pandas_support().apply_ufunc(ufunc, method, *inputs, **kwargs)
        elif type(x) not in READY and is_lazy(x):
            return NotImplemented
        elif type(x) not in READY and containers.is_container(type(x)):
            result = containers.overridden(getattr(ufunc, method), inputs, kwargs)
            if result is not NotImplemented:
                return result
    try:
        if method == "__call__":
            return _call(ufunc, *inputs, **kwargs) if kwargs else dispatch.lookup(ufunc)(*inputs)
        return _call_method(ufunc, method, *inputs, **kwargs)
    except TracingError as refusal:
        return dispatch.despite(refusal, ufunc, getattr(ufunc, method), inputs, kwargs)


def _call_method(ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    out = kwargs.pop("out", None) if method != "outer" else None
    result = METHODS[method](ufunc, *inputs, **kwargs)
    return result if out is None else store_exactly(out[0], result, f"{ufunc.__name__}.{method}")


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
        return nonzero(condition, "np.where with one argument", "Use np.where(condition, x, y).")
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


class _Witness:
    """It learns which ufunc a plain array's method calls, where NumPy has no public name for that."""

    def __array_ufunc__(self, ufunc: np.ufunc, *_: Any, **__: Any) -> np.ufunc:
        return ufunc


_CLIP = np.zeros(0).clip(0, _Witness())  # type: ignore[call-overload]


@implements(np.clip, _CLIP)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Array:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if type(a) not in READY and is_pandas(type(a)) and hasattr(a, "iloc"):
        return pandas_support().promoted(a).clip(low, high, out=out)
    if not READY.issuperset(map(type, (low, high))) and any(map(is_pandas, map(type, (low, high)))):
        bounds = -np.inf if low is None else low, np.inf if high is None else high
        return pandas_support().apply_ufunc(_CLIP, "__call__", a, *bounds, out=None if out is None else (out,))
    a = array(a)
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

"""Python's own functions of numbers, for traced values. Each gives a traced Python number, as the original would."""

import builtins
import cmath
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.tracer import Tracer, innermost
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.array_likes import is_lazy
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.numpy.methods.scalars import UFUNCS, math_call
from funcgrad.ops.casts import cast, stop_gradient, weaken

_IN_BOTH = "exp log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh isnan isinf isfinite"
_REAL_ONLY = "exp2 expm1 log2 log1p cbrt fabs pow atan2 copysign fmod degrees radians"


def _number(x: Any, kind: type) -> Array:
    x = array(x)
    if x.shape:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    return cast(x[()], np.dtype(kind))


def _on_values(x: Any) -> Any:
    return [*map(_on_values, x)] if type(x) in (list, tuple) else innermost(x)


def _following(original: Callable[..., Any], traceable: Callable[..., Array]) -> Callable[..., Any]:
    name = original.__name__
    primitive = UFUNCS.get(getattr(np, name, None)) if getattr(math, name, None) is original else None

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if primitive and not kwargs and (out := math_call(original, primitive, args)) is not None:
            return out
        if first_traced([*args, *kwargs.values()]) is None:
            return original(*args, **kwargs)
        values = _on_values(args)
        if first_traced(values) is None and not kwargs:
            original(*values)  # for its errors: math.sqrt(-1) raises where np.sqrt gives NaN
        return weaken(traceable(*args, **kwargs))

    return replacement


def _of(kind: type, function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: function(*(_number(x, kind) for x in args))


def _special(name: str) -> Callable[[Array], Array]:
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


def _log(x: Array, base: Array = None) -> Array:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _norm(*coordinates: Any) -> Array:
    """A chain of `np.hypot` would have a kink wherever the first two coordinates are 0."""
    vector = np.stack(coordinates)
    peak = np.max(abs(stop_gradient(vector)))
    scale = np.where(np.isfinite(peak) & (peak > 0), peak, 1.0)  # the squares must stay in range
    return np.linalg.norm(vector / scale) * scale


def _fsum(items: Any) -> Any:
    items = list(items)
    return math.fsum(items) if first_traced(items) is None else weaken(sum(_number(x, float) for x in items))


def _complex(real: Any = 0, imag: Any = 0) -> Array:
    return _number(real, complex) + 1j * _number(imag, complex)


def _type(*args: Any, **kwargs: Any) -> Any:
    stands_in = len(args) == 1 and (isinstance(args[0], Tracer) or is_lazy(args[0]))
    return args[0].__class__ if stands_in else type(*args, **kwargs)


def item(x: Array, *index: Any) -> Any:
    if not index and x.size != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    index = index[0] if len(index) == 1 and type(index[0]) is tuple else index
    return weaken(x[index] if len(index) > 1 else np.ravel(x)[index[0] if index else 0])


def tolist(x: Array) -> Any:
    return [*map(tolist, x)] if x.shape else item(x)


def _scalar_type(kind: type) -> Callable[..., Array]:
    def convert(*args: Any) -> Array:
        if first_traced(args) is None:
            return kind(*args)
        x = array(*args)
        return x.astype(kind, copy=False) if x.shape else _number(x, kind)

    return convert


_TRACEABLE: dict[Any, Callable[..., Array]] = {
    **{getattr(math, name): _of(float, getattr(np, name)) for name in f"{_IN_BOTH} {_REAL_ONLY}".split()},
    **{getattr(cmath, name): _of(complex, getattr(np, name)) for name in _IN_BOTH.split()},
    math.log: _of(float, _log),
    math.hypot: _of(float, _norm),
    math.dist: lambda p, q: _norm(*(_number(a, float) - _number(b, float) for a, b in zip(p, q, strict=True))),
    math.erf: _of(float, _special("erf")),
    math.erfc: _of(float, _special("erfc")),
    math.gamma: _of(float, _special("gamma")),
    math.lgamma: _of(float, _special("gammaln")),
    math.isclose: lambda a, b, rel_tol=1e-9, abs_tol=0.0: math.isclose(
        innermost(a), innermost(b), rel_tol=rel_tol, abs_tol=abs_tol
    ),
    cmath.log: _of(complex, _log),
    cmath.phase: _of(complex, np.angle),
    cmath.rect: _of(float, lambda r, phi: r * np.exp(1j * phi)),
    builtins.float: _of(float, lambda x: x),
    builtins.complex: _complex,
}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{original: _following(original, traceable) for original, traceable in _TRACEABLE.items()},
    **{kind: _scalar_type(kind) for kind in (np.float16, np.float32, np.float64, np.complex64, np.complex128)},
    math.fsum: _fsum,
    builtins.type: _type,
}

"""The quick path for arithmetic on scalars whose values are plain. Anything else takes the general operator."""

import math
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, registry
from funcgrad.core.tracer import ScalarTracer, WeakTracer, capturing_trace
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.array_likes import refuse_stripping_caller
from funcgrad.numpy.routines.mathematical import ufuncs
from funcgrad.ops import arithmetic, logic

Method = Callable[..., Any]

_FLOATS = frozenset({np.float64, np.float32, float})
_DOUBLES = frozenset({np.float64, np.int64, float, int})  # among which every operation is done in float64
NUMBERS = _FLOATS | _DOUBLES
TRACERS = frozenset({ScalarTracer, WeakTracer})
_WEAK = frozenset({WeakTracer, float, int})
_TINY = sys.float_info.min

_ARITHMETIC = {
    **{"add": arithmetic.add, "sub": arithmetic.subtract, "mul": arithmetic.multiply, "truediv": arithmetic.divide},
    **{"pow": arithmetic.power, "mod": arithmetic.remainder, "floordiv": logic.floor_divide},
}
_COMPARISONS = {
    **{"lt": logic.less, "le": logic.less_equal, "eq": logic.equal},
    **{"gt": logic.greater, "ge": logic.greater_equal, "ne": logic.not_equal},
}
# Python's operators round as these ufuncs do, in a tenth of the time.
_IN_PYTHON = {
    (_ARITHMETIC | _COMPARISONS)[name]: getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", *_COMPARISONS)
}
# The ufuncs of floats that are one primitive each, with a rule for every argument or for none.
UFUNCS: dict[Any, Primitive] = {
    ufunc: p
    for p in registry.values()
    if type(ufunc := p.forward) is np.ufunc and ufunc in dispatch.implementations and p.vjps is not None
    if all(p.vjps) and {f"{'d' * ufunc.nin}->{out}" for out in "d?"} & {*ufunc.types}
}


def unary(primitive: Primitive, x: Array, weak: bool) -> Array | None:
    """`primitive(x)` for a scalar tracer, or None if the quick path does not apply."""
    if type(a := x.value) not in _FLOATS or not x.owner.quick or capturing_trace():
        return None
    out = primitive.forward(a)
    if not primitive.vjps:
        return out.item() if weak else out
    return x.owner.record_scalar(primitive, (a, out), x.payload, None, weak)


def binary(primitive: Primitive, x: Any, y: Any, weak: bool) -> Array | None:
    """`primitive(x, y)`, of which one is a scalar tracer, or None if the quick path does not apply."""
    if type(x) in TRACERS:
        trace, a, left = x.owner, x.value, x.payload
        if type(y) not in TRACERS:
            b, right = y, None
        elif y.owner is trace:
            b, right = y.value, y.payload
        else:
            return None
    else:
        trace, a, left, b, right = y.owner, x, None, y.value, y.payload
    if not trace.quick or capturing_trace():
        return None
    if type(a) in _DOUBLES and type(b) in _DOUBLES and b and primitive in _IN_PYTHON:
        out = _IN_PYTHON[primitive](float(a), float(b))
        if type(out) is bool:
            return out if weak else np.True_ if out else np.False_
        # Outside this range NumPy may have a warning to give.
        out = np.float64(out) if _TINY < abs(out) < math.inf else primitive.forward(a, b)
    elif type(a) in NUMBERS and type(b) in NUMBERS:
        out = primitive.forward(a, b)
    else:
        return None
    if not primitive.vjps:
        return out.item() if weak else out
    return trace.record_scalar(primitive, (a, b, out), left, right, weak)


def math_call(function: Method, primitive: Primitive, args: tuple) -> Array | None:
    """A function of `math` that `primitive` computes in float64, or None if the quick path does not apply."""
    values, slots, trace = [], [], None
    for x in args:
        slot = None
        if type(x) in TRACERS and (trace is None or x.owner is trace):
            trace, slot, x = x.owner, x.payload, x.value
        if type(x) not in NUMBERS:
            return None
        values.append(x)
        slots.append(slot)
    if trace is None:
        return function(*args)
    if len(args) != primitive.forward.nin or np.float32 in map(type, values) or not trace.quick or capturing_trace():  # type: ignore[attr-defined]
        return None
    function(*values)  # for its errors: math.sqrt(-1) raises where np.sqrt gives NaN
    values = [*map(np.float64, values)]
    out = primitive.forward(*values)
    if not primitive.vjps:
        return out.item()
    return trace.record_scalar(primitive, (*values, out), slots[0], slots[1] if len(slots) > 1 else None, True)


def _unary(primitive: Primitive, general: Method, weak: bool) -> Method:
    return lambda self: general(self) if (out := unary(primitive, self, weak)) is None else out


def _binary(primitive: Primitive, general: Method, weak: bool) -> Method:
    def apply(self: Array, other: Any) -> Array:
        out = binary(primitive, self, other, weak and type(other) in _WEAK)
        return general(self, other) if out is None else out

    return apply


def _reflected(primitive: Primitive, general: Method, weak: bool) -> Method:
    def apply(self: Array, other: Any) -> Array:
        out = binary(primitive, other, self, weak and type(other) in _WEAK)
        return general(self, other) if out is None else out

    return apply


def _power(general: Method, weak: bool) -> Method:
    def apply(self: Array, other: Any) -> Array:
        if type(other) is int and other == 2:
            out = unary(arithmetic.square, self, weak)
        else:
            out = binary(arithmetic.power, self, other, weak and type(other) in _WEAK)
        return general(self, other) if out is None else out

    return apply


def quickened(general: Mapping[str, Method], weak: bool) -> dict[str, Method]:
    """Operators by name, each with the quick path in front if it has one. With `weak`, they are a Python number's."""
    return {
        **general,
        **{name: _binary(p, general[name], weak) for name, p in (_ARITHMETIC | _COMPARISONS).items()},
        **{f"r{name}": _reflected(p, general[f"r{name}"], weak) for name, p in _ARITHMETIC.items()},
        "pow": _power(general["pow"], weak),
        "neg": _unary(arithmetic.negative, general["neg"], weak),
        "abs": _unary(arithmetic.absolute, general["abs"], weak),
    }


def array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """A NumPy scalar's operators come this way too, when the tracer is on their right."""
    if method == "__call__" and not kwargs and (primitive := UFUNCS.get(ufunc)):
        out = unary(primitive, self, False) if len(inputs) == 1 else binary(primitive, inputs[0], inputs[1], False)
        if out is not None:
            return out
    if np.ndarray in map(type, inputs):
        refuse_stripping_caller()  # it looks at our caller
    return ufuncs.array_ufunc(self, ufunc, method, *inputs, **kwargs)

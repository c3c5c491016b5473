"""The quick path for arithmetic on scalars whose values are plain. Anything else takes the general operator."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy import float64, ndarray  # Python cannot cache a lookup in NumPy's namespace

from funcgrad.core.errors import TracingWarning, warn
from funcgrad.core.primitive import Primitive, registry
from funcgrad.core.tracer import ArrayTracer, ScalarTracer, WeakTracer, capturing_trace
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.array_likes import refuse_stripping_caller
from funcgrad.numpy.arrays.entries import NUMBERS
from funcgrad.numpy.routines.mathematical import ufuncs
from funcgrad.ops import arithmetic, logic

Method = Callable[..., Any]

_FLOATS = frozenset({np.float64, np.float32, float})
_DOUBLES = NUMBERS - {np.float32}  # among which every operation is done in float64
TRACERS = frozenset({ScalarTracer, WeakTracer})
_WEAK = frozenset({WeakTracer, float, int})
_TINY, _HUGE = sys.float_info.min, math.inf
_BOOLS = np.False_, np.True_
# Some of SciPy's solvers are Python that runs on tracers. A comparison made there is the only sign of it.
_SOLVERS = frozenset({"scipy.optimize._zeros_py", "scipy.optimize._optimize"})
_ITERATIONS = (
    "the steps of one of SciPy's solvers are being differentiated, which can give a wrong slope. Transform "
    "fg.adapt(f), or import the solver from funcgrad.scipy.optimize."
)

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


def _unary(primitive: Primitive, general: Method, weak: bool = False) -> Method:
    def apply(self: Array) -> Array:
        if type(x := self.value) not in _FLOATS or not self.owner.quick or capturing_trace():
            return general(self)
        out = primitive.forward(x)
        if not primitive.vjps:
            return out.item() if weak else out
        return self.owner.record_scalar(primitive.name, self.payload, None, x, None, out, weak)

    return apply


def _binary(primitive: Primitive, general: Method, weak: bool = False, reflected: bool = False) -> Method:
    in_python, forward, differentiable = _IN_PYTHON.get(primitive), primitive.forward, bool(primitive.vjps)

    def apply(self: Array, other: Any) -> Array:
        if not differentiable and sys._getframe(1).f_globals.get("__name__") in _SOLVERS and self.owner.keeps_values:
            warn(TracingWarning, _ITERATIONS)
        if (kind := type(other)) is ArrayTracer or not (trace := self.owner).quick or capturing_trace():
            return general(self, other)
        x, left = self.value, self.payload
        if (kind is ScalarTracer or kind is WeakTracer) and other.owner is trace:
            y, right = other.value, other.payload
        else:
            y, right = other, None
        if reflected:
            x, left, y, right = y, right, x, left
        if in_python and type(x) in _DOUBLES and type(y) in _DOUBLES and (y or primitive is not arithmetic.divide):
            out = in_python(float(x), float(y))
            if not differentiable:
                return out if weak and kind in _WEAK else _BOOLS[out]
            # Near 0 and infinity NumPy may have a warning to give, unless an operand is 0.
            out = float64(out) if _TINY < out < _HUGE or _TINY < -out < _HUGE or out == x == 0 else forward(x, y)
        elif type(x) in NUMBERS and type(y) in NUMBERS:
            out = forward(x, y)
            if not differentiable:
                return out.item() if weak and kind in _WEAK else out
        else:
            return general(self, other)
        return trace.record_scalar(primitive.name, left, right, x, y, out, weak and kind in _WEAK)

    return apply


def _power(general: Method, weak: bool) -> Method:
    square, power = _unary(arithmetic.square, lambda x: general(x, 2), weak), _binary(arithmetic.power, general, weak)
    return lambda self, other: square(self) if type(other) is int and other == 2 else power(self, other)


def quickened(general: Mapping[str, Method], weak: bool) -> dict[str, Method]:
    """Operators by name, each with the quick path in front if it has one. With `weak`, they are a Python number's."""
    return {
        **general,
        **{name: _binary(p, general[name], weak) for name, p in (_ARITHMETIC | _COMPARISONS).items()},
        **{f"r{name}": _binary(p, general[f"r{name}"], weak, reflected=True) for name, p in _ARITHMETIC.items()},
        "pow": _power(general["pow"], weak),
        "neg": _unary(arithmetic.negative, general["neg"], weak),
        "abs": _unary(arithmetic.absolute, general["abs"], weak),
    }


@functools.cache
def _ufunc_method(ufunc: Any, reflected: bool) -> Method:
    """A ufunc as a method of its first argument, or of its second. It gives None if the quick path does not apply."""
    if ufunc.nin == 1:
        return _unary(UFUNCS[ufunc], lambda *_: None)
    return _binary(UFUNCS[ufunc], lambda *_: None, reflected=reflected)


def array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """A NumPy scalar's operators come this way too, when the tracer is on their right."""
    if ndarray in map(type, inputs):
        refuse_stripping_caller()  # here, since it looks at our caller
    elif method == "__call__" and not kwargs and ufunc in UFUNCS:
        out = _ufunc_method(ufunc, False)(*inputs) if inputs[0] is self else _ufunc_method(ufunc, True)(self, inputs[0])
        if out is not None:
            return out
    return ufuncs.array_ufunc(self, ufunc, method, *inputs, **kwargs)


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
    ufunc: Any = primitive.forward
    if len(args) != ufunc.nin or not trace.quick or capturing_trace():
        return None
    function(*values)  # for its errors: math.sqrt(-1) raises where np.sqrt gives NaN
    values = [*map(float64, values)]
    out = ufunc(*values)
    if not primitive.vjps:
        return out.item()
    right, y = (slots[1], values[1]) if len(args) > 1 else (None, None)
    return trace.record_scalar(primitive.name, slots[0], right, values[0], y, out, True)

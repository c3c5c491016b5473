"""The integrals of functions in `scipy.integrate`: `quad` and its kin."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import integrate

from funcgrad.adaptation import hooks
from funcgrad.core.errors import ConversionError, TracingError
from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.types import Array, ArrayType, type_of
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import strong, weaken
from funcgrad.scipy.replacements import replacements, replaces
from funcgrad.scipy.solving.callbacks import mapped, staged, uncompilable
from funcgrad.scipy.solving.calls import Call, constant, follows, refuse
from funcgrad.scipy.solving.integrals import Integral, interior, packed, unpacked
from funcgrad.scipy.solving.results import estimate, real
from funcgrad.transforms.closures import Closure
from funcgrad.transforms.rules import Flat

_NOT_FOR_QUADPACK = "func", "f", "a", "b", "points", "full_output", "complex_func", "workers"
_OPTION = "{} has no derivative in its options, such as wvar. Multiply the integrand by the weight."


def _integrand(call: Call, f: Any, args: Sequence[Any], ends: Sequence[Array]) -> tuple[Flat, list[Array], ArrayType]:
    """`f` as a function of the values that it closes over and of `t`; those values; and the type of its result."""
    types: list[ArrayType] = []

    def vector(t: Array) -> Array:
        types[:] = [type_of(result := strong(array(hooks.resolve(f)(t, *args))))]
        return packed([result])

    try:
        body = staged(call.name, vector, [interior(*ends[:2])], capture=True)
        return body.graph, body.consts, types[0]
    except TracingError as error:
        closure = Closure(call.name, [f, args], [])
        if any(is_traced(innermost(x)) for x in (*closure.values, *ends)):
            uncompilable(error)

    def in_python(*values: Array) -> list[Array]:
        with closure.holding(values[:-1]):
            result = vector(values[-1])
        if is_traced(result) and not any(map(is_traced, values)):
            raise TracingError(f"{call.name} cannot find a traced value that its integrand uses. Pass it in args.")
        return [result]

    in_python(*map(innermost, closure.values), innermost(interior(*ends[:2])))
    return in_python, [*map(strong, closure.values)], types[0]


@follows(integrate.quad, integrate.quad_vec)
def _quad(call: Call) -> Any:
    is_scalar, args = call.name == "quad", call.take_args()
    limits = call["a"], call["b"], *(() if call["points"] is None else call["points"])
    ends = [real(call.name, x).reshape(())[()] for x in limits]
    f, consts, of = _integrand(call, call["func" if is_scalar else "f"], args, ends)
    is_complex = of.dtype.kind == "c"
    if is_scalar and (np.prod(of.shape) != 1 or (is_complex and not call["complex_func"])):
        raise TypeError(f"quad needs an integrand that returns a real number, not {of}. Use quad_vec or complex_func.")
    options = {name: x for name, x in call.given.items() if name not in _NOT_FOR_QUADPACK}
    try:
        options = mapped(constant, options)
    except ConversionError:
        raise TracingError(_OPTION.format(call.name)) from None
    size = int(np.prod(of.shape)) * (1 + is_complex)
    vector, error, count = Integral(call.solver, options, f, len(consts), size)(*consts, *ends)
    (value,), error = unpacked(vector, [of]), estimate(call.solver, "estimate of its error", error, vector)
    if is_scalar:
        results: tuple[Any, ...] = (
            weaken(value.reshape(()) + (0j if call["complex_func"] else 0)),
            weaken(error),
            {"neval": count},
        )
    else:
        results = value, error, SimpleNamespace(success=True, status=0, neval=count)
    return results[: 3 if call["full_output"] else 2]


def _called(x: Any, *args: Any) -> Any:
    return hooks.resolve(x)(*args) if callable(x) else x


def _nested(f: Callable[..., Any], ranges: Sequence[Any], options: Sequence[Any], *outer: Any) -> Any:
    """`f`'s first argument is the innermost. A range or its options may be a function of the variables outside it."""
    inner = f if len(ranges) == 1 else lambda *xs: _nested(f, ranges[:-1], options[:-1], *xs)[0]
    return quad(inner, *_called(ranges[-1], *outer), args=outer, **_called(options[-1], *outer))


@follows(integrate.nquad)
def _nquad(call: Call) -> Any:
    if call["full_output"]:
        raise TracingError("funcgrad cannot count the evaluations of nquad for full_output. Leave that out.")
    ranges, options = call["ranges"], call["opts"] or {}
    options = [options] * len(ranges) if isinstance(options, dict) else options
    return _nested(call["func"], ranges, options, *(() if call["args"] is None else call["args"]))


@follows(integrate.dblquad, integrate.tplquad)
def _multiple(call: Call) -> Any:
    g, h, q, r = (call[name] for name in ("gfun", "hfun", "qfun", "rfun"))
    ranges = [lambda x, *_: (_called(g, x), _called(h, x)), (call["a"], call["b"])]
    if call.name == "tplquad":
        ranges.insert(0, lambda y, x, *_: (_called(q, x, y), _called(r, x, y)))
    options = [{name: call[name] for name in ("epsabs", "epsrel")}] * len(ranges)
    return _nested(call["func"], ranges, options, *call.take_args(unpacked=True))


@replaces(integrate.fixed_quad, solver=True)
def fixed_quad(func: Callable[..., Any], a: Any, b: Any, args: Sequence[Any] = (), n: int = 5) -> Any:
    """A fixed rule is array code, and has the derivative of that sum."""
    return hooks.recompiled(integrate.fixed_quad)(func, a, b, args, n)


quad, quad_vec, dblquad, tplquad, nquad = (
    replacements[id(getattr(integrate, name))] for name in ("quad", "quad_vec", "dblquad", "tplquad", "nquad")
)
cubature, nsum, tanhsinh = map(refuse, (integrate.cubature, integrate.nsum, integrate.tanhsinh))

__all__ = ["cubature", "dblquad", "fixed_quad", "nquad", "nsum", "quad", "quad_vec", "tanhsinh", "tplquad"]

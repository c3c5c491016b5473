"""The methods of NumPy's `Generator`, for traced parameters and for staged code.

A location or a scale is applied to a standard draw, as NumPy applies it, which gives the pathwise derivative.
"""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.control import streams
from funcgrad.control.draws import Request, draw, refuse_derivative
from funcgrad.control.guards import is_differentiated
from funcgrad.core import journal
from funcgrad.core.tracer import bind, is_traced, snapshot
from funcgrad.core.types import Array, ArrayType, Params, Shape, shape_of, type_of
from funcgrad.numpy.arrays import untraced, views
from funcgrad.numpy.arrays.operands import concrete, is_abstract, operand
from funcgrad.ops import bit_generators, casts, checks
from funcgrad.ops.reuse import Box

_FLOAT, _INT = np.dtype(np.float64), np.dtype(np.int64)
# The methods whose parameters broadcast against each other, and are neither locations nor scales.
_CONTINUOUS = {
    "beta": "a b",
    "chisquare": "df",
    "f": "dfnum dfden",
    "noncentral_chisquare": "df nonc",
    "noncentral_f": "dfnum dfden nonc",
    "pareto": "a",
    "power": "a",
    "standard_cauchy": "",
    "standard_t": "df",
    "triangular": "left mode right",
    "vonmises": "mu kappa",
    "wald": "mean scale",
    "weibull": "a",
}
_DISCRETE = {
    "binomial": "n p",
    "geometric": "p",
    "hypergeometric": "ngood nbad nsample",
    "logseries": "p",
    "negative_binomial": "n p",
    "zipf": "a",
}


def _number(x: Any) -> Array:
    """A parameter as an operand that later writes do not reach."""
    return x if casts.is_long(x) else snapshot(operand(untraced.contents(x)))


def _real(x: Any) -> Array:
    """NumPy computes in double precision, whatever the parameters are."""
    x = _number(x)
    if type_of(x).dtype.kind == "c":
        raise TypeError("the parameters of a distribution must be real")
    return casts.cast(x, _FLOAT)


def _sizes(size: Any) -> Shape | None:
    return (
        None if size is None else tuple(map(operator.index, size if np.ndim(size) or type(size) is tuple else [size]))
    )


def _shape(size: Any, *shapes: Shape) -> Shape:
    """The shape of the draws for parameters of these shapes."""
    common = np.broadcast_shapes(*shapes)
    if (size := _sizes(size)) is not None and np.broadcast_shapes(size, common) != size:
        raise ValueError(f"Output size {size} is not compatible with broadcast dimensions of inputs {common}.")
    return common if size is None else size


def _dressed(x: Array, size: Any) -> Any:
    """Without a size, a single draw is a Python number."""
    if shape_of(x):
        return x
    return casts.weaken(x) if size is None else views.as_array(x) if is_traced(x) else np.asarray(x)


class _Refusal(functools.partial):
    def __repr__(self) -> str:
        return self.args[0]


@functools.cache
def _refusal(kind: Any, message: str) -> _Refusal:
    return _Refusal(kind, message)


def _refuse_if(bad: Array, kind: Any, message: str) -> None:
    bad = np.any(bad) if shape_of(bad) else bad
    if is_traced(bad):
        bind(checks.fail, [bad], {"error": _refusal(kind, message)})
    elif bad:
        raise kind(message)


def _scale(x: Any, name: str = "scale") -> Array:
    value = casts.stop_gradient(x := _real(x))
    with np.errstate(all="ignore"):  # NumPy refuses -0.0 too
        _refuse_if((value < 0) | (1 / value < 0), ValueError, f"{name} < 0")
    return x


def _filled(out: Any, x: Array) -> Any:
    if out is None:
        return x
    if out.dtype != x.dtype:
        raise TypeError(f"Supplied output array has the wrong type. Expected {x.dtype}, got {out.dtype}")
    if out.shape != x.shape:
        raise ValueError("size must match out.shape when used together")
    layout = out.value if untraced.is_untraced(out) else views.memory_layout(out)
    if not layout.flags.forc:
        raise ValueError("Supplied output array must be contiguous, writable, aligned, and in machine byte-order.")
    out[...] = x if layout.flags.c_contiguous else x.reshape(x.shape[::-1]).T
    return out


def _picked(items: Any, index: Array, axis: int) -> Any:
    if not is_traced(items := items if is_traced(items) else np.asarray(items)) and items.dtype.kind not in "biufc":
        return items.take(concrete(index, "a choice among objects", "Choose an index instead"), axis)
    key = (slice(None),) * np.lib.array_utils.normalize_axis_index(axis, items.ndim) + (index,)
    return (items[key] if is_traced(items) or not is_traced(index) else untraced.looked_up(items, key)).copy()


def _population(x: Any) -> Any:
    x = untraced.contents(x)
    return operand(x) if untraced.first_traced([x]) is not None else np.asarray(x)


class _Sampler:
    """Its public methods have the signatures of the generator's."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def _draw(
        self, method: str, of: ArrayType, parameters: dict[str, Any], /, advance: bool = True, **options: Any
    ) -> Any:
        """`generator.method(**parameters, **options)`, as an array or a NumPy scalar."""
        options |= {name: x for name, x in parameters.items() if casts.is_long(x)}
        parameters = {name: x for name, x in parameters.items() if name not in options}
        for name, x in parameters.items():
            if of.dtype.kind != "f":
                parameters[name] = casts.stop_gradient(x) if is_traced(x) else x
            elif is_differentiated(x):
                refuse_derivative(method, name)
        bits, abstract = self._generator.bit_generator, any(map(is_abstract, parameters.values()))
        if not (found := _streams_for(bits, abstract)):
            given = {name: concrete(x, f"a parameter of `{method}`", "Draw outside") for name, x in parameters.items()}
            generator = self._generator if advance else copy.deepcopy(self._generator)
            return np.asarray(getattr(generator, method)(**given, **options), of.dtype)[()]
        request = Request(type(bits).__name__, method, tuple(parameters), tuple(options.items()), of)
        state, x = draw(handle := found.handle(bits), *map(casts.strong, parameters.values()), request=request)
        if advance:
            views.write(handle, state)
        return x

    def _each(self, method: str, dtype: np.dtype, size: Any, given: dict[str, Any], /, **options: Any) -> Array:
        """A draw for each entry of the broadcast parameters."""
        parameters = {name: _number(x) for name, x in given.items()}
        shape = _shape(size, *(shape_of(x) for x in parameters.values()))
        return self._draw(method, ArrayType(shape, dtype), parameters, size=shape or None, **options)

    def _tabled(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        names = [*(_CONTINUOUS | _DISCRETE)[method].split(), "size"]
        given = dict(**dict(zip(names, args, strict=False)), **kwargs)
        if len(args) > len(names) or {*given, "size"} != {*names}:
            raise TypeError(f"{method}() takes the arguments {', '.join(names)}")
        size, dtype = given.pop("size", None), _FLOAT if method in _CONTINUOUS else _INT
        return _dressed(self._each(method, dtype, size, {name: given[name] for name in names[:-1]}), size)

    def _standard(self, name: str, size: Any, dtype: Any, out: Any, given: dict[str, Any], **options: Any) -> Any:
        size, dtype = out.shape if size is None and out is not None else size, np.dtype(dtype)
        x = self._each(name, dtype, size, given, dtype=dtype, **options)
        if out is not None:
            return _filled(out, x)
        return _dressed(casts.cast(x, _FLOAT) if size is None and not x.shape else x, size)

    def _moved(self, method: str, loc: Array | None, scale: Array, size: Any, **given: Any) -> Any:
        shape = _shape(size, *(shape_of(_number(x)) for x in (loc, scale, *given.values()) if x is not None))
        x = self._each(method, _FLOAT, shape, given)
        x = x if type(scale) is np.float64 and scale == 1 else scale * x
        return _dressed(x if loc is None else loc + x, size)

    def random(self, size: Any = None, dtype: Any = _FLOAT, out: Any = None) -> Any:
        return self._standard("random", size, dtype, out, {})

    def standard_normal(self, size: Any = None, dtype: Any = _FLOAT, out: Any = None) -> Any:
        return self._standard("standard_normal", size, dtype, out, {})

    def standard_exponential(self, size: Any = None, dtype: Any = _FLOAT, method: str = "zig", out: Any = None) -> Any:
        return self._standard("standard_exponential", size, dtype, out, {}, method=method)

    def standard_gamma(self, shape: Any, size: Any = None, dtype: Any = _FLOAT, out: Any = None) -> Any:
        return self._standard("standard_gamma", size, dtype, out, {"shape": shape})

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._moved("standard_normal", _real(loc), _scale(scale), size)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._moved("laplace", _real(loc), _scale(scale), size)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._moved("logistic", _real(loc), _scale(scale), size)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._moved("gumbel", _real(loc), _scale(scale), size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return self._moved("standard_exponential", None, _scale(scale), size)

    def rayleigh(self, scale: Any = 1.0, size: Any = None) -> Any:
        return self._moved("rayleigh", None, _scale(scale), size)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        return self._moved("standard_gamma", None, _scale(scale), size, shape=shape)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        width = _real(high) - (low := _real(low))
        _refuse_if(~np.isfinite(width), OverflowError, "high - low range exceeds valid bounds")
        return self._moved("random", low, _scale(width, "high - low"), size)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        """NumPy's own value, since `exp` may round otherwise, times a 1 that has the derivative."""
        mean, sigma = _real(mean), _real(sigma)
        fixed = {"mean": casts.stop_gradient(mean), "sigma": casts.stop_gradient(sigma)}
        of, one = ArrayType(_shape(size, mean.shape, sigma.shape), _FLOAT), 1.0
        if is_traced(mean) or is_traced(sigma):
            z = self._draw("standard_normal", of, {}, advance=False, size=of.shape or None)
            one = np.exp(mean - fixed["mean"] + (sigma - fixed["sigma"]) * z)
        return _dressed(self._each("lognormal", _FLOAT, of.shape, fixed) * one, size)

    def multivariate_normal(
        self, mean: Any, cov: Any, size: Any = None, check_valid: str = "warn", tol: float = 1e-8, **options: Any
    ) -> Any:
        mean, size = _real(mean), _sizes(size)
        of, given = ArrayType((*(size or ()), *mean.shape), _FLOAT), {"mean": np.zeros(mean.shape), "cov": _real(cov)}
        return mean + self._draw(
            "multivariate_normal", of, given, size=size, check_valid=check_valid, tol=tol, **options
        )

    def dirichlet(self, alpha: Any, size: Any = None) -> Any:
        alpha, size = _real(alpha), _sizes(size)
        return self._draw("dirichlet", ArrayType((*(size or ()), *alpha.shape), _FLOAT), {"alpha": alpha}, size=size)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        return _dressed(self._each("poisson", _INT, size, {"lam": lam}), size)

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Any:
        n, pvals = _number(n), _number(pvals)
        of = ArrayType((*_shape(size, shape_of(n), shape_of(pvals)[:-1]), *shape_of(pvals)[-1:]), _INT)
        return self._draw("multinomial", of, {"n": n, "pvals": pvals}, size=_sizes(size))

    def integers(self, low: Any, high: Any = None, size: Any = None, dtype: Any = _INT, endpoint: bool = False) -> Any:
        bounds = {"low": 0, "high": low} if high is None else {"low": low, "high": high}
        x = self._each("integers", np.dtype(dtype), size, bounds, dtype=np.dtype(dtype), endpoint=bool(endpoint))
        return x if size is None and dtype is not int and dtype is not bool else _dressed(x, size)

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Any:
        a, size = _population(a), _sizes(size)
        given = {"a": a.shape[axis] if a.shape else a[()]} | ({} if p is None else {"p": _number(p)})
        options: Params = {"size": size or None, "replace": bool(replace), "shuffle": bool(shuffle)}
        index = self._draw("choice", ArrayType(size or (), _INT), given, **options)
        return _picked(a, index, axis) if a.shape else _dressed(index, size)

    def _order(self, count: int) -> Array:
        return self._draw("permutation", ArrayType((max(count, 0),), _INT), {}, x=count)

    def permutation(self, x: Any, axis: int = 0) -> Any:
        x = _population(x)
        return _picked(x, self._order(x.shape[axis]), axis) if x.shape else self._order(operator.index(x))

    def shuffle(self, x: Any, axis: int = 0) -> None:
        if isinstance(x, np.ndarray):
            x[...] = self.permutation(x, axis)
            return
        journal.refuse_in_block(f"it shuffles a {type(x).__name__}")
        items = list(x)
        for i, j in enumerate(concrete(self._order(len(x)), "the order of a list", "Shuffle an array instead")):
            x[i] = items[j]


_METHODS = {*_CONTINUOUS, *_DISCRETE, *(name for name in vars(_Sampler) if not name.startswith("_"))}


def _streams_for(bits: Any, abstract: bool = False) -> streams.Streams | None:
    """The streams that a draw must join, or None if NumPy can make it now, as for a generator seeded in the call."""
    if (found := streams.current()) is None or not bit_generators.kind_of(bits):
        return None
    unrolling = (record := journal.rolling.get()) and record.refusal
    return found if journal.journal.get() or (abstract and not unrolling) or found.must_follow(bits) else None


def is_draw(callee: Any) -> bool:
    owner = getattr(callee, "__self__", None)
    return type(owner).__name__ == "Generator" and type(owner) is np.random.Generator and callee.__name__ in _METHODS


def is_staged_draw(callee: Any) -> bool:
    return is_draw(callee) and _streams_for(callee.__self__.bit_generator) is not None


def sample(callee: Any, on_plain_arrays: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a generator's method."""
    generator, name = callee.__self__, callee.__name__
    if untraced.first_traced([*args, *kwargs.values()]) is None and not _streams_for(generator.bit_generator):
        return on_plain_arrays(callee, *args, **kwargs)
    sampler = _Sampler(generator)
    method = getattr(sampler, name, None) or functools.partial(sampler._tabled, name)
    return untraced.adopted(Box(method(*args, **kwargs)))


def is_seeding(callee: Any) -> bool:
    """Whether it is one of `np.random`'s makers of generators."""
    makes = issubclass(type(callee), type) or getattr(callee, "__name__", "") == "default_rng"
    return makes and str(getattr(callee, "__module__", "")).startswith("numpy.random")


def seeded(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a generator. `jit` guards a traced seed."""

    def known(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(known, x))
        return concrete(x, "a seed", "Pass in a generator instead") if is_traced(x) else untraced.contents(x)

    return callee(*map(known, args), **{name: known(x) for name, x in kwargs.items()})


def deepcopy(x: Any, memo: dict[int, Any] | None = None) -> Any:
    """`copy.deepcopy`, which would miss the draws that a generator in `x` has yet to make."""
    result = copy.deepcopy(x, memo := {} if memo is None else memo)
    for original in memo.get(id(memo), ()):
        if bit_generators.kind_of(original):
            streams.expose(original)
    return result

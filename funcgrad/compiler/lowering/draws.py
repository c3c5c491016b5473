"""Lowering a draw from PCG64 to a call of NumPy's own C sampler.

Those check nothing. So parameters outside a usual range go to the generator's method, which raises if they are bad.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.compiler.ir.arrays import Constant, Lazy, View, size_of
from funcgrad.compiler.ir.llvm import BOOL, F32, F64, I64, Function, Value, Variable
from funcgrad.compiler.ir.plan import Callback, Native, When
from funcgrad.compiler.runtime import pcg64
from funcgrad.control import draws
from funcgrad.control.draws import Request
from funcgrad.core.errors import blame

_ANY, _SIZE, _POSITIVE, _CHANCE = (-1e300, 1e300), (0, 1e18), (1e-300, 1e300), (1e-300, 1)
# By method: the usual range of each parameter, and then any constants that the C function takes.
_SAMPLERS: dict[str, tuple[Any, ...]] = {
    "standard_normal": (),
    "standard_exponential": (),
    "standard_cauchy": (),
    "laplace": (0.0, 1.0),
    "logistic": (0.0, 1.0),
    "gumbel": (0.0, 1.0),
    "rayleigh": (1.0,),
    **dict.fromkeys(["standard_gamma", "chisquare", "standard_t", "pareto", "power", "weibull"], (_POSITIVE,)),
    **dict.fromkeys(["beta", "f", "wald", "noncentral_chisquare"], (_POSITIVE, _POSITIVE)),
    **dict.fromkeys(["lognormal", "vonmises"], (_ANY, _POSITIVE)),
    "poisson": (_SIZE,),
    "geometric": (_CHANCE,),
    "zipf": ((1.001, 1e300),),
    "logseries": ((0, 0.999999),),
    "negative_binomial": ((1e-300, 1e9), (1e-6, 1)),
}
_OPTIONS = {"size", "dtype", "method", "endpoint", "replace", "shuffle", "x"}
_WORK = 30  # instructions for each draw, roughly
_BINOMIAL_WORDS = 32  # more than a `binomial_t` takes
_MAX_SEARCH = 64  # a weighted choice searches in order, so there must be few items or few draws

# Emits code that fills the result, given pointers to the result, the state and the operands.
Fill: TypeAlias = Callable[..., None]


class _Form(NamedTuple):
    fill: Fill
    operands: Sequence[Lazy] = ()
    usual: Sequence[Lazy] = ()  # conditions, all of whose entries must hold


def _within(m: Any, x: Any, low: Any, high: Any) -> Any:
    return (x >= low) & (x <= high)


def _both(m: Any, a: Any, b: Any) -> Any:
    return a & b


def _in_range(e: Any, x: Lazy, low: float, high: float) -> Lazy:
    if type(x) is Constant:
        return Constant.of(low <= x.number <= high, BOOL)
    return e.map(_within, BOOL, x, Constant.of(low, x.dtype), Constant.of(high, x.dtype))


def _entrywise(e: Any, request: Request, parameters: Sequence[Lazy], one: Callable[..., Value], *usual: Lazy) -> _Form:
    """`one(state, *entries)` emits a single draw."""
    of = request.result
    operands = [x if size_of(x) == 1 else e.copy(e.broadcast(x, of.shape)) for x in parameters]

    def fill(f: Function, out: Value, state: Value, *pointers: Value) -> None:
        def draw_at(i: Any) -> None:
            entries = (
                p.at(i if size_of(x) > 1 else 0, x.dtype).load(x.dtype) for p, x in zip(pointers, operands, strict=True)
            )
            out.at(i, of.dtype).store(one(state, *entries))

        if size_of(of) == 1:
            return draw_at(0)
        with f.loop(0, size_of(of)) as i:
            return draw_at(i)

    return _Form(fill, operands, usual)


def _calling(symbol: str, dtype: np.dtype, *constants: float) -> Callable[..., Value]:
    def one(state: Value, *entries: Value) -> Value:
        f = state.function
        return f.call(symbol, pcg64.bitgen(state), *entries, *(f.constant(x, F64) for x in constants), returns=dtype)

    return one


def _tabled(e: Any, request: Request, parameters: Sequence[Lazy]) -> _Form | None:
    name, dtype = "standard_uniform" if request.method == "random" else request.method, request.result.dtype
    if request.method == "random" and dtype == F64:
        return _entrywise(e, request, [], pcg64.next_double)
    spec = _SAMPLERS.get(request.method, ())
    if dict(request.options).get("method", "zig") != "zig" or dtype not in (F64, I64, F32):
        return None
    if (dtype == F32 and parameters) or not (symbol := pcg64.sampler(name + "_f" * (dtype == F32))):
        return None
    reals = [e.cast(x, F64) for x in parameters]
    usual = (_in_range(e, x, *limits) for x, limits in zip(reals, spec, strict=False))
    return _entrywise(e, request, reals, _calling(symbol, dtype, *spec[len(reals) :]), *usual)


def _binomial(e: Any, request: Request, parameters: Sequence[Lazy]) -> _Form | None:
    if parameters[0].dtype.kind != "i" or not (symbol := pcg64.sampler("binomial")):
        return None
    n, p = e.cast(parameters[0], I64), e.cast(parameters[1], F64)

    def one(state: Value, n: Value, p: Value) -> Value:
        f = state.function
        (cache := f.allocate(I64, _BINOMIAL_WORDS)).store(f.constant(0))  # its first field says that it is empty
        return f.call(symbol, pcg64.bitgen(state), p, n, cache, returns=I64)

    return _entrywise(e, request, [n, p], one, _in_range(e, n, 0, 2**62), _in_range(e, p, 0, 1))


def _bounded(e: Any, request: Request, low: Lazy, high: Lazy, closed: bool) -> _Form | None:
    symbol = pcg64.sampler("bounded_uint64")
    if not symbol or request.result.dtype != I64 or any(x.dtype.kind != "i" for x in (low, high)):
        return None

    def one(state: Value, low: Value, high: Value) -> Value:
        width = high - low - int(not closed)
        return state.function.call(symbol, pcg64.bitgen(state), low, width, 0, 0, returns=I64)  # no mask is used

    bounds = [e.cast(low, I64), e.cast(high, I64)]
    if all(type(x) is Constant for x in bounds):
        usual = Constant.of(bounds[0].number < bounds[1].number or (closed and bounds[0] == bounds[1]), BOOL)
    else:
        usual = e.expand(np.less_equal if closed else np.less, *bounds)
    return _entrywise(e, request, bounds, one, usual)


def _integers(e: Any, request: Request, parameters: Sequence[Lazy]) -> _Form | None:
    low, high = parameters
    return _bounded(e, request, low, high, dict(request.options)["endpoint"])


def _choice(e: Any, request: Request, parameters: Sequence[Lazy]) -> _Form | None:
    if not dict(request.options)["replace"] or request.names[:1] != ("a",):
        return None
    if len(parameters) == 1:
        return _bounded(e, request, Constant.of(0, I64), parameters[0], False)
    (a, p), count = parameters, size_of(request.result)
    if a.dtype != I64 or p.dtype != F64 or len(p.shape) != 1 or not 0 < min(size := p.shape[0], count) <= _MAX_SEARCH:
        return None

    def fill(f: Function, out: Value, state: Value, weights: Value) -> None:
        """NumPy searches the cumulative sums, divided by the last."""
        total = Variable(f.constant(0, F64))
        with f.loop(0, size) as j:
            total.set(total.get() + weights.at(j, F64).load(F64))
        with f.loop(0, count) as i:
            u, partial, below = pcg64.next_double(state), Variable(f.constant(0, F64)), Variable(f.constant(0))
            with f.loop(0, size) as j:
                partial.set(partial.get() + weights.at(j, F64).load(F64))
                below.set(below.get() + (partial.get() / total.get() <= u).cast(I64))
            out.at(i, I64).store(below.get())

    total = e.reduce(p := e.copy(p), (0,), (), "add")
    return _Form(
        fill, [p], [_in_range(e, a, size, size), _in_range(e, p, 0, 2), _in_range(e, total, 1 - 1e-8, 1 + 1e-8)]
    )


def _permutation(e: Any, request: Request, parameters: Sequence[Lazy]) -> _Form | None:
    symbol, count = pcg64.sampler("interval"), size_of(request.result)

    def fill(f: Function, out: Value, state: Value) -> None:
        with f.loop(0, count) as i:
            out.at(i, I64).store(i)
        with f.loop(1, count) as step:
            j = f.call(symbol, pcg64.bitgen(state), i := count - step, returns=I64)  # type: ignore[arg-type]
            first, second = out.at(i, I64).load(I64), out.at(j, I64).load(I64)
            out.at(i, I64).store(second)
            out.at(j, I64).store(first)

    return _Form(fill) if symbol else None


_FORMS = {
    **dict.fromkeys(["random", *_SAMPLERS], _tabled),
    **{"binomial": _binomial, "integers": _integers, "choice": _choice, "permutation": _permutation},
}


def _native_form(e: Any, request: Request, parameters: Sequence[Lazy]) -> _Form | None:
    if request.kind != "PCG64" or request.method not in _FORMS or not size_of(request.result):
        return None
    if not _OPTIONS.issuperset(dict(request.options)):  # a parameter is too long an integer to be an operand
        return None
    form = _FORMS[request.method](e, request, parameters)
    return None if form is None or any(type(x) is Constant and not x.number for x in form.usual) else form


def _call_back(e: Any, title: str, request: Request, state: View, out: View, parameters: Sequence[View]) -> None:
    source = e.source

    def run(state: np.ndarray, out: np.ndarray, *parameters: np.ndarray) -> None:
        try:
            state[...], out[...] = draws.draw.forward(state, *(x[()] for x in parameters), request=request)
        except Exception as error:
            blame(error, source)
            raise

    e.append(Callback(run, [state, out, *parameters], title, source), state, out)


def draw(e: Any, state: Any, parameters: Sequence[Lazy], request: Request) -> list[View]:
    """A state that is `Overwritable` is advanced where it lies."""
    form, state, out = _native_form(e, request, parameters), e.writable(state), e.empty(request.result)
    if form is None:
        _call_back(e, f"the draw {request}", request, state, out, [*map(e.materialise, parameters)])
        return [e.renamed(state), out]

    def write(f: Function, task: Value, pointers: Sequence[Value], scalars: Any) -> None:
        form.fill(f, *pointers)

    operands = [out, state, *map(e.materialise, form.operands)]
    native = Native(write, operands, [], 1, _WORK * size_of(out), request.method, tiny=True)
    if checks := [e.reduce(x, range(len(x.shape)), (), "minimum") for x in form.usual if type(x) is not Constant]:
        given = [*map(e.materialise, parameters)]
        usual = e.materialise(functools.reduce(functools.partial(e.map, _both, BOOL), checks))
        with e.nested(lambda body: When(usual, body)):
            e.append(native, state, out)
        with e.nested(lambda body: When(usual, body, taken=False)):
            # On copies, so that the usual path's scalars need no addresses.
            copies, own = [e.copy(e.alias(x)) for x in given], e.empty(out)
            _call_back(e, f"the draw {request} with unusual parameters", request, state, own, copies)
            e.store(out, own)
    else:
        e.append(native, state, out)
    return [e.renamed(state), out]

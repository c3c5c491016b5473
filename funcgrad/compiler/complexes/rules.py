"""What each primitive does to the parts of complex operands. A rule that returns None leaves the work to NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.compiler.complexes import elementary as c
from funcgrad.compiler.complexes import fourier
from funcgrad.compiler.complexes.elementary import Complex
from funcgrad.compiler.loops import accesses
from funcgrad.control.scan import scan_p
from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, type_of
from funcgrad.ops import arithmetic, casts, checks, floats, indexing, logic, norms, shapes, windows
from funcgrad.ops import transcendental as t
from funcgrad.ops.exponential import expm
from funcgrad.ops.fourier import fft
from funcgrad.ops.linalg import inv, solve
from funcgrad.ops.matmul import matmul
from funcgrad.ops.running_products import cumprod, prod
from funcgrad.ops.sliding import sliding_dot
from funcgrad.transforms.staging import derive

_MAX_EMBEDDED = 16  # a larger system is solved sooner by LAPACK than as a real one of twice the size

# These do to each part what they do to the whole.
PARTWISE = {
    *(shapes.reshape, shapes.transpose, shapes.broadcast, shapes.contiguous, shapes.concatenate, shapes.split),
    *(shapes.total, shapes.cumsum, indexing.getitem, indexing.setitem, indexing.add_at, accesses.read, accesses.write),
    *(arithmetic.add, arithmetic.subtract, arithmetic.negative, arithmetic.where, logic.rint),
    *(windows.windows, windows.overlap_add),
    *(casts.astype, casts.attach, casts.stop_gradient, checks.require),
}


def _square(z: Complex) -> Complex:
    return c.multiply(z, z)


def _at_most(z: Complex, w: Complex) -> Array:
    return c.less(z, w) | c.equal(z, w)


def _sech_squared(z: Complex) -> Complex:
    return _square(c.reciprocal(c.cosh(z)))


def _on_truth(primitive: Primitive) -> Callable[..., Array]:
    return lambda *zs: primitive(*(~c.is_zero(z) if type(z) is Complex else z for z in zs))


def _is_known_zero(x: Array) -> bool:
    return not is_traced(x) and not np.any(x)


def _bilinear(primitive: Primitive, z: Complex, w: Complex, **params: Any) -> Complex:
    """Four real products, or two if an operand was cast from reals."""
    times = functools.partial(primitive, **params)
    if _is_known_zero(z.imag):
        return Complex(times(z.real, w.real), times(z.real, w.imag))
    if _is_known_zero(w.imag):
        return Complex(times(z.real, w.real), times(z.imag, w.real))
    return Complex(times(z.real, w.real) - times(z.imag, w.imag), times(z.real, w.imag) + times(z.imag, w.real))


def _embedded(a: Complex) -> Array:
    """The real matrix of twice the size that acts as `a` does."""
    return np.block([[a.real, -a.imag], [a.imag, a.real]])


def _expm(a: Complex) -> Complex | None:
    if not 0 < (n := a.real.shape[-1]) <= 4 * _MAX_EMBEDDED:
        return None
    x = expm(_embedded(a))
    return Complex(x[..., :n, :n], x[..., n:, :n])


def _solve(a: Complex, b: Complex) -> Complex | None:
    """As a real system, which has the same condition number."""
    if not 0 < (n := a.real.shape[-1]) <= _MAX_EMBEDDED:
        return None
    x = solve(_embedded(a), np.concatenate(b, -2))
    return Complex(x[..., :n, :], x[..., n:, :])


def _inv(a: Complex) -> Complex | None:
    eye = np.eye(a.real.shape[-1], dtype=a.real.dtype)
    return _solve(a, Complex(*(np.broadcast_to(x, a.real.shape) for x in (eye, 0 * eye))))


def _cumprod(z: Complex) -> Complex:
    if z.real.shape[-1] < 2:
        return z
    rows = [np.moveaxis(x, -1, 0) for x in z]
    body = derive(lambda *x: [*c.multiply(Complex(*x[:2]), Complex(*x[2:]))] * 2, [type_of(rows[0]).unstacked()] * 4)
    counts = {"consts": 0, "carries": 2, "sums": 0, "length": len(rows[0]) - 1}
    later = scan_p(*(x[0] for x in rows), *(x[1:] for x in rows), body=body, reverse=False, **counts)[2:]
    return Complex(*(np.moveaxis(np.concatenate([x[:1], y]), 0, -1) for x, y in zip(rows, later, strict=True)))


def _prod(z: Complex) -> Complex:
    return Complex(*(x[..., -1] for x in _cumprod(z))) if z.real.shape[-1] else z.like(1)


def _fft(z: Any, *, n: int, **params: Any) -> Any:
    parts = [*z[: 2 - _is_known_zero(z.imag)]] if type(z) is Complex else [z]
    if n > fourier.LONGEST or not parts[0].size:
        return None
    results = fourier.transform([casts.cast(x, np.result_type(x.dtype, 1.0)) for x in parts], n=n, **params)
    return Complex(*results) if len(results) == 2 else results[0]


# An elementwise operation's rule is given operands of the dtypes that it works in.
RULES: dict[Primitive, Callable[..., Any]] = {
    casts.weaken: lambda z: z,
    floats.imag: lambda z: z.imag,
    arithmetic.conjugate: lambda z: Complex(z.real, -z.imag),
    arithmetic.multiply: c.multiply,
    arithmetic.square: _square,
    arithmetic.divide: c.divide,
    arithmetic.reciprocal: c.reciprocal,
    arithmetic.absolute: c.absolute,
    arithmetic.sqrt: c.sqrt,
    arithmetic.power: c.power,
    arithmetic.maximum: lambda z, w: c.where(c.isnan(z) | _at_most(w, z), z, w),
    arithmetic.minimum: lambda z, w: c.where(c.isnan(z) | _at_most(z, w), z, w),
    arithmetic.ratio: lambda z, w: c.where(c.is_zero(z) & c.is_zero(w), z.like(0), c.divide(z, w)),
    norms.per_length: lambda z, w: c.where(c.is_zero(w), z.like(0), c.divide(z, w)),
    norms.root: c.sqrt,
    floats.stays_at: c.equal,
    logic.equal: c.equal,
    logic.not_equal: lambda z, w: ~c.equal(z, w),
    logic.less: c.less,
    logic.less_equal: _at_most,
    logic.greater: lambda z, w: c.less(w, z),
    logic.greater_equal: lambda z, w: _at_most(w, z),
    logic.isnan: c.isnan,
    logic.isinf: c.isinf,
    logic.isfinite: lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
    **{p: _on_truth(p) for p in (logic.logical_and, logic.logical_or, logic.logical_xor, logic.logical_not)},
    t.exp: c.exp,
    t.exp2: lambda z: c.exp(c.scaled(z, math.log(2))),
    t.expm1: c.expm1,
    t.log: c.log,
    t.log2: lambda z: c.scaled(c.log(z), 1 / math.log(2)),
    t.log10: lambda z: c.scaled(c.log(z), 1 / math.log(10)),
    t.log1p: lambda z: c.log(Complex(z.real + 1, z.imag)),
    t.sinh: c.sinh,
    t.cosh: c.cosh,
    t.tanh: c.tanh,
    t.sin: functools.partial(c.turned, c.sinh),
    t.cos: lambda z: c.cosh(Complex(-z.imag, z.real)),
    t.tan: functools.partial(c.turned, c.tanh),
    t.arcsin: c.arcsin,
    t.arccos: c.arccos,
    t.arctan: functools.partial(c.turned, c.arctanh),
    t.arcsinh: functools.partial(c.turned, c.arcsin),
    t.arccosh: c.arccosh,
    t.arctanh: c.arctanh,
    t.sech_squared: _sech_squared,
    t.lorentzian: lambda z: c.divide(z.like(1), c.add(z.like(1), _square(z))),
    t.gaussian: lambda z: c.exp(c.scaled(_square(z), -1)),
    t.one_minus_square: lambda z: c.multiply(c.subtract(z.like(1), z), c.add(z.like(1), z)),
    **{p: functools.partial(_bilinear, p) for p in (matmul, sliding_dot)},
    cumprod: _cumprod,
    prod: _prod,
    solve: _solve,
    inv: _inv,
    expm: _expm,
    fft: _fft,
}

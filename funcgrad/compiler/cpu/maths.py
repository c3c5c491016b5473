"""Maths on vectors, with NumPy's results for NaN, infinities, signed zeros and subnormals.

Each function reduces its argument to a short interval, where a Taylor polynomial is exact to rounding.
"""

import decimal
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from funcgrad.compiler.ir.llvm import BOOL, F32, F64, I32, I64, Function, Value, Variable
from funcgrad.compiler.runtime import linker

_LN2 = Fraction(decimal.Context(prec=60).ln(2))
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")
_TRIG_LIMIT = 1e6  # beyond it, a multiple of a 33-bit piece of π/2 is no longer exact
_MAX_UNROLLED_POWER = 32


class NoLowering(Exception):
    """The operation has no native form for these operands, so it calls its forward rule."""


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to `number`. All but the last are short, so their products with a small integer are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(float(number // unit * unit))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


_LN2_PIECES = {F32: _pieces(_LN2, 14, 2), F64: _pieces(_LN2, 40, 2)}
_HALF_PI_PIECES = _pieces(_HALF_PI, 33, 4)


def _integers(dtype: np.dtype) -> np.dtype:
    return I32 if dtype == F32 else I64


class Maths:
    """What an elementwise lowering rule gets as `m`. `core/lowering.py` describes it."""

    def __init__(self, function: Function) -> None:
        self.f = function

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        return self.f.select(condition, a, b)

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        return self.f.intrinsic("fmuladd", a, b, c)

    def sqrt(self, x: Value) -> Value:
        return self.f.intrinsic("sqrt", x)

    def rounded(self, how: str, x: Value) -> Value:
        return self.f.intrinsic(how, x) if x.dtype.kind == "f" else x

    def maximum(self, x: Value, y: Value) -> Value:
        return self.where(x.equals(x), self.where(x > y, x, y), x)

    def minimum(self, x: Value, y: Value) -> Value:
        return self.where(x.equals(x), self.where(x < y, x, y), x)

    def libm(self, name: str, *operands: Value) -> Value:
        """A function of the C library, called once per lane."""
        values = self.f.unify(*operands)
        dtype = values[0].dtype
        if dtype.kind != "f":
            raise NoLowering
        return self.call(name + "f" * (dtype == F32), *values)

    def call(self, symbol: str, *operands: Value) -> Value:
        lanes = ([x.lane(i) for x in operands] for i in range(max(x.lanes for x in operands)))
        dtype = next(x.dtype for x in operands if x.dtype.kind == "f")
        return self.f.assemble([self.f.call(symbol, *args, returns=dtype, pure=True) for args in lanes])

    def external(self, name: str, address: int | None) -> str:
        if address is None:
            raise NoLowering
        return linker.external(name, address)

    def _any(self, x: Value) -> Value:
        return x if x.lanes == 1 else self.f.call(f"llvm.vector.reduce.or.v{x.lanes}i1", x, returns=BOOL, pure=True)

    def patched(self, usual: Value, rare: Value, formula: Callable[[], Value]) -> Value:
        result = Variable(usual.splat(max(usual.lanes, rare.lanes)))
        with self.f.when(self._any(rare), rare=True):
            result.set(self.where(rare, formula(), usual))
        return result.get()

    def iterate(self, going: Callable[..., Value], step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
        with self.f.discarded():  # only to learn whether the results are vectors
            lanes = max(x.lanes for x in (*state, going(*state), *step(*state)))
        variables = [Variable(x.splat(lanes)) for x in state]
        with self.f.forever() as stop_unless:
            now = [variable.get() for variable in variables]
            stop_unless(self._any(live := going(*now)))
            for variable, old, new in zip(variables, now, step(*now), strict=True):
                variable.set(self.where(live, new, old))
        return [variable.get() for variable in variables]

    def product_error(self, x: Value, y: Value) -> Value:
        return self.f.intrinsic("fma", x, y, -(x * y))

    def count_ones(self, x: Value) -> Value:
        return self.f.intrinsic("ctpop", x)

    def _unless(self, unusual: Value, value: Value, name: str, *operands: Value) -> Value:
        """`value`, with the lanes where `unusual` holds recomputed by the C library's function `name`."""
        return self.patched(value, unusual, lambda: self.libm(name, *operands))

    def divmod(self, x: Value, y: Value) -> tuple[Value, Value]:
        """Floor division and its remainder. Dividing an integer by 0 gives 0, as in NumPy."""
        x, y = self.f.unify(x, y)
        if x.dtype.kind == "f":
            rest = self.libm("fmod", x, y)
            quotient = self.rounded("rint", (x - rest) / y)
        else:  # the processor traps on 0, and on the smallest integer over -1
            signed = x.dtype.kind == "i"
            divisor = self.where(y.equals(0) | y.equals(-1) if signed else y.equals(0), 1, y)
            quotient = self.f.pure(f"{'s' if signed else 'u'}div {x}, {divisor.name}", x.dtype, x.lanes)
            rest = x - quotient * divisor
            quotient = quotient * self.where(divisor.equals(y), 1, y)
        wrong_side = ~rest.equals(0) & ((rest < 0) ^ (y < 0))
        quotient, rest = self.where(wrong_side, quotient - 1, quotient), self.where(wrong_side, rest + y, rest)
        if x.dtype.kind != "f":
            return quotient, rest
        return self.where(y.equals(0), x / y, self.copysign(quotient, x / y)), self.copysign(rest, y)

    def copysign(self, x: Value, sign: Value) -> Value:
        return self.f.intrinsic("copysign", x, sign)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """A polynomial, lowest power first, by Estrin's scheme, which has shorter dependency chains than Horner's."""
        terms = [x.like(c) for c in coefficients]
        while len(terms) > 1:
            pairs = [self.fma(high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
            terms = pairs + terms[2 * len(pairs) :]
            x = x * x if len(terms) > 1 else x
        return terms[0]

    def _nearest(self, x: Value, scale: float) -> tuple[Value, Value]:
        """`x * scale` rounded, as a float and as an integer. Adding 1.5 * 2**nmant rounds the fraction away."""
        large = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
        shifted, integers = self.fma(x, scale, large), _integers(x.dtype)
        return shifted - large, shifted.bits(integers) - int(x.dtype.type(large).view(integers))

    def _two_to(self, n: Value, dtype: np.dtype) -> Value:
        info = np.finfo(dtype)
        return ((n + (info.maxexp - 1)) << info.nmant).bits(dtype)

    def _exp_parts(self, x: Value, positive: bool) -> tuple[Value, Value, Any]:
        """`(p, a, b)` with exp(x) = (1 + p) a b. Without `positive`, x must be at most 0.

        The power of two is split into `a` and `b` so that both are normal even if the result is subnormal or overflows.
        """
        limit = 110.0 if x.dtype == F32 else 760.0
        x = self.where(x < -limit, -limit, x)
        x = self.where(x > limit, limit, x) if positive else x
        k, n = self._nearest(x, float(1 / _LN2))
        r = functools.reduce(lambda r, piece: self.fma(k, -piece, r), _LN2_PIECES[x.dtype], x)
        p = self.fma(
            r * r, self.polynomial(r, [1 / math.factorial(i) for i in range(2, 8 if x.dtype == F32 else 14)]), r
        )
        if not positive:
            return p, self._two_to(n + 100, x.dtype), 2.0**-100
        half = (n.cast(I32) >> 1).cast(n.dtype)
        return p, self._two_to(half, x.dtype), self._two_to(n - half, x.dtype)

    def exp(self, x: Value, positive: bool = True) -> Value:
        p, a, b = self._exp_parts(x, positive)
        return self.fma(p, a, a) * b

    def _expm1(self, x: Value, positive: bool = True) -> Value:
        p, a, b = self._exp_parts(x, positive)
        return self.fma(a * b, p, a * b - 1)

    def expm1(self, x: Value) -> Value:
        return self.where(x > 40, self.exp(x), self.copysign(self._expm1(x), x))

    def decay(self, x: Value) -> Value:
        """exp(-|x|)."""
        return self.exp(-abs(x), positive=False)

    def tanh(self, x: Value) -> Value:
        m = self._expm1(-abs(2 * x), positive=False)
        return self.copysign(m / (m + 2), x)

    def sinh(self, x: Value) -> Value:
        m = self._expm1(abs(x))
        return self._unless(abs(x) > 80, self.copysign(0.5 * (m + m / (m + 1)), x), "sinh", x)

    def cosh(self, x: Value) -> Value:
        return self._unless(abs(x) > 80, 0.5 * self.exp(abs(x)) + 0.5 / self.exp(abs(x)), "cosh", x)

    def sigmoid(self, x: Value) -> Value:
        tail = self.decay(x)
        return self.where(x > 0, 1, tail) * (1 / (1 + tail))

    def sigmoid_slope(self, x: Value) -> Value:
        tail = self.decay(x)
        share = 1 / (1 + tail)
        return tail * share * share

    def _log_parts(self, x: Value) -> tuple[Value, Value, Value, Value]:
        """`(e, f, s, series)` with x = 2**e (1 + f), s = f / (2 + f) and log(1 + f) = s (2 + series)."""
        info, integers = np.finfo(x.dtype), _integers(x.dtype)
        subnormal = x < float(info.smallest_normal)
        bits = self.where(subnormal, x * 2.0**60, x).bits(integers)
        # Subtracting the bits of √½ before splitting off the exponent puts the mantissa in [√½, √2).
        shifted = bits - int(x.dtype.type(0.5**0.5).view(integers))
        mantissa = (bits - (shifted & -(1 << info.nmant))).bits(x.dtype)
        exponent = (shifted >> info.nmant).cast(I32).cast(x.dtype) - self.where(subnormal, x.like(60), 0)
        f = mantissa - 1
        s = f / (f + 2)
        series = s * s * self.polynomial(s * s, [2 / i for i in range(3, 11 if x.dtype == F32 else 23, 2)])
        return exponent, f, s, series

    def log(self, x: Value) -> Value:
        exponent, f, s, series = self._log_parts(x)
        high, low = _LN2_PIECES[x.dtype]
        result = self.fma(exponent, high, f - self.fma(s, f - series, exponent * -low))
        special = self.where(x.equals(0), -np.inf, self.where(x < 0, np.nan, x))
        return self.where((x > 0) & (x < np.inf), result, special)

    def log1p(self, x: Value) -> Value:
        u = x + 1
        lost = self.where((u > 0) & (u < np.inf), (x - (u - 1)) / u, 0)
        return self.where(u.equals(1), x, self.log(u) + lost)

    def _sine(self, x: Value, name: str, quarter_turns: int) -> Value:
        wide = x.cast(F64)
        k, n = self._nearest(wide, float(1 / _HALF_PI))
        r = functools.reduce(lambda r, piece: self.fma(k, -piece, r), _HALF_PI_PIECES, wide).cast(x.dtype)
        z, last = r * r, 11 if x.dtype == F32 else 19
        sine, cosine = ([(-1) ** (i // 2) / math.factorial(i) for i in range(first, last, 2)] for first in (3, 2))
        quadrant = n.cast(_integers(x.dtype)) + quarter_turns
        value = self.where(
            (quadrant & 1).equals(0),
            self.fma(r * z, self.polynomial(z, sine), r),
            self.fma(z, self.polynomial(z, cosine), 1),
        )
        return self._unless(abs(x) > _TRIG_LIMIT, self.where((quadrant & 2).equals(0), value, -value), name, x)

    def sin(self, x: Value) -> Value:
        return self.where(x.equals(0), x, self._sine(x, "sin", 0))

    def cos(self, x: Value) -> Value:
        return self._sine(x, "cos", 1)

    def power(self, x: Value, y: Value) -> Value:
        n = y.constant
        if n is not None and n == 0.5:
            return self.sqrt(x)
        if n is None and x.dtype.kind == "i":
            return self._integer_power(*self.f.unify(x, y))
        if n is None or not abs(n) <= _MAX_UNROLLED_POWER or n % 1 or (n < 0 and x.dtype.kind != "f"):
            return self._real_power(*self.f.unify(x, y))
        if n == 0:
            return x.like(1)
        if x.dtype == F64 and not -2 <= n <= 4:
            return self._compensated_power(x, int(n))
        base = x.cast(F64) if x.dtype == F32 and not -2 <= n <= 4 else x
        return _repeated(Value.__mul__, base if n > 0 else 1 / base, abs(int(n))).cast(x.dtype)

    def _integer_power(self, x: Value, y: Value) -> Value:
        """By repeated squaring. The emitter checks that `y` is not negative."""

        def step(result: Value, base: Value, bits: Value) -> tuple[Value, ...]:
            return self.where((bits & 1).equals(1), result * base, result), base * base, bits >> 1

        return self.iterate(lambda result, base, bits: bits > 0, step, x.like(1), x, y)[0]

    def _real_power(self, x: Value, y: Value) -> Value:
        """exp(y log x), with the logarithm in extra precision, since `exp` magnifies its rounding error."""
        if x.dtype.kind != "f":
            raise NoLowering
        unusual = ~((x > 0) & (x < np.inf) & (abs(y) <= 64))
        if x.dtype == F32:
            return self._unless(unusual, self.exp(y.cast(F64) * self.log(x.cast(F64))).cast(F32), "pow", x, y)
        exact, (high, low) = functools.partial(self.f.intrinsic, "fma"), _LN2_PIECES[F64]
        exponent, f, s, series = self._log_parts(x)
        s_error = exact(-s, f, f - 2 * s) / (f + 2)
        rough = exponent * high + 2 * s
        rest = (2 * s - (rough - exponent * high)) + self.fma(
            s, series, self.fma(2 + 3 * series, s_error, exponent * low)
        )
        logarithm = rough + rest
        product = y * logarithm
        error = self.fma(y, rest - (logarithm - rough), exact(y, logarithm, -product))
        return self._unless(
            unusual | (abs(product) > 700), self.fma(self.exp(product), error, self.exp(product)), "pow", x, y
        )

    def _compensated_power(self, x: Value, n: int) -> Value:
        """Repeated squaring on pairs of a value and its rounding error, which would otherwise grow with n."""
        exact = functools.partial(self.f.intrinsic, "fma")

        def times(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
            product = a[0] * b[0]
            return product, self.fma(a[0], b[1], self.fma(a[1], b[0], exact(a[0], b[0], -product)))

        base = (x, x.like(0)) if n > 0 else (1 / x, exact(-x, 1 / x, 1) * (1 / x))
        value, error = _repeated(times, base, abs(n))
        return self.where(abs(error) < abs(value), value + error, value)

    def until(self, step: Any, *state: Value) -> list[Value]:
        lanes = max(x.lanes for x in state)
        finished, *held = (Variable(x.splat(lanes)) for x in (self.f.constant(False, np.dtype(bool)), *state))
        with self.f.forever() as stop_unless:
            done, *following = step(*(x.get() for x in held))
            for x, value in zip(held, following, strict=True):
                x.set(self.where(finished.get(), x.get(), value))
            finished.set(finished.get() | done)
            stop_unless(self.reduce(~finished.get(), Value.__or__))
        return [x.get() for x in held]

    def reduce(self, x: Value, combine: Any) -> Value:
        """A horizontal reduction of the lanes of `x`."""
        if x.lanes == 1:
            return x
        half = x.lanes // 2
        folded = self.reduce(combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half))), combine)
        return combine(folded, x.lane(2 * half)) if x.lanes % 2 else folded


def _repeated(times: Any, base: Any, n: int) -> Any:
    if n == 1:
        return base
    root = _repeated(times, base, n // 2)
    return times(times(root, root), base) if n % 2 else times(root, root)

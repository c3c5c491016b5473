"""Elementwise operations on the parts of a number: its sign, exponent, bits and imaginary part."""

import numpy as np

from funcgrad.core.lowering import Entry, Maths
from funcgrad.ops.families import elementwise, ufunc_dtypes


def _ldexp(m: Maths, x: Entry, n: Entry) -> Entry:
    return m.call("ldexp", x.cast(float), m.minimum(m.maximum(n, n.like(-4096)), n.like(4096)).cast(np.intc))


def _exponent(m: Maths, x: Entry) -> Entry:
    return m.where((abs(x) > 0) & (abs(x) < np.inf), m.libm("logb", x) + 1, 0)


def _spacing(m: Maths, x: Entry) -> Entry:
    return m.libm("nextafter", x, m.where(x < 0, x.like(-np.inf), np.inf)) - x


def _magnitude(x: Entry) -> Entry:
    """Unsigned, so that the least integer has one too."""
    return abs(x).cast(f"u{x.dtype.itemsize}")


def _gcd(m: Maths, x: Entry, y: Entry) -> Entry:
    return m.iterate(lambda a, b: b > 0, lambda a, b: (b, m.divmod(a, b)[1]), _magnitude(x), _magnitude(y))[0]


def _is_short(n: Entry) -> Entry:
    """Whether the processor can shift by `n`. NumPy takes any other count as one that shifts every bit out."""
    return (n >= 0) & (n < 8 * n.dtype.itemsize)


def _right_shift(m: Maths, x: Entry, n: Entry) -> Entry:
    if x.dtype.kind == "i":
        return x >> m.where(_is_short(n), n, 8 * x.dtype.itemsize - 1)
    top = x.like(1 << 8 * x.dtype.itemsize - 1)
    return m.where(_is_short(n), (x >> n) & ~(top >> n << 1), 0)  # without the copies of the top bit


imag = elementwise(
    lambda x: np.array(x.imag)[()],
    lambda g: g * -1j,  # forward mode keeps the real part of this, which is the imaginary part of g
    name="imag",
    dtypes=lambda x: (x.dtype, np.finfo(x.dtype).dtype),
    on_device=lambda x: x.imag,
)

copysign = elementwise(
    np.copysign,
    lambda g, out, x: np.sign(x) * np.sign(out) * g,
    lambda g: None,
    lower=lambda m, x, y: m.copysign(x, y),
)
# x / y may round up to the next integer, so the quotient comes from the exact remainder.
fmod = elementwise(
    np.fmod, lambda g: g, lambda g, out, x, y: -np.rint((x - out) / y) * g, lower=lambda m, x, y: m.libm("fmod", x, y)
)
ldexp = elementwise(np.ldexp, lambda g, y: np.ldexp(g, y), lambda g: None, lower=_ldexp)
nextafter = elementwise(np.nextafter, lambda g: g, lambda g: None, lower=lambda m, x, y: m.libm("nextafter", x, y))

exponent = elementwise(
    lambda x: np.frexp(x)[1], name="exponent", dtypes=lambda x: (x.dtype, np.dtype(np.intc)), lower=_exponent
)
# Whether `x == y`, and stays so as the inputs of every derivative move. A differentiating trace answers for itself.
stays_at = elementwise(
    lambda x, y: np.equal(x, y), name="stays_at", dtypes=ufunc_dtypes(np.equal), lower=lambda m, x, y: x.equals(y)
)
signbit = elementwise(
    np.signbit,
    dtypes=lambda x: (np.promote_types(ufunc_dtypes(np.signbit)(x)[0], np.float32), np.dtype(bool)),
    lower=lambda m, x: m.copysign(x.like(1), x) < 0,
)
spacing = elementwise(np.spacing, lower=_spacing)
gcd = elementwise(np.gcd, lower=_gcd)
lcm = elementwise(np.lcm, lower=lambda m, x, y: m.divmod(_magnitude(x), _gcd(m, x, y))[0] * _magnitude(y))
left_shift = elementwise(np.left_shift, lower=lambda m, x, n: m.where(_is_short(n), x << n, 0))
right_shift = elementwise(np.right_shift, lower=_right_shift)
bitwise_count = elementwise(np.bitwise_count, lower=lambda m, x: m.count_ones(abs(x)))

"""Elementwise operations on the parts of a number: its sign, exponent, bits and imaginary part."""

import numpy as np

from funcgrad.ops.families import elementwise, ufunc_dtypes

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
    lower=lambda m, x, y: m.libm("copysign", x, y),
)
# x / y may round up to the next integer, so the quotient comes from the exact remainder.
fmod = elementwise(
    np.fmod, lambda g: g, lambda g, out, x, y: -np.rint((x - out) / y) * g, lower=lambda m, x, y: m.libm("fmod", x, y)
)
ldexp = elementwise(np.ldexp, lambda g, y: np.ldexp(g, y), lambda g: None)
nextafter = elementwise(np.nextafter, lambda g: g, lambda g: None)

exponent = elementwise(lambda x: np.frexp(x)[1], name="exponent", dtypes=lambda x: (x.dtype, np.dtype(np.intc)))
# Whether `x == y`, and stays so as the inputs of every derivative move. A differentiating trace answers for itself.
stays_at = elementwise(
    lambda x, y: np.equal(x, y), name="stays_at", dtypes=ufunc_dtypes(np.equal), lower=lambda m, x, y: x.equals(y)
)
signbit = elementwise(np.signbit)
spacing = elementwise(np.spacing)
gcd = elementwise(np.gcd)
lcm = elementwise(np.lcm)
left_shift = elementwise(np.left_shift)
right_shift = elementwise(np.right_shift)
bitwise_count = elementwise(np.bitwise_count)

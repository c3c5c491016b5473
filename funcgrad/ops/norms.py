"""Euclidean lengths. At 0 their slope is 0 and their higher derivatives are NaN."""

import numpy as np

from funcgrad.core.types import Array
from funcgrad.ops.families import elementwise, ufunc_dtypes


def _per_length(x: Array, length: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.equal(length, 0), 0, np.divide(x, length))[()]


# 0 where the length is. Its slopes are those of a plain quotient: `where` would make them 0 there, not NaN.
per_length = elementwise(
    _per_length,
    lambda g, y: g / y,
    lambda g, out, y: -(out / y) * g,
    name="per_length",
    dtypes=ufunc_dtypes(np.divide),
    lower=lambda m, x, y: m.where(y.equals(y.like(0)), y.like(0), x / y),
)

# The square root of a sum of squares.
root = elementwise(
    lambda x: np.sqrt(x),
    lambda g, out: per_length(0.5, out) * g,
    name="root",
    dtypes=ufunc_dtypes(np.sqrt),
    lower=lambda m, x: m.sqrt(x),
)

# x / z, where z is hypot(x, y). Its slopes include those through z, which would cancel the others when y is small.
cosine = elementwise(
    lambda x, y, z: _per_length(x, z),
    lambda g, y, z: np.square(y / z) / z * g,
    lambda g, out, y, z: -out * (y / z) / z * g,
    lambda g: None,
    name="slope.cosine",
    dtypes=lambda x, y, z: (z.dtype,) * 4,
    lower=lambda m, x, y, z: m.where(z.equals(z.like(0)), z.like(0), x / z),
)

hypot = elementwise(
    np.hypot,
    lambda g, out, x, y: cosine(x, y, out) * g,
    lambda g, out, x, y: cosine(y, x, out) * g,
    lower=lambda m, x, y: m.libm("hypot", x, y),
)

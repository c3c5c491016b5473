"""Elementwise operations whose results have no derivative."""

import numpy as np

from funcgrad.ops.families import elementwise

equal = elementwise(np.equal, lower=lambda m, x, y: x.equals(y))
not_equal = elementwise(np.not_equal, lower=lambda m, x, y: ~x.equals(y))
less = elementwise(np.less, lower=lambda m, x, y: x < y)
less_equal = elementwise(np.less_equal, lower=lambda m, x, y: x <= y)
greater = elementwise(np.greater, lower=lambda m, x, y: x > y)
greater_equal = elementwise(np.greater_equal, lower=lambda m, x, y: x >= y)

logical_and = elementwise(np.logical_and, lower=lambda m, x, y: x.cast(bool) & y.cast(bool))
logical_or = elementwise(np.logical_or, lower=lambda m, x, y: x.cast(bool) | y.cast(bool))
logical_xor = elementwise(np.logical_xor, lower=lambda m, x, y: x.cast(bool) ^ y.cast(bool))
logical_not = elementwise(np.logical_not, lower=lambda m, x: ~x.cast(bool))
bitwise_and = elementwise(np.bitwise_and, lower=lambda m, x, y: x & y)
bitwise_or = elementwise(np.bitwise_or, lower=lambda m, x, y: x | y)
bitwise_xor = elementwise(np.bitwise_xor, lower=lambda m, x, y: x ^ y)
invert = elementwise(np.invert, lower=lambda m, x: ~x)

isnan = elementwise(np.isnan, lower=lambda m, x: ~x.equals(x))
isinf = elementwise(np.isinf, lower=lambda m, x: abs(x.cast(float)).equals(np.inf))
isfinite = elementwise(np.isfinite, lower=lambda m, x: abs(x.cast(float)) < np.inf)

sign = elementwise(np.sign, lower=lambda m, x: m.where(x > 0, x.like(1), m.where(x < 0, x.like(-1), abs(x))))
floor = elementwise(np.floor, lower=lambda m, x: m.rounded("floor", x))
ceil = elementwise(np.ceil, lower=lambda m, x: m.rounded("ceil", x))
trunc = elementwise(np.trunc, lower=lambda m, x: m.rounded("trunc", x))
rint = elementwise(np.rint, lower=lambda m, x: m.rounded("rint", x))
floor_divide = elementwise(np.floor_divide, lower=lambda m, x, y: m.divmod(x, y)[0])

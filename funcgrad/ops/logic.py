"""Elementwise operations whose results have no derivative."""

import operator

import numpy as np

from funcgrad.core.lowering import Entry, Maths
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.devices import workarounds
from funcgrad.ops.families import elementwise


def _comparison(ufunc: np.ufunc, compare: Rule) -> Primitive:
    def lower(m: Maths, x: Entry, y: Entry) -> Entry:
        if x.dtype == y.dtype:
            return compare(x, y)
        # An int64 beside a uint64. Rounding to floats keeps their order when one is negative.
        as_floats, as_unsigned = (compare(x.cast(dtype), y.cast(dtype)) for dtype in (np.float64, np.uint64))
        return m.where((x < 0) | (y < 0), as_floats, as_unsigned)

    return elementwise(ufunc, lower=lower)


equal = _comparison(np.equal, lambda x, y: x.equals(y))
not_equal = _comparison(np.not_equal, lambda x, y: ~x.equals(y))
less = _comparison(np.less, operator.lt)
less_equal = _comparison(np.less_equal, operator.le)
greater = _comparison(np.greater, operator.gt)
greater_equal = _comparison(np.greater_equal, operator.ge)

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
floor_divide = elementwise(np.floor_divide, lower=lambda m, x, y: m.divmod(x, y)[0], on_device=workarounds.floor_divide)

"""The sliding product that `signal`'s convolutions and `ndimage`'s filters share."""

import numpy as np

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops.sliding import sliding_dot

_SHORT, _SMALL = 9, 32  # up to this length and size, each tap is an operation, and native code fuses them all


def correlated(x: Array, kernel: Array, skip_zeros: bool = False) -> Array:
    """The sum of `kernel` times each window that lies within `x`. They have one dtype, and equally many axes.

    With `skip_zeros`, a small constant kernel does not read the entries under its zeros, which may be NaN.
    """
    shape = [n - k + 1 for n, k in zip(x.shape, kernel.shape, strict=True)]

    def under(x: Array, tap: tuple[int, ...]) -> Array:
        return x[tuple(slice(i, i + n) for i, n in zip(tap, shape, strict=False))]

    if kernel.size <= _SMALL and max(kernel.shape) <= _SHORT:
        skips = skip_zeros and not is_traced(kernel) and kernel.any()
        terms = (kernel[tap] * under(x, tap) for tap in np.ndindex(kernel.shape) if not skips or kernel[tap])
        return sum(terms, start=next(terms))
    axis = int(np.argmax(kernel.shape))
    del shape[axis]
    x, kernel = np.moveaxis(x, axis, -1), np.moveaxis(kernel, axis, -1)
    rows = (sliding_dot(under(x, row), kernel[row]) for row in np.ndindex(kernel.shape[:-1]))
    return np.moveaxis(sum(rows, start=next(rows)), -1, axis)

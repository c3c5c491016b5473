"""Hankel's expansion of the scaled Bessel functions `ive` and `kve` at large real arguments, with its derivatives."""

import math

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.families import elementwise

_MAX_TERMS = 40


def is_far(v: Array, x: Array) -> Array:
    """Where the expansion is exact to rounding. There its term k is at most 4**k / k! times the first."""
    return abs(x) > 500 + v * v / 8


def _expansion(v: Array, x: Array, *, order: int, first_kind: bool) -> Array:
    """The derivative of this order in `x`, term by term. It is 0 where `x` is not far."""
    far = np.asarray(is_far(v, x))
    out = np.zeros(far.shape)
    if not far.any():
        return out[()]
    v, x = (np.broadcast_to(operand, far.shape)[far] for operand in (v, x))
    size, step = abs(x), (-0.125 if first_kind else 0.125) / abs(x)
    term, total = np.full(x.shape, math.gamma(order + 0.5) / math.gamma(0.5)), np.zeros(x.shape)
    for k in range(_MAX_TERMS):
        total += term
        term = term * step * (4 * v * v - (2 * k + 1) ** 2) / (k + 1) * (k + order + 0.5) / (k + 0.5)
        if np.all(abs(term) <= 1e-17 * abs(total)):
            break
    # On the left only the first kind of whole order is real. It is even or odd as that order is.
    parity = np.where(x > 0, 1, np.where(first_kind & (v % 1 == 0), 1 - 2 * (v % 2), np.nan))
    scale = math.sqrt(0.5 / math.pi if first_kind else math.pi / 2)
    out[far] = parity * scale * total / np.sqrt(size) * (-1 / x) ** order
    return out[()]


hankel_expansion: Primitive = elementwise(
    _expansion,
    lambda g, **_: None,  # a derivative in `v` is refused before it gets here
    lambda g, x, y, *, order, first_kind: hankel_expansion(x, y, order=order + 1, first_kind=first_kind) * g,
    name="special_hankel_expansion",
    dtypes=lambda *_, **__: (np.dtype(float),) * 3,
)

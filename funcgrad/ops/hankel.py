"""Hankel's expansion of the scaled Bessel functions `ive` and `kve` at large real arguments, with its derivatives."""

import math

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.families import elementwise

_FEW_TERMS, _MANY_TERMS = 8, 40


def is_far(v: Array, x: Array) -> Array:
    """Where the expansion is exact to rounding. There its term k is at most 4**k / k! times the first."""
    return abs(x) > 500 + v * v / 8


def _series(v: Array, x: Array, terms: int, order: int, first_kind: bool) -> Array:
    """The derivative of this order in `x`, term by term."""
    step = (-0.125 if first_kind else 0.125) / abs(x)
    term = total = math.gamma(order + 0.5) / math.gamma(0.5)
    for k in range(terms):
        term = term * step * (4 * v * v - (2 * k + 1) ** 2) * ((k + order + 0.5) / (k + 0.5) / (k + 1))
        total = total + term
    # On the left only the first kind of whole order is real. It is even or odd as that order is.
    parity = np.where(x > 0, 1, np.where((v % 1 == 0) & first_kind, 1 - 2 * (v % 2), np.nan))
    scale = math.sqrt(0.5 / math.pi if first_kind else math.pi / 2)
    return parity * scale * total / np.sqrt(abs(x)) * (-1 / x) ** order


def _expansion(v: Array, x: Array, *, order: int, first_kind: bool) -> Array:
    """It is 0 where `x` is not far."""
    far = is_far(v, x)
    out = np.zeros(np.shape(far))
    if np.count_nonzero(far):
        v, x = (np.broadcast_to(operand, out.shape)[far] for operand in (v, x))
        out[far] = _series(v, x, _FEW_TERMS if abs(v).max() < 3 else _MANY_TERMS, order, first_kind)
    return out[()]


def _expansion_on_device(v: Array, x: Array, *, order: int, first_kind: bool) -> Array:
    """CuPy has the Bessel functions only for a `v` of 0 or 1, where few terms are enough."""
    return np.where(is_far(v, x), _series(v, x, _FEW_TERMS, order, first_kind), 0)


hankel_expansion: Primitive = elementwise(
    _expansion,
    lambda g, **_: None,  # a derivative in `v` is refused before it gets here
    lambda g, x, y, *, order, first_kind: hankel_expansion(x, y, order=order + 1, first_kind=first_kind) * g,
    name="special_hankel_expansion",
    dtypes=lambda *_, **__: (np.dtype(float),) * 3,
    on_device=_expansion_on_device,
)

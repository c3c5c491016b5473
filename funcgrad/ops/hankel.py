"""Hankel's expansion of the scaled Bessel functions `ive` and `kve` at large real arguments, with its derivatives."""

import math
from typing import Any

import numpy as np

from funcgrad.core.lowering import Entry, Maths
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops.families import elementwise

_FEW_TERMS, _MANY_TERMS = 8, 40


def is_far(v: Array, x: Array) -> Array:
    """Where the expansion is exact to rounding. There its term k is at most 4**k / k! times the first."""
    return abs(x) > 500 + v * v / 8


def _first_term(order: int, first_kind: bool) -> float:
    return math.gamma(order + 0.5) / math.gamma(0.5) * math.sqrt(0.5 / math.pi if first_kind else math.pi / 2)


def _term_ratio(k: Any, v: Any, x: Any, order: int, first_kind: bool) -> Any:
    """Of term k + 1 to term k."""
    step = (-0.125 if first_kind else 0.125) / abs(x)
    return step * (4 * v * v - (2 * k + 1) * (2 * k + 1)) * ((k + order + 0.5) / (k + 0.5) / (k + 1))


def _series(v: Array, x: Array, terms: int, order: int, first_kind: bool) -> Array:
    """The derivative of this order in `x`, term by term."""
    term = total = _first_term(order, first_kind)
    for k in range(terms):
        term = term * _term_ratio(k, v, x, order, first_kind)
        total = total + term
    # On the left only the first kind of whole order is real. It is even or odd as that order is.
    parity = np.where(x > 0, 1, np.where((v % 1 == 0) & first_kind, 1 - 2 * (v % 2), np.nan))
    return parity * total / np.sqrt(abs(x)) * (-1 / x) ** order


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


def _lower(m: Maths, v: Entry, x: Entry, *, order: int, first_kind: bool) -> Entry:
    def add(k: Entry, term: Entry, total: Entry) -> tuple[Entry, ...]:
        term = term * _term_ratio(k, v, x, order, first_kind)
        return k + 1, term, total + term

    def series() -> Entry:
        first = x.like(_first_term(order, first_kind))
        terms = m.where(abs(v) < 3, x.like(_FEW_TERMS), _MANY_TERMS)
        total = m.iterate(lambda k, *_: k < terms, add, x.like(0), first, first)[2]
        odd = v - 2 * m.rounded("floor", 0.5 * v)
        left = m.where(odd.equals(0) | odd.equals(1), 1 - 2 * odd, np.nan) if first_kind else x.like(np.nan)
        return m.where(x > 0, 1, left) * total / m.sqrt(abs(x)) * m.power(-1 / x, x.like(order))

    return m.patched(x.like(0), is_far(v, x), series)  # type: ignore[arg-type]


hankel_expansion: Primitive = elementwise(
    _expansion,
    lambda g, **_: None,  # a derivative in `v` is refused before it gets here
    lambda g, x, y, *, order, first_kind: hankel_expansion(x, y, order=order + 1, first_kind=first_kind) * g,
    name="special_hankel_expansion",
    dtypes=lambda *_, **__: (np.dtype(float),) * 3,
    lower=_lower,
    on_device=_expansion_on_device,
)

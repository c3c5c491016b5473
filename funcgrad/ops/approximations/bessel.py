"""Bessel functions of orders 0 and 1: a polynomial in x² near 0, and one in 1 / x times the asymptote further out."""

import math

import numpy as np

from funcgrad.core.lowering import Entry, EntryRule, Maths
from funcgrad.ops.approximations import tables
from funcgrad.ops.approximations.parts import fitted, in_doubles


def _i_series(m: Maths, x: Entry, order: int, terms: int) -> Entry:
    series = m.polynomial(x * x, [0.25**k / math.factorial(k) / math.factorial(k + order) for k in range(terms)])
    return 0.5 * x * series if order else series


@in_doubles
def first_modified(m: Maths, x: Entry, *, order: int, scaled: bool = False) -> Entry:
    size, near = abs(x), _i_series(m, x, order, 22)
    far = fitted(m, (tables.I0_FAR, tables.I1_FAR)[order], 1 / size) / m.sqrt(size)
    far = m.copysign(far, x) if order else far
    return m.where(size < 8, near * m.decay(x), far) if scaled else m.where(size < 8, near, far * m.exp(size))


@in_doubles
def _second_modified(m: Maths, x: Entry, *, order: int, scaled: bool = False) -> Entry:
    rest, logarithmic = fitted(m, (tables.K0_NEAR, tables.K1_NEAR)[order], x * x), m.log(x) * _i_series(m, x, order, 10)
    near = m.where(x.equals(0), np.inf, rest / x + logarithmic if order else rest - logarithmic)
    far = fitted(m, (tables.K0_FAR, tables.K1_FAR)[order], 1 / x) / m.sqrt(x)
    return m.where(x < 1, near * m.exp(x), far) if scaled else m.where(x < 1, near, far * m.decay(x))


@in_doubles
def _first(m: Maths, x: Entry, *, order: int) -> Entry:
    near, in_phase, quadrature = (
        (tables.J0_NEAR, tables.J0_IN_PHASE, tables.J0_QUADRATURE),
        (tables.J1_NEAR, tables.J1_IN_PHASE, tables.J1_QUADRATURE),
    )[order]
    size, r = abs(x), 1 / abs(x)
    plus, minus = m.sin(size) + m.cos(size), m.sin(size) - m.cos(size)  # √2 times the cosine and sine of x - π/4
    p, q = fitted(m, in_phase, r * r), r * fitted(m, quadrature, r * r)
    far = (p * minus + q * plus if order else p * plus - q * minus) / (math.sqrt(math.pi) * m.sqrt(size))
    if order:
        return m.where(size < 5, x * fitted(m, near, x * x), m.where(x < 0, -far, far))
    return m.where(size < 5, m.where(size < 1e-9, 1, fitted(m, near, x * x)), far)


def _rules(order: int) -> dict[str, EntryRule]:
    return {
        f"i{order}": lambda m, x: first_modified(m, x, order=order),
        f"i{order}e": lambda m, x: first_modified(m, x, order=order, scaled=True),
        f"k{order}": lambda m, x: _second_modified(m, x, order=order),
        f"k{order}e": lambda m, x: _second_modified(m, x, order=order, scaled=True),
        f"j{order}": lambda m, x: _first(m, x, order=order),
    }


RULES = _rules(0) | _rules(1)  # by SciPy's names

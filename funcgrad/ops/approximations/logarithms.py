"""SciPy's products and ratios of logarithms."""

import numpy as np

from funcgrad.core.lowering import Entry, Maths
from funcgrad.ops.approximations.parts import or_scipy


def xlogy(m: Maths, x: Entry, y: Entry) -> Entry:
    return m.where(x.equals(0) & y.equals(y), 0, x * m.log(y))


def xlog1py(m: Maths, x: Entry, y: Entry) -> Entry:
    return m.where(x.equals(0) & y.equals(y), 0, x * m.log1p(y))


def entr(m: Maths, x: Entry) -> Entry:
    return m.where(x < 0, -np.inf, xlogy(m, -x, x))


def _log_ratio(m: Maths, x: Entry, y: Entry, difference: Entry) -> Entry:
    """Near 1, the ratio's rounding error would be most of its logarithm."""
    return m.where(abs(difference) < 0.5 * y, m.log1p(difference / y), m.log(x / y))


def rel_entr(m: Maths, x: Entry, y: Entry) -> Entry:
    empty = x.equals(0) & (y >= 0)
    usual = (y > 0) & (x / y > float(np.finfo(x.dtype).tiny)) & (x / y < np.inf)
    return or_scipy(m, usual | empty, m.where(empty, 0, x * _log_ratio(m, x, y, x - y)), "rel_entr", x, y)


def logit(m: Maths, p: Entry) -> Entry:
    return _log_ratio(m, p, 1 - p, 2 * p - 1)


def log_expit(m: Maths, x: Entry) -> Entry:
    return m.where(x < 0, x, -0.0) - m.log1p(m.decay(x))

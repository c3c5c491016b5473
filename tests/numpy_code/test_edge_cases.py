"""Gradients at awkward points: zeros, ties, far tails, removable singularities and discarded NaNs."""

import itertools
import math

import mpmath
import numpy as np
import pytest

import funcgrad as fg
from tests.numpy_code.edge_cases import CASES
from tests.numpy_code.harness import assert_same, check_gradient

NAN, INF = np.nan, np.inf
MODES = {"reverse": fg.grad, "forward": fg.jacfwd, "compiled": lambda f: fg.jit(fg.grad(f))}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_reported_case(name, mode):
    f, x, expected = CASES[name]
    dtype = np.result_type(x)
    with np.errstate(all="ignore"):
        found = MODES[mode](f)(x)
    assert_same(found, np.asarray(expected, dtype), 1e-5 if dtype == np.float32 else 1e-9, 1e-12)


def written(write, x, *args):
    y = np.log(x)
    write(y, *args)
    return y


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        # Exact zeros
        (np.cumprod, [2, 0, 3, 0], [1, 8, 0, 0]),
        (np.multiply.reduce, [0, 2, 3], [6, 0, 0]),
        (np.nanprod, [0, NAN, 3], [3, 0, 0]),
        (lambda x: np.float_power(x, 2), [0, 1], [0, 2]),
        (lambda x: np.copysign(x, -1), [0, 1, -1], [0, -1, 1]),
        (lambda x: np.average([1.0, 3.0], weights=x), [2, 0], [0, 1]),
        (lambda x: np.bincount([0, 0], x), [0, 0], [1, 1]),
        # Lengths at zero
        (lambda x: np.hypot.reduce(x) ** 2 + x[0], [0, 0, 0], [1, 0, 0]),
        (np.nanstd, [1, 1, NAN], [0, 0, 0]),
        # Discarded NaN and inf
        (lambda x: np.nansum(np.sqrt(x)), [-1, 4], [0, 0.25]),
        (lambda x: np.nanmean(np.sqrt(x)), [-1, 4, 1], [0, 0.125, 0.25]),
        (lambda x: np.nanvar(np.sqrt(x)), [-1, 4, 1], [0, 0.125, -0.25]),
        (lambda x: np.nanmax(np.sqrt(x)), [-1, 4, 0], [0, 0.25, 0]),
        (lambda x: np.nanmedian(np.sqrt(x)), [-1, 4, 0, 9], [0, 0.25, 0, 0]),
        (lambda x: np.nan_to_num(np.log(x), neginf=0), [-1, 0, 2], [0, 0, 0.5]),
        (lambda x: np.fmax(np.sqrt(x), 1), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: np.select([x > 0], [np.sqrt(x)], x), [-1, 0, 4], [1, 1, 0.25]),
        (lambda x: np.sum(np.log(x), where=x > 0), [0, 2], [0, 0.5]),
        (lambda x: np.sqrt(x, out=np.zeros_like(x), where=x > 0), [0, -1, 4], [0, 0, 0.25]),
        (lambda x: np.sort(np.log(x))[1:], [2, 0], [0.5, 0]),
        (lambda x: np.median(np.sqrt(x)), [9, 0, 4], [0, 0, 0.25]),
        (lambda x: np.delete(np.log(x), 0), [0, 2], [0, 0.5]),
        (lambda x: written(np.putmask, x, x == 0, 1), [0, 2], [0, 0.5]),
        (lambda x: np.prod(x.reshape(2, 2), 1)[0], [2, 3, INF, NAN], [3, 2, 0, 0]),
        (lambda x: np.interp(x, [0, 1], [0, 2]), [-INF, 0.5, INF], [0, 2, 0]),
        (lambda x: np.interp(0.5, [0, 1, 2], np.sqrt(x)), [1, 4, 0], [0.25, 0.125, 0]),
        # Ties
        (lambda x: np.fmin(x, 0), [-1, 0, 2], [1, 0.5, 0]),
        (np.nanmax, [3, NAN, 3], [0.5, 0, 0.5]),
        (np.ptp, [1, 1, 3], [-0.5, -0.5, 1]),
        (lambda x: np.max(x, initial=3), [1, 3], [0, 0.5]),
        (lambda x: np.sort(x) * [1, 2, 3], [5, 5, 0], [2, 3, 1]),
        # Hidden kinks and overflow
        (lambda x: np.logaddexp2(x, [0, 1999, -INF]), [0, 2000, 1], [0.5, 2 / 3, 1]),
        (np.logaddexp.reduce, [1000, -INF, 1000], [0.5, 0, 0.5]),
        (np.logaddexp.accumulate, [-INF, 0, 0], [1, 1.5, 0.5]),
        (lambda x: np.quantile(x, 0.5), [1, 2, 3], [0, 1, 0]),
        (lambda x: np.fmod(1.0, x), [0.1], [-9]),
        (lambda x: np.ldexp(x, -1000), [1e300], [2.0**-1000]),
        # Repeated indices
        (lambda x: written(np.put, x, [0, 0], x), [1, 2], [0, 1.5]),
        (lambda x: np.resize(x, 5), [1, 2], [3, 2]),
        (lambda x: np.lib.stride_tricks.sliding_window_view(x, 2), [1, 2, 3], [1, 2, 1]),
    ],
)
def test_sibling(f, x, expected):
    check_gradient(lambda x: np.sum(f(x)), np.array(x, float), expected)


@pytest.mark.parametrize("x", [[0.0, 0, 0, 2], [0.0, 3, 0, 2], [5.0, 3, 0, 2]])
@pytest.mark.parametrize("f", [np.prod, lambda x: np.cumprod(x)[-1]])
def test_products_at_zeros_to_third_order(f, x):
    for order, outer in enumerate((fg.jacrev, fg.jacfwd, fg.jacrev), 1):
        f, expected = outer(f), np.zeros((4,) * order)
        for index in itertools.permutations(range(4), order):
            expected[index] = math.prod(entry for i, entry in enumerate(x) if i not in index)
        assert_same(f(np.array(x)), expected)


@pytest.mark.parametrize(
    ("f", "exact", "points"),
    [
        (np.sinc, mpmath.sincpi, [0, 1e-12, -1e-4, 0.63, 0.64, -2.5, 100.25]),
        (np.i0, lambda x: mpmath.besseli(0, x), [0, 1e-9, -0.5, 8, -30, 700]),
    ],
)
def test_special_functions_to_fourth_order(f, exact, points):
    for order in range(1, 5):
        f = fg.grad(f)
        with mpmath.workdps(60):
            expected = [float(mpmath.diff(exact, x, order)) for x in points]
        np.testing.assert_allclose([f(float(x)) for x in points], expected, rtol=1e-12, atol=1e-40)

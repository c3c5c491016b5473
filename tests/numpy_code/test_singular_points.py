"""Kinks, ties, extreme magnitudes, and NaNs that a program discards."""

import numpy as np
import pytest
from scipy.special import expit

import funcgrad as fg
from tests.numpy_code.harness import check_gradient

INF, NAN = np.inf, np.nan


def check_sum(f, x, expected):
    check_gradient(lambda x: np.sum(f(x)), x if isinstance(x, np.ndarray) else np.array(x, float), expected)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (abs, [0, -2], [0, -1]),
        (np.fabs, [0, -2], [0, -1]),
        (np.sqrt, [0], [INF]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (np.std, [2, 2], [0, 0]),
        (lambda x: np.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x) ** 2 + 3 * x[0], [0, 0], [3, 0]),
        (lambda x: np.sqrt(x) ** 2, [0], [NAN]),
        (lambda x: np.clip(x[0], x[1], x[2]), [1, 1, 2], [1, 0, 0]),
        (lambda x: np.clip(x[0], x[1], x[2]), [2, 1, 2], [1, 0, 0]),
        (lambda x: np.clip(x[0], x[1], x[2]), [0, 3, 2], [0, 0, 1]),
        (lambda x: np.maximum(x, 0), [-1, 0, 2], [0, 0.5, 1]),
        (lambda x: np.minimum(x[0], x[1]), [1, 1], [0.5, 0.5]),
        (lambda x: np.max(x, -1), [[3, 1, 3, 3], [0, 2, -1, 2]], [[1 / 3, 0, 1 / 3, 1 / 3], [0, 0.5, 0, 0.5]]),
        (np.min, [1, NAN], [NAN, NAN]),
        (lambda x: x**0, [0, 2], [0, 0]),
        (lambda x: x ** np.arange(3.0), [0, 0, 0], [0, 1, 0]),
        (lambda x: x**2.0, [0, 1], [0, 2]),
        (lambda x: np.array([0.0, 2.0]) ** x, [1.5, 3], [0, 8 * np.log(2)]),
        (lambda x: np.logaddexp(x, np.array([0, 999, -INF])), [0, 1000, 2], [0.5, expit(1), 1]),
    ],
)
def test_conventions(f, x, expected):
    check_sum(f, x, expected)


@pytest.mark.parametrize("size", [1e-23, 1e20])
def test_the_slope_of_a_quotient_in_float32(size):
    check_sum(lambda x: x[0] / x[1], np.full(2, size, "f4"), [1 / size, -1 / size])


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (np.tanh, [30, 1000], [4 * np.exp(-60), 0]),
        (expit, [50, -50, -1000], [np.exp(-50), np.exp(-50), 0]),
        (np.expm1, [-50], [np.exp(-50)]),
        (np.arcsinh, [1e200], [1e-200]),
        (np.arctanh, [1 - 2**-40], [2**39 / (1 - 2**-41)]),
        (lambda x: np.hypot(x[0], x[1]), [3e200, 4e200], [0.6, 0.8]),
        (lambda x: np.arctan2(x[0], x[1]), [3e-200, 4e-200], [0.16e200, -0.12e200]),
    ],
)
def test_slopes_keep_their_digits(f, x, expected):
    check_sum(f, x, expected)


@pytest.mark.parametrize("f", [np.linalg.norm, lambda x: np.cos(np.linalg.norm(x)), np.std, lambda x: np.hypot(*x)])
@pytest.mark.parametrize("outer", [fg.jacfwd, fg.jacrev])
def test_a_length_has_no_curvature_at_zero(f, outer):
    with np.errstate(all="ignore"):
        assert np.isnan(outer(fg.grad(f))(np.zeros(2))).all()


@pytest.mark.parametrize("f", [abs, lambda x: abs(x * (1 + 1j))])
def test_abs_is_flat_at_zero(f):
    assert fg.grad(f)(0.0) == fg.grad(fg.grad(f))(0.0) == 0


def test_a_narrow_constant_does_not_narrow_logaddexp2s_slope():
    check_gradient(lambda x: np.logaddexp2(x, np.float16(300)), np.float64(299), 1 / 3)


def overwritten(x):
    y = np.sqrt(x)
    y[0] = 0
    return y


def overwritten_by_a_mask(x):
    y = np.sqrt(x)
    y[~(x > 0)] = 0
    return y


def overwritten_by_a_repeated_index(x):
    y = np.zeros_like(x)
    y[[1, 1]] = np.sqrt(x)
    return y


@pytest.mark.parametrize("bad", [-1, 0])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.where(x > 0, np.sqrt(x), 0),
        lambda x: np.where(x > 0, np.exp(np.log(np.sqrt(x))), 0),
        lambda x: np.sqrt(x)[1],
        lambda x: np.sqrt(x)[[1, 1]] / 2,
        lambda x: np.sqrt(x)[np.array([False, True])],
        lambda x: np.sqrt(x).reshape(2, 1).T[:, 1:],
        lambda x: np.split(np.sqrt(x), 2)[1],
        lambda x: np.concatenate([np.sqrt(x), x])[1],
        lambda x: np.tile(np.sqrt(x), (2, 1)).mean(0)[1],
        lambda x: np.cumsum(np.sqrt(x)[::-1])[0],
        lambda x: np.triu(np.sqrt(x)[None], 1),
        lambda x: np.diag(np.sqrt(x))[1],
        lambda x: (np.sqrt(x)[:, None] @ np.ones((1, 2)))[1, 0],
        lambda x: np.einsum("i,j->ij", np.sqrt(x), np.ones(2))[1, 0],
        overwritten,
        overwritten_by_a_mask,
        overwritten_by_a_repeated_index,
    ],
)
def test_a_discarded_entry_has_no_slope(f, bad):
    check_sum(f, [bad, 4], [0, 0.25])


def test_a_discarded_row_of_data_does_not_reach_the_weights():
    data = np.array([[1.0, 2.0], [NAN, INF]])
    check_sum(lambda w: np.where(np.array([True, False]), data @ w, 0), [1, 1], [1, 2])

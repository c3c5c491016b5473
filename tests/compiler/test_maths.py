"""Elementwise operations in native code, against NumPy and against higher precision."""

import itertools

import mpmath
import numpy as np
import pytest
from native import TARGETS, natively

import funcgrad as fg

FUNCTIONS = {
    "exp": (np.exp, mpmath.exp),
    "expm1": (np.expm1, mpmath.expm1),
    "log": (np.log, mpmath.log),
    "log1p": (np.log1p, mpmath.log1p),
    "tanh": (np.tanh, mpmath.tanh),
    "sin": (np.sin, mpmath.sin),
    "cos": (np.cos, mpmath.cos),
    "tan": (np.tan, mpmath.tan),
    "sinh": (np.sinh, mpmath.sinh),
    "cosh": (np.cosh, mpmath.cosh),
    "sigmoid": (fg.nn.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x))),
    **{f"x**{n}": (lambda x, n=n: x**n,) * 2 for n in (-7, -2, 3, 4, 13, 0.5, 1.25, -63.75)},
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -7.0, np.inf, -np.inf, np.nan]


def whole_range(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    magnitudes = 2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 300)
    edges = np.log(float(info.max)) * rng.uniform(0.95, 1.06, 60)
    near = [rng.uniform(0, 20, 300), rng.uniform(0, 2, 200), np.pi / 2 * rng.integers(1, 600_000, 100), [1e6, 1.1e6]]
    x = np.concatenate([magnitudes, edges, *near])
    return np.concatenate([x, -x]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulp_over_the_whole_range(name, dtype):
    function, exact = FUNCTIONS[name]
    x = whole_range(dtype)
    (got,) = natively(lambda x: [function(x)], x)
    with np.errstate(all="ignore"), mpmath.workprec(120):
        rounded = function(x)
        regular = np.isfinite(rounded) & (rounded != 0) & ((abs(x) < 1e4) | (name not in ("expm1", "sigmoid", "tanh")))
        errors = [
            abs(mpmath.mpf(float(y)) - exact(mpmath.mpf(float(v)))) / float(np.spacing(abs(y)))
            for v, y in zip(x[regular], got[regular], strict=True)
        ]
    assert max(errors) <= 4
    np.testing.assert_allclose(got[~regular], rounded[~regular], rtol=0, atol=np.finfo(dtype).smallest_subnormal)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values_are_numpys(dtype, target):
    x, y = np.array(list(itertools.product(SPECIAL, SPECIAL)), dtype).T.copy()
    binary = np.power, np.logaddexp, np.remainder, np.floor_divide, np.divide, np.less, np.not_equal, np.logical_xor
    unary = np.sqrt, np.sign, np.floor, np.rint, np.absolute, np.isnan, np.isinf, np.isfinite

    def f(x, y):
        exact_zeros = [g(x) for g in (*unary, *(g for g, _ in FUNCTIONS.values()))] + [g(x, y) for g in binary]
        return [*exact_zeros, np.maximum(x, y) + 0, np.minimum(x, y) + 0, np.clip(x, y, 2) + 0]

    with np.errstate(all="ignore"):
        for i, (got, want) in enumerate(zip(natively(f, x, y, target=target), f(x, y), strict=True)):
            np.testing.assert_allclose(got, want, rtol=1e-6, strict=True, err_msg=str(i))
            np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]), err_msg=str(i))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint64, np.int64])
def test_integer_arithmetic_wraps_and_never_traps(dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 7, info.max, info.min, *([-1, -7] if info.min else [])]
    x, y = np.array(list(itertools.product(values, values)), dtype).T.copy()

    def f(x, y):
        return [x + y, x - y, x * y, x // y, x % y, x**3, abs(x), -x, ~x, np.sign(x), np.maximum(x, y), x < y, x > 300]

    with np.errstate(all="ignore"):
        for got, want in zip(natively(f, x, y), f(x, y), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_every_cast():
    dtypes = [bool, np.int8, np.uint16, np.int32, np.int64, np.uint64, np.float32, np.float64]
    args = [np.array([0, 1, 2.75, 100]).astype(dtype) for dtype in dtypes]

    def f(*args):
        return [x.astype(dtype) for x in args for dtype in dtypes]

    for got, want in zip(natively(f, *args), f(*args), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)

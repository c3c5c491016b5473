"""Operators and ufuncs: broadcasting, NumPy 2's promotion, and results that have no derivative."""

import itertools
import math
import operator

import numpy as np
import pytest
import scipy.special

import funcgrad as fg
from tests.numpy_code.harness import cases, check, check_raises, check_values, normal, positive, under_jvp, under_vjp

X, Y, Z = normal(2, 3), normal(3), normal(3, dtype=complex)
ANY_REAL = (
    *(np.exp, np.expm1, np.exp2, np.square, np.sin, np.cos, np.tan, np.tanh, np.sinh, np.cosh, np.arctan, np.arcsinh),
    *(np.negative, np.positive, np.absolute, np.reciprocal, np.conjugate, np.sign),
)
IN_UNIT_INTERVAL = np.log, np.log1p, np.log2, np.log10, np.sqrt, np.arcsin, np.arccos, np.arctanh
REAL_ONLY = np.cbrt, np.fabs, scipy.special.expit
UNARY = *ANY_REAL, *IN_UNIT_INTERVAL, *REAL_ONLY
OPERATORS = operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.mod, operator.floordiv
BINARY = *OPERATORS, np.add, np.power, np.maximum, np.minimum, np.logaddexp, np.hypot, np.arctan2
FLOAT32, INT8, MASK = positive(3, dtype="f4"), np.array([1, 2, 3], "i1"), np.ones(3, bool)
OPERANDS = FLOAT32, positive(3, seed=1), INT8, MASK, np.float32(1.25), np.array(0.75), 1.5, 2


def name(function):
    return function.__name__


@pytest.mark.parametrize("f", UNARY, ids=name)
def test_unary(f):
    check(f, positive(2, 3) / 2.5 if f in IN_UNIT_INTERVAL else X)
    check(f, 0.3, order=1)
    for x in (np.float32(0.3), np.array(0.3), np.full(2, 0.3, "f2"), np.zeros((0, 2))):
        check_values(f, x)
    with np.errstate(all="ignore"):
        for x in (INT8, INT8.astype("u2"), 1):
            check_values(f, x)


@pytest.mark.parametrize("f", [*ANY_REAL, *IN_UNIT_INTERVAL, np.arccosh, np.real, np.std, np.var], ids=name)
def test_complex(f):
    check(f, Z)


@pytest.mark.parametrize("f", BINARY, ids=name)
def test_broadcasting(f):
    check(f, positive(2, 1, 3), positive(4, 1))
    check(f, 1.3, positive(2))
    check(lambda x: (f(x, 1.7), f(1.7, x), f(positive(2, 3), x), f(x, [1.5, 2, 3]), f(np.float64(2), x)), positive(3))
    check_raises(ValueError, f, X, X.T)


@pytest.mark.parametrize("f", [*BINARY, operator.lt, operator.eq], ids=name)
def test_promotion(f):
    for x, y in itertools.product(OPERANDS, repeat=2):
        if np.result_type(x, y).kind == "b" or not (hasattr(x, "dtype") or hasattr(y, "dtype")):
            continue
        # NumPy's dtype for `mask ** n` depends on the value of n, which vmap and scan do not know.
        if not (f is operator.pow and x is MASK and type(y) is int):
            check_values(f, x, y)


@cases(
    (lambda a, x: (a * 2 + 1) * x, 1.5, FLOAT32),
    (lambda a, x: (-a) ** 2 / abs(+a) * x, 1.5, FLOAT32),
    (lambda a, x: (a.real * x, a.conjugate() * x, divmod(7, a)[1] * x), 1.5, FLOAT32),
    (lambda a, x: np.exp(a) * x, 1.5, FLOAT32),
    (lambda n, x: (n // 2 + 1) * x, 3, INT8),
    (lambda a, x: (np.clip(x, a, 2 * a), np.clip(x, None, a), x.clip(a), np.clip(a, x, 3)), 0.9, FLOAT32),
    (lambda a, x: (np.clip(x, a, 2.5), np.clip(x, min=2), np.clip(x, -1000, 1000)), 2, INT8),
    (lambda n, x: (np.clip(x, -n, n), np.clip(x, None, n), np.clip(x, -1000, None), x < n), 1000, INT8),
    (lambda a, x: (np.where(x > a, a, x), np.where(x > a, 0, a), np.where(a, x, 1)), 0.9, FLOAT32),
    (lambda a, x: (np.stack([x[0], a]), np.dot(a, x), np.append(x, a), np.full_like(x, a)), 0.9, FLOAT32),
    (lambda a, x: (np.hstack([x, a]), np.einsum(",i", a, x), np.inner(a, x), np.outer(a, x)), 0.9, FLOAT32),
    (lambda x: (x < 1000, x == -1000, x**2, x.sum(), x.mean(), x.cumsum(), x.max(), x.std()), INT8),
    (lambda x: (x.sum(), x.mean(), x.any(), x.all(), ~x, x & x, np.diff(x), x @ x), np.array([True, False, True])),
    (lambda x: (x.astype("f4"), x.astype(int), x.astype(complex), x.astype(bool)), np.array(2.5)),
    (lambda x: (np.round(x, 1), np.floor(x), np.ceil(x), np.trunc(x), np.rint(x), x.round()), 3 * X),
    (lambda z: (np.round(z, 1), np.rint(z)), 3 * Z),
    (lambda a, x: (round(a, 1) * x, np.concatenate((x, a), axis=None)), 1.26, FLOAT32),
    (lambda x: (x == None, x != "auto"), X),  # noqa: E711
    (lambda x: (x.sum(0), x.cumsum(), 2 * x), X.astype(">f8")),
    (lambda x: (np.isnan(x), np.isinf(x), np.isfinite(x), np.sign(x)), np.array([np.nan, -np.inf, 0])),
    (lambda x: (x.argmax(), x.argmin(0), np.argmax(x, -1, keepdims=True), (x > 0).any(1), x >= 0, x != 0), X),
)
def test_dtypes(f, args):
    check_values(f, *args)


@cases(
    (lambda x: (abs(x), -x, x**2, x**3, x**-1, x**0, x**1, 2**x), X),
    (lambda x: (x**0.5, x**x, np.arccosh(1 + x), np.divmod(x, 0.3)[1]), positive(3)),
    (lambda x, y: sum([x, y, x * y]), X, Y),
    (lambda x: sum(x), X),
    (lambda x: x * x + x, X),
    (lambda x, y: x + [y[0], 1.0, y[2]], X, Y),  # noqa: RUF005
    (lambda x, low, high: np.clip(x, low, high), X, Y - 0.5, 0.7),
    (lambda x, y: np.where(x > y, x * y, y), X, Y),
    (lambda x: x * np.sign(x) + np.floor(x) * x, X),
    (lambda x: np.add(x, 1, out=None) + np.sum(x, out=None), X),
    (lambda z, y: (z * y, y / z, z**2.5, z**z, z.conj(), z.real), Z, Y),
)
def test_programs(f, args):
    check(f, *args)


def test_python_floats_compare_to_python_bools():
    assert fg.grad(lambda a: ((a > 0) + (a > 1)) * a)(3.0) == 2


@cases(
    (lambda x: (np.argsort(x), np.nonzero(x > 0), np.where(x > 0), np.count_nonzero(x), np.isclose(x, 0)), X),
    (lambda x: (x > 0, np.sign(x), np.floor(x), x.astype(int), x.argmax(), np.zeros_like(x, int)), X),
    (lambda a: (int(a), round(a), math.floor(a), math.ceil(a), math.trunc(a)), -2.6),
)
def test_results_without_a_derivative_are_plain(f, args):
    def asserting_plain(*traced):
        out = f(*traced)
        assert all(type(x).__module__ in ("numpy", "builtins") for x in fg.tree.leaves(out))
        return out

    check_values(asserting_plain, *args, transforms=(under_vjp, under_jvp))

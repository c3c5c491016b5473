import numpy as np
import pytest
from numpy.linalg import LinAlgError, cholesky, det, inv, norm, slogdet, solve

import funcgrad as fg
from tests.numpy_code.harness import cases, check, check_gradient, check_raises, check_values, normal

SINGULAR = np.array([[1.0, 2.0], [2.0, 4.0]])


def dominant(*shape, dtype=float):
    """Matrices that are not symmetric, though either triangle makes a positive definite one."""
    return normal(*shape, dtype=dtype) + 6 * np.eye(shape[-1])


def upper_cholesky(a):
    return cholesky(a, upper=True)


@pytest.mark.parametrize("f", [inv, det, slogdet, cholesky, upper_cholesky])
def test_functions_of_a_matrix(f):
    for a in (dominant(3, 3), dominant(2, 1, 2, 2), dominant(1, 1), dominant(3, 3, dtype=complex)):
        check(f, a)
    for a in (dominant(0, 0), dominant(0, 2, 2), dominant(2, 2).astype("f4"), dominant(2, 2).astype("i1")):
        check_values(f, a)
    check_raises(LinAlgError, f, normal(2, 3))
    check_raises(LinAlgError, f, normal(3))
    check_raises(TypeError, f, np.eye(2, dtype="f2"))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 3), (3,)),
        ((3, 3), (3, 2)),
        ((3, 3), (2, 3, 4)),
        ((3, 3, 3), (3,)),
        ((3, 3, 3), (3, 3)),
        ((2, 1, 3, 3), (4, 3, 1)),
    ],
)
def test_solve(left, right):
    a, b = dominant(*left), normal(*right, seed=1)
    check(solve, a, b)
    check(lambda a: solve(a, b), a)
    check(lambda b: solve(a, b), b)
    for dtype in ("f4", "i1", "c8"):
        check_values(solve, a.astype("f4"), b.astype(dtype))


def test_solve_with_complex_numbers():
    check(solve, dominant(3, 3, dtype=complex), normal(3))


def test_errors_are_numpys():
    check_raises(LinAlgError, inv, SINGULAR)
    check_raises(LinAlgError, solve, SINGULAR, normal(2))
    check_raises(LinAlgError, cholesky, -np.eye(2))
    for b in (normal(2), normal(2, 3), normal()):
        check_raises(ValueError, solve, dominant(2, 3, 3), b)
    for order, x in (("fro", normal(3)), (3, normal(2, 2)), (2, normal(2, 2, 2))):
        check_raises(ValueError, lambda x, order=order: norm(x, order), x)


@pytest.mark.parametrize(
    "a", [SINGULAR, np.zeros((1, 1)), np.ones((3, 3)), np.arange(1.0, 10).reshape(3, 3), SINGULAR * (1 + 2j)]
)
def test_det_is_smooth_at_a_singular_matrix(a):
    check(det, a)


def test_slogdet_names_its_results():
    check(lambda a: slogdet(a).sign * slogdet(a).logabsdet, -dominant(3, 3))


def test_a_discarded_singular_matrix_has_no_slope():
    def loss(a):
        sign, logarithm = slogdet(a)
        return np.sum(np.where(sign == 0, 0, logarithm))

    check_gradient(loss, np.stack([SINGULAR, np.diag([2.0, 4.0])]), [np.zeros((2, 2)), np.diag([0.5, 0.25])])
    assert np.isnan(fg.grad(lambda a: slogdet(a)[1])(SINGULAR)).all()


def test_cholesky_discards_the_triangle_that_it_does_not_read():
    check_gradient(lambda a: cholesky(np.sqrt(a))[0, 0], np.array([[16.0, -1], [1, 16]]), [[1 / 32, 0], [0, 0]])


def test_a_plain_matrix_may_be_overwritten_after_a_solve():
    def loss(b):
        a = np.diag([2.0, 4.0])
        x = solve(a, b)
        a[:] = 1
        return np.sum(x)

    check_gradient(loss, np.ones(2), [0.5, 0.25])


@cases(
    (lambda x: [norm(x, order) for order in (None, 0, 1, 2, 3, -1, 0.5, np.inf, -np.inf)], normal(4)),
    (lambda x: [norm(x, order) for order in (None, "fro", 1, -1, np.inf, -np.inf)], normal(2, 3)),
    (lambda x: (norm(x), norm(x, axis=-1), norm(x, 1, (2, 0), True), norm(x, keepdims=True)), normal(2, 3, 4)),
    (lambda z: (norm(z), norm(z, 1, 0)), normal(2, 3, dtype=complex)),
    (lambda x: (norm(x), norm(x, np.inf), norm(x, 1)), normal(0)),
    (lambda a: norm(a), -1.5),
)
def test_norm(f, args):
    check(f, *args)


@pytest.mark.parametrize("dtype", ["f4", "i1", "c8"])
def test_norm_dtypes(dtype):
    check_values(lambda x: [norm(x, order) for order in (None, 0, 1, 3, np.inf)], np.array([100, -3], dtype))

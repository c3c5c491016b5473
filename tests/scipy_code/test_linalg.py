"""`scipy.linalg` against SciPy and finite differences. On plain values our module is SciPy's."""

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.scipy import linalg
from tests.numpy_code import harness
from tests.numpy_code.harness import assert_same, cases, check_raises, normal


def check(f, *args):
    """The harness's other example has its entries in reverse, which few of these functions would take."""

    def under_vmap(f, *args):
        return fg.tree.map(lambda x: x[1], fg.vmap(f)(*(np.stack([0.9 * x, x]) for x in args)))

    harness.check(f, *args, transforms=(harness.under_vjp, harness.under_jvp, under_vmap, harness.under_scan))


def band(rows, size, diagonal, dtype=float):
    return normal(rows, size, dtype=dtype) + 8 * (np.arange(rows) == diagonal)[:, None]


def check_compiled(f, *args, native=True):
    """Compiled values and gradients are the uncompiled ones."""

    def both(*xs):
        return f(*xs), fg.grad(lambda xs: sum(np.sum(np.sin(y.real)) for y in fg.tree.leaves(f(*xs))))(xs)

    tolerance = 1e-3 if args[0].dtype == np.float32 else 1e-9
    assert_same(fg.jit(both)(*args), both(*args), tolerance, tolerance)
    assert not (native and fg.explain(both)(*args).callbacks)


def check_refusal(error, match, f, *args):
    for transformed in (lambda *xs: fg.jvp(f, xs, xs), fg.jit(f)):
        with pytest.raises(error, match=match):
            transformed(*args)


@cases(
    (lambda ab, b: linalg.solve_banded((1, 1), ab, b), normal(3, 5), normal(5)),
    (lambda ab, b: linalg.solve_banded((2, 1), ab, b), normal(4, 5, dtype=complex), normal(5, 2)),
    (lambda ab, b: [linalg.solve_banded(n, ab, b) for n in ((0, 3), (3, 0))], normal(4, 2), normal(2)),
    (lambda ab: linalg.solve_banded((0, 0), ab, [1, 2, 3]), normal(1, 3)),
    (lambda ab, b: linalg.solveh_banded(ab, b), band(3, 4, 2, complex), normal(4)),
    (lambda ab, b: linalg.solveh_banded(ab, b, lower=True), band(2, 4, 0), normal(4, 2)),
    (lambda ab, b: (c := linalg.cholesky_banded(ab), linalg.cho_solve_banded((c, False), b)), band(3, 4, 2), normal(4)),
    (lambda ab: linalg.cho_solve_banded((linalg.cholesky_banded(ab, lower=True), True), ab.T), band(2, 3, 0, complex)),
)
def test_banded(f, args):
    check(f, *args)


@pytest.mark.parametrize(("lower", "upper", "dtype"), [(1, 1, "f8"), (3, 2, "f8"), (0, 2, "f4"), (0, 0, "f8")])
def test_banded_in_native_code(lower, upper, dtype):
    ab = normal(2, lower + upper + 1, 9) if lower else band(upper + 1, 9, upper)[None]
    solve = fg.vmap(lambda ab, b: linalg.solve_banded((lower, upper), ab, b), (0, None))
    check_compiled(solve, ab.astype(dtype), normal(9, 2, dtype=dtype))


def test_definite_bands_in_native_code():
    check_compiled(lambda ab, b: (linalg.solveh_banded(ab, b), linalg.cholesky_banded(ab)), band(3, 6, 2), normal(6))


def test_a_band_pivots_and_ignores_its_corners():
    ab, b = np.array([[np.nan, 1, 2, 1], [0, 0, 0, 0], [3, 1, 2, np.nan]]), normal(4)
    check_compiled(lambda ab, b: linalg.solve_banded((1, 1), ab, b, check_finite=False), ab, b)


def test_bad_bands_raise():
    error, b = np.linalg.LinAlgError, np.ones(3)
    check_refusal(error, "solve_banded.*singular", lambda ab: linalg.solve_banded((1, 1), ab, b), np.zeros((3, 3)))
    check_refusal(error, "solveh_banded.*definite", lambda ab: linalg.solveh_banded(ab, b), -band(2, 3, 1))
    check_refusal(error, "cholesky_banded.*definite", linalg.cholesky_banded, -band(2, 3, 1))
    check_raises(ValueError, lambda ab: linalg.solve_banded((1, 2), ab, b), band(3, 3, 1))
    check_raises(ValueError, lambda ab: linalg.solve_banded((1, 1), ab, b), band(3, 4, 1))

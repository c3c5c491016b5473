"""Factorisations and solves in native code, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg
from native import assert_same

import funcgrad as fg
import funcgrad.numpy as fnp
from funcgrad.compiler.ir.host import targeting
from funcgrad.compiler.runtime import gufuncs
from funcgrad.ops import factorising
from funcgrad.scipy import linalg


def normal(*shape, dtype="f8"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def regular(*shape, dtype="f8"):
    """Well conditioned, but in need of pivoting."""
    a = normal(*shape, shape[-1]) / shape[-1] ** 0.5 + 3 * np.eye(shape[-1])
    return a[..., np.random.default_rng(0).permutation(shape[-1]), :].astype(dtype)


def positive(*shape):
    return regular(*shape) @ regular(*shape).mT


def native(f, *args):
    assert not fg.explain(f)(*args).callbacks
    return fg.jit(f)(*args)


def solves(a, b, s=linalg):
    unread = np.triu(np.full(a.shape[-2:], np.nan, a.dtype), 1)
    low = np.linalg.cholesky(a @ a.mT + unread)
    return [
        *(low, np.linalg.solve(a, b), np.linalg.solve(a.mT, b), np.linalg.inv(a)),
        *(np.linalg.det(a / 3), *np.linalg.slogdet(a)),
        *(s.solve_triangular(low, b, lower=True), s.solve_triangular(low.mT, b)),
    ]


class Dense:
    solve_triangular = staticmethod(lambda a, b, lower=False: np.linalg.solve(a, b))


@pytest.mark.parametrize(
    ("a", "b", "dtype", "target"),
    [
        ((9,), (9, 1), "f8", {}),
        ((64,), (64, 64), "f8", {"threads": 3}),
        ((33,), (2, 3, 33, 5), "f4", {}),
        ((7, 25), (25, 27), "f8", {"threads": 3, "vector_bytes": 32}),
        ((2, 1, 16), (3, 16, 2), "f8", {"vector_bytes": 16}),
        ((3, 3), (3, 3, 2), "f4", {}),
    ],
)
def test_solves(a, b, dtype, target):
    a, b = regular(*a, dtype=dtype), normal(*b, dtype=dtype)
    with targeting(**target):
        assert_same(native(solves, a, b), solves(a, b, Dense), digits=4 if dtype == "f4" else 11)


def test_large_matrices_go_to_lapack(monkeypatch):
    monkeypatch.setattr(factorising, "BLOCKED", 10)
    a, b = regular(2, 13), normal(13, 3)
    assert "LAPACK's solve" in fg.explain(solves)(a, b).plan
    assert_same(native(solves, a, b), solves(a, b, Dense), digits=11)
    a[1] = 0
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        fg.jit(lambda a: np.linalg.inv(a))(a)
    assert np.isnan(fg.jit(lambda a: fnp.linalg.cholesky(a, on_failure="nan"))(a)[1]).all()


@pytest.mark.parametrize("n", [1, 21])
def test_lu_has_scipys_pivots(n):
    def f(s, a, b):
        return [*s.lu_factor(a), s.lu_solve(s.lu_factor(a), b)]

    a, b = normal(n, n), normal(n)
    assert_same(native(lambda a, b: f(linalg, a, b), a, b), f(scipy.linalg, a, b), digits=10)


def decomposed(a):
    gram = a @ a.mT + np.tri(a.shape[-2], dtype=a.dtype)
    return [
        *(*np.linalg.eigh(gram), *np.linalg.eigh(gram, "U"), *np.linalg.svd(a, full_matrices=False)),
        *(*np.linalg.svd(a), *np.linalg.qr(a), *np.linalg.qr(a, "complete"), np.linalg.pinv(a)),
    ]


@pytest.mark.parametrize(("shape", "dtype"), [((9, 6, 5), "f8"), ((4, 11), "f4"), ((2, 1, 1), "f8")])
def test_decompositions_have_numpys_signs(shape, dtype):
    a = np.round(8 * normal(*shape, dtype=dtype)) / 8  # so that the products are exact
    with targeting(threads=3):
        assert_same(native(decomposed, a), decomposed(a), digits=4 if dtype == "f4" else 11)


def test_nan_raises_only_where_numpy_does():
    a = np.array([np.eye(2), np.diag([np.nan, 1])])
    assert_same(fg.jit(lambda a: np.linalg.eigh(a)[0])(a), np.linalg.eigh(a)[0])


def test_an_unknown_numpy_is_called_through_python(monkeypatch):
    assert gufuncs.find("eigh_lo", "(m,m)->(m)") is gufuncs.find("absent", "(m)->()") is None
    monkeypatch.setattr(gufuncs, "find", lambda name, signature: None)
    assert_same(fg.jit(lambda a: [*np.linalg.eigh(a)])(positive(7)), [*np.linalg.eigh(positive(7))])


def test_derivatives_are_native():
    def loss(a):
        low = np.linalg.cholesky(a @ a.T)
        parts = low, linalg.cho_solve((low, True), a[0]), np.linalg.solve(a, a[1] ** 2), np.linalg.slogdet(a)[1]
        return sum(np.sum(np.sin(x)) for x in (*parts, *np.linalg.qr(a), np.linalg.det(a / 3)))

    a, t = regular(11), normal(11, 11)
    slope = (loss(a + 1e-6 * t) - loss(a - 1e-6 * t)) / 2e-6
    assert np.isclose(np.sum(native(fg.grad(loss), a) * t), slope, rtol=1e-6)


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_large_cholesky_factor_is_differentiated_by_halves(dtype):
    def loss(a):
        return np.sum(abs(np.linalg.cholesky(a @ a.conj().T) + 1) * weights)

    a, t, weights = regular(131), normal(131, 131), normal(131, 131).T
    a, t = (a + 0.02j * t, t + 1j * a) if dtype is complex else (a, t)
    slope = (loss(a + 1e-6 * t) - loss(a - 1e-6 * t)) / 2e-6
    for gradient in (fg.grad(loss), fg.jit(fg.grad(loss))):
        assert np.isclose(np.sum(gradient(a) * t).real, slope, rtol=1e-6)


def test_slopes_of_singular_determinants():
    a = np.array([[[1.0, 2], [2, 4]], [[1, 2], [3, 4]]])
    assert np.allclose(native(fg.vmap(fg.grad(np.linalg.det)), a), [[[4, -2], [-2, 1]], [[4, -3], [-2, 1]]])


def test_a_loop_factorises_a_constant_matrix_once():
    def f(a, x):
        return fg.scan(lambda x, _: (np.linalg.solve(a, x), None), x, None, length=5)[0]

    a, x = regular(12), normal(12)
    plan = fg.explain(f)(a, x).plan
    assert plan.index("lu into") < plan.index("loop")
    assert np.allclose(fg.jit(f)(a, x), np.linalg.matrix_power(np.linalg.inv(a), 5) @ x)


@pytest.mark.parametrize(
    "f", [np.linalg.inv, np.linalg.cholesky, np.linalg.svd, lambda a: linalg.solve_triangular(a, a, check_finite=False)]
)
def test_failures_name_the_line(f):
    a = positive(3, 10)
    a[1, :, 4] = a[1, 4] = np.nan if f is np.linalg.svd else 0
    with pytest.raises(np.linalg.LinAlgError, match=r"test_factorisations\.py"):
        fg.jit(lambda a: f(a))(a)


def test_extreme_matrices():
    def f(a):
        return [*np.linalg.slogdet(a), np.linalg.det(a)]

    twice = normal(20, 20)
    twice[17] = twice[2]
    assert fg.jit(f)(twice) == [0, -np.inf, 0]
    tiny = 1e-310 * np.eye(12)
    assert np.allclose(fg.jit(np.linalg.solve)(tiny, tiny), np.eye(12))
    assert np.allclose(fg.jit(np.linalg.cholesky)(tiny) * 1e155, np.eye(12))


@pytest.mark.parametrize("n", [2, 10])
@pytest.mark.parametrize("name", ["cholesky", "solve", "inv"])
def test_on_failure_nan(name, n):
    a, rest = positive(3, n), [normal(n)] * (name == "solve")
    a[1] = 0

    def f(a):
        return getattr(fnp.linalg, name)(a, *rest, on_failure="nan")

    def plain(a):
        return getattr(np.linalg, name)(a, *rest)

    def results(f, a):
        slopes = fg.vmap(fg.grad(lambda a: np.sum(f(a))))(a), fg.jvp(f, (a,), (np.ones(a.shape),))[1]
        return [f(a), *slopes]

    want = results(plain, a[::2])
    for got in (results(f, a), fg.jit(lambda a: results(f, a))(a)):
        assert_same([x[::2] for x in got], want, digits=10)
        assert np.isnan(got[0][1]).all()
        assert all(np.isnan(x[1][-1]).all() for x in got[1:])


def test_on_failure_is_checked():
    with pytest.raises(fg.errors.ArgumentError, match="on_failure"):
        fnp.linalg.inv(np.eye(2), on_failure="ignore")
    with pytest.raises(np.linalg.LinAlgError):
        fnp.linalg.inv([[0, 0], [0, 0]], on_failure="raise")


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (7, 4, 4), (2, 20, 20)])
def test_the_exponential_is_scipys(shape, dtype):
    scales = np.geomspace(30, 1e-3, np.prod(shape[:-2], dtype=int)).reshape(*shape[:-2], 1, 1)
    a = (scales * normal(*shape) * (1 + 1j if dtype == "c16" else 1) / shape[-1]).astype(dtype)
    for found, matrix in zip(native(linalg.expm, a).reshape(-1, *shape[-2:]), a.reshape(-1, *shape[-2:]), strict=True):
        assert_same([found], [scipy.linalg.expm(matrix)], digits=4 if dtype == "f4" else 11)


def test_the_exponential_keeps_a_slow_rate_beside_a_fast_one():
    fast, slow = 1e12, 1e-3
    chain = np.array([[-fast, 0], [fast, -slow]])
    expected = np.array([[0, 0], [np.exp(-slow) * fast / (fast - slow), np.exp(-slow)]])
    np.testing.assert_allclose(native(linalg.expm, chain), expected, rtol=1e-13)
    np.testing.assert_allclose(native(linalg.expm, -50 * np.eye(2)), np.exp(-50) * np.eye(2), rtol=1e-13)
    assert np.isnan(native(linalg.expm, np.array([[np.nan, 1], [np.inf, 0]]))).all()

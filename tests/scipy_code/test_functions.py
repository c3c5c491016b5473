"""Each row's first argument is a module: SciPy's gives the expected values, and ours is traced."""

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.stats

import funcgrad as fg
from funcgrad.errors import RuleError, TracingError
from funcgrad.scipy import linalg, signal, sparse, stats
from funcgrad.scipy.replacements import replacement_for
from tests.numpy_code.harness import (
    assert_same,
    cases,
    check,
    check_gradient,
    check_raises,
    check_values,
    normal,
    positive,
)


def dominant(*shape, dtype=float):
    return normal(*shape, dtype=dtype) + 6 * np.eye(shape[-1])


A, Z, B = dominant(3, 3), dominant(3, 3, dtype=complex), normal(3, 2)


def check_with(ours, f, *args):
    """On plain values our module is SciPy's, so the harness compares the two."""
    check(lambda *xs: f(ours, *xs), *args)


@cases(
    (lambda s, a, b: [s.solve(a, b, assume_a=kind) for kind in (None, "sym", "pos", "lower triangular")], A, B),
    (lambda s, a, b: (s.solve(a, b, True, assume_a="her"), s.solve(a.real, b, transposed=True)), Z, B[:, 0]),
    (lambda s, a, b: (s.solve_triangular(a, b), s.solve_triangular(a, b[:, 0], "C", True, True)), Z, B),
    (
        lambda s, a, b: (s.cholesky(a), s.cho_solve(s.cho_factor(a), b), s.cho_factor(a, True)[0]),
        Z,
        B[:, 0],
    ),
    (lambda s, a, b: (f := s.lu_factor(a), s.lu_solve(f, b), s.lu_solve(f, b[:, 0], 2)), Z[[1, 2, 0]], B),
    (lambda s, a: (s.expm(a), s.inv(a), s.det(a), s.norm(a, 1)), normal(2, 2, dtype=complex)),
    (lambda s, a: s.expm(a), np.array([[0.0, 1], [0, 0]])),
    (lambda s, a, b: s.block_diag(a, [1, 2], b, b[0, 0]), A, B),
    (lambda s, a, b: (s.eigh(a)[1] ** 2, s.eigvalsh(a, lower=False), s.eigh(a, b)), normal(3, 3), A),
    (lambda s, b: (s.svd(b), s.svdvals(b), s.qr(b), s.qr(b, mode="economic"), s.pinv(b)), B),
    (lambda s, b: (s.qr(b, mode="r"), s.qr(b.T, mode="r")), B),
)
def test_linalg(f, args):
    check_with(linalg, f, *args)


def test_eigenvectors_have_scipys_signs():
    check_values(linalg.eigh, normal(4, 4))


def test_linalg_raises_what_scipy_does():
    check_raises(ValueError, linalg.cholesky, np.full((2, 2), np.nan))
    check_raises(np.linalg.LinAlgError, lambda a: linalg.solve_triangular(a, np.ones(2)), np.zeros((2, 2)))
    check_raises(np.linalg.LinAlgError, lambda a: linalg.solve(a, np.ones(2), assume_a="pos"), -np.eye(2))


def test_an_argument_that_is_not_followed_raises():
    with pytest.raises(TracingError, match="gesvd"):
        fg.vjp(lambda a: linalg.svd(a, lapack_driver="gesvd"), A)


X, COUNTS = np.array([-1.0, 0.7, 1.1, 9]), np.array([-1, 0, 2, 7])


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("norm", ()), ("t", (3.0,)), ("gamma", (2.5,)), ("beta", (2.0, 0.7)), ("lognorm", (0.8,)), ("expon", ())],
)
def test_densities(name, shapes):
    ours = getattr(stats, name)
    check(lambda x, *p: (ours.logpdf(x[1:3], *p), ours(*p[:-1], scale=p[-1]).pdf(x)), X, *shapes, 0.2, 1.5)
    for p in ((*shapes, 0.2, 1.5), (*shapes, 0, -1), (*(-a for a in shapes), 0, 1)):
        x = np.array([-1, 0.2, 1.7, 2, np.nan])
        assert_same(fg.vjp(lambda x, p=p: ours.logpdf(x, *p), x)[0], getattr(scipy.stats, name).logpdf(x, *p))


@cases(
    (lambda s, mu: (s.poisson.pmf(COUNTS, mu), s.poisson(mu).logpmf(3), s.poisson.pmf(1.5, mu, loc=1)), 2.5),
    (lambda s, p: (s.binom.pmf(COUNTS, 5, p), s.binom.logpmf(2, n=[2, 3], p=p)), 0.3),
    (lambda s, n, p: (s.nbinom.pmf(COUNTS, n, p), s.nbinom.logpmf(4, n, p)), 2.5, 0.3),
    (lambda s, x, m, d: [f(x, m, d) for f in (s.norm.cdf, s.norm.sf, s.norm.logcdf, s.norm.logsf)], X, 0.2, 1.5),
    (lambda s, m, d: (s.norm.cdf([-np.inf, np.inf], m, d), s.norm.ppf(0.3, m, d), s.t.logpdf(m, np.inf)), 0.2, 1.5),
    (
        lambda s, x, m, c: (s.multivariate_normal.logpdf(x, m, c), s.multivariate_normal(m, c).pdf(x[0])),
        B.T,
        normal(3),
        A,
    ),
    (
        lambda s, x, v: [s.multivariate_normal.logpdf(x, *p) for p in ((x * v, v), (v, v[0]), (v[0], v[1]))],
        normal(2),
        positive(2),
    ),
    (lambda s, x, a: (s.dirichlet.logpdf(x, a), s.dirichlet(a).pdf(x[:, 0])), positive(2, 4) / 5, positive(3)),
)
def test_other_distributions(f, args):
    check_with(stats, f, *args)


def test_slopes_at_the_edges_of_a_distribution():
    check_gradient(lambda a: np.sum(stats.gamma.logpdf([-1, -2], a)), np.float64(2), 0)
    check_gradient(lambda mu: stats.poisson.logpmf(0, mu), np.float64(0), -1)
    check_gradient(lambda p: stats.binom.logpmf(3, 3, p), np.float64(1), 3)
    assert np.isnan(fg.grad(lambda scale: stats.expon.logpdf(1.0, scale=scale))(-1.0))
    check_raises(ValueError, lambda x: stats.dirichlet.logpdf(x, [1, 2]), np.array([0.5, 0.6]))
    with pytest.raises(RuleError, match="count"):
        fg.grad(lambda k: stats.poisson.logpmf(k, 2.0))(1.0)


def test_a_density_has_slopes_on_a_grid_that_includes_its_ends():
    grid = np.linspace(0, 1, 4)
    check(lambda a, b: (stats.beta.pdf(grid, a, b), stats.gamma.pdf(grid, a, scale=b)), 2.5, 1.5)
    for a in (0.5, 1.0):
        assert_same(fg.vjp(lambda a: stats.beta.logpdf(grid, a, a), a)[0], scipy.stats.beta.logpdf(grid, a, a))


def test_a_long_kernel_spreads_a_nan_no_further_than_in_scipy():
    check_values(signal.convolve, np.append(normal(200), np.nan), normal(70))
    check(lambda x, y: signal.correlate(x, y, "same"), normal(90), normal(70), order=1)
    check(signal.convolve, normal(10, 10), normal(9, 9), order=1)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolve(mode):
    check_with(
        signal, lambda s, x, y: (s.convolve(x, y, mode), s.correlate(y, x, mode)), normal(5), normal(2, dtype=complex)
    )
    check_with(signal, lambda s, x, y: (s.convolve(x, y, mode), s.fftconvolve(y, x, mode)), normal(3, 4), normal(2, 2))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.dia_array])
def test_sparse_products(kind):
    matrix = kind(np.array([[1.0, 0, 2], [0, 0, 0]]))
    check(
        lambda x, v: (replacement_for(matrix.dot)(x), sparse.matmul(matrix, x[:, 0]), sparse.matmul(v, matrix)),
        B,
        normal(2),
    )
    check_raises(ValueError, lambda x: sparse.matmul(matrix, x), normal(4))


@pytest.mark.parametrize(
    ("callee", "x"),
    [
        (scipy.linalg.expm, A / 6),
        (scipy.stats.norm.logpdf, X),
        (scipy.stats.multivariate_normal(cov=scipy.stats.Covariance.from_diagonal([1, 2])).pdf, B),
        (scipy.stats.binom(7, 0.3, loc=-1).pmf, COUNTS * 1.0),
        (scipy.stats.gamma(2, scale=3).pdf, X),
        (scipy.stats.multivariate_normal([0, 1], [[2, 1], [1, 2]]).logpdf, B),
        (scipy.stats.dirichlet([1, 2, 3]).logpdf, np.array([0.2, 0.3])),
    ],
)
def test_replacements_are_found_by_identity(callee, x):
    replacement = replacement_for(callee)
    assert_same(replacement(x), callee(x))
    assert_same(fg.vmap(replacement)(x[None])[0], callee(x))


def test_freezing_has_a_replacement():
    freeze = replacement_for(scipy.stats.norm)
    assert type(freeze(0, 1)) is type(scipy.stats.norm(0, 1))
    assert fg.grad(lambda mu: freeze(mu, 2).logpdf(1.0))(0.0) == 0.25


def test_the_rest_is_scipys():
    others = scipy.linalg.schur, scipy.stats.norm.rvs, scipy.stats.cauchy.pdf, scipy.stats.norm().mean, len, [].append
    assert [replacement_for(callee) for callee in others] == [None] * len(others)
    assert (linalg.LinAlgError, stats.cauchy, stats.norm(1, 2).std()) == (
        scipy.linalg.LinAlgError,
        scipy.stats.cauchy,
        2,
    )


@pytest.mark.parametrize("name", fg.scipy.__all__)
def test_a_submodule_shows_scipys_names_and_no_others(name):
    ours, theirs = getattr(fg.scipy, name), getattr(scipy, name)
    assert dir(ours) == sorted(ours.__all__) == sorted(theirs.__all__)

"""`scipy.linalg` against SciPy and finite differences. On plain values our module is SciPy's."""

import numpy as np
import pytest
import scipy.linalg

import funcgrad as fg
from funcgrad.scipy import linalg
from tests.numpy_code import harness
from tests.numpy_code.harness import assert_same, cases, check_raises, normal


def check(f, *args, order=2):
    """The harness's other example has its entries in reverse, which few of these functions would take."""

    def under_vmap(f, *args):
        return fg.tree.map(lambda x: x[1], fg.vmap(f)(*(np.stack([0.9 * x, x]) for x in args)))

    transforms = harness.under_vjp, harness.under_jvp, under_vmap, harness.under_scan
    harness.check(f, *args, order=order, transforms=transforms)
    single = [x.astype(np.complex64 if x.dtype.kind == "c" else np.float32) for x in args]
    assert_same(harness.under_jvp(f, *single), f(*single), 1e-3, 1e-3)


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


A, Z, TALL = normal(3, 3), normal(3, 3, dtype=complex), normal(4, 2)
EYE, JORDAN = np.eye(3), 2 * np.eye(3) + np.eye(3, k=1)
TURN = np.array([[-1.0, 2], [-2, -1]])
NEGATIVE = np.array([[-2.0, 1], [0.5, 3]])


def roots_and_logs(a):
    return linalg.sqrtm(a), linalg.logm(a), np.real(linalg.fractional_matrix_power(a, 0.3))


@cases(
    *((roots_and_logs, a) for a in (EYE, JORDAN, TURN, Z + 3 * EYE)),
    (
        lambda a, t: (linalg.fractional_matrix_power(a @ a.T, t.astype(float)), linalg.fractional_matrix_power(a, -2)),
        A,
        np.array(0.4),
    ),
    (lambda a: (linalg.sinm(a), linalg.cosm(a), linalg.tanm(a / 3), linalg.sinhm(a), linalg.tanhm(a)), JORDAN),
    (lambda a, e: (linalg.cosm(a), linalg.coshm(a), linalg.expm_frechet(a, e)), Z / 2, A),
)
def test_matrix_functions(f, args):
    check(f, *args)


def test_a_negative_eigenvalue_makes_the_result_complex():
    def f(a):
        return linalg.sqrtm(a), linalg.logm(a)

    fg.testing.check_grads(f, (NEGATIVE,))
    compiled = fg.jit(f)
    for a in (TURN, NEGATIVE):
        assert_same(compiled(a), f(a))
    with pytest.raises(ValueError, match="astype"):
        fg.vmap(f)(NEGATIVE[None])


def test_the_slope_of_logm_over_many_scales():
    values = np.array([1e-14, 1e-3, 1]) * 1e100
    gaps = values[:, None] - values + EYE
    expected = (np.log(values)[:, None] - np.log(values)) / gaps + np.diag(1 / values)
    assert_same(fg.jvp(linalg.logm, (np.diag(values),), (np.ones((3, 3)),))[1], expected, 1e-11, 0)


def riccati(solve):
    def f(a, b, q, r, e, s):
        q, r = q @ q.conj().T + EYE, r @ r.conj().T + np.eye(2)
        return solve(a, b, q, r), solve(a, b, q, r, EYE + e / 5, s / 5, balanced=False)

    return f


@cases(
    (linalg.solve_sylvester, A + 4 * EYE, TURN, normal(3, 2)),
    (lambda a, q: (linalg.solve_continuous_lyapunov(a, q), linalg.solve_discrete_lyapunov(a / 9, q)), Z - 3 * EYE, A),
    (lambda a, q: (linalg.solve_lyapunov(-a, q), linalg.solve_discrete_lyapunov(a / 3, q, "bilinear")), JORDAN, A),
    (linalg.solve_discrete_lyapunov, normal(10, 10) / 6, normal(10, 10, seed=1)),
    (riccati(linalg.solve_continuous_are), A, normal(3, 2), A.T, TURN, A, TALL[:3]),
    (riccati(linalg.solve_discrete_are), Z / 2, normal(3, 2, dtype=complex), Z, TURN, Z.T, TALL[:3]),
    (lambda r: linalg.solve_continuous_are([[0, 1], [0, 0]], [[0], [1]], np.eye(2), r), np.array(0.5)),
)
def test_matrix_equations(f, args):
    check(f, *args)


def test_matrix_equations_in_native_code():
    check_compiled(lambda a, q: (linalg.solve_sylvester(a, TURN, q), linalg.solve_discrete_lyapunov(a, a)), A, TALL[:3])
    check_compiled(lambda a: (linalg.solve_discrete_are(a, EYE, EYE, EYE), roots_and_logs(a)), JORDAN, native=False)


def test_singular_equations_raise():
    error, spin = np.linalg.LinAlgError, scipy.linalg.expm(TURN + np.eye(2))
    check_refusal(error, "solve_sylvester.*singular", lambda a: linalg.solve_sylvester(a, -a, a), JORDAN)
    check_refusal(error, "continuous_lyapunov.*singular", lambda a: linalg.solve_lyapunov(a, EYE), A - A.T)
    for a in (spin, -np.eye(10), np.eye(10)):
        check_refusal(error, "discrete_lyapunov.*singular", lambda a: linalg.solve_discrete_lyapunov(a, a @ a.T), a)
    check_refusal(error, "continuous_are", lambda a: linalg.solve_continuous_are(a, 0 * a, EYE, EYE), JORDAN)
    check_refusal(ValueError, "symmetric", lambda q: linalg.solve_discrete_are(A, EYE, q, EYE), A)
    check_refusal(ValueError, "r has shape", lambda q: linalg.solve_discrete_are(A, EYE, q, 1), EYE)
    check_refusal(error, "toeplitz.*singular", lambda c: linalg.solve_toeplitz(c, c), np.ones(3))
    check_refusal(error, "circulant.*singular", lambda c: linalg.solve_circulant(c, c), np.ones(3))
    check_refusal(error, "b is singular", lambda a: linalg.eigvals(a, np.ones((3, 3))), A)
    with pytest.raises(error, match=r"logm.*singular"):
        fg.jacfwd(linalg.logm)(np.ones((2, 2)))
    with pytest.raises(error, match=r"sqrtm.*no derivative"), pytest.warns(scipy.linalg.LinAlgWarning):
        fg.jacfwd(linalg.sqrtm)(np.diag([1.0, 0]))


LONG = 0.5 ** np.arange(70) + np.eye(70)[0]


@cases(
    (lambda c, r: (linalg.toeplitz(c), linalg.toeplitz(c, r), linalg.hankel(c), linalg.hankel(r, c)), Z[0], normal(4)),
    (lambda c: (linalg.circulant(c), linalg.companion(c), linalg.leslie(c, c[:, 1:]), linalg.toeplitz(c, [1, 2])), A),
    (lambda c: [linalg.convolution_matrix(c, 4, mode) for mode in ("full", "same", "valid")], normal(3)),
    (lambda a: (linalg.fiedler(a[0]), linalg.khatri_rao(a, a), linalg.diagsvd(a[0], 3, 4)), A),
    (lambda c, r, b: (linalg.solve_toeplitz((c, r), b), linalg.solve_toeplitz(c, b[:, 0])), Z[0] + 3, A[0], TALL[:3]),
    (lambda c, b: (linalg.solve_toeplitz((c, c / 2), b), linalg.matmul_toeplitz((c[:66], c), b)), LONG, normal(70)),
    (lambda c, b: (linalg.solve_circulant(c, b), linalg.matmul_toeplitz((c[:2], c), b)), normal(4), TALL),
    (lambda b: linalg.solve_circulant([2, -1, 0, -1], b, "lstsq", 1e-9, baxis=1, outaxis=-1), TALL.T),
)
def test_structured_matrices(f, args):
    check(f, *args)


def test_toeplitz_in_native_code():
    check_compiled(lambda c, b: (linalg.solve_toeplitz(c, b), linalg.toeplitz(c, b[:, 0])), LONG[:4], TALL)


S, M = normal(4, 4), normal(4, 4, seed=1) + 6 * np.eye(4)


@cases(
    (lambda a: (linalg.eigh(a, subset_by_index=[1, 2]), linalg.eigvalsh(a, subset_by_index=(0, 0))), S),
    (lambda a: (linalg.eigh(a, driver="ev"), linalg.eigh(a, lower=False, subset_by_index=(0, 1))), Z),
    (
        lambda a, b: (linalg.eigh(a, b, subset_by_index=(0, 1)), linalg.eigh(a, b, type=2), linalg.eigh(a, b, type=3)),
        S,
        M,
    ),
    (lambda d, e: (linalg.eigh_tridiagonal(d, e), linalg.eigvalsh_tridiagonal(d, e)), S[0], A[0]),
    (lambda d, e: linalg.eigh_tridiagonal(d, e, select="i", select_range=(0, 1)), S[0], A[0]),
    (lambda ab: (linalg.eig_banded(ab), linalg.eig_banded(ab, True, select="i", select_range=(1, 2))), normal(3, 4)),
    (lambda a: (linalg.eig(a, left=True), linalg.eigvals(a, homogeneous_eigvals=True)), Z),
    (lambda a, b: (linalg.eigvals(a), linalg.eigvals(a, b), linalg.eig(a + a.T, b @ b.T)[1] + 0j), S, M),
    (lambda a: (linalg.lu(a), linalg.lu(a.T, True), linalg.lu(a[:2], p_indices=True)), TALL),
    (
        lambda a: (
            linalg.qr(a, pivoting=True),
            linalg.inv(a, assume_a="sym"),
            linalg.solve(a, a.T, assume_a="tridiagonal"),
        ),
        A,
    ),
    (lambda a, b: (linalg.lstsq(a, b), linalg.lstsq(a, b[:, 0]), linalg.lstsq(a.T, b[:2])), TALL, S),
    (lambda a: (linalg.pinvh(a, return_rank=True), linalg.pinv(a, atol=1.0), linalg.pinvh(a, 0, 0.4, False)), S),
    (lambda a: (linalg.polar(a), linalg.polar(a[:2], "left"), linalg.orthogonal_procrustes(a, a.T)), Z),
)
def test_decompositions(f, args):
    check(f, *args)


def test_polar_has_slopes_where_singular_values_meet():
    check(lambda a: (linalg.polar(a), linalg.orthogonal_procrustes(a, EYE)), EYE, order=1)


def test_an_interval_of_eigenvalues():
    def f(a):
        return linalg.eigh(a, subset_by_value=(0, np.inf))

    fg.testing.check_grads(f, (S,))
    compiled = fg.jit(f)
    for a in (S, M):
        assert_same(compiled(a), f(a))
    check_refusal(ValueError, "range", lambda a: linalg.eigh(a, subset_by_index=(0, 4)), S)


def test_a_complex_generalised_eigenvector_has_a_value_but_no_slope():
    def f(a):
        return linalg.eig(a, np.diag([1.0, 2]))

    out, (of_values, of_vectors) = fg.jvp(f, (TURN,), (NEGATIVE,))
    assert_same(out, f(TURN))
    assert np.isfinite(of_values).all()
    assert not np.isfinite(of_vectors).any()


@pytest.mark.parametrize("test", [linalg.issymmetric, linalg.ishermitian])
def test_symmetry(test):
    for a in (A, A + A.T, Z + Z.conj().T):
        assert fg.jit(test)(a) == test(a)


def test_stacks_of_matrices():
    def f(a):
        return linalg.solve_discrete_are(a, EYE, EYE, EYE), linalg.sqrtm(a), linalg.lu(a[..., :2]), linalg.eigvals(a, A)

    stack = np.stack([JORDAN + A / 9, A + 4 * EYE])
    assert_same(fg.jit(f)(stack), fg.tree.map(lambda *xs: np.stack(xs), *map(f, stack)), 1e-9, 1e-9)
    assert_same(fg.vmap(f)(stack), fg.jit(f)(stack), 1e-9, 1e-9)


def test_scipys_own_names_under_adapt():
    def f(a):
        gain = scipy.linalg.solve_continuous_are(a, EYE, EYE, EYE)
        return gain @ scipy.linalg.fiedler_companion(a[0, [0, 1, 2, 0]]) + scipy.linalg.fiedler_companion(a[0]).sum()

    fg.testing.check_grads(fg.adapt(f), (A,), order=1)
    with pytest.raises(TypeError, match="schur"):
        fg.jacfwd(fg.adapt(lambda a: scipy.linalg.schur(a)))(A)


def test_routines_of_blas_and_lapack():
    def f(a, b):
        potrf, potrs, potri, trtrs, trtri = linalg.get_lapack_funcs(("potrf", "potrs", "potri", "trtrs", "trtri"), (a,))
        gemm, gemv, syrk, dot, nrm2 = linalg.get_blas_funcs(("gemm", "gemv", "syrk", "dot", "nrm2"), (a, b))
        upper, lower = potrf(a, clean=0)[0], potrf(a, lower=1)[0]
        solves = potrs(upper, b), potri(upper), potri(lower, 1), trtrs(a, b, 1, 1), trtri(a)
        products = gemm(2, b, a, trans_a=1), gemv(1, b, a[0], 2, b[0], trans=1), syrk(1, b), syrk(1, b, 2, a, lower=1)
        return upper, [x for x, _ in solves], products, a * dot(a[0], a[1]) * nrm2(b)

    check(f, M, TALL)
    assert fg.jit(lambda a: linalg.get_lapack_funcs("potrf", (a,))(a)[1])(-M) == 1
    with pytest.raises(fg.errors.TracingError, match="overwrite_a"):
        fg.grad(lambda a: linalg.get_lapack_funcs("potrf", (a,))(a, overwrite_a=1)[0].sum())(M)

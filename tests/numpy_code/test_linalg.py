import numpy as np
import pytest
from numpy import fft
from numpy import linalg as la
from numpy.linalg import LinAlgError, cholesky, det, inv, norm, slogdet, solve

import funcgrad as fg
from tests.numpy_code.harness import (
    cases,
    check,
    check_derivatives,
    check_gradient,
    check_raises,
    check_values,
    normal,
    under_jvp,
    under_vjp,
)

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
    (lambda x: (norm(x), norm(x, 1)), normal(0)),
    (lambda a: norm(a), -1.5),
)
def test_norm(f, args):
    check(f, *args)


@pytest.mark.parametrize("dtype", ["f4", "i1", "c8"])
def test_norm_dtypes(dtype):
    check_values(lambda x: [norm(x, order) for order in (None, 0, 1, 3, np.inf)], np.array([100, -3], dtype))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.3.0", reason="NumPy itself raised")
def test_the_largest_of_no_entries_is_zero():
    check(lambda x: norm(x, np.inf), normal(0))


@pytest.mark.parametrize("order", [1.0, 2.0, 3.0])
def test_a_traced_order_is_refused(order):
    with pytest.raises(fg.errors.TracingError, match="order of a norm"):
        fg.grad(norm, (0, 1))(normal(3), order)


def test_a_norm_of_any_order_has_no_slope_at_the_origin():
    for order in (1.5, 2, 3):
        check_gradient(lambda x, order=order: norm(x, order), np.zeros(2), [0, 0])
    for order in (2, "nuc"):
        check_gradient(lambda a, order=order: norm(a, order), np.zeros((2, 2)), np.zeros((2, 2)))


@cases(
    (
        lambda a: [norm(a, order, (2, 0), keep) for order, keep in ((2, True), (-2, False), ("nuc", False))],
        normal(2, 2, 3),
    ),
    (
        lambda x: (la.vector_norm(x), la.vector_norm(x, axis=(2, 0), ord=3, keepdims=True), la.matrix_norm(x)),
        normal(2, 2, 3),
    ),
    (lambda a: [la.matrix_power(a, n) for n in (0, 1, 2, 5, -3)], dominant(2, 2, 2) / 6),
    (
        lambda a, b, v: (la.multi_dot([v, a, b, a, b, v]), la.multi_dot([a, b, v]), la.multi_dot([a, b])),
        normal(2, 3),
        normal(3, 2),
        normal(2),
    ),
    (lambda a: [la.cond(a, p) for p in (None, -2, 1, "fro", -np.inf)], dominant(2, 3, 3)),
    (
        lambda a: (la.tensorinv(a.reshape(4, 2, 2), 1), la.tensorsolve(a.reshape(2, 4, 2), a[0], axes=(0, 2))),
        dominant(4, 4),
    ),
    (lambda a: (la.diagonal(a, offset=1), la.trace(a), la.matrix_transpose(a), la.matmul(a, a.mT)), normal(2, 2, 3)),
    (
        lambda a, v: (la.cross(a, v), la.outer(v, v), la.vecdot(a.T, v, axis=0), la.tensordot(a, v, axes=1)),
        normal(2, 3, dtype=complex),
        normal(3),
    ),
    (lambda a: (la.matrix_rank(a), la.matrix_rank(a, 1.0), la.matrix_rank(a, rtol=0.5)), normal(2, 3, 2)),
)
def test_composed_functions(f, args):
    check(f, *args)


def test_cond_of_a_singular_matrix_is_infinite():
    for a in (np.zeros((2, 2)), np.diag([1.0, 0])):
        check_values(lambda a: (la.cond(a), la.cond(a, 1)), a)


SHAPES = (3, 3), (2, 4, 2), (2, 3)


@cases(
    *((lambda a: (la.eigh(a), la.eigh(a, "U"), la.eigvalsh(a)), normal(2, 3, 3, dtype=of)) for of in (float, complex)),
    (la.eig, normal(2, 3, 3, dtype=complex)),
    (la.eig, np.array([[1, -2, 0.5], [3, 1, 0.2], [0.1, 0.4, 4]])),
    *(
        (lambda a: (la.svd(a, False), la.qr(a), la.pinv(a)), normal(*s, dtype=of))
        for s in SHAPES
        for of in (float, complex)
    ),
    (lambda a: (la.svd(a), la.svd(a.T), la.qr(a, "complete"), la.qr(a, "r"), la.svdvals(a)), normal(3, 2)),
    (lambda a: (la.svd(a, hermitian=True), la.pinv(a, hermitian=True)), normal(3, 3)),
    (lambda a: la.svd(a)[0][:, :2], normal(5, 2)),
    (lambda a: la.pinv(a, 0.3), np.diag([3.0, 2, 0.5]) + 0.1 * normal(3, 3)),
    (lambda u, v: la.pinv(u @ v, rtol=None), normal(4, 2), normal(2, 3)),
    (lambda a, b: (la.lstsq(a, b), la.lstsq(a.T, b[:2, 0])), normal(4, 2), normal(4, 3, dtype=complex)),
)
def test_decompositions(f, args):
    check(f, *args)


@pytest.mark.parametrize("dtype", ["f4", "c8", "i1"])
def test_decomposition_dtypes(dtype):
    a = np.array([[1, -2], [3, 1]], dtype)
    check_values(lambda a: (la.eigh(a), la.eigvals(a), la.svd(a), la.qr(a), la.pinv(a), la.lstsq(a, a[0])), a)


def test_empty_decompositions():
    check(lambda a: (la.eigh(a), la.svd(a), la.qr(a), la.pinv(a)), normal(0, 0))


def test_real_eigenvalues_are_real_where_their_values_are_known():
    a = np.array([[1.0, 2], [3, 0.5]])
    check_values(la.eig, a, transforms=(under_vjp, under_jvp))
    check_derivatives(lambda a: [np.real(x) for x in la.eig(a)], a)


def test_lstsq_of_deficient_rank():
    def fit(u):
        return la.lstsq(np.stack([u, 2 * u], 1), np.arange(3.0))[:3]

    check_values(fit, normal(3), transforms=(under_vjp, under_jvp))
    with pytest.raises(ValueError, match="full rank"):
        fg.vmap(fit)(normal(2, 3))


ROTATION = la.qr(normal(3, 3))[0]
REPEATED = np.diag([1.0, 1, 2.5]), ROTATION @ np.diag([1.0, 1, 2.5]) @ ROTATION.T


@pytest.mark.parametrize("a", REPEATED)
def test_repeated_values_spare_what_is_smooth(a):
    def smooth(a):
        (w, v), (u, s, vh) = la.eigh(a), la.svd(a)
        return (
            np.sum(w**2),
            np.outer(v[:, 2], v[:, 2]),
            np.sum(s**3),
            np.outer(u[:, 0], vh[0]),
            la.pinv(a),
            la.pinv(a, 1e-8),
        )

    check_derivatives(smooth, a, order=1)


def test_equal_values_share_a_slope():
    check_gradient(lambda a: la.eigvalsh(a)[-1], np.eye(2), np.eye(2) / 2)
    check_gradient(lambda a: la.svdvals(a)[0], np.eye(2), np.eye(2) / 2)


def test_the_null_vector_of_a_singular_matrix_has_a_slope():
    check_derivatives(lambda a: la.svd(a)[2][-1] ** 2, np.diag([2.0, 1, 0]) @ ROTATION, order=1)


@cases(
    *((lambda a: (v := la.eigh(a))[1] * np.exp(v[0]), a) for a in REPEATED),
    (lambda a: la.svd(a)[0], REPEATED[1]),
    (lambda a: la.svd(a)[0][:, 3], normal(4, 2)),
    (lambda a: la.qr(a, "complete")[0][:, 3], normal(4, 2)),
    (lambda a: la.eigvals(a)[0], np.array([[1.0, 1], [0, 1]])),
)
def test_what_rounding_decides_has_a_nan_slope(f, args):
    for gradient in (fg.grad, fg.jacfwd):
        assert np.isnan(gradient(lambda a: np.sum(np.real(f(a))))(*args)).any()


def test_eigh_discards_the_triangle_that_it_does_not_read():
    check_gradient(lambda a: la.eigvalsh(np.sqrt(a))[1], np.array([[4.0, -1], [1, 4]]), [[1 / 8, 0], [0.5, 1 / 8]])


@pytest.mark.parametrize("scaling", [None, "ortho", "forward"])
def test_fft_along_an_axis(scaling):
    def transforms(x, z):
        real = [f(x, n, 0, scaling) for f in (fft.rfft, fft.ihfft, fft.fft) for n in (None, 4)]
        return real, [f(z, n, norm=scaling) for f in (fft.ifft, fft.irfft, fft.hfft) for n in (None, 3, 7)]

    check(transforms, normal(3, 2), normal(2, 3, dtype=complex))


@cases(
    (lambda x: (fft.fft2(x), fft.rfft2(x, (2, 5)), fft.rfftn(x, (3, -1), (2, 0), "ortho")), normal(2, 3, 4)),
    (
        lambda z: (fft.ifftn(z), fft.fftn(z, axes=(1, 1)), fft.ifft2(z, (1, 4)), fft.irfft2(z)),
        normal(2, 3, dtype=complex),
    ),
    (lambda z: (fft.irfftn(z, (5, 3), (1, 0)), fft.fftshift(z), fft.ifftshift(z, 1)), normal(2, 3, dtype=complex)),
)
def test_fft_along_many_axes(f, args):
    check(f, *args)


def test_fft_dtypes_and_errors():
    for dtype in ("f4", "i1"):
        check_values(lambda x: (fft.fft(x), fft.irfft(fft.rfft(x, 5))), np.arange(4).astype(dtype))
    check_raises(ValueError, lambda x: fft.fft(x, 0), normal(3))
    check_raises(ValueError, lambda x: fft.fft(x, norm="unit"), normal(3))
    check_raises(TypeError, fft.rfft, normal(3, dtype=complex))


@cases(
    (lambda p, x: (np.polyval(p, x), np.polyval(p, 2), np.polyval([1, 0, 2], x[0])), normal(3), normal(2, 2)),
    (lambda p: (np.polyder(p), np.polyder(p, 2), np.polyint(p), np.polyint(p, 2, p[:2])), normal(4)),
    (
        lambda p, q: (np.polyadd(p, q), np.polysub(q, p), np.polymul(p, q), np.polydiv(p, q), np.polydiv(q, p)),
        normal(4),
        normal(3),
    ),
    (lambda x: (np.vander(x), np.vander(x, 4, True), np.vander(x, 1), np.poly(x)), np.array([0.0, 1.5, -2])),
    (lambda p, a: (np.roots(p), np.poly(a), np.poly(p * 1j)), np.array([1, 0.5, 2, 3]), normal(3, 3)),
    (lambda x, y: (np.polyfit(x, y, 2), np.polyfit(x, y[:, 0], 1, w=x * x, cov=True)), normal(5), normal(5, 2)),
)
def test_polynomials(f, args):
    check(f, *args)


@pytest.mark.parametrize("f", [np.roots, lambda p: np.polymul(p, p), lambda p: np.polydiv(p, np.array([1.0, 0, 0, 0]))])
def test_a_coefficient_that_numpy_would_trim_raises(f):
    with pytest.raises(ValueError, match="trim"):
        fg.vjp(f, np.array([0.0, 1, 2]))


def test_real_roots_are_real():
    check_values(lambda p: np.sort(np.roots(p)), np.array([1.0, -3, 2]), transforms=(under_vjp, under_jvp))

"""Derivatives that exist where values repeat, columns vanish or units are extreme, and NaN where none does."""

import mpmath
import numpy as np
import pytest
from numpy import linalg as la

import funcgrad as fg
import funcgrad.numpy as fnp
from funcgrad.control.backend import interpreting
from funcgrad.scipy import linalg as sla
from tests.numpy_code.harness import cases, check, check_derivatives, check_values, normal


def with_values(values, rows=None, columns=None, dtype=float):
    count = len(values)
    u, v = (la.qr(normal(n or count, count, dtype=dtype, seed=seed))[0] for seed, n in enumerate((rows, columns)))
    return u * np.array(values) @ v.conj().T


def hermitian(values, dtype=float):
    v = la.qr(normal(len(values), len(values), dtype=dtype))[0]
    return v * np.array(values) @ v.conj().T


def of_eigh(product, **options):
    return lambda a: product(*la.eigh(a, **options))


def of_svd(product, full=False):
    return lambda a: product(*la.svd(a, full))


def flipped_in_place(u, s, vh):
    u[:, -1] *= np.sign(la.det(u) * la.det(vh))
    return u @ vh


def flipped_by_a_written_diagonal(u, s, vh):
    signs = fnp.eye(3)
    signs[2, 2] = la.det(vh.T @ u.T)
    return vh.T @ signs @ u.T


def flipped_row(u, s, vh):
    vh = vh.copy()
    vh[-1] = -vh[-1]
    return np.dot(u, vh)


TIED = hermitian([1, 1, 2.5])
STACK = np.stack([np.eye(3), TIED, hermitian([1, 2, 3])])
MIRRORED = with_values([2, 2, 1]) * -np.sign(la.det(with_values([2, 2, 1])))

PRODUCTS = (
    *((of_eigh(lambda w, v: v * np.exp(w) @ v.T), a) for a in (np.eye(2), np.zeros((2, 2)), TIED)),
    (of_eigh(lambda w, v: v @ np.diag(w**-0.5) @ v.T, UPLO="U"), TIED),
    (of_eigh(lambda w, v: v @ (np.log(w / w.sum())[:, None] * v.T)), TIED),
    (of_eigh(lambda w, v: (v / np.sqrt(w)) @ (v / np.sqrt(w)).T), TIED),
    (of_eigh(lambda w, v: np.einsum("...ij,...j,...kj->...ik", v, np.sqrt(w), v)), STACK),
    (of_eigh(lambda w, v: v @ (np.sqrt(w)[..., None] * np.eye(3)) @ v.mT), STACK),
    (of_eigh(lambda w, v: v * np.maximum(w, 0) @ v.T), hermitian([-1, -1, 2, 2])),
    (of_eigh(lambda w, v: v * (np.sign(w) * np.sqrt(abs(w))) @ v.T), hermitian([-1, -1, 2, 2])),
    (of_eigh(lambda w, v: v * np.where(w > 0.1, 1 / w, 0) @ v.T), hermitian([0, 0, 2, 2])),
    (of_eigh(lambda w, v: v[:, ::-1][:, :2] @ v[:, [3, 2]].T), hermitian([1, 1, 2, 2])),
    (of_eigh(lambda w, v: v * np.exp(-1j * w) @ v.T), TIED),
    (of_eigh(lambda w, v: v * np.exp(-1j * w) @ v.conj().T), hermitian([1, 1, 2], complex)),
    (of_eigh(lambda w, v: (v * np.exp(1j * w)).conj() @ v.T), hermitian([1, 1, 2], complex)),
    (lambda a, p: of_eigh(lambda w, v: v * w**p @ v.T)(a), TIED, 0.3),
    (lambda a: (pair := sla.eigh(a))[1] * np.sqrt(pair[0]) @ pair[1].T, TIED),
    *(
        (of_svd(lambda u, s, vh: (u @ vh, u * np.tanh(s) @ vh, u * s @ u.conj().T, vh.conj().T / s @ vh)), a)
        for shape in ((3, 3), (5, 3), (3, 4))
        for a in (np.eye(*shape), with_values([2, 2, 1], *shape, complex))
    ),
    (of_svd(lambda u, s, vh: vh.mT @ u.mT), STACK),
    (of_svd(lambda u, s, vh: u[:, :2] @ vh, full=True), with_values([2, 2], 5)),
    (of_svd(lambda u, s, vh: u[:, :2] * s[:2] @ vh[:2]), with_values([2, 2, 0, 0], 5)),
    (of_svd(lambda u, s, vh: u * np.maximum(s - 0.5, 0) @ vh), with_values([2, 2, 0, 0], 4, 5)),
    (of_svd(lambda u, s, vh: u * s @ vh), np.zeros((3, 2))),
    *(
        (of_svd(product), a)
        for a in (np.eye(3), MIRRORED)
        for product in (
            flipped_in_place,
            flipped_by_a_written_diagonal,
            lambda u, s, vh: s.mean() * u @ fnp.diag(fnp.array([1, 1, np.sign(la.det(u @ vh))])) @ vh,
        )
    ),
    (of_svd(flipped_row), MIRRORED),
    (of_svd(lambda u, s, vh: (normal(5, 3) @ u @ vh, u @ (vh @ normal(3)))), np.eye(3)),
    (of_eigh(lambda w, v: (normal(5, 3) @ v / np.sqrt(w) @ v.T, v @ (v.T @ normal(3) / w))), TIED),
    (of_eigh(lambda w, v: v @ (np.exp(1j * w) * (v.conj().T @ normal(3)))), hermitian([1, 1, 2], complex)),
    (lambda a: of_eigh(lambda w, v: (a @ v * w) @ (v.T @ a))(a), TIED),
)


@cases(*PRODUCTS)
def test_products_of_factors_at_repeated_values(f, args):
    with np.errstate(divide="ignore"):
        check_values(f, *args)
        check_derivatives(f, *args, order=1)


@cases(*(row for row in PRODUCTS if len(row) == 2))
def test_products_of_factors_to_second_order_at_distinct_values(f, args):
    """A staged function cannot see that its values are apart, and so uses the product's own rule."""
    a = args[0] + 0.05 * normal(*args[0].shape)
    with interpreting(), np.errstate(divide="ignore"):
        check_derivatives(fg.jit(f), a)


def differences(f, x, step=1e-5):
    steps = step * np.eye(x.size).reshape(x.size, *x.shape)
    return np.stack([f(x + e) - f(x - e) for e in steps], -1).reshape(np.shape(f(x)) + x.shape) / (2 * step)


def jacobians(f):
    return fg.jacrev(f), fg.jacfwd(f), fg.jit(fg.jacrev(f)), fg.jit(fg.jacfwd(f)), fg.jacrev(fg.jit(f))


@pytest.mark.parametrize(("dtype", "scale"), [("f8", 1e-100), ("f8", 1e100), ("f4", 1e-12), ("f4", 1e12)])
@pytest.mark.parametrize("f", [of_svd(flipped_in_place), of_eigh(lambda w, v: v * np.log(w) @ v.T)])
def test_compiled_products_in_any_units(f, dtype, scale):
    for jacobian in jacobians(f):
        found = jacobian((TIED * scale).astype(dtype))
        assert found.dtype == dtype
        np.testing.assert_allclose(found * scale, differences(f, TIED), atol=1e-5 if dtype == "f4" else 1e-8)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-7), ("f4", 2e-3)])
def test_products_keep_their_digits_at_every_gap(dtype, tolerance):
    f = of_eigh(lambda w, v: v * np.exp(w) @ v.T)
    for gap in 10.0 ** np.arange(-17, 0):
        a = hermitian([1, 1 + gap, 0.5])
        np.testing.assert_allclose(fg.jacrev(f)(a.astype(dtype)), differences(f, a), atol=2 * tolerance)


@pytest.mark.parametrize(
    ("product", "smallest"),
    [
        (lambda w, v, x: x @ (v / np.sqrt(w) @ v.T) @ x, 1e-4),
        (lambda w, v, x: x @ (v @ np.diag(w**-0.5) @ v.T) @ x, 1),
        (lambda w, v, x: np.sum((x @ v) ** 2 / np.sqrt(w)), 1),
    ],
)
def test_a_large_float32_covariance(product, smallest):
    m, x = normal(512, 512, dtype="f4"), normal(512, dtype="f4")
    c = m @ m.T / 512 + smallest * np.eye(512, dtype="f4")
    w, v = la.eigh(c.astype(float))
    roots = np.sqrt(w)
    full = v @ (-np.outer(x @ v / roots, x @ v / roots) / np.add.outer(roots, roots)) @ v.T
    expected = np.tril(full) + np.tril(full, -1)
    found = fg.grad(lambda c: product(*la.eigh(c), x))(c)
    np.testing.assert_allclose(found, expected, atol=5e-3 * abs(expected).max())


def written_over(u, s, vh):
    u[0, 0] = 2
    return u @ vh


def swapped(u, s, vh):
    u[:, 0] = u[:, 1]
    return u @ vh


@cases(
    (of_svd(lambda u, s, vh: u[0, 0]), np.eye(2)),
    (of_svd(lambda u, s, vh: u * np.array([1, 2]) @ vh), np.eye(2)),
    (of_svd(lambda u, s, vh: u @ vh[::-1]), np.eye(2)),
    (of_svd(lambda u, s, vh: u.T @ vh), np.eye(2)),
    (of_svd(lambda u, s, vh: u * s[::-1] @ vh), np.eye(2)),
    (of_svd(lambda u, s, vh: u * s[:, None] @ vh), np.eye(2)),
    (of_svd(lambda u, s, vh: u * np.stack([*s]) @ vh), np.eye(2)),
    (of_svd(lambda u, s, vh: u * s ** np.array([1, 2]) @ vh), np.eye(2)),
    (of_svd(lambda u, s, vh: u @ np.ones((2, 2)) @ vh), np.eye(2)),
    (of_svd(lambda u, s, vh: u @ vh), with_values([1, 0, 0])),
    (of_svd(lambda u, s, vh: u @ vh), with_values([1, 0], 3)),
    (of_svd(lambda u, s, vh: u[:, :2] * s[:2] @ vh[:2]), with_values([2, 1, 1])),
    (of_svd(flipped_in_place), np.diag([1.0, 1, -1])),
    (of_svd(written_over), np.eye(2)),
    (of_svd(swapped), np.eye(2)),
    (of_svd(lambda u, s, vh: normal(2, 2) @ u * s[:, None] @ vh), np.eye(2)),
    (of_svd(lambda u, s, vh: la.det(normal(2, 2) @ u)), np.eye(2)),
    (lambda a: la.svd(a)[0] @ la.svd(a * a)[2], np.eye(2)),
    (of_eigh(lambda w, v: v * w @ v.mT), STACK),
    (of_eigh(lambda w, v: v * abs(w) @ v.T), np.diag([-1e-17, 1e-17, 1])),
    (of_eigh(lambda w, v: v * np.sqrt(w) @ v.T), np.diag([0.0, 0, 1])),
    (of_eigh(lambda w, v: v * w @ v.T), hermitian([1, 1, 2], complex)),
    (of_eigh(lambda w, v: v[:, 0]), hermitian([0, 0, *np.linspace(1, 2, 254)]).astype("f4")),
    (lambda a: la.qr(a)[0][:, 1], np.array([[1.0, 0], [2, 0], [2, 0]])),
    (lambda a: la.qr(a)[0][:, 1], np.outer(normal(3), [1, 0.3])),
    (lambda a: la.qr(a)[1][2, 2], normal(4, 3) * [1, 0, 1]),
    (lambda p: np.roots(p), np.poly([1e3, 1e3, 3e3])),
    (lambda p: np.roots(p), np.poly([1e-3, 1e-3, 1e-3])),
    (la.eigvals, np.array([[1.0, 1e6], [0, 1]])),
)
def test_a_slope_that_is_not_known_is_nan(f, args):
    def loss(a):
        return np.sum(np.real(f(a)))

    (a,) = args
    with interpreting():
        for g in (loss, fg.jit(loss)):
            assert not np.isfinite(fg.grad(g)(a)).all()
            assert not np.isfinite(fg.jvp(g, (a,), (normal(*a.shape),))[1])


def test_a_discarded_matrix_of_a_stack_has_no_slope():
    a = np.stack([np.eye(3), with_values([1, 0, 0])])
    found = fg.grad(of_svd(lambda u, s, vh: (u @ vh)[0, 0, 1]))(a)
    np.testing.assert_allclose(found, [[[0, 0.5, 0], [-0.5, 0, 0], [0, 0, 0]], np.zeros((3, 3))], atol=1e-15)


def test_weights_may_be_overwritten_before_the_product():
    def f(a):
        (w, v), weights = la.eigh(a), np.array([1.0, 1, 2])
        scaled = v * weights
        weights[:] = 7
        w *= 2
        return scaled * w @ v.T

    check(f, TIED, order=1)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(5, 4), (4, 4), (4, 6)])
@pytest.mark.parametrize("share", [0, 0.3])
def test_qr_before_a_dependent_column(dtype, shape, share):
    a = normal(*shape, dtype=dtype)
    a[:, 2] = share * a[:, 0]
    check(lambda a: (la.qr(a)[0][:, :2], la.qr(a, "r")[:2], la.qr(a, "complete")[0][:, 1]), a, order=1)


def test_qr_of_a_square_matrix_whose_last_column_is_zero():
    a = normal(3, 3) * [1, 1, 0]
    for jacobian in jacobians(lambda a: np.stack(la.qr(a))):
        np.testing.assert_allclose(jacobian(a), differences(lambda a: np.stack(la.qr(a)), a), atol=1e-7)


def test_the_squared_residual_of_an_exact_fit_by_qr():
    a = np.outer(normal(4), [1, 0.3])
    a[0, 1] *= 1 + 1e-15
    check(lambda a: (r := la.qr(a, "r")).T @ r, a, order=1)


@pytest.mark.parametrize(
    ("zeros", "dtype"),
    [
        *((np.array([1.0, 2, 3, -4, 6]) * unit, "f8") for unit in (1e-30, 1e-6, 500, 1e30)),
        *((np.array([1.0, 2, -3]) * unit, "f4") for unit in (1e-6, 500, 1e6)),
        (np.array([1e-6, 1, 1e6]), "f8"),
        (np.array([1 + 2j, 1 - 2j, 3]) * 1e5, "f8"),
    ],
)
def test_simple_roots_in_any_units(zeros, dtype):
    p = np.poly(zeros).astype(dtype)
    found = np.roots(p).astype(complex)
    expected = np.real(-np.vander(found, len(p)) / np.polyval(np.polyder(p.astype(float)), found)[:, None])
    for jacobian in jacobians(lambda p: np.real(np.roots(p))):
        errors = (jacobian(p) - expected) * p / abs(found[:, None])  # relative changes, which have no units
        np.testing.assert_allclose(errors, 0, atol=1e-4 if dtype == "f4" else 1e-9)


def test_a_simple_root_beside_a_double_one():
    for jacobian in jacobians(lambda p: np.sort(np.real(np.roots(p)))[-1]):
        np.testing.assert_allclose(jacobian(np.poly([1.0, 1, 3])), -np.array([27, 9, 3, 1]) / 4, rtol=1e-6)


def test_eig_of_states_in_unlike_units():
    units = np.array([1e-9, 1, 1e9])
    a, t = (m * units[:, None] / units for m in (np.diag([1.0, 2, 4]) + 0.3 * normal(3, 3), normal(3, 3, seed=1)))

    def exact(step):
        values, vectors = mpmath.eig(mpmath.matrix(a) + step * mpmath.matrix(t))
        top = max(range(3), key=lambda i: values[i].real)
        return np.array([values[top].real, (vectors[0, top] / vectors[2, top]).real])

    def f(a):
        w, v = map(np.real, la.eig(a))
        return np.stack([w.max(), (v[0] / v[2])[np.argmax(w)]])

    with mpmath.workdps(80):
        expected = ((exact(mpmath.mpf(1e-20)) - exact(0)) / 1e-20).astype(float)
    np.testing.assert_allclose(fg.jvp(f, (a,), (t,))[1], expected, rtol=1e-8)
    np.testing.assert_allclose(np.sum(fg.jacrev(f)(a) * t, (1, 2)), expected, rtol=1e-8)

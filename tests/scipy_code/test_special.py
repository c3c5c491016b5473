import subprocess
import sys

import mpmath
import numpy as np
import pytest
import scipy.special as sp

import funcgrad as fg
from funcgrad.scipy import special, stats
from tests.numpy_code.harness import (
    assert_same,
    cases,
    check,
    check_gradient,
    check_raises,
    check_values,
    normal,
    under_jvp,
    under_scan,
    under_vjp,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

INSIDE = np.array([0.2, 0.7])  # of every function's domain
OF_ONE = "gammaln digamma erf expit logit log_ndtr i0e"


@pytest.mark.parametrize("name", OF_ONE.split())
def test_ufuncs_come_through_numpys_protocol(name):
    check(getattr(sp, name), INSIDE)
    check_values(getattr(sp, name), INSIDE.astype("f4"))


def test_the_rules_load_on_first_use():
    code = "import funcgrad, scipy.special as sp; print(funcgrad.grad(sp.gammaln)(1.0))"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert float(out) == pytest.approx(-np.euler_gamma)


@cases(
    (lambda s, a: (s.logsumexp(a), s.logsumexp(a, 1, keepdims=True), s.logsumexp(a[0, 0])), 300 * normal(2, 3)),
    (lambda s, a, b: s.logsumexp(a, 0, b, return_sign=True), normal(2, 3), normal(2, 1)),
    (lambda s, a: s.logsumexp([a[0], 2 * a[1]], b=[1, 2]), normal(2)),
    (lambda s, a: (s.softmax(a), s.softmax(a, -1), s.log_softmax(a + 900, 0)), normal(2, 3)),
    (lambda s, x: (s.polygamma(2, x), s.polygamma([0, 1], x), s.zeta(3, x), s.multigammaln(x + 1, 3)), INSIDE),
    (lambda s, x: (s.jv(1.5, x), s.ive(2, -x), s.kve(0, x), s.gammainc(2, x), s.betainc(2, 3, x)), INSIDE),
    (lambda s, x, y: (s.xlogy(x, y), s.xlog1py(x, y), s.betaln(y, 2), s.rgamma(x - 1)), np.array([0.0, 2]), INSIDE),
    (lambda s, z: (s.erf(z), s.wofz(z), s.jv(1, z)), normal(2, dtype=complex)),
)
def test_functions(f, args):
    assert_same(fg.vjp(lambda *xs: f(special, *xs), *args)[0], f(sp, *args))
    check(lambda *xs: f(special, *xs), *args)


ANGLES, DEGREES = np.array([0.0, np.pi / 2, -4.0, 3 * np.pi / 2]), np.arange(4)[:, None]
POLYNOMIALS = "legendre chebyt chebyu laguerre hermite hermitenorm chebyc chebys sh_legendre sh_chebyt sh_chebyu"


@cases(
    (lambda s, x: (s.lambertw(x), s.lambertw(x - 2), s.lambertw(x / 4 - 0.3, [0, -1]), s.wrightomega(x)), INSIDE),
    (lambda s, z: (s.lambertw(z, 1), s.exp1(z), s.airy(z), s.sici(z), s.spherical_jn(2, z)), normal(2, dtype=complex)),
    (lambda s, m: (s.ellipk(m), s.ellipe(m), s.ellipkm1(m + 4), s.ellipj(3.0, m / 9 + 0.5)), np.array([0.0, -3])),
    (lambda s, phi, m: (s.ellipkinc(phi, m), s.ellipeinc(phi, m)), ANGLES, 0.4),
    (lambda s, df, t: (s.stdtr(df, t), s.stdtrit(df, [0.5, 0.01])), 2.5, np.array([0.0, 1e-4, -2, 90])),
    (lambda s, a, x: (s.chdtr(a, x), s.chdtrc(a, x), s.chdtri(a, x), s.gdtr(a, 2, x), s.gdtrix(2, a, x)), 2.5, INSIDE),
    (lambda s, a, x: (s.fdtr(a, 3, x), s.fdtrc(3, a, x), s.fdtri(a, a, x)), 2.5, INSIDE),
    (lambda s, p: (s.pdtr(2.5, p), s.pdtrc(DEGREES, p), s.bdtr(DEGREES, 3, p), s.nbdtrc(DEGREES, 2, p)), INSIDE),
    (lambda s, x, p: (s.boxcox(x, p), s.inv_boxcox(x, p), s.boxcox1p(x, p), s.exprel(p)), INSIDE, np.array([0.0, 2])),
    (lambda s, d, r: (s.huber(d, r), s.pseudo_huber(d, r), s.softplus(r), s.spence(r + 1)), 0.5, np.array([0.0, 2])),
    (lambda s, x, w: (s.voigt_profile(x, w, 0.3), s.voigt_profile(x, 0, w), s.dawsn(100 * x)), INSIDE, 0.6),
    (lambda s, n: (s.binom(n, DEGREES), s.binom(3, n), s.comb(n + 4, 2), s.perm(n + 4, 2)), np.array([1.0, 4])),
    (lambda s, n: (s.factorial(n), s.factorial(-n), s.comb(n, DEGREES), s.comb(n, 2, repetition=True)), INSIDE),
    (lambda s, x: [getattr(s, f"eval_{name}")(DEGREES, x) for name in POLYNOMIALS.split()], np.array([-1.0, 0.3])),
    (lambda s, x: (s.eval_jacobi(DEGREES, 0.5, 1, x), s.eval_gegenbauer(DEGREES, 0.7, x), s.legendre(3)(x)), INSIDE),
    (lambda s, x: (s.spherical_jn(DEGREES, x - 0.2), s.spherical_yn(1, x, True), s.spherical_kn(0, x)), INSIDE),
    (lambda s, x: (s.expn(DEGREES, x), s.spherical_in(DEGREES, x, derivative=True), s.jvp(1, x, 2)), INSIDE),
    (lambda s, x: (s.sph_harm_y(DEGREES, [[[-1]], [[0]], [[2]]], x, 2 * x), s.sph_legendre_p(3, 1, x - 0.5)), INSIDE),
    (lambda s, x: s.legendre_p(DEGREES, x), INSIDE),
)
def test_further_functions(f, args):
    check(lambda *xs: f(special, *xs), *args, transforms=(under_vjp, under_scan))
    single = [np.float32(x) if np.isrealobj(x) else np.complex64(x) for x in args]
    assert_same(under_jvp(lambda *xs: f(special, *xs), *single), f(sp, *single), 1e-4, 1e-5)


def test_whole_degrees_in_native_code():
    def f(x):
        return sp.eval_legendre(np.array([0, 300]), x), sp.eval_hermite(3, x), sp.expn(2, x), sp.hyp2f1(1, 2, 3, x)

    assert_same(fg.jit(f)(INSIDE), f(INSIDE))
    assert not fg.explain(fg.jacfwd(f))(INSIDE).callbacks


def test_python_code_is_followed_from_its_source():
    fg.testing.check_grads(lambda x: special.diric(x, 5) + special.assoc_laguerre(x, 2, 1), (INSIDE,), order=1)


def test_parameters_without_a_derivative_raise():
    for f in (lambda a: sp.hyp2f1(a, 1, 2, 0.5), lambda n: sp.eval_legendre(n, 0.5), lambda n: sp.expn(n, 0.5)):
        with pytest.raises(fg.errors.RuleError, match="no derivative in"):
            fg.grad(f)(2.0)
    with pytest.raises(fg.errors.TracingError, match="exact=True"):
        fg.grad(lambda n: special.factorial(n, exact=True))(2.0)


def test_logsumexp_has_a_slope_in_a_weight_of_zero():
    a, b = np.array([0.0, 1, -1]), np.array([0.5, 0, 2])
    check_gradient(lambda b: special.logsumexp(a, b=b), b, np.exp(a) / (b @ np.exp(a)))


@pytest.mark.parametrize("ignored", [2000.0, np.inf, np.nan, -np.inf])
def test_logsumexp_ignores_a_term_of_weight_zero(ignored):
    check_gradient(lambda a: special.logsumexp(a, b=[1, 0, 3]), np.array([1, ignored, 1]), [0.25, 0, 0.75])


def test_a_slope_that_overflows_is_infinite():
    assert fg.grad(lambda b: special.logsumexp([0, 2000], b=b))(np.array([1.0, 0])).tolist() == [1, np.inf]


def test_logsumexp_of_infinities():
    check_values(lambda a: special.logsumexp(a, 1), np.array([[-np.inf, -np.inf], [1, np.inf], [0, -np.inf]], "f4"))


@pytest.mark.parametrize(
    ("ours", "exact", "x"),
    [
        *((sp.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), x) for x in (-1e4, -40.0, 9.0)),
        *((sp.erfcx, lambda x: mpmath.exp(x * x) * mpmath.erfc(x), x) for x in (49.0, 51.0, 1e7)),
        (sp.log_expit, lambda x: -mpmath.log1p(mpmath.exp(-x)), 50.0),
        (sp.psi, mpmath.digamma, -2.5),
    ],
)
def test_slopes_in_the_tails(ours, exact, x):
    with mpmath.workdps(60):
        check_gradient(ours, np.float64(x), float(mpmath.diff(exact, x)))


def test_slopes_keep_their_digits_where_two_terms_cancel():
    with mpmath.workdps(60):
        wing = mpmath.diff(lambda x: (mpmath.exp(-((x + 1j) ** 2)) * mpmath.erfc(1 - 1j * x)).imag, 1e7)
        tail = mpmath.diff(lambda x: mpmath.exp(x * x) * mpmath.erfc(x), 40)
    check_gradient(lambda x: sp.wofz(x + 1j).imag, np.float64(1e7), float(wing))
    check_gradient(sp.erfcx, np.float32(40), float(tail))


def test_a_narrow_constant_does_not_narrow_the_rule():
    check(lambda x: [f(np.uint8([0, 255]), x) for f in (sp.jv, sp.iv)], INSIDE)
    check_gradient(lambda x: sp.xlogy(x, np.uint8(200)) + sp.xlogy(x, np.float32(3)), np.float64(2), np.log(600))


def test_xlogy_is_flat_where_its_factor_is_zero():
    check_gradient(lambda y: np.sum(sp.xlogy([0, 0, 2], y)), np.array([0.0, 1, 4]), [0, 0, 0.5])


def test_zeta_of_one_argument():
    s = np.array([-1.0, 0.5, 2])
    np.testing.assert_allclose(fg.jit(special.zeta)(s), [-1 / 12, float(mpmath.zeta(0.5)), np.pi**2 / 6])


@np.errstate(invalid="ignore")
def test_softmax_of_an_infinity_is_all_nan():
    assert np.isnan(fg.vjp(special.softmax, np.array([np.inf, 1]))[0]).all()


@pytest.mark.parametrize(
    ("f", "x", "slope", "curvature"),
    [
        (lambda x: sp.gammainc(1, x), 0, 1, -1),
        (lambda x: sp.gammainc(2, x), 0, 0, 1),
        (lambda x: sp.gammainc(2.5, x), np.inf, 0, 0),
        (lambda x: sp.betainc(2, 3, x), 0, 0, 12),
        (lambda x: sp.betainc(3, 2, x), 1, 0, -12),
        (lambda x: sp.poch(x, 3), -1, -1, 0),
        (lambda x: sp.poch(x, 3), 0, 2, 6),
        (lambda x: stats.poisson.pmf(1, x), 0, 1, -2),
        (lambda x: stats.poisson.pmf(2, x), 0, 0, 1),
        (lambda x: stats.poisson.pmf(20, x), 0, 0, 0),
        (lambda x: stats.binom.pmf(1, 3, x), 0, 3, -12),
        (lambda x: stats.binom.pmf(1, 3, x), 1, 0, 6),
        (lambda x: stats.nbinom.pmf(1, 3, x), 1, -3, -18),
    ],
)
def test_closed_forms_at_the_ends_of_a_range(f, x, slope, curvature):
    for mode in (fg.grad, fg.jacfwd):
        both = fg.jit(lambda x, mode=mode: (mode(f)(x), mode(mode(f))(x)))
        for found in (both(np.float64(x)), (mode(f)(np.float64(x)), mode(mode(f))(np.float64(x)))):
            np.testing.assert_allclose(found, (slope, curvature), atol=1e-12)


def test_what_has_no_rule_raises():
    for f in (lambda v: sp.jv(v, 1.0), special.zeta, lambda x: sp.psi(x * 1j).real, sp.ber):
        for transform in (fg.grad, fg.jacfwd):
            with pytest.raises(TypeError):
                transform(f)(1.5)
    check_raises(ValueError, lambda a: special.multigammaln(a[0], 3), INSIDE)

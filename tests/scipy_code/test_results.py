"""SciPy's result objects leave and enter transforms whole, and what is compiled says so."""

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose
from scipy import integrate, interpolate, optimize, signal, stats

import funcgrad as fg
from funcgrad.errors import CompileWarning, TracingError
from funcgrad.scipy import interpolate as mirrored
from tests.existing_code.checks import assert_differentiates

X, T = np.array([0.7, 1.3, 0.4]), np.linspace(0, 1, 5)


def decay(p, **options):
    return integrate.solve_ivp(lambda t, y: -p * y, (0, 1), np.ones(3), rtol=1e-8, atol=1e-10, **options)


@pytest.mark.parametrize(
    ("f", "read"),
    [
        (lambda p: optimize.minimize(lambda w: np.sum((w - p) ** 2 + w**4), np.zeros(3)), lambda r: [*r.x, r.success]),
        (lambda p: optimize.root_scalar(lambda w: w**3 - p[0], bracket=(0, 3)), lambda r: [r.root, r.converged]),
        (lambda p: decay(p, t_eval=T, dense_output=True), lambda r: [*r.y[0], *r.sol(0.3)]),
        (lambda p: stats.linregress(T, T ** p[0]), lambda r: [*r, r.intercept_stderr]),
        (lambda p: stats.ttest_ind(T, T ** p[0]), lambda r: [*r, *r.confidence_interval()]),
    ],
)
def test_a_result_is_a_tree(f, read):
    adapted, plain = fg.adapt(f), f(X)
    auxiliaries = [d(lambda p: (p.sum(), adapted(p)), has_aux=True)(X)[1] for d in (fg.grad, fg.jacfwd)]
    for result in fg.jit(adapted)(X), fg.jit(lambda r: r)(plain), *auxiliaries:
        assert_allclose(read(result), read(plain), rtol=1e-5)


def test_jit_returns_scipys_own_steps_uncompiled():
    with pytest.warns(CompileWarning, match="without t_eval"):
        assert_allclose(fg.jit(fg.adapt(lambda p: decay(p).y))(X), decay(X).y)


def test_a_solution_has_one_value_under_jacfwd():
    def first_below(p):
        y = decay(p, t_eval=T).y[1]
        return y[y < 0.6][0]

    assert_allclose(fg.jacfwd(fg.adapt(first_below))(X), [0, -0.5 * np.exp(-0.65), 0], atol=1e-7)


@pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="its kernels are only compiled")
@pytest.mark.parametrize("kernel", ["thin_plate_spline", "gaussian", "cubic"])
def test_radial_basis_functions(kernel):
    points = np.random.default_rng(0).normal(size=(6, 2))

    def f(p, module=interpolate):
        return module.RBFInterpolator(points * p[:2], points[:, 0] ** 2 * p[0], kernel=kernel, epsilon=p[2])([p[:2]])[0]

    assert_differentiates(fg.adapt(f), f, X, fg.jit)
    assert_differentiates(lambda p: f(p, mirrored), f, X)


def test_a_subclass_of_a_mirror_can_call_private_methods():
    class Curve(mirrored.KroghInterpolator):
        def at(self, x):
            return self._evaluate(np.atleast_1d(x))[0, 0]

    assert_allclose(fg.grad(lambda p: Curve([0, 1, 2], p).at(0.5))(X), [0.375, 0.75, -0.125])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda p: p[signal.find_peaks(p)[0]].sum(), "_local_maxima_1d is compiled.*fg.primitive"),
        (
            lambda p: (
                integrate.ode(lambda t, y: -p[0] * y).set_integrator("dopri5").set_initial_value(1).integrate(1)[0]
            ),
            "scipy.integrate.ode. Use solve_ivp",
        ),
    ],
)
def test_compiled_code_is_named(f, match):
    with pytest.raises(TracingError, match=match):
        fg.grad(fg.adapt(f))(X)


@pytest.mark.parametrize(
    "solve", [lambda f: optimize.brentq(f, 0, 3), lambda f: optimize.minimize_scalar(lambda z: f(z) ** 2, (0, 1))]
)
@pytest.mark.parametrize("derivative", [fg.grad, fg.jacfwd])
def test_what_a_callback_keeps_moves_with_the_solution(solve, derivative):
    def kept(p):
        state = {}

        def residual(z):
            state["flow"] = z * p[1]
            return z**3 - p[0]

        solve(residual)
        return state["flow"]

    assert_allclose(derivative(fg.adapt(kept))(X), [1.3 / 3 * 0.7 ** (-2 / 3), 0.7 ** (1 / 3), 0], rtol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda v: interpolate.RegularGridInterpolator([[0, 1, 2]], v),
        lambda v: interpolate.BSpline([0, 0, 0, 1, 1, 1.0], v, 2),
        lambda v: interpolate.PPoly(v[:, None], [0, 1]),
        lambda v: interpolate.interp1d([0, 1, 2], v, copy=False, assume_sorted=True),
        lambda v: interpolate.interp1d([0, 1, 2], v, assume_sorted=True),
        lambda v: interpolate.CubicSpline([0, 1, 2], v),
    ],
)
def test_an_interpolator_sees_later_writes_if_scipys_does(make):
    def f(p):
        values = 2 * p
        curve = make(values)
        values *= p
        return curve([0.3])[0]

    assert_differentiates(fg.adapt(f), f, X)

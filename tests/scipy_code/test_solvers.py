"""SciPy's solvers and `quad`: their derivatives, their results' fields, and what they refuse."""

import functools
import math

import numpy as np
import pytest
from scipy import integrate, optimize
from scipy.optimize import elementwise

import funcgrad as fg
import funcgrad.scipy
from funcgrad.control import backend
from funcgrad.errors import CompileWarning, ConvergenceError, RuleError, ShapeError, TracingError, TracingWarning
from tests.scipy_code.solver_cases import CASES, P, T, Y, bowl, bowl_slopes, decay, system

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)


def differences(f, x, h=2e-3):
    return np.array([(8 * (f(x + e) - f(x - e)) - f(x + 2 * e) + f(x - 2 * e)) / (12 * h) for e in h * np.eye(len(x))])


@pytest.mark.parametrize("name", CASES)
def test_value_and_two_derivatives(name):
    f, direction = fg.adapt(CASES[name]), np.array([0.6, -0.8])
    value, slopes = fg.value_and_grad(f)(P)
    close(value, CASES[name](P), rtol=1e-8, atol=1e-12)
    close(slopes, differences(CASES[name], P))
    ahead, behind = fg.vmap(fg.grad(f))(P + 1e-4 * np.array([direction, -direction]))
    close(fg.jvp(fg.grad(f), (P,), (direction,))[1], (ahead - behind) / 2e-4)


@pytest.mark.parametrize("name", ["brentq_with_branches", "portfolio", "curve_fit", "quad_across_jumps", "find_root"])
def test_compiled(name):
    f = fg.adapt(CASES[name])
    compiled = fg.jit(fg.value_and_grad(f))
    for p in (P, 1.05 * P):
        value, slopes = compiled(p)
        close(value, CASES[name](p))
        close(slopes, fg.jacfwd(f)(p))


def test_any_order_around_jit_and_in_float32():
    @fg.jit
    def cube_root(a):
        return fg.scipy.optimize.brentq(lambda x: fg.scipy.integrate.quad(lambda t: 3 * t * t, 0, x)[0] - a, 0, 9) * a

    close(fg.grad(fg.grad(fg.grad(cube_root)))(2.0), -8 / 27 * 2 ** (-5 / 3))
    value, slope = fg.value_and_grad(cube_root)(np.float32(8))
    assert value.dtype == slope.dtype == np.float32
    close([value, slope], [16, 8 / 3])


METHODS = "Nelder-Mead Powell CG BFGS Newton-CG L-BFGS-B TNC COBYQA SLSQP trust-constr dogleg trust-ncg trust-exact"


@pytest.mark.parametrize("method", METHODS.split())
def test_a_default_tolerance_gives_the_exact_minimums_derivative(method):
    def f(p):
        options = {} if method in ("Nelder-Mead", "Powell", "COBYQA") else {"jac": bowl_slopes}
        options |= {"hess": fg.hessian(bowl)} if method.startswith(("trust", "dogleg")) else {}
        return optimize.minimize(bowl, [0.3, 0.1], (p,), method, **options).x

    want = fg.jacrev(lambda p: fg.root(lambda x: fg.grad(bowl)(x, p), np.zeros(2)))(P)
    close(fg.jacrev(fg.adapt(f))(P), want, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("method", ["hybr", "lm", "broyden1", "anderson", "krylov", "df-sane"])
def test_methods_of_root(method):
    f = fg.adapt(lambda p: optimize.root(system, [1.0, 0.2], (p,), method).x)
    want = fg.jacrev(lambda p: fg.root(lambda x: system(x, p), np.ones(2)))(P)
    close(fg.jacrev(f)(P), want, rtol=1e-7)
    close(fg.vmap(fg.jacfwd(f))(P[None])[0], want, rtol=1e-7)


@pytest.mark.parametrize("loss", ["huber", "cauchy", "arctan", lambda z: np.array([np.log1p(z), 1 / (1 + z), 0 * z])])
def test_losses(loss):
    def f(p):
        options = {"loss": loss, "f_scale": p[1] / 4, "jac": "3-point", "ftol": None, "xtol": 1e-13, "gtol": 1e-13}
        return optimize.least_squares(lambda x: decay(T, *x) - Y ** p[0], [2, 0.7], **options).x[1]

    close(fg.grad(fg.adapt(f))(P), differences(f, P, 1e-3), rtol=1e-3)


OLDER = {
    "fmin_powell": lambda f: optimize.fmin_powell(f, 0.0, disp=0, full_output=True, retall=True),
    "fmin_cg": lambda f: optimize.fmin_cg(f, 0.0, disp=0, full_output=True),
    "fmin_bfgs": lambda f: optimize.fmin_bfgs(f, 0.0, disp=0, full_output=True),
    "fmin_ncg": lambda f: optimize.fmin_ncg(f, 0.0, fg.grad(f), disp=0, full_output=True),
    "fmin_tnc": lambda f: optimize.fmin_tnc(f, [0.0], approx_grad=True, disp=0),
    "fmin_slsqp": lambda f: optimize.fmin_slsqp(f, [0.0], ieqcons=[lambda x: 5 - x[0]], disp=0, full_output=True),
    "fmin_cobyla": lambda f: [optimize.fmin_cobyla(f, [0.0], lambda x, c: c - x[0], consargs=(5,))],
    "fminbound": lambda f: optimize.fminbound(f, -1, 3, full_output=True),
    "brent": lambda f: optimize.brent(f, full_output=True),
    "golden": lambda f: [optimize.golden(f)],
}


@pytest.mark.parametrize("name", OLDER)
def test_older_minimizers(name):
    lengths = set()

    def f(a):
        results = OLDER[name](lambda x: np.sum(np.exp(x) - a * x))
        lengths.add(len(results))
        return np.sum(results[0])

    close(fg.value_and_grad(fg.adapt(f))(2.0), (f(2.0), 0.5), rtol=1e-8, atol=0)
    with backend.interpreting():
        close(fg.jit(fg.grad(fg.adapt(f)))(2.0), 0.5)
    assert len(lengths) == 1


def test_bounds_that_the_method_ignores_are_ignored():
    f = fg.adapt(lambda a: optimize.minimize(lambda x: (x[0] - a) ** 2, [0.0], method="BFGS", bounds=[(0, 1)]).x[0])
    with pytest.warns(RuntimeWarning, match="cannot handle bounds"):
        close(fg.grad(f)(1.001), 1)


def test_a_vertex_with_more_active_constraints_than_unknowns():
    def f(a):
        options = {"bounds": [(0, 1)] * 3, "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}}
        return optimize.minimize(lambda w: -w @ np.array([a, 1, 0]), np.ones(3) / 3, **options).fun

    close(fg.grad(fg.adapt(f))(2.0), -1)


def test_curve_fit_omits_nans():
    def f(p):
        return optimize.curve_fit(decay, T, np.where(T == 1, np.nan, Y) + p[0], sigma=T + p[1], nan_policy="omit")[0][1]

    close(fg.grad(fg.adapt(f))(P), differences(f, P, 2e-2), rtol=1e-2)


def test_with_nothing_traced_scipy_runs_as_it_is():
    def f(a):
        result = optimize.minimize(lambda x: calls.append(x) or abs(x[0]), [1.0], options={"maxiter": 1})
        assert len(calls) == result.nfev and type(result.hess_inv) is np.ndarray
        return a * optimize.linprog([1.0], bounds=(2, 3)).x[0]

    calls = []
    close(fg.grad(fg.adapt(f))(1.0), 2)


def test_callbacks_that_cannot_be_staged():
    def f(a):
        def line(x):
            return {True: a * x, False: 2 * a * x}[bool(str(int(x)) == "0")]

        return optimize.brentq(lambda x: line(x) - a * a * a, 0, 1) + integrate.quad(lambda t: a * line(t), 0, a)[0]

    close(fg.grad(fg.grad(fg.adapt(f)))(0.5), 2 + 6 * 0.5**2)
    with pytest.warns(CompileWarning, match="brentq"):
        close(fg.jit(fg.grad(fg.adapt(f)))(0.5), 1 + 2 * 0.5**3)
    with pytest.raises(TracingError):
        fg.vmap(fg.adapt(f))(np.array([0.5]))


def test_state_that_changes_between_solves():
    class Stepper:
        def residual(self, x):
            return x - self.state + self.rate * x

        def run(self, rate):
            self.state, self.rate = 1.0, rate
            for _ in range(3):
                self.state = optimize.newton(self.residual, 1.0)
            return self.state

    for transform in (lambda f: f, fg.jit):
        close(transform(fg.grad(fg.adapt(lambda rate: Stepper().run(rate))))(1.0), -3 / 16)


ESTIMATES = {
    "hess_inv": lambda a: optimize.minimize(lambda x: a * x[0] ** 2, [1.0]).hess_inv[0, 0],
    "operator": lambda a: optimize.minimize(lambda x: a * x[0] ** 2, [1.0], method="L-BFGS-B").hess_inv.todense()[0, 0],
    "simplex": lambda a: optimize.minimize(lambda x: (x[0] - a) ** 2, [1], method="Nelder-Mead").final_simplex[0][0, 0],
    "factor": lambda a: optimize.fsolve(lambda x: a * x - 1, 1.0, full_output=True)[1]["r"][0],
}


@pytest.mark.parametrize("name", ESTIMATES)
@pytest.mark.parametrize("transform", [fg.grad, fg.jacfwd])
def test_by_products_of_the_steps_refuse_a_derivative(name, transform):
    with pytest.raises((RuleError, TracingError), match="depends on the solver's steps"):
        transform(fg.adapt(ESTIMATES[name]))(2.0)


def test_an_estimate_of_the_error_has_a_value_but_no_derivative():
    f = fg.adapt(lambda a: integrate.quad(np.exp, 0, a))
    close(fg.grad(f, has_aux=True)(1.0)[1], f(1.0)[1], atol=0)
    close(fg.jacfwd(f)(1.0), [math.e, np.nan])
    with fg.debug_nans():
        close(fg.jacfwd(lambda a: f(a)[0])(1.0), math.e)
    compiled = fg.jit(f)
    close(fg.grad(lambda a: compiled(a)[0])(1.0), math.e)
    with pytest.raises(RuleError, match="quad's estimate of its error"):
        fg.grad(lambda a: compiled(a)[1])(1.0)


def minimum(f, x0=(0.3, 0.4), **options):
    return optimize.minimize(f, x0, **options).x[0]


FAILURES = [
    ("brentq did not converge", lambda a: optimize.brentq(lambda x: x**5 - a, 0, 9, maxiter=2, disp=False)),
    ("brentq .* jump", lambda a: optimize.brentq(lambda x: np.sign(x - a), 0, 3)),
    ("bisect .* jump", lambda a: optimize.bisect(lambda x: x - a + (0.001 if x > a else -0.001), 0, 3)),
    ("bisect .* pole", lambda a: optimize.bisect(lambda x: 1 / (x - a), 0, 3)),
    ("brentq .* repeated", lambda a: optimize.brentq(lambda x: (x - a) ** 3, 0, 3, maxiter=500)),
    ("newton .* repeated", lambda a: optimize.newton(lambda x: x * x - 2 * x + a, 2.0, lambda x: 2 * x - 2)),
    ("newton did not converge", lambda a: optimize.newton(lambda x: x * x + a, 0.3, disp=False)),
    ("root_scalar did not", lambda a: optimize.root_scalar(lambda x: x * x + a, x0=0.3, x1=0.5).root),
    ("fsolve stopped", lambda a: optimize.fsolve(lambda x: x * x + a, 0.3)[0]),
    ("root .* not isolated", lambda a: optimize.root(lambda x: (x[0] + x[1] - a) * np.array([1, 3]), [0, 0]).x[0]),
    ("broyden1 did not", lambda a: optimize.broyden1(lambda x: x * x + a, [0.3], maxiter=3)[0]),
    ("find_root did not", lambda a: elementwise.find_root(lambda x: x - a, (2, 3)).x),
    ("minimize did not converge", lambda a: minimum(lambda x: a * optimize.rosen(x), options={"maxiter": 2})),
    ("minimize .* not isolated", lambda a: minimum(lambda x: (x[0] * x[1] - a) ** 2)),
    ("minimize .* not isolated", lambda a: minimum(lambda x: (x[0] - a) ** 2, (0, 0), bounds=[(0, 5)] * 2)),
    ("minimize .* saddle", lambda a: minimum(lambda x: x[0] ** 2 - a * np.sin(x[1]) ** 2, (0, 0), tol=1e-3)),
    ("minimize .* too coarse", lambda a: minimum(lambda x: 1e-9 * np.sum((x - a) ** 2))),
    ("minimize_scalar .* kink", lambda a: optimize.minimize_scalar(lambda x: abs(x - a) / 99 + (x - 1.001) ** 2).x),
    ("minimize_scalar .* flat", lambda a: optimize.minimize_scalar(lambda x: (x - a) ** 4, (-3, 0.2)).x),
    ("least_squares did not", lambda a: optimize.least_squares(lambda x: x**3 - a, 9, max_nfev=2).x[0]),
    ("curve_fit .* not isolated", lambda a: optimize.curve_fit(lambda t, b, c: b * c * t, T, a * Y)[0][0]),
    ("nnls .* not isolated", lambda a: optimize.nnls(np.ones((2, 2)), a * np.ones(2))[0][0]),
    ("quad could not integrate the integrand", lambda a: integrate.quad(lambda t: a / t, 0, 1)[0]),
    ("quad could not integrate the derivative", lambda a: integrate.quad(lambda t: np.sqrt(t * t + a - 1), 0, 1)[0]),
    ("quad .* jumps at 1,", lambda a: integrate.quad(lambda t: 1.0 if t < a else 0.0, 0, 2)[0]),
    ("quad .* jumps at 1,", lambda a: integrate.quad(lambda t: np.exp(t) + (t > a) / 99, 0, 2.7, points=[1.0])[0]),
    ("quad .* kink", fg.grad(lambda a: fg.scipy.integrate.quad(lambda t: np.maximum(t - a, 0), 0, 3)[0])),
    ("quad .* singular at a limit", lambda a: integrate.quad(lambda t: 1 / np.sqrt(1 - t * t), 0, a)[0]),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("message", "f"), FAILURES)
def test_what_is_no_isolated_solution_raises(message, f):
    for transform in (lambda f: f, fg.jit):
        with backend.interpreting(), pytest.raises(ConvergenceError, match=message) as caught:
            transform(fg.grad(fg.adapt(f)))(1.0)
        assert caught.value.source.file == __file__


def test_a_failure_raises_from_native_code():
    sqrt = fg.jit(lambda a: fg.scipy.optimize.fsolve(lambda x: x * x - a, 0.7))
    close(sqrt(4.0), [2])
    with pytest.raises(ConvergenceError, match="fsolve"):
        sqrt(-1.0)


UNFOLLOWED = [
    ("differential_evolution", lambda a: optimize.differential_evolution(lambda x: (x[0] - a) ** 2, [(0, 2)]).fun),
    (
        "basinhopping",
        lambda a: optimize.basinhopping(lambda x, a: x @ x - a, [0], minimizer_kwargs={"args": a}).fun,
    ),
    ("brute", lambda a: optimize.brute(lambda x: (x[0] - a) ** 2, [(0, 2)])[0]),
    ("linprog", lambda a: optimize.linprog([a], bounds=(1, 2)).fun),
    ("bracket", lambda a: optimize.bracket(lambda x: (x - a) ** 2)[1]),
    ("tanhsinh", lambda a: integrate.tanhsinh(lambda t: a * t, 0, 1).integral),
    ("wvar", lambda a: integrate.quad(np.exp, 0, 1, weight="cos", wvar=a)[0]),
    ("weight", lambda a: integrate.quad(np.exp, 0, a, weight="cos", wvar=1)[0]),
    ("real numbers", lambda a: optimize.newton(lambda z: z * z + a, 1 + 1j).imag),
    ("elementwise", lambda a: optimize.newton(lambda x: x + x[::-1] / 9 - a, np.ones(2), np.ones_like)[0]),
]


@pytest.mark.parametrize(("message", "f"), UNFOLLOWED)
def test_what_is_not_followed_raises(message, f):
    with pytest.raises(TracingError, match=message):
        fg.grad(fg.adapt(f))(1.0)


@pytest.mark.parametrize("transform", [fg.grad, fg.jacfwd])
def test_steps_that_are_differentiated_without_adapt_warn(transform):
    with pytest.warns(TracingWarning, match="steps"):
        transform(lambda a: optimize.newton(lambda x: x * x - a, 2.0, lambda x: 2 * x))(4.0)
    with pytest.warns(TracingWarning, match="steps"):
        transform(lambda a: optimize.golden(lambda x: (x - a) ** 2))(4.0)


def test_errors_that_the_function_catches():
    def f(a):
        try:
            return optimize.brentq(lambda x: (x - a) ** 3, 0, 1, maxiter=500)
        except (ValueError, RuntimeError):
            return 2 * a

    with pytest.warns(CompileWarning, match="`try`"):
        close(fg.jit(fg.grad(fg.adapt(f)))(2.0), 2)
    with pytest.warns(TracingWarning, match="repeated"):
        fg.grad(fg.adapt(f))(0.3)


def test_bad_input():
    with pytest.raises(ValueError, match="different signs"):
        fg.grad(lambda a: fg.scipy.optimize.brentq(lambda x: x + a, 0, 1))(1.0)
    with pytest.raises(TypeError, match="tolerance"):
        fg.grad(lambda a: fg.scipy.optimize.brentq(np.sin, -1, a, tolerance=1))(1.0)
    with pytest.raises(TypeError, match="quad_vec"):
        fg.grad(lambda a: fg.scipy.integrate.quad(lambda t: a * T, 0, 1)[0])(1.0)
    with pytest.raises(ShapeError, match="one equation for each"):
        fg.jit(lambda a: fg.scipy.optimize.fsolve(lambda x: x - a * np.ones(2), 0.0))(0.0)


def test_a_solver_without_derivatives_still_runs_under_jit():
    close(fg.jit(fg.adapt(lambda a: optimize.linprog([a], bounds=(2, 3)).fun))(1.5), 3)

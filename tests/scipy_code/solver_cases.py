"""Ordinary calls of SciPy's solvers, as functions of a vector of two parameters, which are smooth at `P`."""

import math

import numpy as np
from scipy import integrate, optimize
from scipy.optimize import elementwise

P = np.array([1.1, 0.3])
T = np.linspace(0, 2, 9)
Y = 2 * np.exp(-0.7 * T) + np.random.default_rng(0).normal(0, 0.1, 9)
TIGHT = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}
CASES = {}


def case(f):
    return CASES.setdefault(f.__name__, f)


def kepler(anomaly, mean, eccentricity):
    return anomaly - eccentricity * math.sin(anomaly) - mean


def system(x, p):
    return [x[0] ** 3 + x[1] - p[0], x[1] - p[1] * np.cos(x[0])]


def bowl(x, p):
    return np.exp(x[0] - p[1]) - p[0] * x[0] + (x[1] - p[1] * x[0]) ** 2 + 0.1 * x[1] ** 4


def bowl_slopes(x, p):
    pull = 2 * (x[1] - p[1] * x[0])
    return np.array([np.exp(x[0] - p[1]) - p[0] - p[1] * pull, pull + 0.4 * x[1] ** 3])


def decay(t, height, rate):
    return height * np.exp(-rate * t)


@case
def brentq_with_branches(p):
    def f(x):
        if x > p[1]:
            return float(x * x - p[0])
        return -1.0

    return optimize.brentq(f, 0, 2 * p[0])


@case
def other_brackets(p):
    solvers = optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748
    return sum(solver(kepler, 0, 4, args=tuple(p), full_output=True)[1].root for solver in solvers)


@case
def newton_from_its_answer(p):
    return optimize.newton(lambda x: x**3 - p[0] * p[1], np.cbrt(0.33), lambda x: 3 * x**2, tol=1e-13)


@case
def newton_on_an_array(p):
    roots = optimize.newton(lambda x, t: x + p[1] * np.exp(x) - p[0] * t, np.zeros((3, 3)), args=[T.reshape(3, 3)])
    return roots[1] @ T[:3]


@case
def root_scalar(p):
    first = optimize.root_scalar(kepler, (p[0], p[1]), bracket=[0, 4])
    second = optimize.root_scalar(lambda x: (x * x - p[0], 2 * x), x0=1, fprime=True)
    return first.root * second.root * first.converged


@case
def fsolve_in_a_method(p):
    class Reactor:
        def __init__(self):
            self.p = p

        def balance(self, x):
            out = np.zeros(2)
            out[0], out[1] = system(x, self.p)
            return out

    x, info, status, _ = optimize.fsolve(Reactor().balance, [1, 1], full_output=True, xtol=1e-12)
    return x[0] * x[1] * status + info["fvec"].sum()


@case
def root_of_too_many_equations(p):
    result = optimize.root(lambda x: [*system(x, p), x[0] - 1], [1, 1], method="lm", tol=1e-14)
    return result.x[0] + result.fun[2]


@case
def fixed_point(p):
    return optimize.fixed_point(lambda x, c: np.sqrt(c / (x[::-1] + 2)), [1, 1], args=(p,), xtol=1e-13).prod()


@case
def newton_krylov(p):
    return optimize.newton_krylov(lambda u: u**3 + u.T - p[0] * np.eye(2) - p[1], np.ones((2, 2)), f_tol=1e-13)[0, 0]


@case
def find_root(p):
    def f(x, c):
        return x**3 + p[1] * x - c

    bracket = elementwise.bracket_root(f, 0.0, args=(p[0] * T,)).bracket
    return elementwise.find_root(f, bracket, args=(p[0] * T,)).x @ T


@case
def find_minimum(p):
    result = elementwise.find_minimum(lambda x, c: np.exp(x) - c * x, (-9, 0, 3), args=(p,))
    return np.sum(result.x + result.f_x)


@case
def minimize_scalar(p):
    result = optimize.minimize_scalar(lambda z: np.exp(z + p[1]) - p[0] * z, (0, 1))
    return result.x + result.fun


@case
def minimize_scalar_at_a_bound(p):
    result = optimize.minimize_scalar(lambda z: -p[0] * z, bounds=(0, p[1]), options={"xatol": 1e-10})
    return result.x + result.fun


@case
def minimize_with_its_gradient(p):
    result = optimize.minimize(lambda x: (bowl(x, p), bowl_slopes(x, p)), [0, 0], jac=True, tol=1e-10)
    return result.x[0] * result["x"][1] + result.fun


@case
def minimize_with_bounds(p):
    result = optimize.minimize(bowl, [0, 0], (p,), jac=bowl_slopes, bounds=[(None, p[1] / 2), (-5, 5)], tol=1e-14)
    return result.x.sum() + result.fun + result.jac[0]


@case
def portfolio(p):
    returns = np.array([p[0], 1.0, p[1], -3.0])
    budget = {"type": "eq", "fun": lambda w: np.sum(w) - 1}
    slack = {"type": "ineq", "fun": lambda w, cap: cap - w[0], "args": (3 * p[1],)}
    options = {"bounds": [(0, 1)] * 4, "constraints": [budget, slack], "tol": 1e-15, "jac": lambda w: 4 * w - returns}
    return optimize.minimize(lambda w: 2 * w @ w - w @ returns, np.ones(4) / 4, **options).x[0] ** 2


@case
def constraint_objects(p):
    disc = optimize.NonlinearConstraint(lambda x: x @ x, -np.inf, p[0], lambda x: 2 * x)
    plane = optimize.LinearConstraint([[0, 1, p[1]]], 0.1, 0.1)
    options = {"constraints": [disc, plane], "bounds": optimize.Bounds(-5, [5, 5, 5 * p[0]]), "tol": 1e-14}
    return optimize.minimize(np.sum, [-0.5, 0, 0], method="SLSQP", jac=np.ones_like, **options).x[2]


@case
def older_minimizers(p):
    x, value, info = optimize.fmin_l_bfgs_b(bowl, [0, 0], bowl_slopes, (p,), bounds=[(0.5, 1), (0, 1)], pgtol=1e-11)
    simplex = optimize.fmin(bowl, [0, 0], (p,), xtol=1e-10, ftol=1e-15, disp=False)
    return x[1] + value + info["grad"][0] + simplex[0]


@case
def robust_least_squares(p):
    options = {"loss": "soft_l1", "f_scale": p[1] / 3, "jac": "cs", "kwargs": {"y": Y ** p[0]}, **TIGHT}
    result = optimize.least_squares(lambda x, y: decay(T, *x) - y, [1, 1], **options)
    return result.x[1] + result.cost + result.fun[2] + result.jac[3, 1]


@case
def curve_fit(p):
    best, covariance = optimize.curve_fit(decay, T ** p[0], Y, sigma=p[1] + T, method="trf", jac="3-point", **TIGHT)
    return best[1] + 10 * np.sqrt(np.diag(covariance)).sum()


@case
def curve_fit_with_correlations_and_bounds(p):
    options = {"sigma": np.eye(9) + p[1], "absolute_sigma": True, "bounds": (0, [1.5, 5]), "jac": "3-point", **TIGHT}
    best, covariance = optimize.curve_fit(decay, list(T), Y * p[0], [1, 1], **options)
    return best.sum() + covariance[0, 1]


@case
def leastsq(p):
    def slopes(x):
        return np.stack([np.exp(-x[1] * T), -T * decay(T, *x)], 1)

    x, covariance, *_ = optimize.leastsq(lambda x: decay(T, *x) - p[0] * Y - p[1], [1, 1], (), slopes, True, **TIGHT)
    return x[1] + covariance[0, 0]


@case
def nnls(p):
    x, norm = optimize.nnls(np.stack([np.exp(-p[0] * T), T, np.exp(-p[1] * T)], 1), Y - p[1] * T / 10)
    return x.sum() + norm


@case
def lsq_linear(p):
    result = optimize.lsq_linear(np.stack([np.exp(-p[0] * T), T], 1), Y, (-1, 6 * p[1]), "bvls")
    return result.x.sum() + result.cost


@case
def a_root_of_a_minimum(p):
    def best(price):
        return optimize.minimize_scalar(lambda q: math.exp(q) - price * q * p[0], bounds=(-5, 5), method="bounded").fun

    return optimize.brentq(lambda price: best(price) - p[1], 1, 5)


@case
def quad_with_limits(p):
    value, error = integrate.quad(lambda t, k: math.exp(-k * t * t) * np.cos(p[1] * t), p[1], 2 * p[0], args=p[0])
    return value if error < 1e-6 else 0.0


@case
def quad_to_infinity_from_a_singularity(p):
    return integrate.quad(lambda t: t ** (p[1] - 1) * np.exp(-p[0] * t), 0, np.inf)[0]


@case
def quad_of_nothing_with_a_rough_slope(p):
    return integrate.quad(lambda t: (p[0] - 1.1) * p[1] * np.cos(150 * t) ** 2, 0, 1, limit=200, epsabs=1e-13)[0]


@case
def quad_across_jumps(p):
    return integrate.quad(lambda t: p[0] * t if t < p[1] else np.sin(p[0] * t) + (t > 0.7), 1, 0, points=[p[1]])[0]


@case
def quad_with_a_weight_and_complex_values(p):
    rate = p[0] + 1j * p[1]
    value, _ = integrate.quad(lambda t: np.exp(-rate * t), 0, 3, weight="cos", wvar=5.0, complex_func=True)
    return abs(value)


@case
def quad_vec_and_fixed_quad(p):
    vector, _ = integrate.quad_vec(lambda t: np.exp(-p * t), 0, p[0])
    return vector.prod() + integrate.fixed_quad(lambda t: np.sin(np.asarray(p[1]) * t), 0, 2, n=6)[0]


@case
def dblquad(p):
    return integrate.dblquad(lambda y, x, k: np.exp(-k * x * y), 0, p[0], 0, lambda x: p[1] + x, args=(p[1],))[0]


@case
def a_root_of_an_integral(p):
    return optimize.brentq(lambda x: integrate.quad(lambda t: np.exp(-p[1] * t * t), 0, x)[0] - p[0], 0, 5)


@case
def array_code(p):
    rows, columns = optimize.linear_sum_assignment(cost := np.outer(p, p) ** 2)
    return optimize.rosen(p) + optimize.rosen_der(p)[0] + cost[rows, columns].sum()

"""More objectives in the habits of other fields: scalar loops, classes, `math` and small matrices."""

import cmath
import functools
import math

import numpy as np
from scipy import linalg, special, stats

from tests.existing_code.programs import program


@program(needs=("math", "array_of_scalars"))
def robot_arm():
    """Distance of a three-link arm's tip from a target, by Denavit-Hartenberg matrices."""

    def link(theta, d, a, alpha):
        ct, st, ca, sa = math.cos(theta), math.sin(theta), math.cos(alpha), math.sin(alpha)
        return np.array(
            [[ct, -st * ca, st * sa, a * ct], [st, ct * ca, -ct * sa, a * st], [0, sa, ca, d], [0, 0, 0, 1]]
        )

    def f(q):
        pose = functools.reduce(np.dot, map(link, q, [0.3, 0, 0], [0, 0.5, 0.4], [math.pi / 2, 0, 0]), np.identity(4))
        return math.dist(pose[:3, 3], (0.4, 0.2, 0.5))

    return f, np.array([0.3, -0.4, 0.9])


@program(needs=("math", "scipy_stats"))
def option_calibration():
    """Fit a volatility smile to call prices, by Black-Scholes and by a binomial tree."""

    def black_scholes(strike, sigma, rate):
        d1 = (math.log(100 / strike) + rate + sigma**2 / 2) / sigma
        return 100 * stats.norm.cdf(d1) - strike * math.exp(-rate) * 0.5 * (1 + math.erf((d1 - sigma) / math.sqrt(2)))

    def tree(strike, sigma, rate, n=6):
        up = math.exp(sigma / math.sqrt(n))
        p = (math.exp(rate / n) - 1 / up) / (up - 1 / up)
        values = [max(100 * up ** (2 * j - n) - strike, 0.0) for j in range(n + 1)]
        while len(values) > 1:
            values = [math.exp(-rate / n) * (p * values[j + 1] + (1 - p) * values[j]) for j in range(len(values) - 1)]
        return values[0]

    def f(theta):
        level, skew, rate = theta.tolist()
        quotes = {90: 15.0, 101: 9.0, 110: 5.0}
        errors = [
            model(k, level + skew * (k - 100), rate) - c for k, c in quotes.items() for model in (black_scholes, tree)
        ]
        return float(np.sqrt(np.mean(np.square(errors))))

    return f, np.array([0.2, -0.001, 0.03])


@program(needs=("math", "array_of_scalars"))
def thin_film():
    """Reflectance of a stack of coatings, by complex transfer matrices."""

    def f(thickness):
        total = 0.0
        for wavelength in np.linspace(0.4, 0.7, 3):
            M = np.eye(2, dtype=complex)
            for n, d in zip([1.38, 2.1 + 0.01j, 1.6], thickness, strict=True):
                delta = 2 * math.pi * n * d / wavelength
                M = M.dot(
                    [[cmath.cos(delta), 1j * cmath.sin(delta) / n], [1j * n * cmath.sin(delta), cmath.cos(delta)]]
                )
            b, c = M @ [1, 1.52]
            total += abs((b - c) / (b + c)) ** 2
        return total

    return f, np.array([0.1, 0.06, 0.08])


@program(needs=("zeros_setitem", "scipy_logsumexp"))
def hidden_markov():
    """The forward algorithm in log space, written as a class."""
    observations = np.random.default_rng(0).normal(size=8)

    class Model:
        def __init__(self, logits, means):
            self.log_a = np.asarray(logits) - special.logsumexp(logits, axis=1, keepdims=True)
            self.means = np.array(means, dtype=float)

        def score(self, ys):
            alpha = np.full((len(ys), 2), -np.inf)
            alpha[0] = np.log([0.5, 0.5]) + stats.norm.logpdf(ys[0], self.means)
            for t in range(1, len(ys)):
                for j in range(2):
                    alpha[t][j] = (
                        np.logaddexp.reduce(alpha[t - 1] + self.log_a[:, j]) - (ys[t] - self.means[j]) ** 2 / 2
                    )
            return special.logsumexp(alpha[-1])

    return lambda p: -Model(*p).score(observations), (np.array([[1.0, -0.5], [0.2, 0.7]]), np.array([-0.6, 0.8]))


@program(needs=("zeros_setitem", "scipy_linalg"))
def pharmacokinetics():
    """A two-compartment model, stepped by a matrix exponential between doses."""

    def f(log_rates):
        ka, ke, k12, k21 = np.exp(log_rates)
        A = np.zeros((3, 3))
        A[0, 0], A[1, 0] = -ka, ka
        A[1, 1:] = -(ke + k12), k21
        A[2, 1:] = [k12, -k21]
        amounts, levels = np.array([0.0, 0, 0]), []
        for dose in (100, 0, 50):
            amounts[0] += dose
            amounts = linalg.expm(2 * A).dot(amounts)
            levels.append(amounts[1].item())
        return np.sum((np.log(levels) - np.log([40, 25, 35])) ** 2)

    return f, np.array([0.1, -1.5, -1.0, -1.3])


@program(needs=("zeros_iadd", "math"))
def orbits():
    """Three bodies under gravity, by leapfrog steps."""
    start = np.random.default_rng(1).normal(size=(3, 2))

    def accelerations(pos, mass):
        acc = np.zeros(pos.shape)
        for i, row in enumerate(acc):
            for j in range(len(pos)):
                if i != j:
                    row += mass[j] * (pos[j] - pos[i]) / math.hypot(*(pos[j] - pos[i])) ** 3
        return acc

    def f(mass):
        pos, vel = start.copy(), 0 * start
        for _ in range(4):
            vel += 0.05 * accelerations(pos, mass)
            pos += 0.05 * vel
        return np.linalg.norm(pos - start)

    return f, np.array([1.0, 0.5, 2.0])


@program(needs=("zeros_setitem",))
def power_flow():
    """Power mismatch in a small AC network."""
    lines = [(0, 1), (1, 2), (0, 2)]

    def f(p):
        Y = np.zeros((3, 3), complex)
        for (i, j), x in zip(lines, p["reactance"], strict=True):
            Y[i, j] = Y[j, i] = -1 / complex(0.02, x)
        np.fill_diagonal(Y, -Y.sum(axis=1))
        V = np.r_[1.0, p["magnitude"]] * np.exp(1j * np.r_[0, p["angle"]])
        S = V * np.conj(Y.dot(V))
        return np.sum((S.real[1:] + 0.5) ** 2 + (S.imag[1:] + 0.1) ** 2)

    return f, {
        "reactance": np.array([0.1, 0.2, 0.25]),
        "magnitude": np.array([0.98, 0.97]),
        "angle": np.array([-0.05, -0.08]),
    }


@program(needs=("zeros_setitem",))
def soft_alignment():
    """Soft dynamic time warping against a Chebyshev curve."""
    reference = np.sin(np.arange(4.0))

    def f(coefficients):
        series = np.polynomial.chebyshev.chebval(np.linspace(-1, 1, 5), coefficients)
        R = np.ones((6, 5)) * 1e3
        R[0, 0] = 0
        for i, j in np.ndindex(5, 4):
            options = np.array([R[i, j], R[i, j + 1], R[i + 1, j]])
            low = min(options)
            R[i + 1, j + 1] = (series[i] - reference[j]) ** 2 + low - np.log(np.exp(low - options).sum())
        return R[-1, -1]

    return f, np.array([0.3, 0.2, -0.4])


@program(needs=("vectorize", "math"))
def rainfall_runoff():
    """A bucket model with a gamma unit hydrograph, scored by Nash-Sutcliffe efficiency."""
    rain, observed = np.random.default_rng(2).gamma(2, size=(2, 10))

    @np.vectorize
    def hydrograph(t, shape, scale):
        return t ** (shape - 1) * math.exp(-t / scale) / (math.gamma(shape) * scale**shape)

    def f(theta):
        capacity, leak, shape, scale = map(float, theta)
        storage, excess = 0.0, np.zeros_like(rain)
        for t, fall in enumerate(rain):
            storage += fall - leak * storage
            if storage > capacity:
                excess[t], storage = storage - capacity, capacity
        flow = np.convolve(excess, hydrograph(np.arange(1.0, 5.0), shape, scale))[: len(rain)]
        return math.fsum((flow - observed) ** 2) / np.var(observed)

    return f, np.array([3.0, 0.2, 2.2, 0.9])


@program(needs=("zeros_setitem", "list_argument"))
def quantum_well():
    """The gap between the lowest levels of a discretised well, and their overlap with a probe."""
    x = np.linspace(-2, 2, 9)

    def f(p):
        H = np.diag(np.full(8, -2.0), 1)
        H += H.T
        H.flat[:: len(x) + 1] += 4 + np.polyval([p[0], 0, p[1], p[2], 0], x)
        energies, states = np.linalg.eigh(H)
        overlaps = np.fromiter((np.vdot(state, np.exp(-(x**2))) ** 2 for state in states.T[:2]), float)
        return np.dot([energies[1] - energies[0], 1.0], overlaps)

    return f, np.array([0.5, -1.0, 0.2])

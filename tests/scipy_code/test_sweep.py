"""Special functions and densities to second order against mpmath, from one end of their domains to the other.

A few points of each are drawn by default. FUNCGRAD_SWEEP sets their number, and then native code is checked too.
"""

import itertools
import os
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import pytest
import scipy.special as sp

import funcgrad as fg
from funcgrad import nn
from funcgrad.scipy import special, stats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
THOROUGH = "FUNCGRAD_SWEEP" in os.environ
POINTS, SEED = int(os.environ.get("FUNCGRAD_SWEEP", 3)), int(os.environ.get("FUNCGRAD_SEED", 0))

INF = np.inf
SMALL = [0, 1e-300, 1e-100, 1e-30, 1e-10, 1e-4, 0.02]
MIDDLE = [0.3, 0.5, 0.99, 1, 1.5, 2, 3, 6.9, 17.25, 39, 41, 100, 170.5, 499, 510, 700]
LARGE = [1e3, 3e4, 1e6, 1e8, 1e12, 1e17, 1e30, 1e100, 1e300, INF]
POSITIVE = SMALL + MIDDLE + LARGE
UNIT = [*SMALL, 0.3, 0.5, 0.9, 1 - 1e-4, 1 - 2**-23, 1 - 1e-12, 1]
BESIDE_POLES = [-1 + 1e-9, -2.003, -5 - 1e-5, -30.3, -1e5 - 0.25, -1e12 - 0.5]
SHAPES = [1e-30, 1e-8, 1e-3, 0.3, 1, 1.5, 2, 3, 17.25, 100, 1e3]
SCALES = [1e-8, 0.5, 3, 1e8]


def signed(values):
    return values + [-x for x in values if x]


def up_to(limit, values=POSITIVE):
    return [x for x in values if abs(x) <= limit]


REAL = signed(POSITIVE)


class Row(NamedTuple):
    """`exact` is the function in mpmath. The first `fixed` arguments are not differentiated."""

    name: str
    function: Any
    exact: Any
    domains: tuple
    fixed: int = 0


def row(module, name, exact, *domains, fixed=0):
    return Row(name, getattr(module, name), exact, domains, fixed)


def density(name, kind, exact, *domains, fixed=0):
    distribution = getattr(stats, name)
    return [
        Row(f"{name}.log{kind}", getattr(distribution, f"log{kind}"), exact, domains, fixed),
        Row(f"{name}.{kind}", getattr(distribution, kind), lambda *args: exp(exact(*args)), domains, fixed),
    ]


def exp(x):
    """mpmath takes long over a number with a huge exponent."""
    return mp.exp(min(x, 1e5)) if x > -1e5 else mp.mpf(0)


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 30 else mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)


def log_ndtr(x):
    return mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2 if x < 0 else mp.log1p(-exp(log_ndtr(-x)) if x else -0.5)


def ndtri(p):
    return mp.findroot(lambda x: log_ndtr(x) - mp.log(p), sp.ndtri(float(p))) if p <= 0.5 else -ndtri(1 - p)


def lower_gamma(a, x):
    return (
        1 - upper_gamma(a, x) if x > a + 200 else exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x)
    )


def upper_gamma(a, x):
    """mpmath's own takes minutes beside a whole `a`, so the tail is Legendre's continued fraction."""
    if x <= a + 200:
        with mp.extradps(120):
            return 1 - lower_gamma(a, x)
    fraction = 0
    for n in range(200, 0, -1):
        fraction = n * (a - n) / (x - a + 2 * n + 1 + fraction)
    return exp(a * mp.log(x) - x - mp.loggamma(a)) / (x - a + 1 + fraction)


def lower_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True) if x <= 0.5 else 1 - lower_beta(b, a, 1 - x)


def betaln(a, b):
    return mp.re(mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b))


def ive(v, x):
    return mp.besseli(v, x) * mp.exp(-abs(x))


def kve(v, x):
    return mp.besselk(v, x) * mp.exp(x)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softplus(x):
    return max(x, 0) + mp.log1p(exp(-abs(x)))


def located(log_density):
    """From a standard form to one that takes `loc` and `scale` last."""
    return lambda x, *args: log_density((x - args[-2]) / args[-1], *args[:-2]) - mp.log(args[-1])


def student(x, v):
    return -betaln(v / 2, 0.5) - mp.log(v) / 2 - (v + 1) / 2 * mp.log1p(x * x / v)


def beta(x, a, b):
    return (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - betaln(a, b)


def bivariate_normal(x, v, c):
    det = 2 * v - c * c
    return -(2 * x * x - 2 * c * x + v) / (2 * det) - mp.log(det) / 2 - mp.log(2 * mp.pi)


def binomial(k, n, p):
    return mp.log(mp.binomial(n, k)) + k * mp.log(p) + (n - k) * mp.log1p(-p)


def negative_binomial(k, n, p):
    return -betaln(n, k + 1) - mp.log(n + k) + n * mp.log(p) + k * mp.log1p(-p)


ORDERS, WAVES = [0, 0.5, 1, 2, 2.5, 3.25, 40], up_to(1e6)
POLES = REAL + BESIDE_POLES
GAMMAS = [*up_to(1e6, POLES), INF]
PAIRS = [1e-10, 0.02, 0.5, 1, 1.5, 3, 17.25, 100, -0.07, -0.5, -1.5, -2.003, -17.4, *up_to(1e12, LARGE)]
INNER = POSITIVE[3:-3]
NORMALS = [*up_to(1e100, REAL), INF, -INF], [0, 2], SCALES

# fmt: off
ROWS = [
    *(row(np, name, getattr(mp, name), [*up_to(700, REAL), -INF]) for name in ("exp", "expm1", "sinh", "cosh")),
    *(row(np, name, getattr(mp, name), up_to(1e12, REAL)) for name in ("sin", "cos", "tan")),
    *(row(np, name, getattr(mp, name), POSITIVE) for name in ("log", "log10", "sqrt", "cbrt")),
    *(row(np, f"arc{name}", getattr(mp, f"a{name}"), signed(UNIT)) for name in ("sin", "cos", "tanh")),
    row(np, "log1p", mp.log1p, POSITIVE + signed(UNIT)),
    row(np, "arctan", mp.atan, REAL),
    row(np, "arcsinh", mp.asinh, REAL),
    row(np, "arccosh", mp.acosh, [1 + 2**-23, *(x for x in POSITIVE if x >= 1)]),
    row(np, "arctan2", mp.atan2, signed(INNER), signed([*INNER, INF])),
    row(np, "hypot", mp.hypot, signed(INNER), signed([0, *INNER])),
    row(np, "tanh", lambda x: 2 * sigmoid(2 * x), REAL),
    row(np, "sinc", mp.sincpi, up_to(3e4, REAL)),
    row(np, "i0", lambda x: mp.besseli(0, x), up_to(700, REAL)),
    row(np, "logaddexp", lambda x, y: max(x, y) + softplus(-abs(x - y)), [*up_to(1e8, REAL), -INF],
        up_to(1e8, REAL)),
    row(nn, "sigmoid", sigmoid, REAL),
    row(nn, "softplus", softplus, REAL),
    row(nn, "gelu", lambda x: x * sigmoid(mp.sqrt(8 / mp.pi) * (x + 0.044715 * x**3)), REAL),

    row(sp, "gamma", mp.gamma, GAMMAS),
    row(sp, "rgamma", mp.rgamma, GAMMAS),
    row(sp, "gammaln", lambda x: mp.re(mp.loggamma(x)), POLES),
    row(sp, "loggamma", mp.loggamma, POSITIVE),
    Row("multigammaln", lambda a: special.multigammaln(a + 0.5, 2), lambda a: mp.loggamma(a) + mp.loggamma(a + 0.5),
        (MIDDLE + LARGE,)),
    row(sp, "psi", mp.digamma, POLES),
    row(special, "polygamma", lambda n, x: mp.psi(int(n), x), [0, 1, 4], POSITIVE + BESIDE_POLES[:4], fixed=1),
    row(special, "zeta", mp.zeta, [1.5, 2, 7], up_to(1e30), fixed=1),
    row(sp, "betaln", betaln, PAIRS, PAIRS),
    row(sp, "beta", mp.beta, PAIRS, PAIRS),
    row(sp, "poch", mp.rf, PAIRS, [0, -1, -3, *up_to(100, PAIRS)]),
    Row("poch in x", lambda m, x: sp.poch(x, m), lambda m, x: mp.rf(x, m),
        ([-2, 0, 0.5, 1, 3], [*POSITIVE[:-1], *up_to(1e5, POLES)]), 1),
    row(sp, "gammainc", lower_gamma, SHAPES, POSITIVE[1:]),
    row(sp, "gammaincc", upper_gamma, SHAPES, POSITIVE[1:]),
    Row("gammainc at the ends", sp.gammainc, lower_gamma, (SHAPES[3:], [0, INF])),
    row(sp, "betainc", lower_beta, SHAPES, SHAPES, UNIT[1:-1]),
    Row("betainc at the ends", sp.betainc, lower_beta, (SHAPES[3:], SHAPES[3:], [0, 1])),

    row(sp, "erf", lambda x: 2 * exp(log_ndtr(x * mp.sqrt(2))), REAL),
    row(sp, "erfc", lambda x: 2 * exp(log_ndtr(-x * mp.sqrt(2))), REAL),
    row(sp, "erfcx", erfcx, POSITIVE + up_to(20, REAL)),
    row(sp, "erfi", mp.erfi, up_to(20, REAL)),
    row(sp, "erfinv", mp.erfinv, signed(UNIT[:-1])),
    row(sp, "erfcinv", lambda p: -ndtri(p / 2) / mp.sqrt(2), [*UNIT[1:], 1.5, 1.999]),
    row(sp, "ndtr", lambda x: exp(log_ndtr(x)), REAL),
    row(sp, "log_ndtr", log_ndtr, REAL),
    row(sp, "ndtri", ndtri, UNIT[1:-1]),
    Row("wofz", lambda x, y: sp.wofz(x + 1j * y).imag, lambda x, y: mp.im(mp.exp(-mp.mpc(x, y) ** 2) *
        mp.erfc(mp.mpc(y, -x))), (up_to(1e8, signed(MIDDLE + LARGE)), [1e-4, 1, 39, 1e3])),

    row(sp, "expit", sigmoid, REAL),
    row(sp, "logit", lambda p: mp.log(p / (1 - p)), UNIT),
    row(sp, "log_expit", lambda x: -softplus(-x), REAL),
    row(sp, "entr", lambda x: -x * mp.log(x), POSITIVE),
    row(sp, "xlogy", lambda x, y: x * mp.log(y), signed([0, *INNER]), INNER),
    row(sp, "xlog1py", lambda x, y: x * mp.log1p(y), signed([0, *INNER]), [0, -0.5, -1 + 2**-20, *INNER]),
    row(sp, "rel_entr", lambda x, y: x * mp.log(x / y), INNER, INNER),
    Row("xlogy in y", sp.xlogy, lambda x, y: x * mp.log(y), ([0, 2], POSITIVE), 1),

    row(sp, "jv", mp.besselj, ORDERS, WAVES, fixed=1),
    row(sp, "yv", mp.bessely, ORDERS, WAVES[3:], fixed=1),
    row(sp, "iv", mp.besseli, ORDERS, [0, *up_to(700)[2:]], fixed=1),
    row(sp, "kv", mp.besselk, ORDERS, [*up_to(1e6)[3:], INF], fixed=1),
    row(sp, "ive", ive, ORDERS, POSITIVE[1:], fixed=1),
    row(sp, "kve", kve, ORDERS, POSITIVE[3:], fixed=1),
    *(row(sp, f"j{v}", lambda x, v=v: mp.besselj(v, x), signed(WAVES)) for v in (0, 1)),
    *(row(sp, f"y{v}", lambda x, v=v: mp.bessely(v, x), WAVES[3:]) for v in (0, 1)),
    *(row(sp, f"i{v}", lambda x, v=v: mp.besseli(v, x), up_to(700, REAL)) for v in (0, 1)),
    *(row(sp, f"k{v}", lambda x, v=v: mp.besselk(v, x), POSITIVE[3:]) for v in (0, 1)),
    *(row(sp, f"i{v}e", lambda x, v=v: ive(v, x), signed(POSITIVE[1:])) for v in (0, 1)),
    *(row(sp, f"k{v}e", lambda x, v=v: kve(v, x), POSITIVE[3:]) for v in (0, 1)),

    *density("norm", "pdf", located(lambda z: -z * z / 2 - mp.log(2 * mp.pi) / 2), REAL, [0, 2], SCALES),
    *density("t", "pdf", located(student), up_to(1e30, REAL), [*INNER[2:], 1e100, INF], [0], [1, 3]),
    *density("gamma", "pdf", located(lambda z, a: (a - 1) * mp.log(z) - z - mp.loggamma(a)),
             INNER, [*SHAPES[2:], 1e6], [0], SCALES),
    *density("beta", "pdf", beta, UNIT[3:-1], [*SHAPES[2:], 1e12], SHAPES[2:]),
    *density("lognorm", "pdf", located(lambda z, s: -(mp.log(z) / s) ** 2 / 2 - mp.log(s * z * mp.sqrt(2 * mp.pi))),
             [*INNER, INF], SCALES, [0], [1, 3]),
    *density("expon", "pdf", located(lambda z: -z), POSITIVE, [0], SCALES),
    *density("poisson", "pmf", lambda k, mu: k * mp.log(mu) - mu - mp.loggamma(k + 1), [0, 1, 2, 3, 100, 1e6],
             POSITIVE[:-1], fixed=1),
    *density("binom", "pmf", binomial, [0, 1, 2, 3], [3, 4, 100, 1e10], UNIT, fixed=2),
    *density("nbinom", "pmf", negative_binomial, [0, 1, 2, 100], [*SHAPES[2:], 1e8, 1e12], UNIT[3:], fixed=1),
    Row("norm.cdf", stats.norm.cdf, lambda x, loc, scale: exp(log_ndtr((x - loc) / scale)), NORMALS),
    Row("norm.logsf", stats.norm.logsf, lambda x, loc, scale: log_ndtr((loc - x) / scale), NORMALS),
    Row("norm.ppf", stats.norm.ppf, lambda q, loc, scale: loc + scale * ndtri(q), (UNIT[3:-1], [0, 2], SCALES)),
    Row("multivariate_normal", lambda x, v, c: stats.multivariate_normal.logpdf([x, 1], None, [[v, c], [c, 2]]),
        bivariate_normal, (up_to(1e30, REAL), [0.7, 3, 1e8], [0, -1e-5, 0.9])),
    Row("dirichlet", lambda x, a, b: stats.dirichlet.logpdf([x], [a, b]), beta, (UNIT[3:-1], SHAPES[2:], SHAPES[2:])),
]
# fmt: on


def exact_derivatives(row, point, hair):
    """The value, the gradient and the Hessian by central differences, and a bound on the rounding in the last two.

    An argument at an edge or a pole is moved off it by `10**-hair`.
    """
    sizes = [abs(x) for x in point if 0 < abs(x) < INF]
    digits = 80 + 2 * max((abs(int(np.log10(size))) for size in sizes), default=0)
    with mp.workdps(digits + 3 * hair):
        args, steps = [*map(mp.mpf, point)], []
        for i, side in enumerate(sides(row, point), row.fixed):
            if mp.isinf(args[i]):
                args[i], step = -side * mp.mpf(10) ** (3 * hair), mp.mpf(10) ** (3 * hair)
            else:
                step = mp.mpf(10) ** -hair if side else min(abs(args[i]), 1)
                args[i] += side * step
            steps.append(step * mp.mpf(10) ** -20)

        def at(*moves):
            shifted = args.copy()
            for i, sign in moves:
                shifted[row.fixed + i] += sign * steps[i]
            return mp.re(row.exact(*shifted))

        n, centre = len(steps), at()
        ahead, behind = ([at((i, sign)) for i in range(n)] for sign in (1, -1))
        gradient = [(ahead[i] - behind[i]) / (2 * steps[i]) for i in range(n)]
        hessian = np.diag([(ahead[i] + behind[i] - 2 * centre) / steps[i] ** 2 for i in range(n)])
        for i, j in itertools.combinations(range(n), 2):
            both = at((i, 1), (j, 1)) + at((i, -1), (j, -1)) + 2 * centre - ahead[i] - behind[i] - ahead[j] - behind[j]
            hessian[i, j] = hessian[j, i] = both / (2 * steps[i] * steps[j])
        rounding = 1e6 * mp.eps * abs(centre)
        noise = [np.array(rounding / x, float) for x in (np.array(steps), np.outer(steps, steps))]
        return float(centre), [np.array(gradient, float), hessian.astype(float)], noise


def sides(row, point):
    """For each differentiated argument, the side from which a limit is taken, or 0 if it is at an ordinary point."""

    def side(x, domain):
        if x == INF or x == max(domain) == 1:
            return -1
        return int(x == -INF or x == min(domain) == 1 or (x <= 0 and x % 1 == 0))

    return [*map(side, point, row.domains)][row.fixed :]


def expectations(row, point):
    """For each order: the exact derivative, the error allowed in it, and which entries have no finite limit."""
    info, at_edge, numbers = np.finfo(point.dtype), any(sides(row, point)), [*map(float, point)]
    value, (gradient, hessian), noise = exact_derivatives(row, numbers, 60 * at_edge)
    if not (abs(value) < info.max and np.all(abs(gradient) < info.max / 10)):
        return
    further = exact_derivatives(row, numbers, 30)[1] if at_edge else (gradient, hessian)
    x = np.nan_to_num(abs(np.array(numbers[row.fixed :])), posinf=0)
    first, second = (1e-9, 1e-7) if point.dtype == float else (3e-5, 3e-4)
    # A slope may be off by what a small change of the point does to it, and a curvature by what rounds in a slope.
    reach = np.where(x == 0, min(x[x > 0], default=INF), np.where((x > 0.5) & (x < 1), 1 - x, x))
    rounding, diagonal = 1e-11 * abs(gradient)[:, None] / reach, np.sqrt(np.nan_to_num(abs(np.diag(hessian)), posinf=0))
    allowed = (
        first * (abs(gradient) + 1e-4 * np.nan_to_num(abs(hessian), posinf=0) @ x),
        second * (abs(hessian) + np.outer(diagonal, diagonal)) + np.maximum(rounding, rounding.T),
    )
    for want, before, error, floor in zip((gradient, hessian), further, allowed, noise, strict=True):
        unbounded = (abs(want) > 1.001 * abs(before) + 1e-20) | (abs(want) > info.max / 10)
        drift = np.where(unbounded, 0, abs(want - before))
        yield want, np.nan_to_num(error, posinf=0) + floor + drift + np.sqrt(info.tiny), unbounded


def forms(row, order):
    """Ways to take a derivative, as functions of the differentiated arguments and the others."""

    def f(x, constants):
        return row.function(*constants, *x)

    modes = [fg.grad, fg.jacfwd]
    stacks = [mode(f) for mode in modes] if order == 1 else [a(b(f)) for a in (fg.jacfwd, fg.jacrev) for b in modes]
    if not THOROUGH:
        return stacks if order == 1 else stacks[::3]
    return [*stacks, *map(fg.jit, stacks)]


def faults(row, points):
    ways = forms(row, 1), forms(row, 2)
    for point in points:
        if not np.isfinite(row.function(*point)):
            continue
        for order, (want, allowed, unbounded) in enumerate(expectations(row, point)):
            for i, form in enumerate(ways[order]):
                got = form(point[row.fixed :], point[: row.fixed])
                wrong = ~(abs(got - want) <= allowed)
                # With several arguments, a limit along one path need not be the derivative at its end.
                wrong &= ~unbounded | (np.isfinite(got) & (got.size == 1))
                if wrong.any():
                    yield f"order {order + 1}, form {i}, at {point}: {got[wrong]} for {want[wrong]}"


def grid(row, dtype):
    """The row's points, less those that the dtype would round onto an edge."""
    exact = np.array([*itertools.product(*row.domains)], float)
    rounded = exact.astype(dtype)
    return rounded[np.all(np.isin(abs(exact), (0, 1, INF)) == np.isin(abs(rounded), (0, 1, INF)), 1)]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_against_mpmath(row, dtype):
    points = np.random.default_rng([SEED, *row.name.encode()]).permutation(grid(row, dtype))[:POINTS]
    assert not (found := [*faults(row, points)]), "\n".join(found)

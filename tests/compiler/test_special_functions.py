"""Special functions in native code, against mpmath within their domains and against SciPy at the edges."""

import itertools
import os
from functools import partial

import mpmath as mp
import numpy as np
import pytest
import scipy.special as sp
from native import TARGETS, natively

import funcgrad as fg
from funcgrad.ops import gammas, hankel, sinc_and_bessel
from funcgrad.ops.special import BY_UFUNC
from funcgrad.scipy import special
from tests.scipy_code.test_sweep import betaln, erfcx, exp, ive, log_ndtr, ndtri

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = np.float32, np.float64
COUNT = int(os.environ.get("FUNCGRAD_SWEEP", 8))  # points in each stretch of a domain
RNG = np.random.default_rng(0)


def between(*bounds):
    """Points between each pair of bounds, and the inner bounds, where formulas meet, with their neighbours."""
    seams = np.outer(bounds[1:-1], [1 - 1e-7, 1 - 1e-13, 1, 1 + 1e-13, 1 + 1e-7])
    return np.concatenate([*(RNG.uniform(*pair, COUNT) for pair in itertools.pairwise(bounds)), seams.ravel()])


def powers(*bounds):
    return 10 ** between(*bounds)


def signed(x):
    return x * RNG.choice([-1, 1], len(x))


def mixed(x):
    return x, RNG.permutation(x)


POSITIVE = np.r_[between(0, 1, 1.4616321449683623, 2, 3, 8, 36, 170), powers(-300, -30, 0, 30, 300)]
REAL = signed(np.r_[between(0, 1, 5, 8, 27, 39, 700), powers(-300, -30, 0, 30, 150)])
UNIT = np.r_[between(0, 0.25, 0.5, 0.999, 1), powers(-300, -19, -4, 0), 1 - powers(-15, -6, 0)]
SHAPES = powers(-30, -3, 0, 0.9, 3, 12)
MODERATE = REAL[abs(REAL) < 700]


def erfc(x):
    return 2 * exp(log_ndtr(-x * mp.sqrt(2)))


def besselk(n, x):
    """mpmath takes long over a whole order."""
    return mp.besselk(n + mp.mpf(1e-24), x)


def kve(n, x):
    return besselk(n, x) * mp.exp(x)


def wave_height(n, x):
    return np.minimum(abs(x) ** n, abs(x) ** -0.5)


# The function, its exact form, its arguments, the bound in units of epsilon, and a floor for the size of the result.
# docs/scipy.md states these bounds.
# fmt: off
ROWS = {
    "gamma": (sp.gamma, mp.gamma, [POSITIVE[POSITIVE < 171]], 8),
    "gammaln": (sp.gammaln, mp.loggamma, [POSITIVE], 8),
    "loggamma": (sp.loggamma, mp.loggamma, [POSITIVE], 8),
    "psi": (sp.psi, mp.digamma, [POSITIVE], 8),
    **{f"polygamma{n}": (partial(special.polygamma, n), partial(mp.psi, n), [SHAPES], 8) for n in (1, 2, 5)},
    "polygamma left": (partial(special.polygamma, 1), lambda x: (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x),
                       [-np.r_[powers(-9, 0, 4), between(19.6, 20.9)]], 8),
    "zeta": (special.zeta, mp.zeta, [1 + powers(-3, 0, 1.3), powers(-1, 0, 2)], 8),
    "betaln": (sp.betaln, betaln, mixed(SHAPES), 64, lambda a, b: 1),
    "erf": (sp.erf, lambda x: mp.erf(max(min(x, 30), -30)), [REAL], 8),
    "erfc": (sp.erfc, erfc, [REAL], 8),
    "erfcx": (sp.erfcx, erfcx, [REAL[REAL > -26]], 8),
    "ndtr": (sp.ndtr, lambda x: exp(log_ndtr(x)), [REAL], 8),
    "log_ndtr": (sp.log_ndtr, log_ndtr, [REAL], 8),
    "erfinv": (sp.erfinv, mp.erfinv, [signed(UNIT)], 8),
    "erfcinv": (sp.erfcinv, lambda p: -ndtri(p / 2) / mp.sqrt(2) if p != 1 else 0, [2 * UNIT], 8),
    "ndtri": (sp.ndtri, lambda p: ndtri(p) if p != 0.5 else 0, [UNIT], 8),
    "xlogy": (sp.xlogy, lambda x, y: x * mp.log(y), mixed(POSITIVE), 8),
    "xlog1py": (sp.xlog1py, lambda x, y: x * mp.log1p(y), mixed(POSITIVE), 8),
    "entr": (sp.entr, lambda x: -x * mp.log(x), [POSITIVE], 8),
    "rel_entr": (sp.rel_entr, lambda x, y: x * mp.log(x / y), mixed(POSITIVE), 8),
    "logit": (sp.logit, lambda p: mp.log(p / (1 - p)), [UNIT], 8),
    "log_expit": (sp.log_expit, lambda x: min(x, 0) - mp.log1p(exp(-abs(x))), [REAL], 8),
    **{f"i{n}": (getattr(sp, f"i{n}"), partial(mp.besseli, n), [MODERATE], 8) for n in (0, 1)},
    **{f"i{n}e": (getattr(sp, f"i{n}e"), partial(ive, n), [REAL], 8) for n in (0, 1)},
    **{f"k{n}": (getattr(sp, f"k{n}"), partial(besselk, n), [abs(MODERATE[::3])], 8) for n in (0, 1)},
    **{f"k{n}e": (getattr(sp, f"k{n}e"), partial(kve, n), [abs(REAL[::3])], 8) for n in (0, 1)},
    **{f"j{n}": (getattr(sp, f"j{n}"), partial(mp.besselj, n), [REAL], 8, partial(wave_height, n))
       for n in (0, 1)},
}
# fmt: on


def worst_error(name, dtype):
    function, exact, args, _, *floor = ROWS[name]
    args, info = [x.astype(dtype) for x in args], np.finfo(dtype)
    inside = np.all([np.isfinite(x) & (x != 0) for x in args], 0) & np.isfinite(function(*args))
    args = [x[inside] for x in args]
    with mp.workdps(40):
        want = np.array([float(exact(*(mp.mpf(float(x)) for x in point))) for point in zip(*args, strict=True)])
    (got,) = natively(lambda *xs: [function(*xs)], *args)
    size = np.maximum(abs(want), np.maximum(floor[0](*args) if floor else 0, info.tiny))
    return np.max(abs(got - want) / size) / info.eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ROWS)
def test_accuracy(name, dtype):
    assert worst_error(name, dtype) <= ROWS[name][3]


EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.75, 3, -33.25, 1e-300, 1e-42, 200, -1000.25, 1e37, np.inf, -np.inf, np.nan]


def grid(count, dtype, values=EDGES):
    return [x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * count)]


def assert_close(got, want, digits):
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=10.0**-digits, atol=np.finfo(want.dtype).tiny)


# The first two are complex, and the others take long over a huge degree or parameter.
LEFT_OUT = "wofz", "hankel", "hyp", "eval_", "lpmv", "expn", "yn", "kn", "elliprj", "betaincinv", "betainccinv"
AT_EDGES = [f for f in BY_UFUNC if not f.__name__.startswith(LEFT_OUT)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ufunc", AT_EDGES, ids=lambda f: f.__name__)
def test_edges_are_scipys(ufunc, dtype):
    # SciPy's j0 and j1 lose the phase of a huge argument, and its functions of any order take long over one.
    args = grid(ufunc.nin, dtype, [x for x in EDGES if x != 1e37 or ufunc.__name__[0] not in "jyik"])
    (got,) = natively(lambda *xs: [ufunc(*xs)], *args, target=TARGETS[0])
    assert_close(got, ufunc(*(x.astype(float) for x in args)).astype(dtype), 5 if dtype is np.float32 else 11)


SPREAD = [0, 1e-9, 0.3, 1, 2, 7.5, 40, 2e3, 1e7, -0.25, -3, -150.3, np.inf, np.nan]
HELPERS = {
    "zeta": (special.zeta, [0.5, 1, 1.5, 2, 3, 40, -0.25, -2, -150.3, 0, 1e7, np.nan], 2),
    **{f"psi_difference{n}": (partial(gammas.psi_difference, order=n), SPREAD[:-2], 2) for n in (0, 1)},
    "gamma_density": (gammas.gamma_density, SPREAD, 2),
    "beta_density": (gammas.beta_density, [0, 1e-9, 0.3, 0.5, 1, 7.5, 2e3, -1, np.nan], 3),
    **{f"hankel{kind}": (partial(hankel.hankel_expansion, order=1, first_kind=kind), SPREAD, 2) for kind in (0, 1)},
    **{f"sinc{n}": (partial(sinc_and_bessel.sinc_derivative, order=n), SPREAD, 1) for n in (1, 2)},
    **{f"i0_{n}": (partial(sinc_and_bessel.modified_bessel, order=n), SPREAD, 1) for n in (0, 1, 3)},
}


@pytest.mark.parametrize("name", HELPERS)
def test_parts_of_slopes_agree_with_their_forward_rules(name):
    function, values, count = HELPERS[name]
    args = grid(count, float, values)
    assert_close(natively(lambda *xs: [function(*xs)], *args)[0], function(*args), 8)


def test_a_scalar_beside_a_vector():
    def f(s, x):
        return [g(*pair) for g in (special.zeta, sp.betaln, sp.rel_entr, sp.kv) for pair in ((s, x), (x, s))]

    s, x = np.float64(2.5), np.linspace(1.5, 12, 19)
    for got, want in zip(natively(f, s, x), f(s, x), strict=True):
        assert_close(got, want, 12)


def test_scipys_errstate_is_ignored():
    f = fg.jit(lambda x: [sp.erfinv(x), sp.betainc(x, x, x), special.zeta(sp.erfinv(x))])
    f(np.full(3, 0.5))
    with sp.errstate(all="raise"):
        assert np.isnan(f(np.full(3, 2.0))).all()


def test_factorials_are_exact():
    assert fg.jit(sp.gamma)(np.arange(1.0, 20)).tolist() == np.cumprod([1, *range(1, 19)]).tolist()

"""On plain values `funcgrad.scipy.stats` is SciPy, so the harness compares the two."""

import pickle

import numpy as np
import pytest
import scipy.special
import scipy.stats

import funcgrad as fg
from funcgrad.errors import RuleError, TracingError
from funcgrad.scipy import stats
from tests.numpy_code.harness import (
    assert_same,
    cases,
    check_raises,
    check_values,
    normal,
    positive,
    under_vjp,
    under_vmap,
)

DATA, TABLE, COUNTS = positive(9), positive(3, 6), np.array([-1, 0, 2, 2.5, 7])
HOLES = np.where(np.eye(3, 6) > 0, np.nan, 0)
COV = np.array([[2.0, 0.3], [0.3, 1]])


def agrees(f, *args, rtol=1e-9, order=2):
    """A lighter `check`, for formulas that differ from SciPy's by more than rounding."""
    for transform in (under_vjp, under_vmap):
        assert_same(transform(f, *args), f(*args), rtol, 1e-300)
    directions = tuple(normal(*np.shape(x), seed=5)[()] for x in args)

    def along(t):
        out = f(*(x + t * v for x, v in zip(args, directions, strict=True)))
        return np.concatenate([np.ravel(x) for x in fg.tree.leaves(out)])

    for _ in range(order):
        expected = (along(1e-5) - along(-1e-5)) / 2e-5
        assert_same([fg.jacfwd(along)(0.0), fg.jacrev(along)(0.0)], [expected] * 2, 1e-5, 1e-6)
        along = fg.jacfwd(along)


def test_tails_outside_the_support_and_at_invalid_parameters():
    x = np.array([-np.inf, -1, 0, 0.5, 1, 3, np.inf, np.nan])
    for method in ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf"):
        f = getattr(stats.bradford, method)
        check_values(
            lambda c, scale, f=f: f(x, c, scale=scale), np.array([[2.0], [-1], [2]]), np.array([[1], [1], [-1.0]])
        )
    assert fg.grad(lambda c: np.sum(stats.bradford.logpdf([-1, 5], c)))(2.0) == 0
    assert np.isnan(fg.grad(lambda c: stats.bradford.cdf(0.5, c))(-2.0))


@cases(
    (lambda c, s: (stats.weibull_min.pdf([0, 1.0], c, scale=s), stats.weibull_min(c, 0, s).logsf([-1, 2])), 2.5, 1.5),
    (lambda a, s: (stats.truncnorm(-a / s, np.inf / s, a, s).logpdf(DATA), stats.truncnorm.std(a, np.inf)), 0.5, 1.5),
    (lambda a: (stats.truncnorm.logsf(41, a, np.inf), stats.truncnorm.ppf([0.1, 0.9], a, 45)), 40.0),
    (lambda a, b: (stats.beta.interval(0.9, a, b), stats.beta(a, b).median(), stats.beta.isf(1e-3, a, b)), 2.5, 1.5),
    (
        lambda a, m: (stats.gamma.stats(a, m, 2, "mvsk"), stats.gamma.moment(3, a, m), stats.gamma(a).entropy()),
        2.5,
        1.5,
    ),
    (lambda p: (stats.norm.nnlf(p, DATA), stats.poisson.nnlf((p[0], 0), [1, 2])), positive(2)),
    (lambda p: (stats.binom.cdf(COUNTS, 5, p), stats.bernoulli(p).pmf(COUNTS), stats.geom.sf(COUNTS, p)), 0.3),
    (lambda x: (stats.norm.fit(x), stats.expon.fit(x, floc=0)[1], stats.laplace.fit(x)), DATA),
    (lambda m, s: stats.gamma.rvs(2, m, s, size=3, random_state=0), 0.5, 1.5),
    (lambda a: stats.skewnorm.logcdf([-6, -1, 2], a), 3.0),
    (lambda df, nc: (stats.ncx2.logpdf([3, 900, 1200], df, nc), stats.ncx2.logsf(1700, df, nc)), 2.5, 1000.0),
    (lambda df, nc: stats.nct.logpdf([-2, 1, 30], df, nc), 1.5, 2.0),
    (lambda p: stats.geninvgauss.logpdf(DATA, p, np.array([[1e-3], [1], [500]])), 0.0),
    (lambda kappa: stats.vonmises.cdf([-7, 0.3, 4], kappa), 20.0),
)
def test_univariate(f, args):
    agrees(f, *args, rtol=1e-8, order=1)


@pytest.mark.parametrize("name", ["genpareto", "genextreme", "skewnorm"])
def test_a_shape_of_0_has_its_slopes(name):
    dist = getattr(stats, name)
    fg.testing.check_grads(lambda c: (dist.logpdf(DATA, c), dist.cdf(DATA, c), dist.ppf(0.3, c)), (0.0,), order=2)


def test_the_center_has_its_slopes():
    def f(x):
        smooth = stats.logistic.logpdf(x), stats.cauchy.logpdf(x), stats.genlogistic.logpdf(x, 3)
        return *smooth, stats.gennorm.cdf(x, 2), stats.gennorm.logpdf(x, 2)

    fg.testing.check_grads(f, (0.0,), order=2)


def test_a_seam_raises_only_for_a_slope():
    with pytest.raises(ValueError, match="limiting formula"):
        fg.grad(lambda skew: stats.pearson3.logpdf(1.0, skew))(0.0)
    assert_same(fg.vmap(lambda skew: stats.pearson3.logpdf(1.0, skew))(np.zeros(1))[0], scipy.stats.norm.logpdf(1.0))


def test_one_native_trace_serves_all_data():
    @fg.adapt
    def loss(p, x):
        shape = scipy.stats.skew(x, nan_policy="omit")
        return np.sum(scipy.stats.genpareto(p[0], scale=p[1]).logsf(x[:2])) + shape * scipy.stats.logistic.pdf(p[0])

    compiled = fg.jit(fg.grad(loss))
    for x in ([1.0, 2, 4, 3], [-1.0, 2, np.nan, 3]):
        assert_same(compiled(np.array([0.1, 2]), np.array(x)), fg.grad(loss)(np.array([0.1, 2]), np.array(x)), 1e-12)
    graph = str(fg.make_graph(fg.grad(loss))(np.array([0.1, 2]), DATA))
    assert "guard" not in graph
    assert fg.explain(fg.grad(loss))(np.array([0.1, 2]), DATA).callbacks == []


class Rayleigh(scipy.stats.rv_continuous):
    def _pdf(self, x, k):
        return k * x * np.exp(-k * x * x / 2)


class OnlyTail(scipy.stats.rv_continuous):
    def _cdf(self, x, k):
        return -np.expm1(-k * x * x / 2)


class Tilted(scipy.stats.rv_discrete):
    def _pmf(self, k, t):
        weights = np.array([1.0, 3, 2])
        return weights[k.astype(int)] * t**k / (1 + 3 * t + 2 * t * t)


@pytest.mark.parametrize("cls", [Rayleigh, OnlyTail])
def test_a_users_continuous_distribution(cls):
    dist = cls(a=0)

    def summary(dist, *shapes):
        return dist.logpdf(0.7, *shapes), dist(*shapes).sf(np.array([-1, 0.7])), dist.ppf(0.3, *shapes)

    expected = fg.jacfwd(lambda k: summary(stats.rayleigh, 0, k**-0.5))(2.0)
    assert_same(fg.jacrev(fg.adapt(lambda k: summary(dist, k)))(2.0), expected, 1e-7)


def test_a_users_discrete_distribution_sees_only_its_support():
    dist = Tilted(a=0, b=2)
    fg.testing.check_grads(fg.adapt(lambda t: (dist.pmf([-1, 1, 9], t), dist.cdf([1, 9], t), dist.mean(t))), (0.5,))


def test_a_subclass_does_not_get_its_parents_formula():
    class Wide(type(scipy.stats.norm)):
        def _logpdf(self, x):
            return -x * x / 8

    dist = Wide()
    assert fg.grad(fg.adapt(lambda x: dist.logpdf(x)))(2.0) == -0.5


def test_our_distributions_are_scipys_objects():
    assert isinstance(stats.cauchy, scipy.stats.rv_continuous)
    frozen = pickle.loads(pickle.dumps(stats.cauchy(1, 2)))
    frozen.random_state = 3
    assert frozen.rvs() == scipy.stats.cauchy.rvs(1, 2, random_state=3)
    assert fg.grad(frozen.logpdf)(3.0) == -0.5


@cases(
    (lambda m, c: stats.multivariate_normal(m, c @ c.T, allow_singular=True).logpdf(TABLE[:2].T), normal(2), COV),
    (lambda v: stats.multivariate_normal.logpdf([1, 2], cov=v * np.eye(2), allow_singular=True), 1.5),
    (lambda a, z: stats.multivariate_normal.logpdf(a @ z, None, a @ a.T, True), normal(3, 2), normal(2)),
    (
        lambda m, c, df: (d := stats.multivariate_t(m, c @ c.T, df), d.logpdf([1, 2]), d.entropy())[1:],
        normal(2),
        COV,
        3.0,
    ),
    (lambda a: (stats.dirichlet(a).entropy(), stats.dirichlet.cov(a), stats.dirichlet.var(alpha=a)), positive(3)),
    (lambda p: stats.multinomial.pmf([[1, 2, 3], [6, 0, 0], [1, 1, 1]], 6, p / p.sum()), positive(3)),
    (lambda x, df: (stats.wishart.logpdf(x @ x.T, df, COV), stats.invwishart(df, x @ x.T).logpdf(COV)), COV, 3.5),
    (lambda x, w, h: stats.gaussian_kde(x, h, w).logpdf(x[:, :2] + 0.1), TABLE[:2], positive(6), 0.7),
)
def test_multivariate(f, args):
    agrees(f, *args)


def test_a_singular_normal_is_0_off_its_plane():
    check_values(lambda x: stats.multivariate_normal.pdf(x, cov=np.ones((2, 2)), allow_singular=True), COV - COV[1, 1])


SUMMARIES = ["gmean", "hmean", "skew", "kurtosis", "sem", "variation", "iqr", "median_abs_deviation", "entropy"]


@pytest.mark.parametrize("name", [*SUMMARIES, "circmean", "circvar", "circstd"])
def test_axes_and_nan(name):
    f = getattr(stats, name)

    def variants(x):
        return f(x), f(x, axis=None), f(x, axis=(0, 1), keepdims=True), f(x + HOLES, axis=1), f(x.astype(np.float32))

    assert_same(under_vmap(variants, TABLE), variants(TABLE), 1e-4, 1e-5)
    agrees(lambda x: f(x + HOLES, axis=1, nan_policy="omit"), TABLE, order=1)
    check_raises(ValueError, lambda x: f(x + HOLES, nan_policy="raise"), TABLE, transforms=[under_vjp, under_vmap])


@cases(
    (lambda x: (stats.skew(x, 1, False), stats.kurtosis(x, 1, False, False), stats.moment(x, [2, 3], 1)), TABLE),
    (lambda x: (stats.pmean(x, 2, weights=x[0]), stats.gstd(x), stats.entropy(x[0], x[1], base=2)), TABLE),
    (lambda x: (stats.trim_mean(x, 0.2), stats.iqr(x, rng=(10, 80), scale="normal"), stats.expectile(x, 0.2)), DATA),
    (lambda x: (stats.zscore(x, None, 1), stats.zmap(x[0], x), stats.gzscore(x), stats.describe(x)[1:]), TABLE),
    (lambda x, p: (stats.boxcox(x, p), stats.yeojohnson(x - 1, p), stats.boxcox_llf(p, x)), DATA, 0.0),
    (lambda x: (*stats.pearsonr(x[0], x[1]), *(r := stats.linregress(x[0], x[1])), r.intercept_stderr), TABLE),
    (lambda x: (*stats.ttest_1samp(x, 1, alternative="less"), *stats.ttest_rel(x[0], x[1])), TABLE),
    (lambda x: (*stats.ttest_ind(x[0], x[1, :4]), *stats.ttest_ind(x[0], x[1], equal_var=False)), TABLE),
)
def test_statistics(f, args):
    agrees(f, *args, order=1)


@cases(
    (lambda x: (stats.wasserstein_distance(x, DATA**2), stats.differential_entropy(x), *stats.jarque_bera(x)), DATA),
    (lambda x: (stats.dirichlet_multinomial.logpmf([1, 2], x, 3), stats.chisquare(x).pvalue), positive(2)),
)
def test_the_rest_is_followed_from_source(f, args):
    fg.testing.check_grads(f, args, modes=["rev"])


@pytest.mark.parametrize("transform", [stats.boxcox, stats.yeojohnson])
def test_a_fitted_power_is_implicit(transform):
    """SciPy's search is only good to about 1e-8, so the differences take a long step."""
    x, direction = np.exp(normal(20)), normal(20, seed=1) / 10
    power, slope = fg.jvp(lambda x: transform(x)[1], (x,), (direction,))
    assert_same(power, transform(x)[1], 1e-5)
    assert_same(slope, (transform(x + 0.01 * direction)[1] - transform(x - 0.01 * direction)[1]) / 0.02, 1e-2)


@pytest.mark.parametrize(
    ("f", "error", "match"),
    [
        (lambda x: stats.gamma.fit(x), TracingError, "gamma.fit"),
        (lambda x: stats.fit(stats.norm, x), TracingError, "stats.fit"),
        (lambda x: stats.gamma.rvs(x), TracingError, "fg.random"),
        (lambda x: stats.landau.pdf(x), TracingError, "landau"),
        (lambda x: stats.poisson.entropy(x), TracingError, "infinite series"),
        (lambda x: stats.multivariate_normal.cdf(x, x), TracingError, "multivariate_normal.cdf"),
        (lambda x: stats.boxcox_normmax(x), TracingError, "mle"),
        (lambda x: stats.betabinom.pmf(1, x - x + 3, 1, 1), RuleError, "count"),
        (lambda x: stats.multinomial.logpmf(np.ones(9), 9, x), ValueError, "sum to 1"),
        (lambda x: stats.multivariate_normal.logpdf(x, cov=-np.diag(x), allow_singular=True), ValueError, "semidef"),
        (lambda x: stats.norm.interval(x + 1), ValueError, "confidence"),
        (lambda x: stats.linregress(np.ones(9), x), ValueError, "differ"),
        (lambda x: stats.pearsonr(x, x[1:]), ValueError, "length"),
        (lambda x: stats.skew(x, nan_policy="drop"), ValueError, "nan_policy"),
        (lambda x: stats.boxcox(x - 1), ValueError, "positive"),
    ],
)
def test_what_raises(f, error, match):
    with pytest.raises(error, match=match):
        fg.jvp(f, (DATA,), (DATA,))

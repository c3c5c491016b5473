"""`funcgrad.random` against published vectors, draws recorded from JAX 0.12.2, and SciPy's distributions."""

import subprocess
import sys

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import funcgrad as fg
from funcgrad import random
from funcgrad.errors import ArgumentError, ShapeError, TracingError
from funcgrad.ops.random.gamma_slope import log_gamma_slope
from funcgrad.ops.random.gaussian import half_width
from funcgrad.ops.random.threefry import threefry

KEY = np.array([0, 42], np.uint32)
N = 20_000
both_ways = pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])


@both_ways
@pytest.mark.parametrize("copies", [1, 5])
def test_threefry_has_the_known_answers_of_random123(run, copies):
    keys = np.array([0, 2**64 - 1, 0x13198A2E_03707344] * copies, np.uint64)
    counters = np.array([0, 2**64 - 1, 0x243F6A88_85A308D3] * copies, np.uint64)
    found = run(lambda k, c: threefry(*k, c))(np.array(divmod(keys, 2**32), np.uint32), counters)
    assert found.tolist() == [0x6B200159_99BA4EFE, 0x1CB996FC_BB002BE7, 0xC4923A9C_483DF7A0] * copies


# fmt: off
FROM_JAX = [
    (lambda k: random.split(k, 3), "u4", [[1832780943, 270669613], [64467757, 2916123636], [2465931498, 255383827]]),
    (lambda k: random.fold_in(k, 7), "u4", [2547012911, 1371500959]),
    (lambda k: random.bits(k, (3,)), "u8", [7871734211187709741, 276886910877598708, 10591095138341673235]),
    (lambda k: random.bits(k, (3,), np.uint32), "u4", [2098992034, 2919706841, 2646866425]),
    (lambda k: random.bits(k, (3,), np.uint8), "u1", [162, 217, 249]),
    (lambda k: random.uniform(k, (3,)), "f8", [0.4267275666499091, 0.015010069515314584, 0.5741444178995352]),
    (lambda k: random.uniform(k, (3,), np.float32), "f4", [0.488709569, 0.679797173, 0.616271496]),
    (lambda k: random.uniform(k, (2,), minval=-2, maxval=5), "f8", [0.9870929665493635, -1.894929513392798]),
    (lambda k: random.normal(k, (3,)), "f8", [-0.18471174528191164, -2.1698245603977546, 0.18693555179382587]),
    (lambda k: random.normal(k, (3,), np.float32), "f4", [-0.028304616, 0.467131764, 0.295702934]),
    (random.normal, "f8", -0.18471174528191164),
    (lambda k: random.bernoulli(k, 0.4, (12,)), "?", [0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1]),
    (lambda k: random.bernoulli(k, np.float32(0.4), (12,)), "?", [0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0]),
]
# fmt: on


@both_ways
def test_draws_are_jaxs(run):
    draws = run(lambda k: [row[0](k) for row in FROM_JAX])(KEY)
    for found, (_, dtype, values) in zip(draws, FROM_JAX, strict=True):
        expected = np.array(values, dtype)
        if expected.dtype.kind == "f":
            assert_allclose(found, expected, rtol=16 * np.finfo(dtype).eps, strict=True)
        else:
            assert_array_equal(found, expected, strict=True)


@both_ways
def test_keys_are_jaxs(run):
    found = run(lambda *seeds: [*map(random.key, seeds)])(42, -1, 2**40 + 7, np.int32(-5))
    assert_array_equal(found, np.array([[0, 42], [2**32 - 1] * 2, [256, 7], [0, 2**32 - 5]], np.uint32), strict=True)


@both_ways
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_inverse_error_function_is_accurate_to_its_ends(run, dtype):
    x = np.r_[np.linspace(-0.99, 0.99, 200), 1 - np.geomspace(np.finfo(dtype).epsneg, 0.01, 200), 1e-30].astype(dtype)
    found = run(lambda x: half_width(x))(x)
    assert_allclose(found, np.sqrt(2) * special.erfinv(x.astype(float)), rtol=20 * np.finfo(dtype).eps)


def column(*values):
    return np.array(values, float)[:, None]


SHAPES = column(0.02, 0.5, 1, 2.5, 40, 1e8)
LOWER, UPPER = column(-1, -np.inf, 0.5, 50, -np.inf, -7), column(2, np.inf, 0.501, np.inf, -9, 1)
CONTINUOUS = {
    "uniform": (lambda k, s, a: random.uniform(k, s, None, -1, a), lambda a: stats.uniform(-1, a + 1), [SHAPES]),
    "normal": (random.normal, stats.norm, []),
    "exponential": (random.exponential, stats.expon, []),
    "truncated": (lambda k, s, a, b: random.truncated_normal(k, a, b, s), stats.truncnorm, [LOWER, UPPER]),
    "gamma": (lambda k, s, a: random.gamma(k, a, s), stats.gamma, [SHAPES]),
    "beta": (lambda k, s, a, b: random.beta(k, a, b, s), stats.beta, [SHAPES, column(3, 0.5, 1, 100, 2, 1e8)]),
    "t": (lambda k, s, df: random.t(k, df, s), stats.t, [column(0.3, 1, 2.5, 30, 1e9, np.inf)]),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions_are_scipys_with_and_without_jit(name):
    draw, distribution, parameters = CONTINUOUS[name]
    x = draw(KEY, (6, N), *parameters)
    assert stats.kstest(distribution(*parameters).cdf(x), "uniform", axis=1).pvalue.min() > 1e-3
    assert_allclose(fg.jit(lambda k, *ps: draw(k, (6, N), *ps))(KEY, *parameters), x, rtol=1e-9, atol=1e-13)
    assert_allclose(draw(KEY, (), *(p[0, 0] for p in parameters)), x[0, 0], rtol=1e-12, strict=True)


def assert_frequencies(x, probabilities):
    counts, possible = np.bincount(np.ravel(x), minlength=len(probabilities)), np.asarray(probabilities) > 0
    assert not counts[~possible].any()
    assert stats.chisquare(counts[possible], np.size(x) * np.asarray(probabilities)[possible]).pvalue > 1e-3


def test_poisson_counts_are_scipys():
    rates = column(0.3, 4, 9.99, 10, 57.3, 1e4, 1e15, 0)
    x = random.poisson(KEY, rates, (8, N))
    assert x.dtype == np.int64 and not x[-1].any()
    assert_array_equal(fg.jit(lambda k, lam: random.poisson(k, lam, (8, N)))(KEY, rates), x)
    for counts, rate in zip(x[:6], rates.flat, strict=False):
        edges = np.unique(stats.poisson.ppf(np.linspace(0.002, 0.998, 30), rate))
        assert_frequencies(np.searchsorted(edges, counts), np.diff(np.r_[0, stats.poisson.cdf(edges, rate), 1]))
    assert stats.kstest((x[6] - 1e15) / 1e15**0.5, "norm").pvalue > 1e-3


@both_ways
def test_integers_are_uniform_over_any_range(run):
    def draw(k, low):
        wide, whole = random.randint(k, (N,), -(2**63), 2**62), random.randint(k, (N,), 0, 256, np.uint8)
        return random.randint(k, (N,), low, 4), wide, whole

    small, wide, whole = run(draw)(KEY, -3)
    assert_frequencies(small + 3, np.full(7, 1 / 7))
    assert_frequencies((wide >> 62) + 2, np.full(3, 1 / 3))  # a plain remainder would double the first third
    assert_frequencies(whole, np.full(256, 1 / 256))
    assert (small.dtype, whole.dtype) == (np.int64, np.uint8)


@both_ways
def test_weighted_choices_have_their_probabilities(run):
    p, logits = np.array([0, 0.2, 0.5, 0, 0.3]), np.array([-np.inf, *np.log([2, 5]), -np.inf, np.log(3)]) + 800

    def draw(k, p, logits):
        pairs = fg.vmap(lambda k: random.choice(k, 5, (2,), replace=False, p=p))(random.split(k, 4000))
        columns = np.tile(logits[:, None], 4000)
        singles = random.choice(k, 5, (N,), p=3 * p), random.categorical(k, logits, shape=(N,))
        return (*singles, random.categorical(k, columns, 0)), (
            pairs.T,
            random.categorical(k, columns, 0, (2, 4000), False),
        )

    singles, pairs = run(draw)(KEY, p, logits)
    for x in singles:
        assert_frequencies(x, p)
    for first, second in pairs:
        assert_frequencies(5 * first + second, (np.outer(p / (1 - p), p) * (1 - np.eye(5))).ravel())


def test_every_permutation_is_as_likely():
    orders = fg.vmap(lambda k: random.permutation(k, 4))(random.split(KEY, 5000))
    assert_array_equal(np.sort(orders), np.tile(np.arange(4), (5000, 1)))
    assert_frequencies(np.unique(orders, axis=0, return_inverse=True)[1], np.full(24, 1 / 24))


@both_ways
def test_arrays_are_shuffled_and_chosen_from_along_an_axis(run):
    x = np.arange(24.0).reshape(3, 8)

    def draw(k):
        shuffled = random.permutation(k, x, 1), random.permutation(k, x, 1, independent=True)
        return *shuffled, random.choice(k, x, (2, 4), replace=False, axis=1), random.choice(k, x)

    together, apart, chosen, row = run(draw)(KEY)
    for shuffled in together, apart, chosen.reshape(3, 8):
        assert_array_equal(np.sort(shuffled), x)
    assert np.all(np.diff(together, axis=0) == 8) and np.any(np.diff(apart, axis=0) != 8)
    assert chosen.shape == (3, 2, 4) and row.tolist() in x.tolist()


@pytest.mark.parametrize("method", ["cholesky", "eigh", "svd"])
def test_multivariate_normals_have_their_covariance(method):
    mean, cov = np.array([1.0, -2.0]), np.array([[2.0, -1.2], [-1.2, 1.0]])
    x = random.multivariate_normal(KEY, mean, np.stack([cov, 9 * cov]), (N, 2), method=method) - mean
    distances = np.sum(x @ np.linalg.inv(cov) * x, -1) / [1, 9]
    assert stats.kstest(distances, stats.chi2(2).cdf).pvalue.min() > 1e-3
    fg.testing.check_grads(
        lambda m, c: random.multivariate_normal(KEY, m, c, (2,), method=method), (mean, cov), order=2
    )


def test_dirichlet_marginals_are_betas_and_tiny_shapes_do_not_underflow():
    alpha = np.array([0.3, 1.0, 6.0])
    assert (
        stats.kstest(stats.beta.cdf(random.dirichlet(KEY, alpha, (N,)), alpha, 7.3 - alpha), "uniform").pvalue.min()
        > 1e-3
    )
    assert_allclose(random.dirichlet(KEY, np.full(3, 1e-5), (100,)).sum(-1), 1)
    assert abs(random.beta(KEY, 1e-5, 3e-5, (N,)).mean() - 0.25) < 0.01


def slope_and_curvature(f, x, step):
    low, lower, middle, higher, high = (f(x + i * step) for i in (-2, -1, 0, 1, 2))
    slope = (8 * (higher - lower) - (high - low)) / (12 * step)
    return slope, (16 * (higher + lower) - (high + low) - 30 * middle) / (12 * step**2)


@both_ways
@pytest.mark.parametrize(
    ("draw", "distribution", "values"),
    [
        (lambda a: random.gamma(KEY, a), stats.gamma, [0.05, 0.4, 1, 2.5, 30, 2000]),
        (lambda a: random.truncated_normal(KEY, a, np.inf), lambda a: stats.truncnorm(a, np.inf), [-2, 0.5, 20]),
        (lambda b: random.truncated_normal(KEY, -1, b), lambda b: stats.truncnorm(-1, b), [-0.5, 1, 3]),
    ],
    ids=["gamma", "lower", "upper"],
)
def test_a_draw_moves_as_its_quantile_does(run, draw, distribution, values):
    a = np.repeat(np.array(values, float), 20)
    slope = fg.grad(lambda a: draw(a).sum())
    first, second = run(lambda a: fg.jvp(slope, (a,), (np.ones_like(a),)))(a)
    mass = distribution(a).cdf(draw(a))
    expected = slope_and_curvature(lambda a: distribution(a).ppf(mass), a, 2e-4 * abs(a))
    assert_allclose(first, expected[0], rtol=1e-6)
    assert_allclose(second, expected[1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("a", [1e-4, 0.3, 1.0, 7.0, 300.0])
def test_the_gamma_slope_is_accurate_in_both_tails(a):
    logs = np.log(np.r_[stats.gamma.isf([1e-10, 1e-5], a), stats.gamma.ppf([1e-12, 0.1, 0.5, 0.9], max(a, 0.1)), a + 3])

    def exact(y):
        x = mpmath.exp(y)
        return float(
            -mpmath.diff(lambda a: mpmath.gammainc(a, 0, x, regularized=True), a)
            * mpmath.gamma(a)
            / x**a
            * mpmath.exp(x)
        )

    with mpmath.workdps(40):
        assert_allclose(log_gamma_slope(a, logs), [*map(exact, logs)], rtol=1e-9)


def test_a_gamma_draw_of_a_huge_shape_moves_as_a_normal_one():
    a = np.geomspace(1e8, 1e40, 9)
    assert_allclose(fg.grad(lambda a: random.gamma(KEY, a).sum())(a), 0.5 + random.gamma(KEY, a) / a / 2, rtol=1e-7)


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda a: random.beta(KEY, a, 2.0), lambda a: stats.beta(a, 2)),
        (lambda a: random.beta(KEY, 0.7, a), lambda a: stats.beta(0.7, a)),
        (
            lambda a: random.dirichlet(KEY, np.stack([a, 2 * a, a * 0 + 1], -1))[:, 0],
            lambda a: stats.beta(a, 2 * a + 1),
        ),
        (lambda a: random.t(KEY, a), stats.t),
    ],
    ids=["beta's a", "beta's b", "dirichlet", "t"],
)
def test_slopes_in_a_shape_are_unbiased_to_second_order(draw, distribution):
    slope = fg.grad(lambda a: np.sum(1 / (1 + draw(a) ** 2)))
    found = np.array(fg.jvp(slope, (np.full(N, 1.5),), (np.ones(N),)))
    expected = slope_and_curvature(lambda a: distribution(a).expect(lambda x: 1 / (1 + x * x)), 1.5, 0.02)
    assert np.all(abs(found.mean(1) - expected) < 4 * stats.sem(found, 1))
    assert np.all(stats.sem(found, 1) < 0.05 * np.abs(expected))


def test_single_precision_stays_single():
    def total(a):
        options = {"shape": (3,), "dtype": np.float32}
        draws = [f(KEY, a, **options) for f in (random.gamma, random.t)]
        draws += [f(KEY, a, 2 * a, **options) for f in (random.beta, random.truncated_normal)]
        draws += [random.uniform(KEY, maxval=a, **options), random.exponential(KEY, **options)]
        draws += [random.dirichlet(KEY, a * np.ones(2), **options), fg.nn.dropout(KEY, np.float32(2), a / 4)]
        assert {x.dtype for x in draws} == {np.dtype(np.float32)}
        return sum(np.sum(x * x) for x in draws)

    found = fg.grad(total)(np.float32(1.5))
    assert found.dtype == np.float32
    assert_allclose(found, fg.grad(total)(1.5), rtol=1e-5)


def mixture(key, a):
    k = random.split(key, 6)
    counts = random.poisson(k[0], 8 * a) + random.randint(k[1], (), 0, 9) + random.categorical(k[2], a * np.arange(3))
    return counts + random.bernoulli(k[3]) * random.gamma(k[4], a) + random.truncated_normal(k[5], a, 9)


def test_loops_and_batches_give_the_draws_of_plain_calls_in_native_code():
    keys, shapes = random.split(KEY, 11), np.linspace(0.2, 3, 11)
    expected = [*map(mixture, keys, shapes)]

    @fg.adapt
    def loop(keys, shapes):
        out = np.zeros(len(shapes))
        for i in range(len(shapes)):
            out[i] = mixture(keys[i], shapes[i])
        return out

    def scanned(*xs):
        return fg.scan(lambda _, x: (None, mixture(*x)), None, xs)[1]

    assert_allclose(fg.vmap(mixture)(keys, shapes), expected, rtol=1e-12)
    assert_allclose(fg.vmap(mixture, (None, 0))(KEY, shapes), [mixture(KEY, a) for a in shapes], rtol=1e-12)
    for f in fg.vmap(mixture), scanned, loop:
        assert_allclose(fg.jit(f)(keys, shapes), expected, rtol=1e-12)
        assert fg.explain(f)(keys, shapes).callbacks == []
    slopes = fg.jit(fg.grad(lambda a: loop(keys, a).sum()))(shapes)
    assert_allclose(slopes, [*map(fg.grad(mixture, 1), keys, shapes)], rtol=1e-9)


@both_ways
def test_invalid_parameters_of_continuous_draws_give_nan(run):
    def draw(k, a):
        shapes = random.gamma(k, a), random.t(k, a), random.beta(k, 1, a), random.dirichlet(k, a[:, None])[:, 0]
        return np.stack([*shapes, random.truncated_normal(k, 0, a), random.uniform(k, a.shape, maxval=a - 0.5)])

    x = run(draw)(KEY, np.array([0, -1, -np.inf, np.nan, 1, 1e300]))
    assert np.isnan(x[:, :4]).all() and np.isfinite(x[:, 4:]).all()
    assert np.isnan(random.multivariate_normal(KEY, np.zeros(2), np.diag([1, -1]), method="svd")).all()


@both_ways
@pytest.mark.parametrize(
    ("draw", "values", "message"),
    [
        (random.bernoulli, [-0.1, 1.1, np.nan], "p must lie"),
        (random.poisson, [-1.0, np.nan, np.inf], "lam must lie"),
        (lambda k, x: random.poisson(k, x, dtype=np.int8), [1e3], "does not fit int8"),
        (lambda k, n: random.randint(k, (), 3, n, np.int8), [3, -5, 129], "minval < maxval"),
        (lambda k, x: random.categorical(k, x * np.ones(3)), [np.nan, np.inf, -np.inf], "logits must"),
        (lambda k, x: random.choice(k, 2, p=x * np.ones(2)), [0.0, -1.0, np.nan, np.inf], "p must be"),
        (lambda k, x: random.choice(k, 2, (2,), False, x * np.arange(2)), [1.0], "2 different items"),
        (lambda k, rate: fg.nn.dropout(k, np.ones(2), rate), [-0.1, 1.5, np.nan], "rate must lie"),
    ],
)
def test_invalid_parameters_of_discrete_draws_raise(run, draw, values, message):
    draw = run(draw)
    for value in values:
        with pytest.raises(ValueError, match=message):
            draw(KEY, value)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.normal(0), ArgumentError, r"dtype int64 and shape \(\). Make one with fg.random.key"),
        (lambda: fg.jit(random.normal)(KEY * 1.0), ArgumentError, "dtype float64"),
        (lambda: random.normal(np.random.default_rng(0)), ArgumentError, "needs a key, but got Generator"),
        (lambda: random.normal(random.split(KEY)), ShapeError, "fg.vmap"),
        (lambda: random.key(1.5), ArgumentError, "seed must be an integer"),
        (lambda: random.key(2**64), ValueError, "64 bits"),
        (lambda: random.fold_in(KEY, [1, 2]), ShapeError, "one integer"),
        (lambda: random.normal(KEY, 0.5), ArgumentError, "tuple of integers"),
        (lambda: fg.vmap(lambda n: random.normal(KEY, (n,)))(np.arange(2)), TracingError, "abstract"),
        (lambda: random.normal(KEY, (-1,)), ShapeError, "negative"),
        (lambda: random.normal(KEY, (), int), ArgumentError, "must be a float"),
        (lambda: random.gamma(KEY, np.ones(3), (1,)), ShapeError, "do not broadcast"),
        (lambda: random.choice(KEY, 3, (4,), replace=False), ValueError, "4 different items from 3"),
        (lambda: random.choice(KEY, 0), ValueError, "items from 0"),
        (lambda: random.multivariate_normal(KEY, np.ones(2), np.eye(3)), ShapeError, "mean and cov"),
        (lambda: random.multivariate_normal(KEY, np.ones(2), -np.eye(2)), np.linalg.LinAlgError, "positive definite"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@both_ways
def test_empty_draws(run):
    def draw(k):
        return random.normal(k, (0, 2)), random.gamma(k, 1, (0,)), random.split(k, 0), random.choice(k, 0, (0,))

    assert [x.shape for x in run(draw)(KEY)] == [(0, 2), (0,), (0, 2), (0,)]


@both_ways
def test_dropout(run):
    x, dropout = np.linspace(1, 2, 1000, dtype=np.float32), run(fg.nn.dropout)
    scale = random.bernoulli(KEY, 0.75, x.shape) / np.float32(0.75)
    assert_allclose(dropout(KEY, x, 0.25), x * scale, rtol=1e-6, strict=True)
    assert_allclose(fg.grad(lambda x: dropout(KEY, x, 0.25).sum())(x), scale, rtol=1e-6, strict=True)
    assert_array_equal(dropout(KEY, x, 0.0), x)
    assert not dropout(KEY, x * np.inf, 1.0).any()


def test_the_refusal_of_numpys_draws_names_the_repair():
    rng = np.random.default_rng(0)
    with pytest.raises(TracingError, match=r"fg\.random"):
        fg.vmap(lambda x: x + rng.normal())(np.ones(2))
    with pytest.raises(TracingError, match=r"fg\.random"):
        fg.scan(lambda x, _: (x + rng.normal(), None), 0.0, length=2)


def test_draws_and_their_second_derivatives_need_no_scipy():
    code = """
import sys
sys.modules["scipy"] = None
import funcgrad as fg
key = fg.random.key(0)
print(fg.hessian(lambda a: fg.random.t(key, a) + fg.random.truncated_normal(key, a, 9))(2.0))
"""
    assert np.isfinite(float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout))

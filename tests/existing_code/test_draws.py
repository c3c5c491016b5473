"""Draws from NumPy's generators in adapted code. Plain Python, with an equal seed, is the reference."""

import contextlib
import copy
import dataclasses
import statistics
import threading

import numpy as np
import pytest
import scipy.stats

import funcgrad as fg
from funcgrad.compiler.runtime import pcg64
from funcgrad.control import backend
from funcgrad.errors import CompileWarning, TracingError

WEIGHTS = np.array([0.2, 0.0, 0.5, 0.3])
THETA = np.array([0.7, 0.4])


def pair(seed=0, kind=np.random.PCG64):
    return np.random.Generator(kind(seed)), np.random.Generator(kind(seed))


def assert_same_state(a, b):
    np.testing.assert_equal(a.bit_generator.state, b.bit_generator.state)


def assert_follows(f, *args, transform=fg.jit, kind=np.random.PCG64, calls=3, rtol=0):
    """`f(*args, rng)` gives Python's results and final states, call after call."""
    (ours, theirs), compiled = pair(kind=kind), transform(fg.adapt(f))
    for _ in range(calls):
        found, expected = fg.tree.leaves(compiled(*args, ours)), fg.tree.leaves(f(*args, theirs))
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=rtol, strict=True)
        assert_same_state(ours, theirs)


def slopes(f, x, state, step=1e-6):
    """Central differences of `f(x, rng)`, with the same draws on both sides."""
    shifted = ([f(x + sign * step * e, copy.deepcopy(state)) for sign in (1, -1)] for e in np.eye(len(x)))
    return np.array([(a - b) / (2 * step) for a, b in shifted])


def filled(r, x, order):
    out = np.empty((2, 3), order=order)
    r.standard_normal(out=out)
    return out


def shuffled(r, x):
    rows = np.arange(12.0).reshape(4, 3) * x
    r.shuffle(rows)
    r.shuffle(rows, axis=1)
    return rows


# `x` is 0.7, traced.
NATIVE = [
    lambda r, x: (r.random(), r.random(3), r.random((2, 2), np.float32), r.random(dtype="float32"), r.random(())),
    lambda r, x: (r.standard_normal(), r.standard_normal(300), r.standard_normal(3, dtype=np.float32)),
    lambda r, x: (r.standard_exponential(), r.standard_exponential(2, np.float32), r.standard_cauchy(2)),
    lambda r, x: (r.normal(), r.normal(x, 2), r.normal([1, 2], x), r.normal(np.float32(0.1), x * WEIGHTS, (2, 4))),
    lambda r, x: (r.uniform(), r.uniform(-x, 3), r.uniform(high=x + WEIGHTS), r.exponential(x), r.exponential(size=2)),
    lambda r, x: (r.laplace(x, 3, 9), r.logistic(1, x, 9), r.gumbel(x, x, 9), r.rayleigh(x, 9), r.lognormal(x, x, 9)),
    lambda r, x: (r.gamma(x), r.gamma(3, x, 5), r.gamma(x + WEIGHTS, 2), r.standard_gamma(x), r.gamma(x * WEIGHTS)),
    lambda r, x: (r.beta(x, 2), r.chisquare(x), r.f(3, x), r.standard_t(x, 2), r.pareto(x), r.power(a=x), r.weibull(x)),
    lambda r, x: (r.wald(x, 2), r.vonmises(x, 3, size=4), r.noncentral_chisquare(x, 2), r.lognormal(x, 0 * x)),
    lambda r, x: (r.poisson(), r.poisson(x), r.poisson(100 * x * WEIGHTS), r.geometric(x), r.zipf(1 + x, 3)),
    lambda r, x: (r.binomial(10, x), r.binomial([5, 500, 0], x), r.logseries(x), r.negative_binomial(3, x)),
    lambda r, x: (r.integers(7), r.integers(-3, int(9 * x), 5), r.integers(2**40), r.integers(3, 3, endpoint=True)),
    lambda r, x: (r.integers([1, 5], [[9], [2**33]]), r.integers(5, dtype=int), r.integers(2**32), r.integers(1)),
    lambda r, x: (r.choice(5), r.choice(int(9 * x), 3), r.choice(WEIGHTS * x), r.choice([-1, 1], (2, 2))),
    lambda r, x: (r.choice(4, p=WEIGHTS), r.choice(2, 50, p=[x, 1 - x]), r.choice(np.eye(4)[:3], 2, p=WEIGHTS, axis=1)),
    lambda r, x: (r.permutation(6), r.permutation(x * WEIGHTS), r.permutation(np.eye(3), axis=1), shuffled(r, x)),
    lambda r, x: (filled(r, x, "C"), filled(r, x, "F")),
    lambda r, x: (r.normal() * np.ones(2, np.float32), r.poisson(x) * np.ones(2, np.int8)),
]
CALLING_BACK = [
    lambda r, x: (r.triangular(0, x, 1), r.hypergeometric(5, 6, 3), r.noncentral_f(2, 3, x), r.normal(size=0)),
    lambda r, x: (r.dirichlet([x, 2]), r.multinomial(9, WEIGHTS, 2), r.multivariate_normal([x, 1], x * np.eye(2), 3)),
    lambda r, x: (r.choice(9, 3, replace=False), r.choice(WEIGHTS, 2, False, WEIGHTS), r.integers(2**63)),
    lambda r, x: (
        r.integers(9, size=5, dtype=np.uint8),
        r.integers(2, dtype=np.bool),
        r.standard_exponential(method="inv"),
    ),
]


def line(f):
    return f"line{f.__code__.co_firstlineno}"


@pytest.mark.parametrize("draws", NATIVE + CALLING_BACK, ids=line)
def test_each_method_gives_numpys_bits(draws):
    def f(x, rng):
        for _ in range(20):
            last = draws(rng, x)
        return last, draws(rng, x)

    assert_follows(f, 0.7)
    report = fg.explain(fg.adapt(f))(0.7, pair()[0])
    assert any(remark.text.startswith("compiled") for remark in report.loops)
    assert draws not in NATIVE or all("unusual" in remark.text for remark in report.callbacks)
    with backend.interpreting():
        assert_follows(f, 0.7, calls=1)


def euler_maruyama(theta, rng):
    x = 1.0
    for _ in range(40):
        x += -theta[0] * x * 0.05 + theta[1] * np.sqrt(0.05) * rng.normal()
    return x * x


def rejection(theta, rng):
    total = 0.0
    for _ in range(10):
        while True:
            x = rng.normal(theta[0], theta[1])
            if x > 0.5 and rng.random() < 0.8:
                break
        total += x**3
    return total


def gillespie(theta, rng):
    n, t, area = 20, 0.0, 0.0
    while t < 2 and n > 0:
        rates = np.array([theta[0] * n, theta[1] * n])
        wait = rng.exponential(1 / rates.sum())
        t += wait
        area += n * wait
        n += 1 if rng.choice(2, p=rates / rates.sum()) else -1
    return area


def metropolis(theta, rng):
    x, total = np.zeros(3), 0.0
    for _ in range(30):
        y = x + theta[1] * rng.standard_normal(3)
        y[rng.integers(3)] += rng.uniform(-theta[0], theta[0])
        if np.log(rng.random()) < (x @ x - y @ y) / 2:
            x = y
        total += x @ x
    return total


def jumps(theta, rng):
    x = rng.lognormal(theta[0], theta[1])
    for _ in range(rng.poisson(10 * theta[0])):
        x += rng.gamma(2.0, theta[1]) * rng.choice(theta) if rng.random() < 0.5 else rng.laplace(theta[0], theta[1])
    return x * rng.multivariate_normal(theta, np.eye(2))[0]


MODELS = [euler_maruyama, rejection, gillespie, metropolis, jumps]


@pytest.mark.parametrize("f", MODELS)
def test_simulations_are_compiled_and_follow_python(f):
    assert_follows(f, THETA, rtol=1e-12, calls=5)
    report = fg.explain(fg.adapt(f))(THETA, pair()[0])
    assert any(remark.text.startswith("compiled") for remark in report.loops)
    assert len(report.plan.splitlines()) < 300  # so nothing is unrolled
    assert all("unusual" in remark.text for remark in report.callbacks) or f is jumps
    assert not any("another path" in remark.text for remark in report.guards)


def forward_mode(f):
    return lambda x, rng: fg.jvp(lambda x: f(x, rng), (x,), (np.array([1.0, 0.0]),))[1]


GRADIENTS = {
    "grad": fg.grad,
    "jit-grad": lambda f: fg.jit(fg.grad(f)),
    "grad-jit": lambda f: fg.grad(fg.jit(f)),
    "jit-grad-jit": lambda f: fg.jit(fg.grad(fg.jit(f))),
    "grad-checkpoint": lambda f: fg.grad(fg.checkpoint(f)),
    "jit-grad-checkpoint": lambda f: fg.jit(fg.grad(fg.checkpoint(f))),
    "jit-jvp": lambda f: fg.jit(forward_mode(f)),
}


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("f", MODELS)
def test_derivatives_are_pathwise(f, name):
    (ours, theirs), gradient = pair(3), GRADIENTS[name](fg.adapt(f))
    for _ in range(2):
        expected = slopes(f, THETA, theirs)
        np.testing.assert_allclose(gradient(THETA, ours), expected[0] if "jvp" in name else expected, rtol=1e-5)
        f(THETA, theirs)
        assert_same_state(ours, theirs)


HESSIANS = {
    "hessian": fg.hessian,
    "jit-hessian": lambda f: fg.jit(fg.hessian(f)),
    "hessian-jit": lambda f: fg.hessian(fg.jit(f)),
    "jit-reverse-twice": lambda f: fg.jit(fg.jacrev(fg.grad(f))),
}


@pytest.mark.parametrize("name", HESSIANS)
@pytest.mark.parametrize("f", [euler_maruyama, rejection, jumps])
def test_second_derivatives_see_the_same_draws(f, name):
    ours, theirs = pair(4)
    expected = slopes(lambda x, rng: slopes(f, x, rng, 1e-4), THETA, theirs, 1e-4)
    np.testing.assert_allclose(HESSIANS[name](fg.adapt(f))(THETA, ours), expected, rtol=1e-4, atol=1e-5)
    f(THETA, theirs)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("outer", [lambda f: fg.jit(fg.grad(f)), fg.grad, fg.jacfwd])
@pytest.mark.parametrize("inner", [fg.checkpoint, fg.jit])
def test_a_staged_call_in_a_loop_draws_in_turn(inner, outer):
    def model(theta, rng, wrap=lambda f: f):
        step, total = wrap(lambda theta: euler_maruyama(theta, rng)), 0.0
        for _ in range(6):
            total += step(theta)
        return total * rng.random()

    ours, theirs = pair()
    gradient = outer(fg.adapt(lambda theta: model(theta, ours, lambda f: inner(f))))
    for _ in range(2):
        np.testing.assert_allclose(gradient(THETA), slopes(model, THETA, theirs), rtol=1e-5)
        model(THETA, theirs)
        assert_same_state(ours, theirs)


@pytest.mark.parametrize("kind", ["PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_other_bit_generators(kind):
    assert_follows(metropolis, THETA, kind=getattr(np.random, kind), rtol=1e-12)


def test_without_numpys_symbols_draws_call_back(monkeypatch):
    monkeypatch.setattr(pcg64, "sampler", lambda name: None)

    def f(x, rng):
        return rng.normal(x, size=7), rng.integers(11), rng.binomial(4, x), rng.permutation(3)

    assert_follows(f, 0.7)
    assert fg.explain(fg.adapt(f))(0.7, pair()[0]).callbacks


class Particle:
    def __init__(self, rng):
        self.x, self.rng = 0.0, rng

    def step(self, scale):
        self.x += self.rng.normal(0, scale)


def objects_and_comprehensions(theta, rng):
    particle, total = Particle(rng), 0.0
    while rng.random() < 0.9:
        particle.step(theta[0])
        total += sum([rng.random() for _ in range(2)]) + sum(rng.random() * i for i in range(9))
    return particle.x, total


def epochs(theta, rng):
    order, path = np.arange(7), np.zeros(7)
    for _ in range(6):
        rng.shuffle(order)
        for i in order:
            path[i] = theta[0] * path[i - 1] + rng.standard_t(3)
    return path


def unrolled_and_caught(theta, rng):
    found = []
    for _ in range(6):
        try:
            found.append(rng.exponential(rng.normal(theta[0])))
        except ValueError:
            found.append(-1.0)
    return np.array(found)


def with_a_seeded_one(theta, rng):
    own, total = np.random.default_rng(1), 0.0
    for _ in range(20):
        total += own.normal() if rng.random() < theta[0] else own.poisson(theta[1])
    return total + own.random()


def never_drawn(theta, rng):
    for _ in range(int(theta[0])):
        theta = theta + rng.normal(0, -1)
    return rng.normal() if theta[0] > 1 else 0.0


@pytest.mark.parametrize("f", [objects_and_comprehensions, epochs, unrolled_and_caught, with_a_seeded_one, never_drawn])
def test_draws_keep_pythons_order(f):
    assert_follows(f, THETA, rtol=1e-12, calls=6)


def test_a_jacobian_by_forward_mode_draws_once():
    ours, theirs = pair()
    for jacobian in fg.jit(fg.jacfwd(fg.adapt(metropolis))), fg.jacfwd(fg.jit(fg.adapt(metropolis))):
        np.testing.assert_allclose(jacobian(THETA, ours), slopes(metropolis, THETA, theirs), rtol=1e-5)
        metropolis(THETA, theirs)
        assert_same_state(ours, theirs)


RNG = np.random.default_rng(0)


class Walker:
    def __init__(self, rng):
        self.rng = rng

    def walk(self, theta):
        return rejection(theta, self.rng)


@dataclasses.dataclass
class Model:
    theta: np.ndarray
    rng: np.random.Generator


def test_a_generator_may_be_reached_in_any_way(monkeypatch):
    ours, theirs = pair()
    monkeypatch.setitem(globals(), "RNG", ours)
    bits, model = ours.bit_generator, Model(THETA, ours)
    calls = [
        (lambda theta: rejection(theta, ours), THETA),
        (lambda theta: rejection(theta, RNG), THETA),
        (lambda theta: rejection(theta, np.random.Generator(bits)), THETA),
        (lambda theta: rejection(theta, np.random.default_rng(ours)), THETA),
        (Walker(ours).walk, THETA),
        (lambda model: rejection(model.theta, model.rng), model),
    ]
    for compiled, argument in [(fg.jit(fg.adapt(f)), argument) for f, argument in calls] * 2:
        assert compiled(argument) == pytest.approx(rejection(THETA, theirs), rel=1e-12)
        assert ours.random() == theirs.random()


def test_one_trace_serves_every_state_and_every_argument():
    traces = []

    def f(theta, rng):
        traces.append(None)
        return rejection(theta, rng)

    compiled = fg.jit(fg.adapt(f))
    compiled(THETA, pair()[0])
    count = len(traces)
    for seed in range(5):
        ours, theirs = pair(seed)
        for _ in range(2):
            assert compiled(THETA, ours) == pytest.approx(rejection(THETA, theirs))
    assert len(traces) == count


def test_a_replaced_generator_is_noticed():
    walker = Walker(None)
    compiled = fg.jit(fg.adapt(walker.walk))
    for seed in range(3):
        walker.rng, theirs = pair(seed)
        assert compiled(THETA) == pytest.approx(rejection(THETA, theirs))


def test_arguments_that_are_one_generator():
    def make(shared):
        return lambda a, b: (a.random(), shared.random(), b.random(), a.random())

    (a, x), (b, y), (c, z) = pair(1), pair(2), pair(3)
    compiled, f = fg.jit(fg.adapt(make(c))), make(z)
    for ours, theirs in [((c, a), (z, x)), ((a, b), (x, y)), ((a, a), (x, x)), ((b, c), (y, z)), ((b, a), (y, x))]:
        assert compiled(*ours) == f(*theirs)


def test_a_generator_that_is_seeded_inside():
    def f(theta, seed):
        rng = np.random.default_rng(seed)
        start = float(np.median(rng.normal(size=5)))
        return start + rejection(theta, rng) + rejection(theta, np.random.Generator(np.random.PCG64(seed)))

    compiled = fg.jit(fg.adapt(f))
    for seed in (1, 1, 2, 1, np.int64(7)):
        assert compiled(THETA, seed) == pytest.approx(f(THETA, seed), rel=1e-12)
    batch, seeded = np.stack([THETA, 2 * THETA]), fg.jit(fg.adapt(lambda theta: f(theta, 5)))
    np.testing.assert_allclose(fg.vmap(seeded)(batch), [f(theta, 5) for theta in batch], rtol=1e-12)


def test_a_seeded_generator_that_a_library_also_uses_is_unrolled():
    def f(theta):
        rng = np.random.default_rng(0)
        return euler_maruyama(theta, rng) + scipy.stats.norm.rvs(random_state=rng) + rng.normal()

    compiled = fg.jit(fg.adapt(f))
    assert compiled(THETA) == compiled(THETA) == pytest.approx(f(THETA), rel=1e-12)


def test_a_generator_that_is_made_on_first_use():
    class Lazy:
        rng = None

        def __call__(self, theta):
            if self.rng is None:
                self.rng = np.random.default_rng(0)
            return rejection(theta, self.rng)

    compiled, f = fg.jit(fg.adapt(Lazy())), Lazy()
    for _ in range(3):
        assert compiled(THETA) == pytest.approx(f(THETA), rel=1e-12)


def test_a_failed_guard_draws_nothing():
    def f(x, rng):
        return (np.sum(rng.normal(x, size=rng.integers(1, 4))), len(rng.choice(["a", "bb"])))

    assert_follows(f, 0.7, calls=20, rtol=1e-12)


def test_a_draw_that_becomes_a_python_number_is_never_frozen():
    def f(x, rng):
        return x * statistics.NormalDist().cdf(rng.normal())

    with pytest.warns(CompileWarning):
        assert_follows(f, 0.7, calls=80)


def raises_in_a_loop(x, rng):
    for _ in range(10):
        x += rng.normal()
        if x > 2:
            raise OverflowError("too far")
    return x


def raises_while_traced(x, rng):
    return x * float(2 ** (1000 + 20 * len(range(rng.integers(3)))))


@pytest.mark.parametrize("f", [raises_in_a_loop, raises_while_traced])
def test_draws_before_an_error_count(f):
    (ours, theirs), outcomes = pair(), []
    for g, rng in (fg.jit(fg.adapt(f)), ours), (f, theirs):
        outcomes.append(results := [])
        for _ in range(10):
            with contextlib.suppress(OverflowError):
                results.append(g(0.5, rng))
    assert outcomes[0] == outcomes[1]
    assert 0 < len(results) < 10
    assert_same_state(ours, theirs)


BAD = [
    lambda r, x: r.normal(0, x),
    lambda r, x: r.exponential(x * 0),
    lambda r, x: r.uniform(0, x),
    lambda r, x: r.uniform(0, x * np.inf),
    lambda r, x: r.poisson(x),
    lambda r, x: r.poisson(x * np.nan),
    lambda r, x: r.gamma(x),
    lambda r, x: r.binomial(3, x),
    lambda r, x: r.integers(int(x)),
    lambda r, x: r.choice(2, p=[x, 1 - x]),
    lambda r, x: r.choice(2, p=[-x, -x]),
    lambda r, x: r.normal(x * WEIGHTS, size=3),
]


@pytest.mark.parametrize("draws", BAD, ids=line)
def test_bad_parameters_raise_as_in_numpy(draws):
    with pytest.raises((ValueError, OverflowError)) as expected:
        draws(pair()[0], -1.0)
    with pytest.raises(expected.type):
        fg.jit(fg.adapt(draws))(pair()[0], -1.0)


def test_threads_that_share_a_generator_repeat_no_draw():
    rng, found = np.random.default_rng(0), []
    compiled = fg.jit(fg.adapt(lambda: rng.random(20_000)[0]))
    compiled()
    threads = [threading.Thread(target=lambda: found.extend(compiled() for _ in range(50))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(found)) == 150


@pytest.mark.parametrize("name", GRADIENTS)
def test_other_parameters_have_no_derivative(name):
    def f(theta, rng):
        total = 0.0
        for _ in range(10):
            total += rng.gamma(theta[0])
        return total

    with pytest.raises(TracingError, match="no derivative in `shape`"):
        GRADIENTS[name](fg.adapt(f))(THETA, pair()[0])


@contextlib.contextmanager
def rewound(rng):
    state = rng.bit_generator.state
    yield
    rng.bit_generator.state = state


def peeks(x, rng):
    with rewound(rng):
        x = x + rng.normal()
    return x + rng.normal()


class Resets:
    def __call__(self, x, rng):
        self.rng = np.random.default_rng(0)
        return x + self.rng.normal()


REFUSED = [
    lambda x, rng: fg.vmap(lambda y: y + rng.normal())(x),
    lambda x, rng: rng.normal() + fg.vmap(fg.jit(lambda y: y + rng.normal()))(x),
    lambda x, rng: fg.jacfwd(lambda y: y * rng.normal(), chunk_size=1)(x),
    lambda x, rng: fg.jacfwd(fg.checkpoint(lambda y: y * rng.normal()), chunk_size=1)(x),
    lambda x, rng: fg.scan(lambda c, y: (c + rng.normal(), y), 0.0, x),
    lambda x, rng: fg.cond(x[0] > 0, lambda: rng.normal(), lambda: 0.0),
    lambda x, rng: rng.normal() + scipy.stats.norm.rvs(random_state=rng),
    lambda x, rng: scipy.stats.norm.rvs(random_state=rng) + rng.normal(),
    lambda x, rng: rng.normal() + len(rng.bytes(3)),
    lambda x, rng: rng.spawn(1)[0].normal(),
    lambda x, rng: rng.normal() + copy.deepcopy(rng).normal(),
    lambda x, rng: rejection(x, np.random.default_rng()),
    lambda x, rng: x + np.random.normal(),
    peeks,
]


@pytest.mark.parametrize("f", REFUSED, ids=line)
@pytest.mark.parametrize("passed", [False, True])
def test_what_cannot_be_exact_is_refused(f, passed):
    rng = np.random.default_rng(0)
    with pytest.raises(TracingError, match="random"):
        fg.jit(fg.adapt(f))(THETA, rng) if passed else fg.jit(fg.adapt(lambda x: f(x, rng)))(THETA)


def test_a_generator_that_each_call_replaces_does_not_run_on():
    with contextlib.suppress(TracingError):
        assert_follows(Resets(), 0.7)


def test_vmap_of_a_compiled_function_that_draws_is_refused():
    rng = np.random.default_rng(0)
    compiled = fg.jit(fg.adapt(lambda x: x + rng.normal()))
    compiled(np.float64(1))
    with pytest.raises(TracingError, match="drew random numbers under vmap"):
        fg.vmap(compiled)(THETA)


def test_code_that_is_not_adapted_is_refused():
    with pytest.raises(TracingError, match="drew random numbers under jit"):
        fg.jit(euler_maruyama)(THETA, pair()[0])

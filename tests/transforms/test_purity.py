"""Transforms are pure: no shared memory, no stale arrays, no repeated draws, no escaped tracers."""

import itertools
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats

import funcgrad as fg
from funcgrad.errors import EscapedTracerError, OverwriteError, TracingError
from tests.transforms.checks import POINT, close, raises_here

# Each calls `f` on `x`, and returns a tree of whatever comes of that.
CALLS = {
    "grad": lambda f, x: fg.value_and_grad(lambda x: (x.sum(), f(x)), has_aux=True)(x),
    "grad in another argument": lambda f, x: fg.grad(lambda s, x: (s, f(x)), has_aux=True)(1.0, x=x),
    "vjp": lambda f, x: (pair := fg.vjp(f, x))[:1] + pair[1](fg.tree.map(lambda _: x, pair[0])),
    "jvp": lambda f, x: fg.jvp(f, (x,), (x,)),
    "jacfwd": lambda f, x: fg.jacfwd(f)(x),
    "jacrev": lambda f, x: fg.jacrev(f)(x),
    "vmap": lambda f, x: fg.vmap(f)(x[None]),
    "vmap, unmapped": lambda f, x: fg.vmap(lambda _, x: f(x), (0, None), None)(np.ones(2), x),
    "scan": lambda f, x: fg.scan(lambda c, row: (c, (f(c), f(row))), x, x[None]),
    "empty scan": lambda f, x: fg.scan(lambda c, _: (c, f(c)), x, length=0),
    "cond": lambda f, x: fg.cond(True, f, f, x),
    "while_loop": lambda f, x: fg.while_loop(lambda c: False, lambda c: (f(c[0])[0], c[1]), (x, x)),
    "fori_loop": lambda f, x: fg.fori_loop(0, 1, lambda i, c: (f(c[0])[0], c[1]), (x, x)),
    "fixed_point": lambda f, x: fg.fixed_point(lambda c: (0 * f(c[0])[0], c[1]), (x, x)),
    "checkpoint": lambda f, x: fg.checkpoint(f)(x),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
def test_results_are_writable_and_share_no_memory(call):
    x, constant = POINT.copy(), np.ones(3)

    def f(x):
        return x, x, x[::-1], constant, np.broadcast_to(x[0], 3)

    arrays = [a for a in fg.tree.leaves([call(f, x), call(f, x)]) if isinstance(a, np.ndarray)]
    assert arrays
    assert all(a.flags.writeable for a in arrays)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, constant, *arrays], 2))


@each_call
def test_a_function_may_write_into_its_argument(call):
    def f(x):
        x[0] = 7.0
        x *= 2
        return (x,)

    x = POINT.copy()
    call(f, x)
    close(x, POINT)
    assert x.flags.writeable


@each_call
def test_a_traced_caller_is_not_written_into_either(call):
    def f(x):
        x *= 2
        return (x,)

    def outer(x):
        call(f, x)
        return np.sum(x * x)

    close(fg.grad(outer)(POINT), 2 * POINT)


@fg.primitive
def opaque_multiply(x, w):
    return x * w


opaque_multiply.defvjp(lambda g, out, x, w: g @ w, None)

USES = {
    "multiply": lambda x, w: np.sum(x * w),
    "view": lambda x, w: np.sum(w[::-1] * x),
    "primitive": lambda x, w: np.sum(opaque_multiply(x, w)),
    "scan over it": lambda x, w: fg.scan(lambda c, row: (c + x * row, None), 0.0, w)[0],
    "scan closing over it": lambda x, w: fg.scan(lambda c, _: (np.sum(c * w), None), x, length=1)[0],
    "while_loop": lambda x, w: fg.while_loop(lambda c: c < 1.5, lambda c: np.sum(c * w), x),
    "checkpoint": lambda x, w: fg.checkpoint(lambda x: np.sum(x * w))(x),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("size", [3, 20_000])
def test_an_array_that_is_overwritten_after_its_use_gives_the_right_gradient_or_raises(use, size):
    def f(x):
        w = np.full(size, 2.0)
        earlier_view = w[:]
        out = use(x, w)
        earlier_view[-1] = 5.0
        return out

    close(fg.vjp(f, 1.0)[1](1.0), (2.0 * size,))
    if size == 3:
        close(fg.grad(f)(1.0), 2.0 * size)
    else:
        with raises_here(OverwriteError, r"\.copy\(\)", "lambda x, w"):
            fg.grad(f)(1.0)


def test_a_buffer_that_is_reused_within_a_body_keeps_each_content():
    buffer = np.zeros(2)

    def step(c, _):
        for value in (2.0, 3.0):
            buffer[:] = value
            c = c * buffer
        return c, None

    close(fg.scan(step, np.ones(2), length=2)[0], np.full(2, 36.0))


def test_a_pullback_outlives_every_overwrite():
    x, w, index = POINT.copy(), POINT.copy(), np.array([0, 2])
    out, pullback = fg.vjp(lambda x: np.exp(x * w)[index], x)
    expected = np.exp(POINT**2) * POINT * [1, 0, 1]
    for array in (x, w, index, out, pullback(np.ones(2))[0]):
        array[:] = 1
    close(pullback(np.ones(2)), (expected,))


TRACED_ONCE = {
    "vmap": lambda f: fg.vmap(f)(POINT),
    "checkpoint": lambda f: fg.checkpoint(f)(1.0),
    "scan": lambda f: fg.scan(lambda c, x: (f(c), None), 0.0, POINT),
    "fori_loop": lambda f: fg.fori_loop(0, 2, lambda i, c: f(c), 0.0),
    "while_loop": lambda f: fg.while_loop(lambda c: False, f, 0.0),
    "jacfwd with chunk_size": lambda f: fg.jacfwd(f, chunk_size=1)(POINT),
}
GENERATOR = np.random.default_rng(0)


class Noisy:
    def __init__(self):
        self.sources = {"main": [random.Random(0)]}

    def __call__(self, x):
        return x + self.sources["main"][0].random()


def noise(rng):
    while True:
        yield rng.normal()


def draws():
    normal, bits, legacy = np.random.default_rng(0).normal, np.random.PCG64(0), np.random.RandomState(0)
    stream = noise(np.random.default_rng(0))
    frozen = scipy.stats.norm()
    frozen.random_state = np.random.default_rng(0)
    return [
        lambda x: x + frozen.rvs(),
        lambda x: x + GENERATOR.normal(),
        lambda x: x + normal(),
        lambda x: x + legacy.rand(),
        lambda x: x + np.random.Generator(bits).normal(),
        lambda x: x + np.random.rand(),
        lambda x: x + random.random(),
        lambda x: x + next(stream),
        Noisy(),
        Noisy().__call__,
    ]


@pytest.mark.parametrize("name", TRACED_ONCE)
def test_random_draws_are_refused_where_they_would_repeat(name):
    for f in draws():
        with raises_here(TracingError, f"drew random numbers under {name}.*pass it in"):
            TRACED_ONCE[name](f)


def test_a_generator_that_is_an_argument_is_watched():
    rng = np.random.default_rng(0)
    for call in (
        lambda: fg.vmap(lambda x, rng: x + rng.normal(), (0, None))(POINT, rng),
        lambda: fg.vmap(lambda x, draw: x + draw(), (0, None))(POINT, rng.normal),
        lambda: fg.checkpoint(lambda x, draw: x + draw())(POINT, rng.normal),
        lambda: fg.scan(lambda draw, x: (draw, x + draw()), rng.normal, POINT),
    ):
        with raises_here(TracingError, "drew random"):
            call()


def test_a_draw_that_first_imports_numpy_random_is_refused():
    code = "import funcgrad as fg, numpy as np; fg.vmap(lambda x: x + np.random.rand())(np.ones(2))"
    assert "drew random" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_random_draws_work_under_grad():
    gradient = fg.grad(lambda x, rng: x @ rng.normal(size=3))(POINT, np.random.default_rng(1))
    close(gradient, np.random.default_rng(1).normal(size=3))


@pytest.mark.parametrize("name", TRACED_ONCE)
def test_a_write_into_a_closed_over_traced_array_is_refused(name):
    def f(x):
        view = x[1:]

        def body(c):
            view[0] *= 2
            return c

        TRACED_ONCE[name](body)
        return x.sum()

    with raises_here(TracingError, "wrote into a traced array that it closes over"):
        fg.grad(f)(POINT)


@pytest.mark.parametrize(
    "transform", [lambda f: fg.grad(f)(1.0), lambda f: fg.jvp(f, (1.0,), (1.0,)), *TRACED_ONCE.values()]
)
def test_an_escaped_tracer_raises_however_it_is_used(transform):
    escaped = []
    transform(lambda x: escaped.append(x) or x)
    uses = (np.sin, bool, fg.grad(np.sum), fg.stop_gradient, lambda x: fg.grad(lambda y: np.sum(x * y))(1.0))
    for use in (*uses, lambda x: fg.scan(lambda c, _: (c, x), 0.0, length=1), lambda x: fg.vmap(lambda y: x)(POINT)):
        with raises_here(EscapedTracerError, "had returned.*Return it"):
            use(escaped[0])


def test_an_inner_tracer_written_into_an_outer_array_raises():
    def outer(x):
        fg.grad(lambda y: x.fill(y) or y)(1.0)
        return x.sum()

    with raises_here(EscapedTracerError, "escaped", "x.sum()"):
        fg.grad(outer)(POINT)


def test_threads_interleave_their_transforms():
    meeting = threading.Barrier(3, timeout=60)

    def work(a):
        def inner(x, y):
            meeting.wait()
            return x * y**2

        def f(x):
            meeting.wait()
            slope = fg.cond(x > 0, lambda: fg.grad(inner, 1)(x, x), lambda: x)
            return fg.fori_loop(0, 2, lambda i, c: c * x, slope)

        return fg.grad(f)(a)

    with ThreadPoolExecutor(3) as pool:
        close(list(pool.map(work, [1.0, 2.0, 3.0])), [8.0, 64.0, 216.0])


def test_a_traced_function_may_hand_work_to_threads():
    def f(x):
        with ThreadPoolExecutor(3) as pool:
            return sum(pool.map(lambda i: np.sin(x[i]) * x[i], range(3)))

    close(fg.grad(f)(POINT), np.cos(POINT) * POINT + np.sin(POINT))

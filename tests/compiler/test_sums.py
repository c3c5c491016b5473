"""Compiled float32 sums against float64 ones, with NumPy's own error as the bar.

Terms that are all alike round the same way every time, so a long run of float32 additions shows at once.
"""

import math
import os

import numpy as np
import pytest
from native import TARGETS, natively

import funcgrad as fg
from funcgrad.compiler.ir import host

SEED = int(os.environ.get("FUNCGRAD_SEED", 0))
PROGRAMS = int(os.environ.get("FUNCGRAD_TEST_PROGRAMS", 45))
# NumPy adds up to 16 terms in a row too, which can be this far off. On a given input it may be luckier.
ROUNDING = 4 * np.finfo(np.float32).eps


def terms(rng, *shape):
    return (rng.uniform(0.1, 1) + rng.choice([0, 1e-4, 1]) * rng.random(shape)).astype(np.float32)


def error(got, exact):
    return np.max(abs(got - exact) / np.where(exact == 0, 1, exact))


def assert_accurate(got, exact, numpys=None):
    assert (got.shape, got.dtype) == (np.shape(exact), np.float32)
    assert error(got, exact) <= max(ROUNDING, 0 if numpys is None else error(numpys, exact))


def random_shape(rng):
    shape = rng.choice([1, 2, 3, 5, 16, 17, 40, 100, 333, 1000, 4000, 30_000], rng.integers(1, 5))
    return tuple(map(int, shape)) if 1000 <= math.prod(shape) <= 500_000 else random_shape(rng)


OPERANDS = [
    lambda x, y: x,
    lambda x, y: x * y,
    lambda x, y: x[::-1] + y,
    lambda x, y: np.broadcast_to(y, x.shape),
    lambda x, y: np.concatenate([x, x * y, x[:1]]),
    lambda x, y: np.where(x > y, x, y)[..., ::2],
]


@pytest.mark.parametrize("number", range(PROGRAMS))
def test_random_reductions(number):
    rng = np.random.default_rng([SEED, number])
    shape = random_shape(rng)
    x, y = terms(rng, *shape), terms(rng, *(n if rng.random() < 0.5 else 1 for n in shape))
    operand, order = rng.choice(OPERANDS), rng.permutation(len(shape)).tolist()
    # Two reductions of one operand share a kernel.
    choices = [tuple(np.flatnonzero(rng.random(len(shape)) < 0.6).tolist()) for _ in range(2)]
    reductions = [(rng.choice([np.sum, np.mean]), axes or None) for axes in choices]

    def f(x, y):
        z = np.transpose(operand(x, y), order)
        return [reduce(z, axes) for reduce, axes in reductions]

    z = np.transpose(operand(x, y), order)
    for got, (reduce, axes) in zip(natively(f, x, y, target=TARGETS[number % 3]), reductions, strict=True):
        # NumPy is at its best where the axes that it sums are the last in memory.
        summed = range(z.ndim) if axes is None else axes
        last = range(-len(summed), 0)
        best = reduce(np.ascontiguousarray(np.moveaxis(z, summed, last)), tuple(last))
        assert_accurate(got, reduce(z.astype(float), axes), best)


@pytest.mark.parametrize("target", TARGETS)
def test_what_lowers_to_a_sum(target):
    def f(x, v):
        bias_gradient = fg.grad(lambda b: np.sum((x + b) * x))(x[0])
        products = v @ v, v @ x, np.einsum("ij,ij->j", x, x), np.einsum("ij,ij", x, x), np.einsum("ij->", x)
        signs = np.resize(np.float32([1, -1]), len(v))
        return [bias_gradient, *products, np.var(x * signs[:, None], 0), np.stack(list(v[:200])).sum()]

    x, v = np.full((20_000, 24), 0.1, np.float32), np.full(20_000, 0.7, np.float32)
    for got, exact in zip(natively(f, x, v, target=target), f(x.astype(float), v.astype(float)), strict=True):
        assert_accurate(got, exact)


def test_a_deep_product_of_few_rows_is_summed_in_slabs():
    x = np.full((200_000, 3), 0.1, np.float32)
    assert error(fg.jit(lambda x: x.T @ x)(x), x.T.astype(float) @ x) < 1e-5  # in one run, it is 1e-3


@pytest.mark.parametrize(
    ("steps", "batch", "width", "target"),
    [
        (50_001, 1, 1, TARGETS[0]),
        (20_003, 1, 37, TARGETS[1]),
        (5003, 3, 20, TARGETS[2]),
        (1001, 70, 33, TARGETS[1]),  # in strips
        (1001, 70, 33, TARGETS[0]),
        (101, 6000, 3, TARGETS[0]),  # with a copy of the total that suits the vectors
        (201, 1, 20_000, TARGETS[2]),
    ],
)
def test_sums_over_a_scans_steps(steps, batch, width, target):
    def loss(p, xs):
        def step(h, x):
            return h + (x * p[0] + x * p[1]), None

        return np.sum(fg.scan(step, np.zeros_like(xs[0]), xs)[0])

    xs = np.full((steps, batch, width), 0.1, np.float32)
    p, column = (np.float32(1), np.ones(width, np.float32)), steps * batch * float(xs.flat[0])
    with host.targeting(**target._asdict()):
        for gradient in (fg.grad(loss), fg.jit(fg.grad(loss))):
            scalar, row = gradient(p, xs)
            assert_accurate(scalar, column * width)
            assert_accurate(row, np.full(width, column))


def test_a_weighted_histogram():
    weights = np.full(500_000, 0.1, np.float32)
    counts = fg.jit(lambda w: np.histogram(w, 1, (0, 1), weights=w)[0])(weights)
    assert counts.dtype == np.float32
    assert_accurate(counts, weights.sum(dtype=float, keepdims=True))

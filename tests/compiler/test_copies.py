"""Kernels that work on copies: of small operands and totals in another layout, and of each thread's own sums."""

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.compiler.ir import host

RNG = np.random.default_rng(0)


def pairs(x, y, weights):
    gaps = (x[:, None, :] - y[::-1, ::2]) * weights[:, :, None]
    return gaps.sum(0), gaps.sum(1), gaps.max(0), gaps.min(1), (gaps > 0).sum(0), (gaps * gaps).sum(-1)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "columns", "parts"), [(131, 67, 3), (40, 515, 2), (70, 90, 5)])
def test_short_last_axis(rows, columns, parts, dtype, threads):
    args = [RNG.normal(size=shape).astype(dtype) for shape in ((rows, parts), (columns, 2 * parts), (rows, columns))]
    with host.targeting(threads=threads):
        found = fg.jit(pairs)(*args)
    for result, expected in zip(found, pairs(*args), strict=True):
        np.testing.assert_allclose(result, expected, atol=2000 * np.finfo(dtype).eps, rtol=0, strict=True)


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_totals_of_nested_loops_start_afresh(steps):
    xs = RNG.normal(size=(3, steps, 96, 128))

    def loss(bias, xs):
        return np.sum(fg.scan(lambda h, x: (0.5 * h + np.sin(x + bias), None), np.zeros((96, 128)), xs)[0])

    def each(bias, xs):
        return fg.scan(lambda _, xs: (None, fg.grad(loss)(bias, xs)), None, xs)[1]

    bias, compiled = RNG.normal(size=128), fg.jit(each)
    expected = np.einsum("t,ntbh->nh", 0.5 ** np.arange(steps)[::-1], np.cos(xs + bias))
    with host.targeting(threads=3):
        for _ in range(2):
            np.testing.assert_allclose(compiled(bias, xs), expected, atol=1e-11)


@pytest.mark.parametrize("threads", [2, 3])
def test_blocks_of_one_shape_that_are_summed_into_overlapping_entries(threads):
    def f(a, b, c, d):
        return np.concatenate([np.concatenate([a, b], 1), np.concatenate([c, d], 1)]).sum(0)

    blocks = [RNG.integers(9, size=(40, width)).astype(float) for width in (2000, 1000, 1000, 2000)]
    compiled, expected = fg.jit(f), f(*blocks)
    with host.targeting(threads=threads):
        for _ in range(500):  # threads that shared an entry would lose a term only now and then
            np.testing.assert_array_equal(compiled(*blocks), expected)

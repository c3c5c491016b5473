"""The packed matrix product at sizes that are multiples of nothing."""

import numpy as np
import pytest
from native import TARGETS, assert_same, natively

import funcgrad as fg
from funcgrad.compiler.ir import host

SIZES = [(1, 33, 47), (2, 300, 129), (5, 9, 17), (7, 64, 8), (13, 531, 70), (101, 37, 3), (211, 290, 67), (40, 19, 1)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_layout(dtype, target):
    rng = np.random.default_rng(0)
    args = [rng.normal(size=s).astype(dtype) for m, k, n in SIZES for s in ((m, k), (k, m), (k, n), (n, k))]

    def f(*args):
        groups = (args[i : i + 4] for i in range(0, len(args), 4))
        return [c for a, a_t, b, b_t in groups for c in (a @ b, a_t.T @ b_t.T, a[::-1, ::2] @ b[::2, ::-1])]

    assert_same(natively(f, *args, target=target), f(*args))


@pytest.mark.parametrize("target", TARGETS)
def test_stacks_that_broadcast(target):
    rng = np.random.default_rng(1)
    args = [rng.normal(size=s) for s in ((3, 1, 21, 45), (5, 45, 19), (45, 11), (7, 45))]

    def f(a, b, c, d):
        return [a @ b, a @ c, d @ b, b.mT @ b, a[..., :1, :] @ b, a[..., :0] @ b[:, :0], (a > 0) @ (b > 2)]

    assert_same(natively(f, *args, target=target), f(*args))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("batch", [1, 3, 50, 140])
def test_outer_products_that_a_loop_sums(batch, target):
    """They are added some steps at a time, so the lengths fall on both sides of a full group."""
    rng = np.random.default_rng(2)
    w = rng.normal(size=(23, 41))

    def loss(w, xs, gs):
        return np.sum(fg.scan(lambda c, x: (c, x @ w), 0.0, xs)[1] * gs)

    for steps in (0, 1, 5, 6, 85, 257):
        xs, gs = rng.normal(size=(steps, batch, 23)), rng.normal(size=(steps, batch, 41))
        with host.targeting(**target._asdict()):
            assert_same([fg.grad(loss)(w, xs, gs)], [np.einsum("tbi,tbj->ij", xs, gs)])

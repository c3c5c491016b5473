"""Kernels at sizes around a vector and a tile, against NumPy. `test_bounds.py` runs these between guard pages.

FUNCGRAD_TEST_PROGRAMS sets how many there are, and FUNCGRAD_SEED picks others.
"""

import os

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.compiler.ir import host
from funcgrad.control import backend
from tests.compiler.native import TARGETS, assert_same

COUNT, SEED = int(os.environ.get("FUNCGRAD_TEST_PROGRAMS", "3")), int(os.environ.get("FUNCGRAD_SEED", "0"))


def elementwise(x, y, i):
    return [x * x[::-1, ::-1], x.T + 1, x.sum(0), y.sum(1), np.concatenate([x, x[:, 1::2]], 1), (y > 0).any(0)]


def indexing(x, y, i):
    rows, columns = x.copy(), y.copy()
    np.add.at(rows, i[0], x[i[0]])
    columns[:, i[1]] = 2
    return [rows, columns, y[:, i[1]], x.T[:, i[0]]]


def products(x, y, i):
    return [x @ y, y.T @ x.T, x @ y.sum(1), np.stack([x, -x]) @ np.stack([y, y[::-1]])]


def recurrence(x, y, i):
    def loss(x, y):
        return np.sum(fg.scan(lambda h, t: (h @ y @ y.T / (1 + y.size) + t, h), x, np.arange(5, dtype=x.dtype))[1])

    return list(fg.grad(loss, (0, 1))(x, y))


@pytest.mark.parametrize("f", [elementwise, indexing, products, recurrence])
@pytest.mark.parametrize("case", range(COUNT))
def test_sizes(f, case):
    rng, target = np.random.default_rng([SEED, case, *f.__name__.encode()]), TARGETS[case % 3]
    dtype = np.dtype(rng.choice(["f4", "f8"]))
    edges = [1, 6, 12, 256, *(n * target.lanes(dtype) for n in (1, 2, 3, 4, 8))]
    m, k, n = (rng.choice(edges, 3) + rng.integers(-1, 2, 3)).tolist()
    indices = [np.array([0, -1, *rng.integers(-size, size, k)]) if size else np.zeros(0, int) for size in (m, n)]
    args = rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(k, n)).astype(dtype), indices
    with backend.interpreting():
        want = f(*args)
    with host.targeting(**target._asdict()):
        assert_same(fg.jit(f)(*args), want)

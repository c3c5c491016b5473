"""KD-trees of traced points, and queries at traced points."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import KDTree, cKDTree

import funcgrad as fg

POINTS, OTHERS = np.random.default_rng(0).uniform(0, 1, (2, 7, 2))
FIXED = KDTree(OTHERS)


def springs(x):
    i, j = cKDTree(x).query_pairs(0.5, output_type="ndarray").T
    return np.sum((x[i] - x[j]) ** 2)


CASES = [
    springs,
    lambda x: FIXED.query(x)[0].sum(),
    lambda x: FIXED.query(x[0], k=2, p=1)[0].prod(),
    lambda x: KDTree(x, boxsize=1.0).query(x, k=3)[0][:, 1:].sum(),
    lambda x: np.sum(1 / cKDTree(x).query(OTHERS, k=[2], distance_upper_bound=0.3)[0]),
    lambda x: x[KDTree(x).query_ball_point(x[0], r=0.5)].prod(),
]


@pytest.mark.parametrize("transform", [fg.value_and_grad, lambda f: fg.jit(fg.value_and_grad(f))])
@pytest.mark.parametrize("f", CASES)
def test_neighbours(f, transform):
    both = transform(fg.adapt(f))
    for x in POINTS, POINTS**2:
        value, slope = both(x)
        assert_allclose(value, f(x))
        assert_allclose(np.sum(slope * OTHERS), (f(x + 1e-7 * OTHERS) - f(x - 1e-7 * OTHERS)) / 2e-7, rtol=1e-5)


def test_other_methods_are_refused():
    with pytest.raises(fg.errors.TracingError, match="sparse_distance_matrix"):
        fg.grad(fg.adapt(lambda x: KDTree(x).sparse_distance_matrix(FIXED, 1.0).sum()))(POINTS)

"""Some rules take a quicker route on large arrays. It must lead to the closed form too."""

import numpy as np
import pytest

import funcgrad as fg

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 3, 2000))

# The cotangent of a sum's argument is one number, repeated.
SUMMED = {
    "square": (lambda x: 3 * x**2, 6 * X, 6),
    "broadcast": (lambda x: x[0] + Y, np.outer([3, 0, 0], np.ones(2000)), 0),
    "where": (lambda x: np.where(x > 0, np.sqrt(x) ** 6, 0), 3 * np.maximum(X, 0) ** 2, 6 * np.maximum(X, 0)),
    "maximum": (lambda x: np.maximum(x, Y), X > Y, 0),
    "cast": (lambda x: -x.astype(np.float32), -1, 0),
}


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit])
@pytest.mark.parametrize(("f", "slope", "curvature"), SUMMED.values(), ids=SUMMED)
def test_sums(f, slope, curvature, transform):
    gradient = fg.grad(lambda x: np.sum(f(x)))
    with np.errstate(invalid="ignore"):
        first, second = transform(gradient)(X), transform(fg.grad(lambda x: np.sum(gradient(x))))(X)
    np.testing.assert_allclose(first, slope + 0 * X, strict=True)
    np.testing.assert_allclose(second, curvature + 0 * X, strict=True)
    assert first.flags.writeable and all(first.strides)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [-15, -6.0, -1, 3, 4.0, 8, 17, 2.5])
def test_whole_powers(n, dtype):
    x = np.concatenate([X[0] + np.sign(X[0]) / 4, [0, -0.0, np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        found, expected = fg.grad(lambda x: np.sum(x**n))(x), n * np.power(x, n - 1)
    np.testing.assert_allclose(found, expected, rtol=20 * np.finfo(dtype).eps, strict=True)


def test_many_rows():
    rows = RNG.integers(-3, 3, 100)
    value, gradient = fg.value_and_grad(lambda x, rows: x[rows].sum())(X, rows)
    np.testing.assert_allclose(value, X[rows].sum())
    np.testing.assert_array_equal(gradient[:, 0], np.bincount(rows % 3))
    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 0 with size 3"):
        fg.grad(lambda x: x[rows + 1].sum())(X)


@pytest.mark.parametrize("imaginary", [0, 1j])
@pytest.mark.parametrize("shape", [(64, 64), (2, 131, 131)])
def test_cholesky(shape, imaginary):
    root, direction, weights = RNG.normal(size=(3, *shape)) + imaginary * RNG.normal(size=(3, *shape))
    a = root @ root.conj().mT + np.eye(shape[-1])
    expected = (np.linalg.cholesky(a + 1e-6 * direction) - np.linalg.cholesky(a - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(fg.jvp(np.linalg.cholesky, (a,), (direction,))[1], expected, atol=1e-6)
    gradient = fg.grad(lambda a: np.sum(np.linalg.cholesky(a) * weights).real)
    for found in (gradient(a), fg.jit(gradient)(a)):
        np.testing.assert_allclose(np.sum(found * direction).real, np.sum(expected * weights).real, rtol=1e-5)

"""Every test here runs on the strict stand-in, and on CuPy where there is a GPU."""

import numpy as np
import pytest

import funcgrad as fg
from tests.devices import strict


class Device:
    def __init__(self, asarray):
        self.asarray, self.kind = asarray, type(asarray(np.zeros(1)))

    def put(self, tree):
        return fg.tree.map(lambda x: self.asarray(x) if type(x) is np.ndarray else x, tree)

    def assert_matches(self, found, expected, tolerance=None):
        """`found` must have the values and dtypes of `expected`, and its arrays must be on the device."""
        assert fg.tree.flatten(found)[1] == fg.tree.flatten(expected)[1]
        for x, y in zip(fg.tree.leaves(found), fg.tree.leaves(expected), strict=True):
            y = np.asarray(y)
            assert type(x) is self.kind or (y.shape == () and isinstance(x, np.generic))
            x = x.get() if type(x) is self.kind else np.asarray(x)
            close = tolerance or (1000 * np.finfo(y.dtype).eps if y.dtype.kind in "fc" else 0)
            np.testing.assert_allclose(x, y, rtol=close, atol=close, strict=True)

    def assert_same_as_host(self, f, *args):
        self.assert_matches(f(*self.put(args)), f(*args))


@pytest.fixture(params=["strict", "cupy"])
def device(request):
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
        if not cupy.is_available():
            pytest.skip("CuPy finds no GPU")
        yield Device(cupy.asarray)
        return
    yield Device(strict.asarray)
    strict.traffic.clear()


@pytest.fixture(params=[np.float32, np.float64])
def draw(request):
    rng = np.random.default_rng(0)
    return lambda *shape: rng.uniform(-1, 1, shape).astype(request.param)

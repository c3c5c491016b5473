"""Running totals, sorts, searches, convolutions and the ufuncs of integers in native code, against NumPy."""

import numpy as np
import pytest
from native import TARGETS, assert_same, fenced, natively

import funcgrad as fg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def agree(f, *args, target=None):
    assert not fg.explain(f)(*args).callbacks
    for got, want in zip(natively(f, *(fenced(x, True) for x in args), target=target), f(*args), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def awkward(shape, dtype):
    """With ties, and for floats with zeros of both signs, infinities and NaN."""
    rng = np.random.default_rng(0)
    pool = [0.0, -0.0, np.inf, -np.inf, np.nan, *rng.normal(size=20)] if np.dtype(dtype).kind == "f" else range(-9, 9)
    return rng.choice(pool, shape).astype(dtype)


@pytest.mark.parametrize("target", TARGETS[::2])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 3, 37), "f4"), ((2, 1, 4), "i1"), ((3, 0, 2), "f8"), ((7, 3000, 2), "f8"), ((2, 3, 9), "?")],
)
def test_running_totals_have_numpys_bits(shape, dtype, target):
    def f(x):
        sums = [np.cumsum(y, axis, x.dtype) for axis in range(3) for y in (x, x[::-1, :, ::2].T)]
        return [*sums, np.cumsum(x), np.cumprod(x, 1), np.prod(x, 0), np.prod(x, 1)]

    agree(f, np.random.default_rng(0).normal(1, 1, shape).astype(dtype), target=target)


@pytest.mark.parametrize("length", [0, 1, 7, 32, 33, 3000])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u1", "?"])
def test_sorts_and_searches(length, dtype):
    def f(x):
        table = np.sort(x[0])
        found = [np.searchsorted(table, x[1:], side) for side in ("left", "right")]
        return [table, np.argsort(x), np.argsort(x, stable=True), np.argsort(x, 0, stable=True), *found]

    x = awkward((3, length), dtype)
    x[2] = np.random.default_rng(0).permutation(length)
    agree(f, x, target=TARGETS[1])


def test_searches_in_a_batch_and_across_dtypes():
    tables, keys = np.sort(awkward((4, 9), "i4")), awkward((4, 5), "f4")
    want = [np.searchsorted(*pair) for pair in zip(tables, keys, strict=True)]
    np.testing.assert_array_equal(fg.jit(fg.vmap(np.searchsorted))(tables, keys), want)
    with pytest.raises(ValueError, match="side"):
        fg.jit(lambda a, v: np.searchsorted(a, v, "middle"))(tables[0], keys)


@pytest.mark.parametrize("length", [9, 200, 600])
def test_partitions(length):
    x = np.random.default_rng(0).normal(size=(2, length))
    for out in fg.jit(lambda x: [np.partition(x, 4), np.take_along_axis(x, np.argpartition(x, 4), -1)])(x):
        np.testing.assert_array_equal(np.sort(out), np.sort(x))
        assert (out[:, :4] < out[:, 4:5]).all() and (out[:, 5:] > out[:, 4:5]).all()
    with pytest.raises(ValueError, match="out of bounds"):
        fg.jit(lambda x: np.partition(x, length))(x)


def test_in_a_loop():
    def step(x, row):
        x = np.interp(row, np.cumsum(np.sort(abs(x))), np.convolve(x, row[:3], "same")) + np.prod(row)
        return x, np.argmax(x)

    def f(x, rows):
        return np.sum(fg.scan(step, x, rows)[0])

    x, rows = np.linspace(0.1, 0.2, 6), np.random.default_rng(0).uniform(0, 1, (4, 6))
    want = x
    for row in rows:
        want, _ = step(want, row)
    assert not fg.explain(fg.grad(f))(x, rows).callbacks
    assert_same([fg.jit(f)(x, rows)], [want.sum()])
    slope = (f(x + 1e-6, rows) - f(x - 1e-6, rows)) / 2e-6
    assert np.isclose(fg.jit(fg.grad(f))(x, rows).sum(), slope)


@pytest.mark.parametrize(
    ("n", "m", "dtype"), [(1, 1, "f8"), (40, 3, "i4"), (9, 30, "f4"), (500, 77, "f8"), (9, 6, "?")]
)
def test_convolutions(n, m, dtype):
    def f(x, y):
        return [g(x, y, mode) for g in (np.convolve, np.correlate) for mode in ("full", "same", "valid")]

    x, y = (np.random.default_rng(0).normal(0, 3, size).astype(int).astype(dtype) for size in (n, m))
    agree(f, x, y)


def test_masks():
    f = fg.jit(lambda x: x[x > 0] * np.flatnonzero(x > 0))
    for x in ([1.0, -1, 2, 0], [-1.0, 3, 0, 4], [1.0, 2, 3, 4], [0.0] * 4):
        x = np.array(x)
        np.testing.assert_array_equal(f(x), x[x > 0] * np.flatnonzero(x > 0))
        assert not fg.explain(f)(x).callbacks


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "u8"])
def test_ufuncs_of_integers(dtype):
    def f(x, y):
        return [x << y, x >> y, x >> 3, np.gcd(x, y), np.lcm(x, y), np.bitwise_count(x), np.signbit(x)]

    info = np.iinfo(dtype)
    values = np.r_[
        np.array([0, 1, -1, 6, 7, 8, -12, 31, 32, 63, 64]).astype(dtype), np.array([info.min, info.max], dtype)
    ]
    agree(f, *(x.ravel() for x in np.meshgrid(values, values)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ufuncs_of_floats(dtype):
    def f(x, y, n):
        return [np.signbit(x), np.spacing(x), *np.frexp(x), np.nextafter(x, y), np.copysign(x, y), np.ldexp(x, n)]

    info = np.finfo(dtype)
    x = np.array([0, -0.0, 1, -3.5, info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan], dtype)
    agree(f, x, x[:, None], np.array([0, 3, -140, -1070, 1100, 2**40, -(2**40)])[:, None])
    assert_same([fg.jit(np.logaddexp2)(x, x[:, None])], [np.logaddexp2(x, x[:, None])])


@pytest.mark.parametrize("ufunc", [np.maximum, np.minimum])
def test_extremes_at_traced_indices(ufunc):
    def f(x, values, i):
        ufunc.at(x := x.copy(), i, values)
        return x

    rng = np.random.default_rng(0)
    x, values, i = rng.normal(size=(4, 2)), rng.normal(size=(3, 9, 2)), rng.integers(-3, 3, (3, 9))
    want = [f(x, *pair) for pair in zip(values, i, strict=True)]
    x, batched = np.stack([x] * 3), fg.vmap(f)
    np.testing.assert_array_equal(fg.jit(batched)(x, values, i), want)
    fg.testing.check_grads(lambda x, values: batched(x, values, i) ** 2, (x, values))
    agree(lambda *args: [f(*args)], awkward(9, "f4"), awkward(40, "f8"), rng.integers(0, 9, 40))
    slopes = fg.jit(fg.grad(lambda x, v, i: f(x, v, i).sum(), (0, 1)))(np.ones(2), np.ones(3), np.zeros(3, int))
    assert_same(slopes, [[0.25, 1], [0.25] * 3])
    with pytest.raises(IndexError):
        fg.jit(f)(x[0], values[0], i[0] + 9)


@pytest.mark.parametrize("kth", [0, 7, (2, 30), -1, -9, (-20, -3)])
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_the_ends_of_long_rows_are_those_of_a_stable_sort(kth, dtype):
    x = np.random.default_rng(0).integers(300, size=(5, 700)).astype(dtype)
    x[1], x[2] = np.sort(x[1]), np.sort(x[2])[::-1]
    if dtype == "f4":
        x[3, ::70] = np.nan
    assert not fg.explain(lambda x: np.argpartition(x, kth))(x).callbacks
    order, stable = fg.jit(lambda x: np.argpartition(x, kth))(x), np.argsort(x, stable=True)
    end = slice(np.max(kth) + 1) if np.min(kth) >= 0 else slice(np.min(kth), None)
    np.testing.assert_array_equal(order[:, end], stable[:, end])
    np.testing.assert_array_equal(np.sort(order), np.indices(x.shape)[1])

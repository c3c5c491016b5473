"""Random array programs and their derivatives in native code, against NumPy and the interpreter.

For a long run, set FUNCGRAD_TEST_PROGRAMS. FUNCGRAD_SEED picks other programs.
"""

import os

import numpy as np
import pytest
from native import TARGETS, assert_same, fenced, natively
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import funcgrad as fg
from funcgrad.compiler.ir import host
from funcgrad.control import backend

COUNT = int(os.environ.get("FUNCGRAD_TEST_PROGRAMS", "45"))
FIRST = 100_000 * int(os.environ.get("FUNCGRAD_SEED", "0"))
BREAKS_SROA = 10100177  # a seed whose program fills a vector from its end, which LLVM 22 miscompiles
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13, 17, 31, 67, 130]


def random_shape(rng):
    while np.prod(shape := tuple(rng.choice(SIZES[rng.random() > 0.1 :], rng.integers(1, 4)).tolist())) > 40_000:
        pass
    return shape


def fitted(x, shape):
    """Some of `x`'s entries, in another shape."""
    size = int(np.prod(shape))
    if x.shape == shape or not x.size:
        return x if x.shape == shape else np.ones(shape, x.dtype)
    return np.tile(x.ravel(), -(-size // x.size))[:size].reshape(shape)


def basic_index(rng, shape):
    def item(n):
        start, stop = sorted(rng.integers(0, n + 1, 2).tolist())
        choices = [slice(None), slice(start, stop), slice(1, None), slice(None, -1), slice(None, None, -1)]
        return [*choices, slice(start, None, 2), slice(stop, None, -3), *([start % n] if n else [])][
            rng.integers(7 + bool(n))
        ]

    return tuple(map(item, shape))


def any_index(rng, shape):
    if rng.random() < 0.5 or 0 in shape or not shape:
        return basic_index(rng, shape)
    count, axis = tuple(rng.integers(1, 12, rng.integers(0, 3))), rng.integers(len(shape))
    return tuple(
        rng.integers(-n, n, count) if i == axis or rng.random() < 0.3 else slice(None) for i, n in enumerate(shape)
    )


def squashed(x):
    """Bounded, and smooth. The complex tanh has poles."""
    return np.tanh(x) if x.dtype.kind == "f" else x / np.sqrt(1 + abs(x) ** 2)


def operate_on_complex(rng, x, y):
    """Functions that grow fast or have cuts are given arguments in the unit disc."""
    z, other = squashed(x + 1j * fitted(y, x.shape)[..., ::-1] if x.ndim else x * (1 - 2j)), fitted(y, x.shape)
    kind = rng.integers(5 if x.ndim and x.size else 4)
    if kind == 0:
        return rng.choice([np.exp, np.sin, np.cosh, np.tanh, np.conjugate, np.real, np.imag, np.square])(z)
    if kind == 1:
        return rng.choice([np.log, np.sqrt, np.angle, np.abs, np.reciprocal, lambda v: v**-3, lambda v: v**z])(2 + z)
    if kind < 4:
        return other * z if kind == 2 else other / (2j + z)
    transform = rng.choice([np.fft.fft, np.fft.ifft, np.fft.irfft, lambda v, **kw: np.fft.rfft(v.real, **kw)])
    return transform(z, n=int(rng.choice(SIZES[1:10])), axis=int(rng.integers(x.ndim)), norm="ortho")


def operate_on_rows(rng, x, y):
    """Running totals, sorts, windows, special functions and factorisations. The ramp keeps entries from tying."""
    z, n = np.tanh(x), x.shape[-1]
    kind, axis = rng.integers(7), int(rng.integers(x.ndim))
    if kind == 0:
        return rng.choice([np.cumsum, np.cumprod, np.prod])(z, axis)
    if kind == 1:
        return np.sort(z + np.cos(np.arange(x.size, dtype=x.dtype)).reshape(x.shape), axis) if x.itemsize > 4 else z
    if kind == 2:
        return rng.choice([special.gammaln, special.digamma, special.erfc, special.i0e, special.log_ndtr])(2 + z)
    if kind == 3:
        return sliding_window_view(z, (size := int(rng.integers(1, min(n, 5) + 1))), -1) @ fitted(y, (size,))
    if kind == 4:
        return np.convolve(z.ravel()[:500], np.tanh(y.ravel()[:9]) if y.size else z.ravel()[:2], "same")
    rows = z.reshape(-1, n)[:20, :20]
    matrix = rows.T @ rows / 20 + np.eye(rows.shape[1], dtype=x.dtype)
    return np.linalg.cholesky(matrix) if kind == 5 else np.linalg.solve(matrix, rows.T)


def operate(rng, x, y, rows=False):
    axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.5).tolist())
    kind = rng.integers(16 if x.ndim else 4)
    if np.result_type(x, y).kind == "c" and (kind in (0, 1, 2, 5, 11) or rng.random() < 0.2):
        return operate_on_complex(rng, x, y)
    if rows and x.ndim and x.size and np.result_type(x, y).kind == "f" and rng.random() < 0.3:
        return operate_on_rows(rng, x, y)
    if kind == 0:
        return [np.tanh, np.sin, lambda v: np.exp(-v * v), lambda v: -v, lambda v: 1 / (2 + v * v)][rng.integers(5)](x)
    if kind in (1, 2):
        other = fitted(y, tuple(1 if i in axes and kind == 2 else n for i, n in enumerate(x.shape)))
        return [np.add, np.subtract, lambda a, b: a * np.tanh(b), np.logaddexp][rng.integers(4)](x, other)
    if kind == 3:
        return np.broadcast_to(x, (rng.integers(1, 4), *x.shape)) if x.size < 9000 else x * 0.5
    if kind == 4:
        return np.sum(x, axes, keepdims=rng.random() < 0.5) / (1 + x.size) ** 0.5
    if kind == 5:
        return x - [np.max, np.min][rng.integers(2)](x, axes, keepdims=True) if x.size else x
    if kind == 6:
        return x.transpose(rng.permutation(x.ndim))
    if kind == 7:
        return x.reshape(rng.permutation(x.shape))
    if kind in (8, 9):
        return x[any_index(rng, x.shape)]
    if kind == 10:
        return x + np.roll(x, rng.integers(-3, 4), rng.integers(x.ndim))
    if kind == 11:
        return np.concatenate([x, np.sin(fitted(y, x.shape)), x * 2][: 2 + (x.size < 9000)], rng.integers(x.ndim))
    if kind == 12:
        index, out = any_index(rng, x.shape), x + 0 * np.sum(y)
        part = fitted(y, np.empty(x.shape)[index].shape)
        np.add.at(out, index, part) if rng.random() < 0.5 else out.__setitem__(index, part)
        return out
    if kind == 13:
        return np.where(rng.random(x.shape) < 0.5, x, fitted(y, x.shape))
    stack = x.shape[:-2] if rng.random() < 0.5 else ()
    other = (
        fitted(y, (*stack, int(rng.choice(SIZES[1:-2])), x.shape[-1])).mT
        if x.size < 9000
        else np.ones(x.shape[-1], x.dtype)
    )
    return squashed(x @ other / (1 + x.shape[-1]))


def program(seed):
    def f(*args):
        rng, values = np.random.default_rng(seed), list(args)
        for _ in range(rng.integers(2, 10)):
            x, y = (
                values[-1] if rng.random() < 0.6 else values[rng.integers(len(values))],
                values[rng.integers(len(values))],
            )
            values.append(operate(rng, x, y, rows=seed % 2 == 0))
        return [values[-1], values[-2], values[rng.integers(len(values))]]

    return f


def arguments(seed):
    rng = np.random.default_rng([seed, 1])
    args = [rng.normal(size=random_shape(rng)).astype(np.float64 if seed % 4 else np.float32) for _ in range(3)]
    return [x if seed % 7 < 5 or i == seed % 3 == 0 else x + 1j * np.cos(5 * x) for i, x in enumerate(args)]


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_straight_line(seed):
    f, args = program(seed), arguments(seed)

    def with_gradient(*args):
        return [*f(*args), *fg.grad(lambda args: sum(np.sum(np.sin(y.real + y.imag)) for y in f(*args)))(args)]

    got = natively(with_gradient, *(fenced(x, seed % 5 > 0) for x in args), target=TARGETS[seed % 3])
    assert_same(got[:3], f(*args))
    assert_same(got, with_gradient(*args))


@pytest.mark.parametrize("seed", [*range(FIRST + COUNT, FIRST + COUNT + COUNT // 2), BREAKS_SROA])
def test_as_the_body_of_a_scan(seed):
    f, (w, init, x) = program(seed), arguments(seed)
    xs = np.stack([x * np.cos(t, dtype=x.dtype) for t in range(1 + seed % 7)])

    def loss(w, init, xs):
        def step(carry, x):
            a, b, c = f(w, x, carry)
            return squashed(fitted(a, carry.shape) + fitted(c, carry.shape) + carry), b

        carry, ys = fg.scan(step, init, xs, reverse=seed % 2)
        return sum(np.sum(np.sin(y.real + y.imag)) for y in (carry, ys)), (carry, ys)

    both = fg.value_and_grad(loss, (0, 1, 2), has_aux=True)
    with backend.interpreting():
        want = both(w, init, xs)
    with host.targeting(**TARGETS[seed % 3]._asdict()):
        assert_same(fg.tree.leaves(both(w, init, xs)), fg.tree.leaves(want))


def compiled(seed, f, *args):
    with host.targeting(**TARGETS[seed % 3]._asdict()):
        return fg.tree.leaves(fg.jit(f)(*args))


def operate_exactly(rng, x, y):
    """Only what gives the same bits in any order of evaluation, so that values may be special or wrap around."""
    axes, other = tuple(np.flatnonzero(rng.random(x.ndim) < 0.5).tolist()), fitted(y, x.shape)
    kind = rng.integers(9 if x.ndim and x.size else 3)
    if kind < 2:
        arithmetic = [np.add, np.multiply, np.maximum, np.minimum, np.less, np.equal, np.logical_xor]
        whole = [np.bitwise_and, np.bitwise_xor] if np.result_type(x, y).kind != "f" else [np.divide]
        numeric = [np.subtract, np.floor_divide, np.remainder] if x.dtype != bool else []
        return rng.choice([*arithmetic, *whole, *numeric])(x, other)
    if kind == 2:
        return np.where(other > 0, abs(x), y.dtype.type(1))
    if kind == 3:
        return rng.choice([np.max, np.min, np.any, np.all, *[np.sum] * (x.dtype.kind != "f")])(x, axes)
    if kind == 4:
        return x[any_index(rng, x.shape)].T
    if kind == 5:
        index, out = any_index(rng, x.shape), np.where(np.any(y), x, x)
        out[index] = fitted(y > 0, np.empty(x.shape)[index].shape)
        return out
    if kind == 6:
        return np.concatenate([np.roll(x, 2, -1), other], rng.integers(x.ndim)) if x.size < 9000 else x[::2]
    if kind == 7 or x.dtype.kind == "f" or y.dtype.kind == "f":
        return rng.choice([np.argmax, np.argmin])(x, rng.integers(x.ndim))
    return x @ fitted(y, (x.shape[-1], 3)).astype(x.dtype)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_every_dtype_with_strides_and_special_values(seed):
    def f(*args):
        rng, values = np.random.default_rng(seed), list(args)
        for _ in range(8):
            values.append(operate_exactly(rng, *(values[i] for i in rng.integers(len(values), size=2))))
        return values[3:]

    def argument():
        dtype = np.dtype(rng.choice(["?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f4", "f8", "f8"]))
        if dtype.kind == "f":
            special = [np.nan, np.inf, -np.inf, -0.0, np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max]
        else:
            special = [] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        x = rng.choice(np.array([*special, *np.arange(-3, 4).astype(dtype)], dtype), random_shape(rng))
        return [fenced(x, True), fenced(x, False), x.T, x[::-2]][rng.integers(4)]

    rng = np.random.default_rng([seed, 2])
    args = [argument() for _ in range(3)]
    with np.errstate(all="ignore"):
        for got, want in zip(compiled(seed, f, *args), f(*args), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 5))
def test_stencil(seed):
    rng = np.random.default_rng(seed)
    shape, reach = rng.choice([5, 6, 9, 17, 35], 1 + seed % 3), rng.integers(1, 3)
    shifts = rng.integers(2 * reach + 1, size=(rng.integers(2, 8), len(shape)))
    u = fenced(rng.normal(size=shape), seed % 2)

    def block(corner):
        return tuple(slice(start, start + n - 2 * reach) for start, n in zip(corner, shape, strict=True))

    def step(_, u):
        u = u.copy()
        u[block([reach] * len(shape))] += np.tanh(sum(0.1 * i * u[block(s)] for i, s in enumerate(shifts, 1)))
        return u

    def loss(u):
        return np.sum(np.sin(fg.fori_loop(0, 3, step, step(0, u))))

    with backend.interpreting():
        want = fg.value_and_grad(loss)(u)
    assert_same(compiled(seed, fg.value_and_grad(loss), u), want)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 5))
def test_long_scalar_scan(seed):
    rng = np.random.default_rng([seed, 3])
    w, init, xs = rng.normal(size=2), list(rng.normal(size=3)), rng.normal(size=rng.choice([32, 33, 100, 257]))
    rules = [lambda a, b: np.tanh(a) * b, lambda a, b: np.sin(a - b), lambda a, b: a / (2 + b * b), np.logaddexp]

    def loss(w, init, xs):
        def step(carry, x):
            rng, values = np.random.default_rng(seed), [w[0], w[1], x, *carry]
            for _ in range(6):
                values.append(rng.choice(rules)(*(values[i] for i in rng.integers(len(values), size=2))))
            a, b, c, *ys = (values[i] for i in rng.integers(len(values), size=5))
            return [0.3 * np.sin(a), 0.1 * np.tanh(b) + 0.5 * carry[1], c if c is x else carry[0]], ys

        carry, ys = fg.scan(step, init, xs, reverse=seed % 2)
        return sum(carry) + np.sum(ys[0] * np.sin(ys[1])), ys

    both = fg.value_and_grad(loss, (0, 1, 2), has_aux=True)
    with backend.interpreting():
        want = fg.tree.leaves(both(w, init, xs))
    assert_same(compiled(seed, both, w, init, fenced(xs, True)), want)

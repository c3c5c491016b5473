"""Random array programs and their derivatives in native code, against NumPy and the interpreter.

FUNCGRAD_TEST_PROGRAMS sets how many there are, for a long run.
"""

import os

import numpy as np
import pytest
from native import TARGETS, assert_same, natively

import funcgrad as fg
from funcgrad.compiler import host
from funcgrad.control import backend

COUNT = int(os.environ.get("FUNCGRAD_TEST_PROGRAMS", "45"))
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


def operate(rng, x, y):
    axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.5).tolist())
    kind = rng.integers(16 if x.ndim else 4)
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
    return np.tanh(x @ other / (1 + x.shape[-1]))


def program(seed):
    def f(*args):
        rng, values = np.random.default_rng(seed), list(args)
        for _ in range(rng.integers(2, 10)):
            x, y = (
                values[-1] if rng.random() < 0.6 else values[rng.integers(len(values))],
                values[rng.integers(len(values))],
            )
            values.append(operate(rng, x, y))
        return [values[-1], values[-2], values[rng.integers(len(values))]]

    return f


def arguments(seed):
    rng = np.random.default_rng([seed, 1])
    return [rng.normal(size=random_shape(rng)).astype(np.float64 if seed % 4 else np.float32) for _ in range(3)]


@pytest.mark.parametrize("seed", range(COUNT))
def test_straight_line(seed):
    f, args = program(seed), arguments(seed)

    def with_gradient(*args):
        return [*f(*args), *fg.grad(lambda args: sum(np.sum(np.sin(y)) for y in f(*args)))(args)]

    got = natively(with_gradient, *args, target=TARGETS[seed % 3])
    assert_same(got[:3], f(*args))
    assert_same(got, with_gradient(*args))


@pytest.mark.parametrize("seed", range(COUNT, COUNT + COUNT // 2))
def test_as_the_body_of_a_scan(seed):
    f, (w, init, x) = program(seed), arguments(seed)
    xs = np.stack([x * np.cos(t, dtype=x.dtype) for t in range(1 + seed % 7)])

    def loss(w, init, xs):
        def step(carry, x):
            a, b, c = f(w, x, carry)
            return np.tanh(fitted(a, carry.shape) + fitted(c, carry.shape) + carry), b

        carry, ys = fg.scan(step, init, xs, reverse=seed % 2)
        return np.sum(np.sin(carry)) + np.sum(np.sin(ys)), (carry, ys)

    both = fg.value_and_grad(loss, (0, 1, 2), has_aux=True)
    with backend.interpreting():
        want = both(w, init, xs)
    with host.targeting(**TARGETS[seed % 3]._asdict()):
        assert_same(fg.tree.leaves(both(w, init, xs)), fg.tree.leaves(want))

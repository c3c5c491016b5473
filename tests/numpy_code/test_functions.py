"""Reductions, products and rearrangements, as functions and methods, with NumPy's errors."""

import numpy as np
import pytest
from numpy.exceptions import AxisError

from tests.numpy_code.harness import cases, check, check_raises, check_values, normal

V, M, T, EMPTY = normal(3), normal(2, 3), normal(2, 3, 4), normal(0, 3)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "var", "std"])
def test_reductions(name):
    function = getattr(np, name)
    for axis in (None, 1, -1, np.int64(0), (0, -1), (2, 0, 1)):
        check(lambda x, axis=axis: (function(x, axis), getattr(x, name)(axis=axis, keepdims=True)), T)
    for x in (T.astype("f4"), T.astype("f2"), (3 * T).astype("i1"), T > 0, np.array(2.0), 2.0):
        check_values(lambda x: (function(x), function(x, ())), x)
    check_raises(AxisError, lambda x: function(x, 3), T)
    check_raises(ValueError, lambda x: function(x, (0, -3)), T)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *[((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 2)), ((2, 3), (3, 4)), ((2, 1), (1, 4)), ((2, 0), (0, 4))],
        *[((5, 2, 3), (3,)), ((3,), (5, 3, 2)), ((5, 2, 3), (3, 4)), ((2, 3), (5, 3, 4)), ((4, 1, 2, 3), (5, 3, 2))],
    ],
)
def test_products(left, right):
    a, b = normal(*left), normal(*right, seed=1)
    check(lambda a, b: (a @ b, a.dot(b)), a, b)
    check(lambda x: (np.matmul(x, b), np.dot(x, b)), a, order=1)
    check(lambda x: (a @ x, np.dot(a, x)), b, order=1)
    check_values(np.matmul, a.astype("f4"), (3 * b).astype("i4"))


@cases(
    (lambda x: (x.reshape(-1), x.reshape(4, -1), np.reshape(x, (6, 4), order="F"), x.T.reshape([2, 12])), T),
    (lambda x: (x.ravel(), x.flatten("F"), np.ravel(x.T, "A"), x.copy("F"), np.copy(x.T)), T),
    (lambda x: (x.T, x.mT, x.transpose(1, -1, 0), x.transpose((2, 0, 1)), np.transpose(x), x.swapaxes(0, -1)), T),
    (lambda x: (np.moveaxis(x, (0, 1), (-1, 0)), np.flip(x), np.flip(x, (0, -1))), T),
    (lambda x: (np.expand_dims(x, (0, -1)), x[None].squeeze(), np.squeeze(x[:1, :1], -1)), M),
    (lambda x: (np.broadcast_to(x, (4, 2, 3)), np.broadcast_to(x[:, :1], (2, 2, 5))), M),
    (lambda a: (np.reshape(a, 1), np.broadcast_to(a, 3), np.ravel(a), np.expand_dims(a, 0), np.copy(a)), 1.5),
    (lambda x: (x.reshape(()), x.T, x[...], x[()], x[None], x.copy(), x + 1, +x), np.array(1.5)),
    (lambda a, b, c: np.concatenate([a, b, np.ones((2, 1)), c, a], -1), M, normal(2, 1), normal(2, 5)),
    (lambda a, b: (np.concatenate((a, b), None), np.concatenate(a), np.concatenate([a, EMPTY])), M, V),
    (lambda a, b: (np.stack([a[0], b], -1), np.vstack([a, b]), np.hstack([b, 1.0, b[0]]), np.hstack([a, a])), M, V),
    (lambda a, b: (np.column_stack([b, a.T]), np.append(a, b), np.append(a, [b], axis=0), np.append(1, b)), M, V),
    (lambda a, x: (np.atleast_1d(a), np.atleast_2d(a, x, 2.0), np.atleast_1d(x)), 1.5, V),
    (lambda x: (np.split(x, 2, -1), np.split(x, [1, 1, 9], 1), np.array_split(x, 3, 2), np.split(x, [3, -3], 2)), T),
    (lambda x: np.split(x, 4, axis=-1)[2], T),
    (lambda s: (s.T, s.reshape(()), np.squeeze(s), np.roll(s, 1), np.pad(s, 1), s[...]), np.float64(1.5)),
    (lambda x: (x[[]], x[[[]]], x[range(2)], x[False], x[[True, False]], x[np.uint8(1)]), M),
    (lambda x: (np.tile(x, 2), np.tile(x, (2, 3)), np.tile(x, (2, 1, 2)), np.tile(x, 0), np.tile(x[0, 0], 2)), M),
    (lambda x: (np.roll(x, 1), np.roll(x, -4, 1), np.roll(x, (1, 2), (0, -1)), np.roll(x, 0, 0)), M),
    (lambda x: (np.take(x, [-1, 0, -1], -2), x.take([[5, 5], [-1, 0]]), np.take(x, 1, 1), x.take(7)), T),
    (lambda x: (np.take(x, [7, -5], 1, mode="wrap"), np.take(x, [7, -5], 1, mode="clip"), np.take(x, [], 0)), M),
    (lambda x: np.take_along_axis(x, np.array([[2, 2], [0, -1]]), -1), M),
    (lambda x: (x.flat[4], x.T.flat[1], x.flat[1::2], x.flat[[0, 0, -1]], list(x.flat)), M),
    (lambda a, b: (np.outer(a, b), np.inner(a, b), np.inner(b, b), np.inner(a, a), np.inner(a, 2)), M, V),
    (
        lambda a, b: (np.tensordot(a, b), np.tensordot(a, b, ([-1], [1])), np.tensordot(a, a), np.tensordot(a, a, 0)),
        M,
        T,
    ),
    (lambda x: (x.cumsum(), np.cumsum(x, -2), np.cumsum(x, 0)[0], np.cumsum(x[0, 0, 0])), T),
    (
        lambda x: (
            np.diff(x),
            np.diff(x, 2, 1),
            np.diff(x, 0),
            np.diff(x, 5),
            np.diff(x, prepend=0, append=x[..., :2]),
        ),
        T,
    ),
    (lambda x: (x.repeat(2), np.repeat(x, 3, 0), np.repeat(x, [2, 0, 3], -1), np.repeat(x, 0), x[0, 0].repeat(2)), M),
    (lambda x: (np.pad(x, 1), np.pad(x, (2, 0)), np.pad(x, ((0, 1), (2, 3)), constant_values=((1, 2), (3, 4)))), M),
    (lambda x, a: (np.pad(x, [[1], [2]], constant_values=a), np.pad(x, 1, constant_values=(a, 2))), M, 1.5),
    (lambda x: [np.pad(x, (4, 1), mode) for mode in ("edge", "reflect", "symmetric", "wrap")], M),
    (lambda x: (np.tril(x), np.triu(x), np.tril(x, -1), np.triu(x, 2), np.tril(x[0, 0])), T),
    (lambda x: (np.diag(x), np.diag(x, 1), np.diag(x, -1), np.diag(x, 7), np.diag(x[0]), np.diag(x[0], -2)), M),
    (lambda x: (x.diagonal(), np.diagonal(x, 1, -1, 0), x.trace(), np.trace(x, -1, 1, 2), np.trace(x[0])), T),
    (lambda x: (x.std(ddof=1), np.var(x, 0, ddof=1), np.sum(x, dtype=float)), M),
    (lambda x: (np.zeros_like(x) + x, np.ones_like(x, shape=3) * x, np.full_like(x, x[0])), M),
    (lambda x: (x.sum(0), x.sum(), x.max(1), x.reshape(3, 0), x.T @ x, x.cumsum(0), np.tile(x, 2), x[:, [0]]), EMPTY),
    (lambda x: x * (x.ndim + x.size + len(x) + x.shape[1] + np.ndim(x) + np.size(x, 1) + np.shape(x)[0]), M),
)
def test_functions(f, args):
    check(f, *args)


@cases(
    (lambda x: (np.tril(x), np.diag(x), np.trace(x), np.pad(x, 1, constant_values=2.5), np.diff(x)), M.astype("f4")),
    (lambda x: (np.triu(x), np.diag(x[0]), np.trace(x), np.pad(x, 1, constant_values=2.5), x.cumsum()), M > 0),
    (lambda x: (np.cumsum(x, dtype="f4"), x.sum(dtype="f4"), x.mean(dtype="f4"), np.stack([x, x], dtype="f4")), M),
)
def test_dtypes(f, args):
    check_values(f, *args)


@pytest.mark.parametrize(
    ("error", "f"),
    [
        (ValueError, lambda x: x @ x),
        (ValueError, lambda x: x @ 2.0),
        (ValueError, lambda x: np.dot(x, x)),
        (ValueError, lambda x: np.inner(x, x.T)),
        (ValueError, lambda x: x.reshape(4, -1)),
        (ValueError, lambda x: x.transpose(0)),
        (ValueError, lambda x: x.squeeze(0)),
        (ValueError, lambda x: np.broadcast_to(x, (3,))),
        (ValueError, lambda x: np.concatenate([x, x.T])),
        (ValueError, lambda x: np.concatenate([x[0, 0], x[0, 0]])),
        (ValueError, lambda x: np.stack([x, x[0]])),
        (ValueError, lambda x: np.split(x, 2, 1)),
        (ValueError, lambda x: np.tile(x, -1)),
        (ValueError, lambda x: x[:0].max()),
        (ValueError, lambda x: x[:0].argmax()),
        (ValueError, lambda x: np.repeat(x, -1)),
        (ValueError, lambda x: np.repeat(x, [1, 2], 1)),
        (ValueError, lambda x: np.pad(x, -1)),
        (ValueError, lambda x: np.diff(x[0, 0])),
        (ValueError, lambda x: np.diag(x[None])),
        (ValueError, lambda x: np.trace(x[0])),
        (ValueError, lambda x: np.diagonal(x, 0, 1, -1)),
        (AxisError, lambda x: np.swapaxes(x, 0, 2)),
        (AxisError, lambda x: np.cumsum(x, 2)),
        (IndexError, lambda x: x[2]),
        (IndexError, lambda x: x[0, 0, 0]),
        (IndexError, lambda x: x[:, [0, 3]]),
        (IndexError, lambda x: x[[0, 1], [0, 1, 2]]),
        (IndexError, lambda x: x[1.0]),
        (IndexError, lambda x: x[np.ones(3, bool)]),
        (IndexError, lambda x: x.take(6)),
        (IndexError, lambda x: x.flat[-7]),
        (TypeError, lambda x: np.pad(x, 1.5)),
        (TypeError, lambda x: np.concatenate([x, x], dtype=int)),
        (TypeError, lambda x: x.argmax((0, 1))),
        (TypeError, lambda x: x & x),
        (TypeError, lambda x: -(x > 0)),
        (TypeError, lambda x: len(x[0, 0])),
        (TypeError, lambda x: list(x[0, 0])),
    ],
)
def test_errors_are_numpys(error, f):
    check_raises(error, f, M)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.5.0", reason="NumPy has no descending=")
def test_sorting_in_descending_order():
    def sorted_in_place(x):
        x = x.copy()
        x.sort(0, descending=True)
        return x

    def orders(x):
        positions = np.argsort(x, descending=True, stable=True), x.argsort(None, descending=True)
        return np.sort(x, descending=True), np.sort(x, descending=False), sorted_in_place(x), positions

    check(orders, normal(3, 4))
    check_values(orders, np.array([[1, np.nan, 3, 1], [-np.inf, 3, np.nan, 3]]))
    check_raises(ValueError, lambda x: np.sort(x, kind="stable", descending=True), normal(3))

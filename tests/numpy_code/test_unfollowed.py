"""What NumPy's protocols cannot see raises with the user's line, and type tests answer as for the value."""

import math
import numbers
import pickle
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.special
import scipy.stats

import funcgrad as fg
from funcgrad.errors import ArgumentError, ConversionError, TracingError
from tests.numpy_code.harness import TRANSFORMS, check, normal, under_scan, under_vmap

M = normal(2, 2)


def assert_raises_at_its_line(error, match, f, transforms=TRANSFORMS):
    for transform in transforms:
        with pytest.raises(error, match=match) as caught:
            transform(f, M)
        assert caught.value.source == (__file__, f.__code__.co_firstlineno)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.zeros(2).__setitem__(0, x[0, 0]),
        lambda x: np.zeros(2).__setitem__(slice(None), x[0]),
        lambda x: np.zeros(2).fill(x[0, 0]),
        lambda x: math.exp(x[0, 0]),
        lambda x: float(x[0, 0]),
        lambda x: complex(x[0, 0]),
        lambda x: np.float64(x[0, 0]),
        lambda x: x[0, 0].item(),
        lambda x: x.tolist(),
        lambda x: np.array([[x[0, 0], 1.0]]),
        lambda x: np.asarray(x),
        lambda x: np.mean([x[0, 0], x[0, 1]]),
        lambda x: np.full(2, x[0, 0]),
        lambda x: np.full_like(M, x[0, 0]),
        lambda x: M.dot(x),
        lambda x: scipy.linalg.inv(x),
        lambda x: scipy.stats.norm.logpdf(x),
        lambda x: scipy.special.logsumexp(x),
        lambda x: M.copy().__iadd__(x),
        lambda x: np.add.at(M.copy(), [0, 1], x),
        lambda x: np.copyto(M.copy(), x),
        lambda x: np.exp(x, out=M.copy()),
    ],
)
def test_conversions(f):
    assert_raises_at_its_line(ConversionError, "zeros_like", f)


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda x: np.shares_memory(x, x), "no memory of its own"),
        (lambda x: np.zeros(2, like=x), "zeros_like"),
        (lambda x: np.add(x, x, signature="dd->d"), "signature"),
        (lambda x: np.quantile(x, 0.5, weights=M, method="inverted_cdf"), "weights"),
        (lambda x: np.pad(x, 1, print), "function"),
        (lambda x: x.astype(object), "object"),
        (lambda x: x.tobytes(), "tobytes"),
        (lambda x: x.view(np.int64), "reinterprets"),
        (lambda x: x.strides, "strides"),
        (lambda x: pickle.dumps(x), "pickled"),
    ],
)
def test_operations_that_are_not_followed(f, match):
    assert_raises_at_its_line(TracingError, match, f)


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda x: x if x[0, 0] > 0 else -x, "fg.cond"),
        (lambda x: M[x[0].argmax()], "fg.numpy.take"),
        (lambda x: x[: x[0].argmax()], "np.arange"),
        (lambda x: np.repeat(x, x.argmax()), "plain integers"),
        (lambda x: np.nonzero(x), "np.where"),
        (lambda x: np.unique(x), "np.sort"),
        (lambda x: x.ravel("K"), "Name the order"),
    ],
)
def test_uses_that_need_one_value(f, match):
    assert_raises_at_its_line(TracingError, match, f, (under_vmap, under_scan))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * np.ma.masked_less(M, 0),
        lambda x: x * np.matrix(M),
        lambda x: np.matrix(M) + x,
        lambda x: x + np.array(["a", "b"]),
    ],
)
def test_operands_that_are_not_plain_arrays(f):
    assert_raises_at_its_line(ArgumentError, "np.asarray|numeric", f)


def test_pandas_objects_are_constant_data():
    def f(x):
        return x * pd.Series([1.0, 2.0]), np.dot(pd.DataFrame(M), x), pd.Series([1.0, 2.0]) - x

    x = normal(2)
    slopes = fg.jacrev(f)(x)
    np.testing.assert_allclose(slopes, [np.diag([1, 2]), M, -np.eye(2)])


def test_an_object_with_its_own_operators_gets_its_turn():
    class Pair:
        __array_ufunc__ = None

        def __rmul__(self, scale):
            return scale * 2, scale * 3

    check(lambda x: x * Pair(), M)


def describe(x):
    kinds = np.ndarray, np.generic, np.floating, float, int, numbers.Real, Iterable
    return [isinstance(x, kind) for kind in kinds], np.isscalar(x), np.iterable(x), np.result_type(x, np.float32)


@pytest.mark.parametrize("x", [M, np.array(1.5), np.float32(1.5), np.float64(1.5), 1.5, 2])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_type_tests_answer_as_for_the_value(transform, x):
    seen = []
    transform(lambda x: seen.append(describe(x)) or x, x)
    assert seen == [describe(x)]


def test_printing_shows_the_value(capsys):
    fg.grad(lambda x: print(x, f"{x[0]:.2f}") or x[0])(np.array([1.0, 2.0]))
    assert capsys.readouterr().out == "[1. 2.] 1.00\n"


def test_assigning_a_shape_raises():
    def f(x):
        x.shape = (3, 1)
        return np.sum(x + np.ones(3))

    with pytest.raises(fg.errors.TracingError, match="reshape"):
        fg.grad(f)(np.ones(3))


@pytest.mark.parametrize("transform", [fg.grad, fg.jit, fg.vmap])
def test_numpys_own_error_gains_the_users_line(transform):
    def f(x):
        return np.sum(x + np.ones(4))

    with pytest.raises(ValueError, match=r"(?s)broadcast.*return np.sum\(x \+ np.ones\(4\)\)"):
        transform(f)(np.ones((2, 3)))


def test_a_write_into_writeable_windows_raises():
    with pytest.raises((TracingError, ValueError), match="read-only"):
        fg.grad(lambda x: np.lib.stride_tricks.sliding_window_view(x, 1, 0, writeable=True).fill(0))(M)

"""Containers and subclasses of arrays that hold traced values, and the checks that libraries make of their input."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import funcgrad as fg
from funcgrad.errors import TracingError
from tests.existing_code.checks import assert_differentiates

X = np.array([0.7, 1.3, 0.4])


class State:
    def __init__(self, x):
        self.position, self.speed = x[0], x[1:]

    def __array__(self, dtype=None, copy=None):
        return np.array([self.position, *self.speed], dtype)


class Weighted(State):
    def sum(self, **_):
        return 3 * self.position


class Metres(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, value):
        self.value = value

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return Metres(getattr(ufunc, method)(*[2 * x.value if isinstance(x, Metres) else x for x in inputs], **kwargs))

    def __array_function__(self, function, types, args, kwargs):
        return Metres(function(*[np.asarray(x.value) if isinstance(x, Metres) else x for x in args], **kwargs))


class FromOne(np.ndarray):
    def __new__(cls, x, scale=1):
        made = np.asarray(x).view(cls)
        made.scale = scale
        return made

    def __array_finalize__(self, source):
        self.scale = getattr(source, "scale", None)

    def __getitem__(self, i):
        return super().__getitem__(i - 1 if type(i) is int else i)

    @property
    def first(self):
        return math.sin(self[1]) * self.scale


def written_through_a_subclass(x):
    y = 2 * x
    z = FromOne(y)
    z *= x
    z[0] = x[1]
    return np.sum(y) + np.asarray(z)[1]


def broadcast_with_integers(x):
    rows = np.arange(2)[:, None].copy()
    stretched, y = np.broadcast_arrays(rows, x)
    rows[0] = 5
    return np.sum(stretched * y)


def checked_as_libraries_do(x):
    y = np.require(x.__array__(), float, ["C", "W"])
    if np.may_share_memory(y, x) and not np.may_share_memory(x[:1], x[1:]) and y.flags.writeable:
        y[0] *= x[1]
    z = np.require(np.broadcast_to(x, (2, 3)), requirements="W")
    z[0] = 0
    return np.sum(x**2) + np.sum(z) * np.outer(x, x).T.flags["F_CONTIGUOUS"]


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.asarray(State(x**2)).sum() + np.array([State(x), State(2 * x)])[1, 0],
        lambda x: np.sum(np.sin(State(x))) + np.sum(x * State(x)) + np.linalg.norm(np.stack([State(x), State(x)])),
        lambda x: np.sum(Weighted(x)),
        lambda x: np.mean(np.sin(Metres(x))).value + np.dot(x, Metres(x)).value,
        lambda x: (x * Metres(x)).value[0] + np.add(x, Metres(X)).value[1],
        lambda x: FromOne(x, x[2]).first + (2 * np.exp(FromOne(x, 3)).copy()).first + FromOne(x).sum(),
        lambda x: np.concatenate([FromOne(x), x])[1] * isinstance(FromOne(x).T, FromOne),
        written_through_a_subclass,
        broadcast_with_integers,
        checked_as_libraries_do,
    ],
)
def test_it_means_what_it_does_in_numpy(f, transform):
    assert_differentiates(fg.adapt(f), f, X, transform)


def test_what_is_refused():
    def frozen(x):
        x.flags.writeable = False

    with pytest.raises(TracingError, match="a view as a matrix"):
        fg.grad(lambda x: x.view(np.matrix).sum())(X)
    with pytest.raises(TracingError, match=r"a change of \.flags"):
        fg.grad(frozen)(X)


def test_a_recursion_is_not_staged_at_each_of_its_levels():
    def even(x):
        if x > 0:
            return even(-x)
        for k in 1, 2, 3, 4, 5, 6, 7, 8:
            x = np.sin(x) if x < -1 / k else np.tanh(x)
        return x

    compiled = fg.jit(fg.adapt(even))
    assert_allclose([compiled(0.3), compiled(-2.0)], [even(0.3), even(-2.0)])
    assert str(fg.explain(fg.adapt(even))(0.3).plan).count("sin") < 40

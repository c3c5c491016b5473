"""Ways to lose a derivative unnoticed. Each is right, or raises with the user's line."""

import array
import functools
import math
import statistics

import numpy as np
import pandas as pd
import pytest

import funcgrad as fg
from funcgrad.errors import FuncgradError
from tests.existing_code.checks import assert_differentiates

X = np.array([0.7, 1.3, 2.1])


def object_array(x):
    boxes = np.empty(3, object)
    for i in range(3):
        boxes[i] = x[i]
    return (boxes * boxes).sum()


def object_array_as_floats(x):
    boxes = np.empty(1, object)
    boxes[0] = x[0]
    return boxes.astype(float)[0] * x[1]


def write_through_view_method(x):
    y = x.copy()
    y.view()[0] = x[1] ** 2
    return y @ y


def copied_to(x):
    target = np.zeros(3)
    np.copyto(target, x, where=X > 1)
    return target @ x


def overwritten(size, through_view):
    def f(x):
        buffer = np.ones(size)
        view = buffer[:]
        total = np.mean(buffer * x[0] ** 2)
        (view if through_view else buffer)[:] = 5.0
        return total + np.mean(buffer * x[1])

    return f


def overwritten_index(x):
    index = np.array([0, 1])
    picked = x[index]
    index[:] = 2
    return picked @ x[index]


def cached(x):
    square = functools.cache(lambda y: y * y)
    return square(x[0]) + square(x[1])


def memoised_by(key):
    def f(x):
        memo = {}
        twin = x[1] - X[1] + X[0]
        return sum(memo.setdefault(key(y), y * y) for y in (x[0], twin))

    return f


def alias_of_a_plain_array(x):
    total = X * 2
    holder = [total]
    total += x
    return holder[0] @ x


def add_into(total, x):
    total += x


def plain_array_of_the_caller(x):
    total = X * 2
    add_into(total, x)
    return total @ x


def view_of_a_plain_array(x):
    total = X * 2
    tail = total[1:]
    total += x
    return tail @ tail


def base_of_a_plain_view(x):
    total = X * 2
    tail = total[1:]
    tail += x[1:]
    return total @ total


def memory_of_a_new_array(x):
    a = np.zeros(3)
    raw = np.frombuffer(a.data)
    a[:] = x
    return raw @ x


def windows_of_a_new_array(x):
    a = np.zeros(3)
    windows = np.lib.stride_tricks.sliding_window_view(a, 2)
    a[:] = x
    return (windows**2).sum()


def iterator_of_a_new_array(x):
    a = np.zeros(3)
    with np.nditer(a, op_flags=["readwrite"]) as entries:
        for entry, y in zip(entries, x, strict=True):
            entry[...] = y
    return a @ a


def integer_target(x):
    a = np.zeros(3, int)
    a[:] = x
    return a @ x


def entry_of_an_integer_target(x):
    a = np.zeros(3, int)
    a[0] = x[2]
    return a @ x


ATTEMPTS = [
    lambda x: math.exp(x[0]) + math.sqrt(x[1]),
    lambda x: math.floor(x[1]) * x[0] + math.ceil(x[2]) + int(x[2]) + round(x[1]),
    lambda x: math.modf(x[1])[0] + math.frexp(x[2])[0],
    lambda x: math.ldexp(x[0], 2) + math.remainder(x[2], 1),
    lambda x: math.fmod(x[2], x[1]) + math.copysign(x[0], -1),
    lambda x: x[0] ** 2 if math.isclose(x[0], 0.7, rel_tol=0.1) and math.isfinite(x[1]) else x[1],
    lambda x: x[0].item() * x[1],
    lambda x: sum(x.tolist()) * x[0],
    lambda x: statistics.fmean(x) * x[0],
    lambda x: array.array("d", x)[0] * x[1],
    lambda x: np.vectorize(lambda y: y * y)(x).sum(),
    lambda x: np.vectorize(math.exp, otypes=[float])(x).sum(),
    lambda x: np.vectorize(lambda y: y * x[0])(X).sum(),
    lambda x: np.frompyfunc(lambda y: y * x[0], 1, 1)(X).sum(),
    lambda x: np.apply_along_axis(lambda row: row @ x, 1, np.eye(3)).sum(),
    lambda x: np.fromfunction(lambda i: i * x, (3,)).sum(),
    lambda x: np.array([x[0], x[1]], dtype=object).prod(),
    object_array,
    object_array_as_floats,
    lambda x: x.view(np.float64) @ x,
    lambda x: x.view(np.ndarray) @ x,
    lambda x: x[:2].view(complex)[0].imag * x[0],
    write_through_view_method,
    lambda x: np.full_like(X, x[0]) @ x,
    lambda x: np.full_like(x, x[0]) @ x,
    lambda x: np.full(3, x[0]) @ x,
    lambda x: np.linspace(0, x[0], 3) @ x,
    lambda x: np.arange(x[0], 3.0).sum(),
    lambda x: np.pad(X, 1, constant_values=x[0]).sum(),
    lambda x: np.interp(1.0, X, X, left=x[0]) + np.interp(0.0, X, X, left=x[0]),
    lambda x: np.sum(X, initial=x[0]),
    lambda x: X.clip(x[0] + 0.1, x[2] - 0.1).sum(),
    lambda x: np.nan_to_num(X * np.nan, nan=x[0]).sum(),
    lambda x: np.random.default_rng(0).normal(x[0], x[1]),
    lambda x: pd.Series([x[0], x[1]]).sum(),
    lambda x: x @ x if isinstance(x, np.ndarray) and isinstance(x[0], float) and np.isscalar(x[0]) else x[0],
    copied_to,
    *(overwritten(size, through_view) for size in (3, 20_000) for through_view in (False, True)),
    overwritten_index,
    cached,
    memoised_by(lambda y: y),
    memoised_by(lambda y: y.tobytes()),
    alias_of_a_plain_array,
    plain_array_of_the_caller,
    view_of_a_plain_array,
    base_of_a_plain_view,
    memory_of_a_new_array,
    windows_of_a_new_array,
    iterator_of_a_new_array,
    integer_target,
    entry_of_an_integer_target,
]


@pytest.mark.parametrize("f", ATTEMPTS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
@pytest.mark.parametrize("prepare", [lambda f: f, fg.adapt], ids=["plain", "adapted"])
def test_right_or_raises(f, prepare):
    try:
        assert_differentiates(prepare(f), f, X)
    except FuncgradError as error:
        assert error.source.file == __file__
        assert error.source.line < test_right_or_raises.__code__.co_firstlineno

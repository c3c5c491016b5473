"""`jit` traces again when something that the function read has changed, and only then."""

import argparse
import array
import collections
import contextvars
import dataclasses
import functools
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import funcgrad as fg

X = np.arange(3.0)
SCALE = 2.0


class Plain:
    shared = 2.0

    def __init__(self, value=2.0):
        self.value = value

    @property
    def doubled(self):
        return 2 * self.value


class Slotted:
    __slots__ = ("value",)


def holding(owner):
    owner.value = 2.0
    return owner


def attribute(owner):
    return holding(owner), lambda o: o.value, lambda o: setattr(o, "value", 3.0)


def entry(owner, key):
    return owner, lambda o: float(o[key]), lambda o: o.__setitem__(key, 3)


def read_only(x):
    x.flags.writeable = False
    return x


def unlock_and_write(x):
    x.flags.writeable = True
    x[0] = 3


def module():
    return holding(types.ModuleType("settings"))


def value_of(owner):
    return owner.value


def cached(owner):
    return functools.lru_cache(0)(lambda: owner.value)


# An object, how a function reads it, and how it is changed.
STATES = {
    "attribute": lambda: attribute(Plain()),
    "slot": lambda: attribute(Slotted()),
    "class attribute": lambda: attribute(type("Settings", (), {})),
    "inherited": lambda: (
        type("B", (type("A", (Plain,), {}),), {})(),
        lambda o: o.shared,
        lambda o: setattr(type(o).__base__, "shared", 3.0),
    ),
    "property": lambda: (Plain(), lambda o: o.doubled, lambda o: setattr(o, "value", 3.0)),
    "function attribute": lambda: attribute(lambda: None),
    "namespace": lambda: attribute(types.SimpleNamespace()),
    "argparse": lambda: attribute(argparse.Namespace()),
    "thread local": lambda: attribute(threading.local()),
    "module": lambda: attribute(module()),
    "module in a list": lambda: ([module()], lambda o: value_of(o[0]), lambda o: setattr(o[0], "value", 3.0)),
    "getattr": lambda: (module(), lambda o: getattr(o, "extra", 1.0), lambda o: setattr(o, "extra", 3.0)),
    "context variable": lambda: (contextvars.ContextVar("v", default=2.0), lambda o: o.get(), lambda o: o.set(3.0)),
    "dict": lambda: entry({"a": 2.0}, "a"),
    "new key": lambda: ({}, lambda o: o.get("a", 1.0), lambda o: o.update(a=3.0)),
    "chain map": lambda: entry(collections.ChainMap({"a": 2.0}), "a"),
    "user dict": lambda: entry(collections.UserDict(a=2.0), "a"),
    "list": lambda: entry([1.0, 2.0], 1),
    "append": lambda: ([2.0], sum, lambda o: o.append(1.0)),
    "set": lambda: ({2.0}, sum, lambda o: o.add(1.0)),
    "bytearray": lambda: entry(bytearray([2]), 0),
    "array.array": lambda: entry(array.array("d", [2]), 0),
    "small array": lambda: entry(np.ones(4), 2),
    "large array": lambda: entry(np.ones(50_000), 40_000),
    "view": lambda: (np.ones(50_000)[::2], np.sum, lambda o: o.base.fill(3)),
    "read-only view": lambda: (read_only(np.ones(9)[2:]), np.sum, lambda o: o.base.fill(3)),
    "made writable": lambda: (read_only(np.ones(4)), np.sum, unlock_and_write),
    "object array": lambda: (np.array([Plain()]), lambda o: o[0].value, lambda o: setattr(o[0], "value", 3.0)),
    "polynomial": lambda: (np.polynomial.Polynomial([1.0, 2.0]), lambda o: o(2.0), lambda o: o.coef.fill(3)),
    "series": lambda: entry(pd.Series([1.0, 2.0]), 1),
    "data frame": lambda: (
        pd.DataFrame({"a": [1.0, 2.0]}),
        lambda o: o["a"].sum(),
        lambda o: o.loc.__setitem__((0, "a"), 3.0),
    ),
    "sparse": lambda: (scipy.sparse.csr_array(np.eye(2)), lambda o: o.sum(), lambda o: o.data.fill(3)),
}


def check(f, change):
    traces = []
    compiled = fg.jit(lambda x: (traces.append(None), f(x))[1])
    before = f(X)
    for _ in range(3):
        np.testing.assert_array_equal([compiled(X), f(X)], [before] * 2)
    change()
    after = f(X)
    assert np.any(after != before)
    for _ in range(3):
        np.testing.assert_array_equal(compiled(X), after)
    assert len(traces) == 2


@pytest.mark.parametrize("name", STATES)
def test_state(name):
    state, read, change = STATES[name]()
    check(lambda x: x * read(state), lambda: change(state))


@pytest.mark.parametrize("read", [lambda: SCALE, lambda: globals()["SCALE"]])
def test_global(read, monkeypatch):
    check(lambda x: x * read(), lambda: monkeypatch.setitem(globals(), "SCALE", 3.0))


def test_each_thread_has_its_own_local():
    local = holding(threading.local())
    f = fg.jit(lambda x: x * local.value)
    with ThreadPoolExecutor(1) as other:
        other.submit(setattr, local, "value", 3.0).result()
        assert [f(1.0), other.submit(f, 1.0).result(), f(1.0)] == [2, 3, 2]


def test_cell():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    check(lambda x: x * scale, change)


@pytest.mark.parametrize(
    "wrap",
    [
        cached,
        lambda o: functools.partial(value_of, o),
        lambda o: types.MethodType(value_of, o),
        lambda o: functools.partial(lambda ref: ref().value, weakref.ref(o)),
        lambda o: fg.jit(lambda: o.value),
        lambda o: functools.partial(fg.grad(lambda x: x * o.value), 1.0),
    ],
)
def test_behind_a_wrapper(wrap):
    owner = Plain()
    read = wrap(owner)
    check(lambda x: x * read(), lambda: setattr(owner, "value", 3.0))


def test_custom_rule_and_what_it_reads():
    owner, identity = Plain(), fg.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * owner.value,))
    slope = fg.grad(lambda x: identity(x).sum())
    check(slope, lambda: setattr(owner, "value", 3.0))
    check(slope, lambda: identity.defvjp(lambda x: (x, None), lambda _, g: (-g,)))
    outside = functools.partial(fg.grad(lambda x, f: f(x).sum()), f=fg.jit(identity))
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * owner.value,))
    for owner.value in (4.0, 5.0):
        np.testing.assert_array_equal(outside(X), [owner.value] * 3)


def test_static_argument_and_the_class_of_a_tree():
    @dataclasses.dataclass
    class Model:
        w: float
        gain = 2.0

    owner, f = Plain(), fg.jit(lambda model, owner: model.w * model.gain * owner.value, static_argnums=1)
    assert f(Model(1.0), owner) == 4
    owner.value = 3.0
    assert f(Model(1.0), owner) == 6
    Model.gain = 5.0
    assert f(Model(1.0), owner) == 15


def test_closed_over_tracer_is_not_kept():
    box = [None]
    f = fg.jit(lambda x: np.sum(x * box[0] ** 2))

    def loss(w):
        box[0] = w
        return f(X)

    assert [fg.grad(loss)(w) for w in (1.0, 2.0)] == [6, 12]


@pytest.mark.parametrize(
    "draw",
    [
        np.random.default_rng(0).normal,
        np.random.RandomState(0).rand,
        random.Random(0).random,
        lambda: np.random.rand(),
        lambda: random.random(),
    ],
)
def test_random_draws_are_refused(draw):
    with pytest.raises(fg.errors.TracingError, match="pass it in"):
        fg.jit(lambda x: x + draw())(X)

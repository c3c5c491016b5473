"""Random programs that read objects, containers and changing state, under `jit`, `scan` and `grad`.

`FUNCGRAD_EXAMPLES=2000` tries more of them.
"""

import collections
import contextvars
import dataclasses
import functools
import os
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.errors import FuncgradWarning, TracingError
from tests.transforms.checks import differences

SEEDS = range(int(os.environ.get("FUNCGRAD_EXAMPLES", 30)))


class Plain:
    @property
    def through_property(self):
        return self.value

    def get(self):
        return self.value


class Slotted:
    __slots__ = ("value",)


@dataclasses.dataclass
class Record:
    value: object


def holding(owner, value):
    owner.value = value
    return owner


def variable(value):
    found = contextvars.ContextVar("found")
    found.set(value)
    return found


def behind_a_proxy(value):
    return (owner := holding(Plain(), value)), weakref.proxy(owner)


# How to put a value in a holder, the code that reads it from `{}`, and the code that replaces it with `new`.
HOLDERS = [
    (lambda x: [0, x], "{}[1]", "{}[1] = new"),
    (lambda x: [x], "{}[len({}) - 1]", "{}.append(new)"),
    (lambda x: {"k": x}, "{}['k']", "{}['k'] = new"),
    (lambda x: {"k": x}, "{}.get('other', {}['k'])", "{}['other'] = new"),
    (lambda x: {"k": x}, "next(iter({}.values()))", "{}.clear(); {}['z'] = new"),
    (lambda x: collections.deque([x]), "{}[0]", "{}.appendleft(new)"),
    (lambda x: collections.ChainMap({}, {"k": x}), "{}['k']", "{}['k'] = new"),
    (lambda x: (d := {"k": x}, types.MappingProxyType(d)), "{}[1]['k']", "{}[0]['k'] = new"),
    (lambda x: holding(Plain(), x), "{}.value", "{}.value = new"),
    (lambda x: holding(Plain(), x), "{}.through_property", "{}.value = new"),
    (lambda x: holding(Plain(), x), "{}.get()", "{}.value = new"),
    (lambda x: holding(Plain(), x), "getattr({}, 'eulav'[::-1])", "{}.value = new"),
    (lambda x: holding(Plain(), x), "vars({})['value']", "{}.value = new"),
    (lambda x: type("Shared", (), {"value": staticmethod(x)})(), "{}.value", "{}.value = new"),
    (lambda x: holding(Slotted(), x), "{}.value", "{}.value = new"),
    (lambda x: holding(threading.local(), x), "{}.value", "{}.value = new"),
    (lambda x: holding(types.ModuleType("settings"), x), "{}.value", "{}.value = new"),
    (lambda x: types.SimpleNamespace(value=x), "{}.value", "{}.value = new"),
    (Record, "{}.value", "{}.value = new"),
    (variable, "{}.get()", "{}.set(new)"),
    (behind_a_proxy, "{}[1].value", "{}[0].value = new"),
    (lambda x: functools.cache(lambda: [x]), "{}()[0]", "{}()[0] = new"),
    (lambda x: functools.partial(lambda box: box[0], [x]), "{}()", "{}.args[0][0] = new"),
    (lambda x: lambda: x, "{}()", "{}.__closure__[0].cell_contents = new"),
]
NUMBERS = [
    (float, "{}", None),
    (lambda x: np.full(3, x), "{}", "{}[1] = new"),
    (lambda x: np.full(20_000, x), "{}[7]", "{}[7] = new"),
    (lambda x: np.array([(x, 1)], [("a", float), ("b", int)]), "{}['a'][0]", "{}['a'] = new"),
    (lambda x: np.ma.array([x, 1.0]), "{}.sum()", "{}[0] = new"),
]


class Program:
    """A function `f(x, y)` of two arrays, with the statements that change what it reads."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.names = {"np": np, "log": []}
        self.changes = []
        reads = [self._nested(f"g{i}") for i in range(3)]
        lines = [f"x = np.sin(x * {reads[0]}) + y", f"y = y * {reads[1]}", f"x = x + np.tanh({reads[2]} * y)"]
        lines += rng.choice(["log.append(1)", "x[0] *= 2", "x += y[::-1]", "pass"], 2).tolist()
        rng.shuffle(lines)
        if self.changes and (stateful := rng.random() < 0.3):
            read, change = self.changes[0]
            lines += [f"new = np.max({read}) * 1.25", change]
        self.stateful = bool(self.changes and stateful)
        self.source = "def f(x, y):\n" + "".join(f"    {line}\n" for line in [*lines, "return x * y"])
        exec(self.source, self.names)
        self.f = self.names["f"]

    def _nested(self, name):
        make, read, change = NUMBERS[self.rng.integers(len(NUMBERS))]
        value, layers = make(self.rng.uniform(0.5, 1.5)), []
        for i in self.rng.integers(len(HOLDERS), size=self.rng.integers(1, 4)):
            value = HOLDERS[i][0](value)
            layers.append(HOLDERS[i][1:])
        self.names[name] = value
        for layer_read, layer_change in reversed(layers):
            replace, name = layer_change.replace("{}", name), layer_read.replace("{}", name)
        self.changes.append((read.replace("{}", name), change.replace("{}", name) if change else replace))
        return self.changes[-1][0]

    def change(self, step):
        exec(self.changes[step % 3][1], self.names, {"new": 0.3 + step / 7})


def looped(f, x, y):
    for _ in range(3):
        x = f(x.copy(), y.copy())
    return x


def scanned(f, x, y):
    return fg.scan(lambda x, _: (f(x, y.copy()), None), x, length=3)[0]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("transform", ["jit", "scan", "grad", "aliased"])
def test_against_plain_python(seed, transform):
    ours, plain = Program(seed), Program(seed)
    if ours.stateful and transform == "grad":
        ours.stateful = False  # differences would run it many times, so compare values
        runs = lambda x, y: fg.vjp(ours.f, x, y)[0], plain.f
    else:
        jitted = fg.jit(ours.f)
        runs = {
            "jit": (jitted, plain.f),
            "scan": (functools.partial(scanned, ours.f), functools.partial(looped, plain.f)),
            "grad": (
                fg.jit(fg.grad(lambda x, y: ours.f(x, y).sum())),
                lambda x, y: differences(lambda x: plain.f(x, y.copy()).sum(), x),
            ),
            "aliased": (lambda x, y: jitted(x, x[::-1]), lambda x, y: plain.f(x, x[::-1])),
        }[transform]
    x, y = np.array([0.3, 0.5, 0.9]), np.array([0.7, 0.2, 0.4])
    with warnings.catch_warnings(action="error", category=FuncgradWarning):
        for step in range(6):
            try:
                actual = runs[0](x.copy(), y.copy())
            except TracingError:
                assert ours.stateful, ours.source
                return
            np.testing.assert_allclose(actual, runs[1](x.copy(), y.copy()), 1e-6, 1e-8, err_msg=ours.source)
            if step:
                ours.change(step), plain.change(step)

"""What `jit` watches is what ran: nothing that the function read is missed, and nothing else costs anything."""

import argparse
import collections
import copy
import ctypes
import dataclasses
import functools
import gc
import importlib.util
import math
import multiprocessing
import operator
import os
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import mpmath
import numpy as np
import pytest
import scipy.stats

import funcgrad as fg
from funcgrad.watching.reads import Reads
from tests.transforms.checks import calls_made

X = np.arange(3.0)
ABSENT_NAME = "FUNCGRAD_TEST_RATE"


class Box:
    def __init__(self, **members):
        self.__dict__ = members


class Measured(np.ndarray):
    """As astropy's `Quantity` does, it refuses to give its bytes."""

    def tobytes(self, order="C"):
        raise NotImplementedError


@dataclasses.dataclass
class Record:
    value: float


def assign(owner, name="value", value=3.0):
    return lambda: setattr(owner, name, value)


def behind_a_cache(maxsize):
    settings = functools.lru_cache(maxsize)(lambda: Box(value=2.0))
    return lambda: settings().value, lambda: setattr(settings(), "value", 3.0)


def cleared_cache():
    source = [2.0]
    value = functools.cache(lambda: source[0])
    return value, lambda: (source.insert(0, 3.0), value.cache_clear(), value())


def metaclass():
    meta = type("Meta", (type,), {"value": 2.0})
    cls = meta("Settings", (), {})
    return lambda: cls.value, assign(meta)


def shadowed_default():
    owner = type("Settings", (), {"value": 2.0})()
    return lambda: owner.value, assign(owner)


def weak_proxy():
    proxy = weakref.proxy(owner := Box(value=2.0))
    return lambda: proxy.value, assign(owner)


def view_of(view):
    table = {"a": 2.0}
    seen = view(table)
    return lambda: len(str([*seen])), lambda: table.update(bb=30.0)


def mask():
    a = np.ma.array(np.arange(1e4), mask=np.zeros(10_000, bool))
    return lambda: a.mean(), lambda: a.__setitem__(slice(5000), np.ma.masked)


def record(dtype, size):
    table = np.ones(size, [("a", float), ("b", dtype)])
    row = table[1]
    return lambda: row["a"] + table["b"][0], lambda: table["a"].fill(3)


def buffer(make):
    memory = make()
    return lambda: float(memory[0]), lambda: operator.setitem(memory, 0, 3)


def subclass():
    a = np.ones(3).view(Measured)
    return lambda: float(np.asarray(a)[0]), lambda: a.fill(3)


def through(read):
    owner = Box(value=2.0, w1=Box(value=2.0))
    return lambda: read(owner), lambda: (assign(owner)(), assign(owner.w1)())


def matched(owner):
    match owner:
        case Box(value=value):
            return value


def in_a_thread(owner):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: owner.value).result()


def given_to_a_transform():
    model = Record(2.0)
    return lambda: sum(fg.tree.leaves(model)), assign(model)


def order():
    table = collections.OrderedDict(a=2.0, b=3.0)
    return lambda: next(iter(table.values())), lambda: table.move_to_end("a")


def default():
    def read(value=2.0):
        return value

    return read, assign(read, "__defaults__", (3.0,))


def edited_code():
    read = lambda: 2.0  # noqa: E731
    return read, assign(read, "__code__", (lambda: 3.0).__code__)


def operator_with_a_closure():
    owner = Box(value=2.0)
    number = type("Number", (), {"__neg__": lambda self: owner.value})()
    return lambda: -number, assign(owner)


def frozen_distribution():
    prior = scipy.stats.norm(loc=np.ones(1))
    return lambda: prior.logpdf(0.5)[0], lambda: prior.kwds["loc"].fill(3)


def inner_jit_that_is_already_traced():
    owner = Box(value=2.0)
    inner = fg.jit(lambda: owner.value)
    inner()
    return inner, assign(owner)


def new_option(read):
    options = argparse.Namespace(rate=2.0)
    return lambda: read(options), assign(options)


def new_attribute_of_a_function():
    def read():
        return getattr(read, "value", 2.0)

    return read, assign(read)


def event():
    flag = threading.Event()
    return lambda: 2.0 + flag.is_set(), flag.set


def shared_value():
    shared = multiprocessing.Value("d", 2.0)
    return lambda: shared.value, assign(shared)


def python_ufunc():
    owner = Box(value=2.0)
    scaled = np.frompyfunc(lambda t: t * owner.value, 1, 1)
    return lambda: scaled(1.0), assign(owner)


STATES = {
    "new entry of vars": lambda: new_option(lambda o: sum(vars(o).values())),
    "new entry of a namespace": lambda: new_option(lambda o: 2.0 + ("value" in o)),
    "new attribute of a function": new_attribute_of_a_function,
    "event": event,
    "shared value": shared_value,
    "ufunc": python_ufunc,
    "eval": lambda: through(lambda o: eval("o.value")),
    "cache": lambda: behind_a_cache(None),
    "bounded cache": lambda: behind_a_cache(4),
    "cleared cache": cleared_cache,
    "metaclass": metaclass,
    "shadowed default": shadowed_default,
    "weak proxy": weak_proxy,
    **{view.__name__: functools.partial(view_of, view) for view in (dict.keys, dict.values, dict.items)},
    "mapping proxy": lambda: view_of(types.MappingProxyType),
    "mask": mask,
    "record": lambda: record(int, 3),
    "large record": lambda: record(int, 10_000),
    "record with objects": lambda: record(object, 3),
    "memoryview": lambda: buffer(lambda: memoryview(bytearray(2))),
    "ctypes": lambda: buffer(ctypes.c_double * 2),
    "subclass": subclass,
    "computed name": lambda: through(lambda o: getattr(o, "".join(["val", "ue"]))),
    "computed name on the way": lambda: through(lambda o: getattr(o, f"w{1}").value),
    "vars": lambda: through(lambda o: next(iter(vars(o).values()))),
    "attrgetter": lambda: through(operator.attrgetter("w1.value")),
    "format": lambda: through(lambda o: float("{0.value}".format(o))),  # noqa: UP030, UP032
    "copy": lambda: through(lambda o: copy.deepcopy(o).w1.value),
    "match": lambda: through(matched),
    "thread": lambda: through(in_a_thread),
    "tree": given_to_a_transform,
    "order": order,
    "default": default,
    "edited code": edited_code,
    "operator": operator_with_a_closure,
    "frozen distribution": frozen_distribution,
    "inner jit": inner_jit_that_is_already_traced,
}


@pytest.fixture(params=["as usual", "observed", "under a debugger"])
def hook(request, monkeypatch):
    before = sys.gettrace()
    sys.settrace((lambda *_: None) if request.param == "under a debugger" else None)
    if request.param != "as usual":
        monkeypatch.setattr(Reads, "is_exact", lambda self: self.guessing and self.limit == math.inf)
    yield
    sys.settrace(before)


def check(read, change):
    traces = []
    compiled = fg.jit(lambda x: (traces.append(None), x * read())[1])
    first = compiled(X), read()
    count = len(traces)
    np.testing.assert_array_equal([first[0], compiled(X)], [X * first[1]] * 2)
    assert len(traces) == count <= 2
    change()
    assert read() != first[1]
    np.testing.assert_array_equal(compiled(X), X * read())


@pytest.mark.parametrize("name", STATES)
def test_a_change_is_noticed(name, hook):
    check(*STATES[name]())


def test_the_environment(monkeypatch, hook):
    check(lambda: float(os.environ.get(ABSENT_NAME, "2")), lambda: monkeypatch.setenv(ABSENT_NAME, "3"))
    check(lambda: float(os.getenv(ABSENT_NAME)), lambda: monkeypatch.setenv(ABSENT_NAME, "4"))


@pytest.mark.parametrize("folder", ["mine", "site-packages"])
def test_a_module_that_is_named_like_a_standard_one(tmp_path, folder):
    path = tmp_path / folder / "wave.py"
    path.parent.mkdir()
    path.write_text("speed = 2.0\nclass Medium:\n    density = 1.0\ndef read():\n    return speed * Medium.density\n")
    spec = importlib.util.spec_from_file_location("wave", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    check(module.read, assign(module, "speed"))
    check(module.read, assign(module.Medium, "density"))


def test_what_is_not_read_causes_no_trace():
    trainer, table, traces = Box(rate=2.0, step=0, data=np.ones(9), verbose=False), {"a": 1.0, "b": 1.0}, []

    @fg.jit
    def f(x):
        traces.append(None)
        if trainer.verbose:
            print(trainer.step, trainer.data)
        return x * trainer.rate * table["a"] * len(trainer.data)

    for trainer.step in range(6):
        trainer.data += 1
        trainer.rate, table["b"] = float("2"), float(trainer.step)
        assert f(1.0) == 18
    assert len(traces) <= 2


def test_a_bounded_cache_may_evict_what_the_function_did_not_use():
    source, traces = [2.0], []
    scaled = functools.lru_cache(8)(lambda k: k * source[0])
    for k in range(8):
        scaled(k)
    f = fg.jit(lambda x: (traces.append(None), x * scaled(3))[1])
    for k in range(10, 17):
        assert f(1.0) == 6
        scaled(k)
    assert len(traces) == 1
    source[0] = 5.0
    scaled(20)  # evicts the entry that was used
    assert f(1.0) == 15


def test_naming_a_package_or_a_large_container_costs_nothing():
    def work(f):
        compiled = fg.jit(f)
        return np.array([calls_made(lambda: compiled(X)) for _ in range(2)])

    records = [{"y": 2.0, "x": np.ones(2)} for _ in range(10_000)]
    work(lambda x: 2 * x)
    plain = work(lambda x: 2 * x)
    assert all(work(lambda x: x if isinstance(x, mpmath.mpf) else 2 * x) < 2 * plain)
    assert all(work(lambda x: records[0]["y"] * x) < 2 * plain)


@pytest.mark.parametrize("size", [10, 20_000])
def test_traces_that_share_a_workspace(size):
    workspace, traces = np.zeros(2 * size), []

    @fg.jit
    def mean(x):
        traces.append(None)
        w = workspace[: len(x)]
        w[:] = 1 / len(x)
        return w @ x

    for _ in range(2):
        traces.clear()
        np.testing.assert_allclose([mean(np.ones(size * (1 + i % 2))) for i in range(6)], 1)
    assert not traces


def test_a_thread_never_gets_a_trace_that_is_another_threads():
    local, inside, gate = threading.local(), threading.Event(), threading.Event()

    @fg.jit
    def f(x):
        if local.rate == 20.5:
            inside.set()
            gate.wait(60)
        return x * local.rate

    def first():
        local.rate = 20.5
        return f(X), f(X[:2])

    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(first)
        inside.wait(60)
        local.rate = 30.5
        np.testing.assert_array_equal(f(X[:2]), 30.5 * X[:2])
        gate.set()
        np.testing.assert_array_equal(results.result()[1], 20.5 * X[:2])


def test_a_change_by_another_thread_during_the_trace_is_not_missed_or_blamed():
    owner, read, changed = Box(value=2.0), threading.Event(), threading.Event()

    def other():
        read.wait(60)
        owner.value = 3.0
        changed.set()

    @fg.jit
    def f(x):
        y = x * owner.value
        read.set()
        changed.wait(60)
        return y

    threading.Thread(target=other).start()
    assert [f(1.0), f(1.0)] == [2, 3]


def test_the_hook_is_left_as_it_was(hook):
    before = sys.gettrace()
    fg.jit(lambda x: fg.jit(np.sin)(x))(X)
    with pytest.raises(ZeroDivisionError):
        fg.jit(lambda x: 1 / 0)(X)
    assert sys.gettrace() is before


def test_the_garbage_collectors_callbacks_are_not_the_functions():
    data, traces, collections = np.ones(50_000), [], Box(count=0)

    def note(phase, info):
        collections.count = collections.count + time.time()

    @fg.jit
    def f(x):
        traces.append([[] for _ in range(5000)])
        return x * data[0]

    gc.callbacks.append(note)
    try:
        assert [f(1.0), gc.collect() * 0, f(2.0)] == [1, 0, 2]
    finally:
        gc.callbacks.remove(note)
    assert len(traces) == 1 and gc.isenabled()


@pytest.mark.parametrize("namespace", [types.SimpleNamespace, argparse.Namespace])
def test_namespaces_that_are_compared_or_spelled(namespace, hook):
    options, defaults = namespace(rate=2.0), namespace(rate=2.0)
    check(lambda: 1.0 + (options == defaults), assign(options, "rate"))
    check(lambda: len(repr(defaults)), assign(defaults, "other"))

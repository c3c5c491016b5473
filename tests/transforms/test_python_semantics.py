"""Ordinary Python gives under a transform what it gives on plain values, or raises."""

import collections
import contextlib
import copy
import dataclasses
import enum
import math
import numbers
import operator
import warnings
from collections.abc import Hashable, Iterable, Sized

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.control.backend import interpreting
from funcgrad.errors import FuncgradError, TracingError, TracingWarning

X = np.array([1.0, 2.0, 4.0])
pytestmark = pytest.mark.filterwarnings("error::funcgrad.errors.FuncgradWarning")

VALUES = [
    2.5,
    -1.5,
    3,
    -7,
    np.float32(2.5),
    np.float64(-1.5),
    np.int64(3),
    np.int8(-7),
    np.array(2.5),
    X,
    X.astype(int),
]
NAMES = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le eq ne gt ge matmul"
BINARY = {name: getattr(operator, name) for name in NAMES.split()}
USES = {
    **{name: lambda x, op=op: op(x, 2) for name, op in BINARY.items()},
    **{f"reflected {name}": lambda x, op=op: op(2, abs(x)) for name, op in BINARY.items()},
    **{f"{name} of bools": lambda x, op=op: op(x > -9, x < 9) for name, op in BINARY.items()},
    **{f.__name__: f for f in (abs, bool, int, round, len, list, sum, min, max, any, all, sorted, callable)},
    **{f.__name__: f for f in (operator.neg, operator.pos, operator.invert, operator.index, operator.not_)},
    **{f.__name__: f for f in (math.floor, math.ceil, math.trunc, copy.copy, copy.deepcopy, np.iterable, np.isscalar)},
    **{f"has {name}": lambda x, name=name: hasattr(x, name) for name in ("__iter__", "__len__", "__setitem__")},
    **{
        f"is {kind.__name__}": lambda x, kind=kind: isinstance(x, kind)
        for kind in (float, int, np.ndarray, np.generic, numbers.Real, numbers.Integral, Iterable, Sized, Hashable)
    },
    "minus a bool": lambda x: -(x > -9),
    "plus a bool": lambda x: +(x > -9),
    "a bool times a float": lambda x: (x > 0) * 0.5 * np.ones(2, np.float32).sum(),
    "is_integer": lambda x: x.is_integer(),
    "bit_length": lambda x: x.bit_length(),
    "divmod": lambda x: divmod(x, 2),
    "round to a place": lambda x: round(x, 0),
    "times a list": lambda x: len([1, 2, 3] * x),
    "a tuple times": lambda x: len(x * (1, 2, 3)),
    "a string times": lambda x: len("ab" * x),
    "equals a list": lambda x: x == [2.5, 3, 4],
    "equals None": lambda x: x == None,  # noqa: E711
    "in a list": lambda x: x in [3, 2.5],
    "contains": lambda x: 2 in x,
    "reversed": lambda x: list(reversed(x)),
    "range": lambda x: len(range(x)),
    "list index": lambda x: list(range(9))[x],
    "real and imag": lambda x: (x.real, x.imag, x.conjugate()),
    "format": lambda x: len(f"{x}") + len(str(x)),
    "new axis": lambda x: x[None],
}


def outcome(run):
    try:
        with np.errstate(all="ignore"):
            return fg.tree.map(np.asarray, fg.tree.map(np.asarray, run(), is_leaf=lambda x: type(x) is bool))
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        return error


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("transform", ["jit", "jvp"])
def test_special_methods_and_builtins(name, transform):
    use = USES[name]
    for x in VALUES:
        if transform == "jvp" and np.asarray(x).dtype.kind != "f":
            continue
        if isinstance(expected := outcome(lambda x=x: use(x)), Exception):
            continue
        with interpreting():
            traced = fg.jit(use) if transform == "jit" else lambda x: fg.jvp(use, (x,), (x,))[0]
            actual = outcome(lambda x=x, traced=traced: traced(x))
        if isinstance(actual, Exception):
            assert isinstance(actual, FuncgradError), (x, actual)
        else:
            np.testing.assert_equal(actual, expected, err_msg=repr(x))
            assert fg.tree.map(lambda a: a.dtype, actual) == fg.tree.map(lambda a: a.dtype, expected), x


def test_a_scalar_is_not_iterable_but_can_be_indexed():
    def f(x):
        with pytest.raises(TypeError, match="not iterable"):
            iter(x[0])
        return x[0][None][0] * x[1][()]

    assert fg.grad(f)(X).tolist() == [2, 1, 0]


def test_a_list_times_a_traced_int_is_a_longer_list():
    def f(x):
        return sum([x[0]] * x.astype(int)[2])

    assert fg.grad(f)(X).tolist() == [4, 0, 0]
    assert fg.jit(lambda n: sum([0.5] * n))(3) == 1.5


def test_comparisons_add_up_in_native_code_and_in_loops():
    assert fg.jit(lambda a, b: (a > 0) + (b > 0))(1.0, 2.0) == 2
    assert fg.fori_loop(0, 5, lambda i, n: n + ((i > 0) + (i > 2)), 0) == sum((i > 0) + (i > 2) for i in range(5))
    assert fg.while_loop(lambda c: ~(c > 3), lambda c: c + np.float64(1), 0.0) == 4
    with pytest.warns(TracingWarning, match="logical_not"):
        assert fg.jit(lambda a: ~(a > 0))(1.0) == -2


@pytest.mark.parametrize("backend", [contextlib.nullcontext, interpreting])
@pytest.mark.parametrize(
    ("f", "n"),
    [(lambda n: 10**n, 30), (lambda n: n * n, 2**40), (lambda n: n + n, 2**62), (lambda n: 1 << n, 70),
     (lambda n: n // -1, -(2**63)), (lambda n: -n, -(2**63)), (abs, -(2**63)), (lambda n: n**2, 2**32)],
)  # fmt: skip
def test_python_ints_do_not_wrap(backend, f, n):
    with backend():
        assert fg.jit(f)(3) == f(3)
        for run in fg.jit(f), lambda n: fg.cond(True, f, f, n), lambda n: fg.fori_loop(0, 1, lambda i, c: f(c), n):
            with pytest.raises(OverflowError, match="64 bits"):
                run(n)


def test_the_order_of_dicts_and_keywords():
    values = fg.jit(lambda d: np.stack(list(d["inner"].values())))
    named = fg.jit(lambda **kwargs: np.stack(list(kwargs.values())), static_argnames="a")
    for d in {"a": 1.0, "b": 2.0}, {"b": 2.0, "a": 1.0}:
        assert values({"inner": d}).tolist() == named(**d).tolist() == list(d.values())
        assert values({"inner": collections.defaultdict(float, d)}).tolist() == list(d.values())
        assert list(fg.jit(lambda d: d)(d)) == list(d)


def test_a_loop_whose_body_reorders_a_dict():
    assert fg.fori_loop(0, 3, lambda i, d: {"b": d["a"], "a": d["a"] + d["b"]}, {"a": 1, "b": 0})["a"] == 3
    with pytest.warns(TracingWarning, match="order"):
        fg.fori_loop(0, 3, lambda i, d: {"b": d["b"], "a": operator.sub(*d.values())}, {"a": 1, "b": 5})


Pair = collections.namedtuple("Pair", "r")


@dataclasses.dataclass(frozen=True)
class Frozen:
    r: object


@dataclasses.dataclass
class Fielded:
    r: tuple = fg.static()


class Equal:
    def __init__(self, r):
        self.r = r

    def __eq__(self, other):
        return self.r == other.r

    def __hash__(self):
        return hash(self.r)


@pytest.mark.parametrize(
    ("wrap", "unwrap", "static"),
    [
        (Pair, lambda k: k.r, 1),
        (Frozen, lambda k: k.r, 1),
        (lambda r: Equal(Pair(r)), lambda k: k.r.r, 1),
        (lambda r: frozenset([r]), min, 1),
        (lambda r: Fielded((r,)), lambda k: k.r[0], ()),
        (lambda r: {r: None}, min, ()),
    ],
)
def test_static_values_that_are_equal_but_of_other_types(wrap, unwrap, static):
    x = np.array([100], np.int8)
    f = fg.jit(lambda x, k: x * unwrap(k), static_argnums=static)
    for r in 2, 2.0, 1, True, 0.0, -0.0:
        np.testing.assert_array_equal(actual := f(x, wrap(r)), x * r, strict=True)
        assert np.signbit(actual) == np.signbit(x * r)


@pytest.mark.parametrize("transform", [fg.jit, fg.checkpoint, lambda f: lambda *args: fg.cond(True, f, f, *args)])
def test_enums_keep_their_identity(transform):
    Mode = enum.IntEnum("Mode", "A B")
    f = transform(lambda x, options: x * 10 if options["mode"] is Mode.A else x * options["mode"])
    assert [f(1.0, {"mode": mode}) for mode in (Mode.A, Mode.B, Mode.A)] == [10, 2, 10]
    assert fg.jit(lambda mode: mode)(Mode.B) is Mode.B


@pytest.mark.parametrize("key", [lambda n: f"k{n}", lambda n: "k" + str(n), "k{}".format, lambda n: f"k{n!r}"])
def test_a_traced_number_in_a_key(key):
    def f(x, n):
        return x * {"k1": 2.0}.get(key(n), 1.0)

    with pytest.raises(TracingError, match="text"):
        fg.jit(f)(X, 1)
    with pytest.warns(TracingWarning, match="text"):
        fg.jit(f)(X, 2)
    with pytest.raises(TracingError, match="text"):
        fg.fori_loop(1, 3, lambda i, x: f(x, i), X)


def test_printing_and_logging_a_traced_number_is_harmless(capsys):
    log = []

    def f(x):
        print(f"x is {x:.2f}", x)
        log.append(f"{x}")
        return x + 1

    assert fg.jit(f)(1.0) == 2
    assert capsys.readouterr().out.count("x is Traced") == len(log) == 1


@pytest.mark.parametrize("source", [lambda x: x * np.ones((4, 3)), lambda x: fg.numpy.arange(12.0).reshape(4, 3)])
def test_shuffling_rows_raises(source):
    def f(x):
        np.random.default_rng(0).shuffle(rows := source(x))
        return np.sum(rows @ x)

    with warnings.catch_warnings(action="ignore"), pytest.raises(TracingError, match="permutation"):
        fg.grad(f)(X)


def test_shuffling_a_vector():
    def f(x):
        np.random.default_rng(3).shuffle(x)
        return x @ np.arange(3)

    order = np.arange(3)
    np.random.default_rng(3).shuffle(order)
    with warnings.catch_warnings(action="ignore"):
        assert fg.grad(f)(X).tolist() == np.argsort(order).tolist()


def scaled_product(a, b):
    a *= 2
    return np.sum(a * b)


@pytest.mark.parametrize("views", [lambda x: (x, x), lambda x: (x[1:], x[:-1]), lambda x: (x[::-1], x)])
def test_arguments_that_share_memory(views):
    x = X.copy()
    f = fg.jit(scaled_product)
    assert f(*map(np.copy, views(x))) == scaled_product(*map(np.copy, views(x)))
    assert f(*views(x)) == scaled_product(*views(X.copy()))
    for argnums in 0, 1, (0, 1):
        with pytest.raises(TracingError, match="shares memory"):
            fg.grad(scaled_product, argnums)(*views(x))
    for transform in fg.jit, fg.checkpoint, fg.grad:
        with pytest.warns(TracingWarning, match="shares memory"):
            fg.jit(lambda x, transform=transform: transform(scaled_product)(*views(x)))(x)
    assert x.tolist() == X.tolist()


def test_shared_memory_that_does_not_matter():
    def read_first(a, b):
        total = np.sum(b)
        a *= 2
        return total + np.sum(a)

    x = np.arange(4.0)
    assert fg.grad(read_first)(x, x).tolist() == [2] * 4
    assert fg.grad(scaled_product)(x[::2], x[1::2]).tolist() == [2, 6]
    assert fg.grad(lambda x: fg.jit(scaled_product)(x[::2], x[1::2]))(x).tolist() == [2, 0, 6, 4]


@pytest.mark.parametrize(
    "run",
    [lambda f: fg.jit(f)(X), lambda f: fg.checkpoint(f)(X), lambda f: fg.vmap(f)(np.eye(2)), lambda f: fg.vjp(f, X),
     lambda f: fg.cond(True, f, f, X), lambda f: fg.jvp(f, (X,), (X,))],
)  # fmt: skip
def test_writing_into_an_argument_and_returning_nothing_raises(run):
    def square(h):
        h[:1] *= h[:1]

    with pytest.raises(TracingError, match="returns nothing"):
        run(square)


@pytest.mark.parametrize("transform", [fg.jit, fg.checkpoint, fg.vmap])
@pytest.mark.parametrize("update", [lambda p: p.update(w=p["w"] - 1), lambda p: p["history"].append(p["w"])])
def test_changing_a_container_and_returning_nothing_raises(transform, update):
    with pytest.raises(TracingError, match="returns nothing"):
        transform(update)({"w": X, "history": []})
    assert transform(lambda p: None)({"w": X, "history": []}) is None


def test_static_ranges_that_are_equal():
    f = fg.jit(lambda x, steps: x * steps.stop, static_argnums=1)
    assert [f(1.0, range(0, stop, 2)) for stop in (3, 4)] == [3, 4]


def test_a_traced_number_in_a_key_whose_entry_is_appended():
    def f(n):
        out = []
        out.append({"k1": 2.0}.get(f"k{n}", 1.0))
        return out[0]

    with pytest.raises(TracingError, match="text"):
        fg.jit(f)(1)


@pytest.mark.parametrize("transform", [fg.grad, fg.checkpoint])
def test_a_swallowed_refusal_warns(transform):
    def f(x):
        with contextlib.suppress(Exception):
            return math.log(x)
        return 0.0 * x

    with pytest.warns(TracingWarning, match="f caught a refusal.*Python number"):
        transform(f)(2.0)


@pytest.mark.parametrize("ufunc", [np.add, np.subtract])
def test_at_casts_after_each_step(ufunc):
    def f(a):
        a = a.copy()
        ufunc.at(a, [0, 1, 1], 0.5)
        return a

    assert fg.jit(f)(np.array([-1, 3])).tolist() == f(np.array([-1, 3])).tolist()


@pytest.mark.parametrize("mode", np._CopyMode)
def test_numpys_copy_modes(mode):
    def f(x):
        np.array(x, copy=mode)[0] = 0
        return x.sum()

    assert fg.value_and_grad(fg.adapt(f))(X)[0] == f(X.copy())


@pytest.mark.parametrize(("step", "first"), [(lambda n: n + 1, 2**63 - 3), (lambda n: n - 2, 5 - 2**63)])
def test_a_counter_does_not_wrap(step, first):
    assert fg.fori_loop(0, 2, lambda i, n: step(n), first) == step(step(first))
    with pytest.raises(OverflowError, match="64 bits"):
        fg.fori_loop(0, 3, lambda i, n: step(n), first)

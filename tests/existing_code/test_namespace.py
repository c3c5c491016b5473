"""`import funcgrad.numpy as np`: NumPy outside a transform, and writable arrays inside one."""

import collections
import copy
import pickle
import pkgutil

import numpy
import pytest

import funcgrad as fg
import funcgrad.numpy as np
from funcgrad.errors import ConversionError
from tests.existing_code.checks import assert_differentiates

X = numpy.array([0.7, -1.3, 2.1])
A = numpy.arange(9.0).reshape(3, 3)
Pair = collections.namedtuple("Pair", "first second")
TRANSFORMS = {
    "eager": lambda f: f,
    "jit": fg.jit,
    "vmap": lambda f: lambda x: fg.tree.map(lambda y: y[1], fg.vmap(f)(numpy.stack([2 * x, x]))),
}
transforms = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def weighted(a):
    return (a * a * (1 + numpy.arange(a.size).reshape(a.shape))).sum()


def test_none_of_its_modules_hides_a_name_of_numpys():
    assert not {module.name for module in pkgutil.iter_modules(np.__path__)} & set(dir(numpy))


def test_it_has_all_of_numpys_names():
    star = {}
    exec("from funcgrad.numpy import *", star)
    assert star.keys() >= set(numpy.__all__)
    assert (np.pi, np.float32, np.ndarray, np.random) == (numpy.pi, numpy.float32, numpy.ndarray, numpy.random)
    assert isinstance(np.add, np.ufunc) and np.add == numpy.add and np.add.identity == 0
    assert pickle.loads(pickle.dumps(np.add)) == numpy.add
    assert not hasattr(np, "no_such_name")
    exec("from funcgrad.numpy.fft import rfft; from funcgrad.numpy.lib.stride_tricks import as_strided", star)
    assert star["rfft"] is np.fft.rfft


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.zeros(3),
        lambda m: m.einsum("ij->j", A),
        lambda m: m.linalg.pinv(A),
        lambda m: m.fft.rfft(X),
        lambda m: m.lib.stride_tricks.sliding_window_view(X, 2),
        lambda m: m.add.reduce(A),
        lambda m: m.r_[1, X, 0:2],
        lambda m: m.vectorize(abs)(X),
        lambda m: m.fromiter(range(3), float),
    ],
)
def test_outside_a_transform_it_is_numpy(call):
    assert type(call(np)) is numpy.ndarray
    numpy.testing.assert_array_equal(call(np), call(numpy), strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(3),
        lambda: np.ones((3, 3), order="F"),
        lambda: np.full(3, 2.0),
        lambda: np.eye(3),
        lambda: np.array([1.0, 2.0, 3.0]),
        lambda: np.asarray([1.0, 2.0, 3.0]),
        lambda: np.arange(9.0).reshape(3, 3).T,
        lambda: np.linspace(0, 1, 3),
        lambda: np.zeros_like(A),
        lambda: np.copy(A),
        lambda: np.tile(X, 2),
        lambda: 1 + 2 * np.eye(3) @ A,
        lambda: np.ones(3, int).astype(float),
        lambda: np.linalg.inv(A + np.eye(3)),
        lambda: copy.deepcopy(np.ones(3)),
    ],
)
@transforms
def test_new_arrays_take_traced_values(make, transform):
    def f(x):
        a = make()
        a[1] = x[0] * x[2]
        return weighted(a)

    assert_differentiates(f, f, X, transform)


@pytest.mark.parametrize(
    "write",
    [
        lambda a, x: a.__iadd__(x),
        lambda a, x: a.__setitem__((0, slice(2)), [x[0], 1.0]),
        lambda a, x: a[1].__setitem__(2, x[0]),
        lambda a, x: a.T[::-1][0].__imul__(x),
        lambda a, x: a.ravel().__setitem__(4, x[0]),
        lambda a, x: a[:, 1].flatten().__setitem__(0, x[0]),
        lambda a, x: np.split(a, 3)[1].fill(x[0]),
        lambda a, x: next(iter(a)).__iadd__(x),
        lambda a, x: a.flat.__setitem__(slice(None, None, 4), x),
        lambda a, x: np.add.at(a, ([0, 0, 1], [1, 1, 2]), x),
        lambda a, x: numpy.add.at(a, [0, 0], x),
        lambda a, x: np.copyto(a, x),
        lambda a, x: np.exp(x, out=a[2]),
        lambda a, x: np.exp(x, a[2]),
        lambda a, x: numpy.multiply(x, 2, out=a[0]),
        lambda a, x: np.fill_diagonal(a, x),
    ],
)
@transforms
def test_every_alias_sees_a_write(write, transform):
    def f(x):
        a = np.ones((3, 3))
        aliases = np.asarray(a), a[1], a.T[1:, ::2], a.reshape(-1)[2:], *np.split(a, 3, axis=1)
        before = a.copy(), a * x
        a[0, 0] = 5.0
        write(a, x)
        aliases[1][0] += 1.0
        return sum(map(weighted, (a, *aliases, *before)))

    assert_differentiates(f, f, X, transform)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: np.array([[x[0], 1], [2.0, -x[1]]]),
        lambda x: np.array([x, x * x], dtype=np.float64, ndmin=3),
        lambda x: np.asarray(x[0]),
        lambda x: np.ascontiguousarray(np.outer(x, X).T),
        lambda x: np.full((2, 3), x[0]),
        lambda x: np.full_like(A, x[1]),
        lambda x: np.mean([x[0], x[1], 1.0]),
        lambda x: np.exp((x[0], x[1])),
        lambda x: np.add.reduce([x[0], x[1]]),
        lambda x: np.concatenate([[x[0], 1.0], [x[1]]]),
        lambda x: np.linalg.norm([x[0], x[1]]),
        lambda x: np.eye(3).dot(x),
        lambda x: np.r_[0, x, 1:3, x[0]],
        lambda x: np.c_[x, X],
        lambda x: np.fromiter((y * y for y in x), float),
        lambda x: np.vectorize(lambda a, b: a * b)(x, X[:, None]),
        lambda x: np.take(A, x.argmax(), axis=0) * x,
        lambda x: np.arange(3.0)[x.argmax()] * x,
        lambda x: x[np.arange(2)] * np.ones(2),
    ],
)
@transforms
def test_functions_find_traced_values(build, transform):
    def f(x):
        return weighted(build(x))

    assert_differentiates(f, f, X, transform)


@transforms
def test_views_that_are_taken_together_with_traced_ones(transform):
    def f(x):
        a = np.zeros(3)
        wide, _ = np.broadcast_arrays(a, x[:, None])
        same, _ = np.atleast_1d(a, x)
        a[:] = x
        return weighted(wide) + weighted(same)

    assert_differentiates(f, f, X, transform)


def test_new_arrays_in_other_containers():
    def f(x):
        return numpy.stack(collections.deque([np.ones(3), np.arange(3.0)])) @ x @ np.array(Pair(x[0], x[1]))

    assert_differentiates(f, f, X)


def test_asarray_aliases_and_array_copies():
    def f(x):
        y = x * 1
        np.array(y)[0] = 5.0
        np.asarray(y)[1] = 7.0
        return weighted(y)

    assert_differentiates(f, f, X)


def test_second_derivatives():
    def f(x):
        a = np.zeros(2)
        a[0] = x**3
        return a.sum()

    assert fg.grad(fg.grad(f))(2.0) == fg.hessian(f)(2.0) == 12


def test_an_array_is_plain_until_a_traced_write_and_outlives_the_trace():
    kept = []

    def f(x):
        a = np.arange(3.0)
        kept.append(a)
        assert (float(a[1]), a.tolist(), str(a)) == (1.0, [0.0, 1.0, 2.0], "[0. 1. 2.]")
        numpy.asarray(a)[0] = 4.0
        return a @ x, a

    gradient, aux = fg.grad(f, has_aux=True)(X)
    assert type(aux) is type(gradient) is type(kept[0] + 1) is numpy.ndarray
    numpy.testing.assert_array_equal([gradient, aux, kept[0], pickle.loads(pickle.dumps(kept[0]))], [[4, 1, 2]] * 4)
    numpy.testing.assert_array_equal(fg.grad(lambda x: x @ kept[0])(X), [4, 1, 2])
    with pytest.raises(ConversionError, match="outlived"):
        fg.grad(lambda x: kept[0].__iadd__(x).sum())(X)

    compiled = fg.jit(lambda x: x @ kept[0])
    assert compiled(X) == pytest.approx(X @ [4, 1, 2])
    kept[0][0] = 0.0
    assert compiled(X) == pytest.approx(X @ [0, 1, 2])


def test_a_plain_view_never_goes_stale():
    def f(x, release):
        a = np.zeros(3)
        view = numpy.asarray(a)[1:]
        if release:
            del view
        a[1] = x
        return a.sum()

    assert fg.grad(f)(1.0, True) == 1
    with pytest.raises(ConversionError, match="plain view"):
        fg.grad(f)(1.0, False)


@pytest.mark.parametrize("size", [3, 20_000])
def test_a_buffer_may_be_overwritten_after_its_use(size):
    def f(x):
        buffer, total = np.ones(size), 0.0
        for _ in range(2):
            total += (buffer * x).mean()
            buffer *= 2
        buffer[0] = x
        return total + buffer[0]

    assert fg.grad(f)(1.0) == pytest.approx(1 + 2 + 1)


def test_a_loops_body_writes_only_into_its_own_arrays():
    def f(x, shared):
        outer = np.zeros(2)

        def body(carry, y):
            a = outer if shared else np.zeros(2)
            a[0] += y
            return carry + a * y, None

        return fg.scan(body, np.zeros(2), x)[0].sum()

    numpy.testing.assert_allclose(fg.grad(f)(X, False), 2 * X)
    with pytest.raises(ConversionError, match="made outside scan"):
        fg.grad(f)(X, True)


def test_jit_keeps_its_trace_and_returns_plain_arrays():
    traces = []

    @fg.jit
    def f(i):
        traces.append(None)
        counts = np.zeros(3, int)
        counts[i] += 1
        return counts, np.ones(2)

    f(0)
    counts, ones = f(2)
    assert (counts.tolist(), type(ones), len(traces)) == ([0, 0, 1], numpy.ndarray, 1)


@transforms
def test_rules_and_primitives_may_make_arrays(transform):
    @fg.primitive
    def doubled_in_a_buffer(x):
        out = np.zeros(3)
        out[:] = 2 * x
        return out

    doubled_in_a_buffer.defvjp(lambda g, out, x: np.full(3, 2.0) * g)

    @fg.custom_vjp
    def first(x):
        return np.array([x[0], 0.0])

    def backward(_, g):
        out = np.zeros(3)
        out[0] = g[0]
        return (out,)

    first.defvjp(lambda x: (first(x), np.ones(2)), backward)

    def f(x):
        return weighted(doubled_in_a_buffer(x)) + weighted(first(x)) + weighted(doubled_in_a_buffer(np.ones(3)))

    assert_differentiates(f, f, X, transform)


def test_new_arrays_as_the_arguments_and_results_of_transforms():
    def f(x):
        ones = np.ones(3)
        slope = fg.grad(lambda y: (y * y) @ x)(ones)
        mapped = fg.vmap(lambda row, y: (row @ x + y[0], np.ones(2)), (0, None))(np.eye(3), ones)
        pushed = fg.jvp(lambda y: (y * x, np.zeros(2)), (ones,), (ones,))
        compiled = fg.jit(lambda y: y * x)(ones)
        chosen = fg.cond(x[0] > 0, lambda: np.ones(3), lambda: x)
        return sum(map(weighted, fg.tree.leaves([slope, mapped, pushed, compiled, chosen])))

    assert_differentiates(f, f, X)


def test_a_loss_may_be_a_new_array():
    assert fg.value_and_grad(lambda x: np.array(1.5))(2.0) == (1.5, 0)

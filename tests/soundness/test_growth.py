"""Work and memory grow no faster than the program."""

import gc
import weakref

import numpy as np
import pytest

import funcgrad as fg
from tests.transforms.checks import calls_made

VIEWS = {
    "reshapes": lambda u: u.reshape(8, -1).ravel(),
    "slices": lambda u: u[1:],
    "reversals": lambda u: u[::-1],
    "transposes": lambda u: u.reshape(8, -1).T.T.reshape(-1)[:],
}


def stepping(view, steps):
    def f(x):
        u = root = x * 1
        for _ in range(steps):
            u = view(u)
            u[1:] += 0.01 * u[:-1]
            root[-1] *= 0.9
        return np.sum(u * np.arange(len(u))) + np.sum(root * np.arange(len(root)))

    return f


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_writes_through_views_of_views(view):
    x, f = np.linspace(1, 2, 96), stepping(view, 20)
    slopes = [f(e) for e in np.eye(len(x))]  # it is linear
    for gradient in fg.grad(f), fg.jacfwd(f), fg.jit(fg.grad(f)):
        np.testing.assert_allclose(gradient(x), slopes, rtol=1e-12)
    small, large = (calls_made(lambda steps=steps: fg.grad(stepping(view, steps))(x)) for steps in (20, 80))
    assert large < 5 * small


def test_a_deep_view_keeps_its_layout():
    def f(x):
        u = root = x * 1
        for _ in range(21):
            u = u[:].T
            u[0] += 1
        u.reshape(-1)[:] = 0  # a copy, since u is in Fortran's order
        u.T.reshape(-1)[:2] = 0  # a view
        return root

    x = np.arange(6.0).reshape(2, 3)
    assert fg.jit(f)(x).tolist() == fg.vjp(f, x)[0].tolist() == f(x).tolist()


@pytest.mark.parametrize("inner", [lambda s: 1, lambda s: 1 + s / 8, lambda s: np.cos(s)])
def test_nested_loops_trace_their_body_a_few_times(inner):
    traced = []

    def nest(loop, c, depth):
        if not depth:
            traced.append(None)
            return c * np.float32(1.01)
        return loop(0, 2, lambda i, s: s + nest(loop, inner(s) * np.float32(0.1), depth - 1), 0)

    def plain(start, stop, body, carry):
        for i in range(start, stop):
            carry = body(i, carry)
        return carry

    actual, count = nest(fg.fori_loop, 1, 7), len(traced)
    assert count <= 40
    np.testing.assert_allclose(actual, nest(plain, 1, 7), rtol=1e-5)


def with_primitive(data):
    return fg.primitive(lambda x: x * data[:3], name="scaled")


def with_custom_rule(data):
    f = fg.custom_jvp(lambda x: 2 * x)
    f.defjvp(lambda primals, tangents: (2 * primals[0], data[0] * tangents[0]))
    return f


@pytest.mark.parametrize("make", [with_primitive, with_custom_rule])
def test_the_cache_of_programs_keeps_no_dropped_closure(make):
    def once():
        f = make(data := np.full(1000, 2.0))
        assert fg.scan(lambda c, _: (f(c), None), np.ones(3), length=2)[0].tolist() == [4] * 3
        assert fg.jit(f)(np.ones(3)).tolist() == [2] * 3
        return weakref.ref(data)

    kept = [once() for _ in range(5)]
    gc.collect()
    assert sum(ref() is not None for ref in kept) <= 1  # the registry has the latest of each name

"""Loops that overwrite rows of their carry, and scans that are split in two."""

import numpy as np
import pytest
from native import assert_same

import funcgrad as fg
from funcgrad.compiler.lowering.fission import split_scan
from funcgrad.compiler.lowering.in_place import carry_updates
from funcgrad.control import backend
from funcgrad.ops.families import types_of
from funcgrad.transforms.staging import derive
from tests.transforms.random_programs import Plain


def recurrence(i, c):
    c[i] = np.sin(c[i - 1]) + c[i]
    return c


def swap(i, c):
    first, second = c[i].copy(), c[-i].copy()
    c[i], c[-i] = 2 * second, np.tanh(first)
    return c


def read_after_write(i, c):
    c[i] *= 0.5
    c[0] += np.cos(c[i])
    c[i + 1] = c[0] * c[1]
    return c


def repeated_index(i, c):
    np.add.at(c, i * np.array([1, 0, 1]), np.sin(c[i + np.array([0, 1, 2])]))
    return c


def old_version_read_later(i, c):
    old = c.copy()
    c[i] = 2 * c[i + 1]
    c[i + 1] = np.sin(old[i])
    return c


def read_whole(i, c):
    c[i] = np.sin(np.mean(c))
    return c


def scans(f, *args):
    graph = derive(lambda *args: fg.tree.leaves(f(*args)), types_of(args))
    return [node for node in graph.nodes if node.primitive.name == "scan"]


@pytest.mark.parametrize("shape", [(40,), (33, 19)])
@pytest.mark.parametrize(
    "step", [recurrence, swap, read_after_write, repeated_index, old_version_read_later, read_whole]
)
def test_rows_of_a_carry(step, shape):
    x = np.random.default_rng(0).normal(size=shape)

    def loss(x):
        out = fg.fori_loop(1, 12, step, x)
        return np.sum(np.sin(out) * x), out

    both = fg.value_and_grad(loss, has_aux=True)
    with backend.interpreting():
        want = both(x)[1]
    (_, out), slope = fg.jit(both)(x)
    assert_same([out, slope], [Plain.fori_loop(1, 12, step, x.copy()), want])


@pytest.mark.parametrize("step", [recurrence, swap, read_after_write])
def test_neither_pass_copies_the_carry(step):
    f = fg.value_and_grad(lambda x: np.sum(fg.fori_loop(1, 9, step, x) ** 2))
    loops = [node.params for node in scans(f, np.ones((40, 3)))]
    assert [list(carry_updates(p["body"], p["consts"], p["carries"])) for p in loops] == [[0], [0]]


def test_overwritten_carry_beside_others():
    def step(carry, i):
        table, fixed, previous = carry
        before = table[i].copy()
        table[i] = fixed[i] + previous
        return (table, fixed, before), (before, table[i - 1].copy(), fixed * 2)

    table, order = np.arange(600.0).reshape(30, 20), np.array([3, 4, 3, -1, 0])
    want = table.copy(), table, table[0]
    ys = []
    for i in order:
        want, y = step(want, i)
        ys.append(y)
    got = fg.scan(step, (table, table, table[0]), order)
    assert_same(fg.tree.leaves(got), [*want, *map(np.stack, zip(*ys, strict=True))])


def test_while_loop_tests_the_carry_that_it_overwrites():
    def step(state):
        i, c = state
        c[i] = c[i - 1] + 1
        return i + 1, c

    steps, c = fg.jit(lambda c: fg.while_loop(lambda s: np.sum(s[1]) < 50, step, (0, c)))(np.zeros(40))
    assert (steps, c.tolist()) == (10, [*range(1, 11), *[0] * 30])


def volatility(w, state, x):
    variance, level = state
    new = 0.1 + w * variance + 0.1 * (x - level) ** 2, 0.9 * level + 0.1 * x
    return new, np.log(variance) + np.exp(-x * x) / new[0] + w


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [32, 1001])
def test_split_scan(length, reverse):
    xs = np.random.default_rng(0).normal(size=length)

    def f(w, xs, lib=fg):
        state, ys = lib.scan(lambda state, x: volatility(w, state, x), (1.0, 0.0), xs, reverse=reverse)
        return np.sum(ys) + state[0], ys

    (node,) = scans(f, 0.7, xs)
    assert split_scan([x.type for x in node.inputs], **node.params)
    both = fg.value_and_grad(f, (0, 1), has_aux=True)
    with backend.interpreting():
        slopes = both(0.7, xs)[1]
    assert_same(fg.tree.leaves(fg.jit(both)(0.7, xs)), [*f(0.7, xs, Plain), *slopes])

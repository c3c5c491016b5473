"""`root`, `switch`, `map`, `associative_scan`, and a `fixed_point` that need not converge."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.optimize

import funcgrad as fg
from funcgrad.control import backend
from funcgrad.errors import ArgumentError, ConvergenceError, ShapeError
from tests.transforms.checks import POINT, check_transforms, close, raises_here


@pytest.fixture
def interpreted():
    with backend.interpreting():
        yield


def bisect(f, init):
    assert type(init) is np.float64 and type(f(1.0)) is np.float64
    return scipy.optimize.brentq(f, 0.0, 10.0, xtol=1e-14)


def cube_root(p, solver=None):
    return fg.root(lambda x: x**3 - p[0] * np.exp(p[1]), 1.0, solver) * p[2]


@pytest.mark.parametrize("solver", [None, bisect])
def test_root_has_the_derivatives_of_the_closed_form(solver, interpreted):
    check_transforms(lambda p: cube_root(p, solver), lambda p: np.cbrt(p[0] * np.exp(p[1])) * p[2])


@pytest.mark.parametrize("solver", [None, bisect])
def test_root_compiles_with_its_second_derivative_in_a_batch(solver):
    curvature = fg.jit(fg.vmap(fg.grad(fg.grad(lambda a: fg.root(lambda x: x * x - a, 1.0, solver)))))
    for a in (np.array([2.0, 9.0]), np.array([0.25, 50.0])):
        close(curvature(a), -(a**-1.5) / 4)


def test_root_of_a_tree_of_equations_in_unlike_units(interpreted):
    def solve(r):
        return fg.root(lambda z: (1e9 * (z["x"] @ z["x"] - r**2), z["x"] - 1e8 * z["t"]), {"x": np.ones(2), "t": 1e-8})

    close(solve(3.0), {"x": np.full(2, 3 / 2**0.5), "t": 3e-8 / 2**0.5})
    close(fg.jacrev(solve)(3.0)["x"], np.full(2, 2**-0.5))


def test_root_searches_along_the_line_and_keeps_float32(interpreted):
    close(fg.root(lambda x: np.arctan(x - 1), 30.0), 1.0)  # whole steps diverge
    close(fg.root(lambda x: np.log(x) + 5, 10.0), np.exp(-5))  # the first leaves the domain
    close(fg.root(np.sin, 0.5), 0.0)
    close(fg.grad(lambda a: fg.root(lambda x: x * x - a, a))(1.0), 0.5)  # started at its answer
    value, slope = fg.value_and_grad(lambda a: fg.root(lambda x: x * x - a, 1.0))(np.float32(4))
    assert value.dtype == slope.dtype == np.float32
    close((value, slope), (2, 0.25), 1e-6)
    close(fg.root(lambda x: x * x - 4, 1.0, scipy.optimize.fsolve), 2.0)


@pytest.mark.parametrize(
    ("f", "init", "solver", "match"),
    [
        (lambda x: x * x + 1, 0.7, None, "not 0"),
        (np.exp, 0.0, None, "not 0"),
        (lambda x: x - 2, 1.0, lambda f, x: x, "not 0"),
        (lambda x: x - 2, 1.0, lambda f, x: np.nan, "not 0"),
        (lambda x: (x - 1) ** 2, 3.0, None, "singular"),
        (lambda x: x**3, 0.0, None, "singular"),
        (lambda x: np.array([1.0, 1 / 3]) * (0.1 * x[0] + 0.7 * x[1]), np.zeros(2), None, "singular"),
    ],
)
def test_root_refuses_what_is_no_simple_root(f, init, solver, match, interpreted):
    with raises_here(ConvergenceError, match, "fg.root"):
        fg.root(f, init, solver)


def test_root_refuses_in_native_code_and_checks_its_arguments():
    sqrt = fg.jit(lambda a: fg.root(lambda x: x * x - a, 0.7))
    close(sqrt(4.0), 2.0)
    with raises_here(ConvergenceError, "not 0", "fg.root"):
        sqrt(-1.0)
    with raises_here(ShapeError, "2 unknowns"):
        fg.root(np.sum, np.ones(2))
    with raises_here(ArgumentError, "real floats"):
        fg.root(np.sin, 1)
    with raises_here(ShapeError, "solver's result"):
        fg.root(np.sin, 1.0, lambda f, x: np.zeros(2))


def test_fixed_point_may_return_its_last_iterate():
    def halving(a, steps):
        return fg.fixed_point(lambda x: x / 2 + a, 0.0, max_steps=steps, unconverged="return")

    assert [halving(1.0, steps) for steps in (0, 1, 3)] == [0, 1, 1.75]
    close(fg.value_and_grad(halving)(1.0, 100), (2.0, 2.0))
    close(fg.grad(halving)(1.0, 1), 2 - 2**-4)
    close(fg.vmap(lambda r: fg.fixed_point(lambda x: r * x + 1, 0.0, 1e-10, 50, "return"))(np.r_[0.5, 1]), np.r_[2, 50])
    with raises_here(ArgumentError, "unconverged"):
        fg.fixed_point(np.cos, 1.0, unconverged="warn")


BRANCHES = [np.sin, lambda x: 0.0, lambda x: 2, np.square, np.sqrt]


def test_switch_takes_one_branch_and_clamps_its_index():
    indices, x = np.arange(-1, 7), np.float32(4)
    expected = np.array([BRANCHES[i](x) for i in indices.clip(0, 4)], np.float32)
    chosen = fg.jit(lambda i, x: fg.switch(i, BRANCHES, x))
    for found in [chosen(i, x) for i in indices], fg.vmap(chosen, (0, None))(indices, x):
        np.testing.assert_allclose(np.array(found), expected, rtol=1e-6, strict=True)
    close([fg.switch(int(i), BRANCHES, x) for i in indices], list(expected), 1e-6)
    assert fg.switch(3, [lambda a, b: a - b], 5.0, 1.0) == 4
    # The root of a negative number is in a branch that its example does not take.
    close(fg.vmap(fg.grad(lambda x, i: fg.switch(i, BRANCHES, x)))(np.r_[-3.0, 4], np.r_[3, 4]), np.r_[-6, 0.25])


def test_switch_under_every_transform(interpreted):
    branches = [np.sum, np.prod, lambda x: np.sin(x) @ x]
    check_transforms(
        lambda x: fg.switch(1 + (x[0] > 0.35).astype(int), branches, x), lambda x: branches[1 + int(x[0] > 0.35)](x)
    )


def test_switch_refuses_bad_input():
    with raises_here(ArgumentError, "one integer"):
        fg.switch(1.0, BRANCHES, 1.0)
    with raises_here(ArgumentError, "one or more functions"):
        fg.switch(0, [], 1.0)
    with raises_here(ShapeError, r"switch: .* but float64\[\] in branch 2"):
        fg.jit(lambda i: fg.switch(i, [np.sin, np.cos, np.sum], POINT))(0)


@pytest.mark.parametrize("batch_size", [None, 0, 1, 3, 7, 9])
def test_map_stacks_the_results_for_each_row(batch_size, interpreted):
    a, b = np.arange(14.0).reshape(7, 2), np.arange(7)
    close(fg.map(lambda x: {"y": x[0].sum() * x[1]}, (a, b), batch_size), {"y": a.sum(1) * b})
    assert fg.map(np.sum, a[:0], batch_size).shape == (0,)


def test_map_under_every_transform_and_with_bad_input(interpreted):
    check_transforms(lambda x: fg.map(lambda y: np.sin(y * x[0]), x, 2) @ x, lambda x: np.sin(x * x[0]) @ x)
    assert pickle.loads(pickle.dumps(fg.map)) is fg.map
    with raises_here(ArgumentError, "batch_size"):
        fg.map(np.sin, POINT, -1)
    with raises_here(ShapeError, "one length"):
        fg.map(sum, (POINT, POINT[1:]))


@pytest.mark.parametrize(("length", "reverse"), list(itertools.product([0, 1, 2, 5, 8, 11], [False, True])))
def test_associative_scan_keeps_the_order_of_its_operands(length, reverse):
    xs, step = np.random.default_rng(0).normal(size=(length, 2, 2)), -1 if reverse else 1
    expected = np.reshape([*itertools.accumulate(xs[::step], np.matmul)], xs.shape)[::step]
    close(found := fg.associative_scan(np.matmul, xs, reverse), expected)
    assert not np.shares_memory(found, xs)
    close(fg.associative_scan(np.add, xs.T, reverse, axis=-1), np.cumsum(xs[::step], 0)[::step].T)


def test_associative_scan_of_a_linear_recurrence():
    def scanned(x):
        return fg.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (x, np.cos(x)))[1][-1]

    def looped(x):
        return x[2] * (x[1] * np.cos(x[0]) + np.cos(x[1])) + np.cos(x[2])

    with backend.interpreting():
        check_transforms(scanned, looped)
    close(fg.jit(fg.grad(scanned))(POINT), fg.grad(looped)(POINT))
    close(fg.associative_scan(lambda a, b: np.add(a, b, out=a), xs := np.arange(6.0)), np.arange(6.0).cumsum())
    close(xs, np.arange(6.0))
    with raises_here(ShapeError, "many pairs"):
        fg.associative_scan(np.dot, np.ones(4))

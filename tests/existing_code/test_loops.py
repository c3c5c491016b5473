"""Python's own loops and branches, compiled under `adapt`."""

import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.compiler.runtime import stack_memory
from funcgrad.control import backend
from funcgrad.errors import CompileWarning, TracingError
from tests.existing_code import loop_cases as cases

POINTS = np.random.default_rng(0).uniform(-1, 1, (4, 8))
DIRECTION = np.linspace(-1, 2, 8)
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
PROGRAMS = {
    name: program
    for file in ("loop_programs.py", "more_loop_programs.py")
    for name, program in runpy.run_path(str(BENCHMARKS / file))["PROGRAMS"].items()
}


def slope(f, x, direction=DIRECTION, step=1e-6):
    return (f(x + step * direction) - f(x - step * direction)) / (2 * step)


def unrolled_loops(report):
    return [x.text for x in report.loops if x.text.startswith("unrolled") and "it is short" not in x.text]


def assert_right(f):
    both = fg.jit(fg.value_and_grad(fg.adapt(f)))
    for x in POINTS:
        value, gradient = both(x)
        np.testing.assert_allclose(value, f(x.copy()), 1e-12)
        np.testing.assert_allclose(gradient @ DIRECTION, slope(f, x), 1e-6, 1e-7)
        np.testing.assert_allclose(gradient, fg.grad(fg.adapt(f))(x), 1e-10, 1e-12)


@pytest.mark.parametrize("f", cases.COMPILED)
def test_compiled_without_a_guard(f):
    assert_right(f)
    report = fg.explain(fg.grad(fg.adapt(f)))(POINTS[0])
    assert not unrolled_loops(report)
    assert not [x for x in report.guards if "another path" in x.text]


@pytest.mark.parametrize("f", cases.UNROLLED)
def test_what_cannot_be_compiled_is_unrolled_with_its_reason(f):
    assert_right(f)
    (reason,) = unrolled_loops(fg.explain(fg.adapt(f))(POINTS[0]))
    assert re.search(cases.UNROLLED[f], reason)


@pytest.mark.parametrize("f", [cases.exits, cases.newton, cases.views, cases.double_buffers, cases.attributes])
def test_every_transform(f):
    g, x = fg.adapt(f), POINTS[1]
    gradients = np.stack([fg.grad(g)(point) for point in POINTS])
    curvature = slope(fg.grad(g), x)

    def along(x):
        return fg.jvp(g, (x,), (DIRECTION,))[1]

    def scanned(points):
        return fg.scan(lambda total, x: (total + g(x), None), 0.0, points)[0]

    for got, want in [
        (fg.jit(along)(x), slope(f, x)),
        (fg.jit(fg.hessian(g))(x) @ DIRECTION, curvature),
        (fg.jit(fg.grad(along))(x), curvature),
        (fg.jit(fg.grad(lambda x: fg.grad(g)(x) @ DIRECTION))(x), curvature),
        (fg.grad(fg.jit(g))(x), gradients[1]),
        (fg.jit(fg.grad(fg.checkpoint(g)))(x), gradients[1]),
        (fg.vmap(g)(POINTS), [f(x) for x in POINTS]),
        (fg.jit(fg.vmap(fg.grad(g)))(POINTS), gradients),
        (fg.grad(lambda points: np.sum(fg.vmap(g)(points)))(POINTS), gradients),
        (fg.jit(fg.grad(scanned))(POINTS), gradients),
    ]:
        np.testing.assert_allclose(got, want, 1e-5, 1e-6)
    with backend.interpreting():
        np.testing.assert_allclose(fg.jit(fg.grad(g))(x), gradients[1], 1e-10)


@pytest.mark.parametrize("f", [cases.ranges, cases.insertion_sort, cases.closures])
def test_float32_stays_float32(f):
    x = POINTS[0].astype(np.float32)
    value, gradient = fg.jit(fg.value_and_grad(fg.adapt(f)))(x)
    assert (value.dtype, gradient.dtype) == (f(x).dtype, np.float32)
    np.testing.assert_allclose(gradient, fg.grad(fg.adapt(f))(POINTS[0]), 1e-3, 1e-5)


@pytest.mark.parametrize("name", PROGRAMS)
def test_benchmark_programs(name):
    loss, inputs, size, _ = PROGRAMS[name]
    args = inputs(np.random.default_rng(0), size)
    both = fg.value_and_grad(fg.adapt(loss))
    value, gradient = fg.jit(both)(*args)
    np.testing.assert_allclose(value, loss(*args), 1e-10)
    np.testing.assert_allclose(gradient, both(*args)[1], 1e-7, 1e-10)


@pytest.mark.parametrize("transform", [fg.jit, lambda f: fg.jit(fg.grad(f)), lambda f: lambda x: fg.vmap(f)(x[None])])
def test_errors_are_the_users_own(transform):
    f = transform(fg.adapt(cases.checked))
    f(np.ones(8))
    with pytest.raises(AssertionError, match=r"entry 5 is 10\.0"):
        f(2.0 * np.arange(8))
    with pytest.raises(cases.Negative) as caught:
        f(-3.0 * np.arange(8))
    assert caught.value.args == (4, -12)
    assert "raise Negative" in caught.value.__notes__[0]


@pytest.mark.parametrize("transform", [lambda f: f, fg.grad])
def test_a_bad_index_raises_at_its_line_even_if_unused(transform):
    f = fg.jit(transform(fg.adapt(cases.unused_bad_index)))
    f(POINTS[0], 8)
    with pytest.raises(IndexError) as caught:
        f(POINTS[0], 9)
    assert "_ = x[i]" in caught.value.__notes__[0]


@pytest.mark.parametrize("f", [cases.series, cases.negative_powers])
def test_integers_that_only_python_has(f):
    assert_right(f)
    np.testing.assert_allclose(fg.vmap(fg.adapt(f))(POINTS), [*map(f, POINTS)], 1e-12)


def test_python_numbers_raise_where_numpys_do_not():
    f = fg.jit(fg.grad(fg.adapt(cases.partial_functions)))
    np.testing.assert_allclose(f(np.ones(8), 8), 1 + np.e)
    for x, n, error in [(0.0, 8, ValueError), (710.0, 8, OverflowError), (1.0, 7, ZeroDivisionError)]:
        for function in f, cases.partial_functions:
            with pytest.raises(error):
                function(np.full(8, x), n)
    assert fg.jit(fg.adapt(cases.numpy_divides_by_zero))(np.zeros(8)) == np.inf


def test_a_variable_that_was_never_set():
    f = fg.jit(fg.adapt(cases.unset))
    assert f(np.array([1.0, 2, 3, -1, -1, -1])) == 3
    with pytest.raises(UnboundLocalError, match="`positive`"):
        f(-np.ones(6))


def test_a_shape_that_changes():
    assert fg.jit(fg.adapt(cases.changing_shape))(np.array([20.0])) == 160
    with pytest.raises(TracingError, match=r"`y` is float64\[\d\] before a step and float64\[\d\] after"):
        fg.vmap(fg.adapt(cases.changing_shape))(np.array([[20.0], [30.0]]))


def test_a_long_unrolling_says_so_early():
    with warnings.catch_warnings(action="error"), pytest.raises(CompileWarning, match=r"minutes.*of a list"):
        fg.jit(fg.adapt(cases.long_unrolling))(POINTS[0])


def test_a_stack_that_outgrows_memory(monkeypatch):
    monkeypatch.setattr(stack_memory, "limit", 1 << 20)
    f = fg.jit(fg.grad(fg.adapt(cases.endless)))
    with pytest.raises(MemoryError, match="checkpoint"):
        f(np.ones(1))
    assert f(-np.ones(1)) == 0


def test_a_step_saves_only_scalars(monkeypatch):
    """Saving the array at each step would take 3 GB."""
    monkeypatch.setattr(stack_memory, "limit", 2 << 20)
    u = np.random.default_rng(0).normal(size=10_000)
    gradient = fg.jit(fg.grad(fg.adapt(cases.relaxation)))(u, 4)
    direction = np.cos(np.arange(u.size))
    np.testing.assert_allclose(gradient @ direction, slope(lambda u: cases.relaxation(u, 4), u, direction, 1e-8), 1e-4)


@pytest.mark.parametrize("f", [cases.checkpointed_steps, cases.grad_in_a_step])
def test_a_transform_of_a_loop_within_a_step(f):
    g = fg.adapt(f)
    assert not unrolled_loops(fg.explain(g)(POINTS[0]))
    np.testing.assert_allclose(fg.jit(fg.grad(g))(POINTS[0]) @ DIRECTION, slope(g, POINTS[0]), 1e-6)


def test_vmap_of_a_write_that_is_the_same_for_every_example():
    f = cases.the_same_for_every_example
    np.testing.assert_allclose(fg.vmap(fg.adapt(f))(POINTS), [*map(f, POINTS)])


def test_powers_of_python_numbers():
    root, inverse = (fg.jit(fg.adapt(lambda x, p=p: cases.powers(x, p))) for p in (0.5, -1))
    np.testing.assert_allclose(root(POINTS[0]), cases.powers(POINTS[0], 0.5))
    with pytest.raises(ZeroDivisionError):
        inverse(POINTS[0])

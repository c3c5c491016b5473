"""Large programs need no deep stack and no quadratic work. `tests/benchmarks/scale.py` times them at full size."""

import sys

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.compiler.runtime import linker
from funcgrad.compiler.scheduling import outlining
from funcgrad.control import backend
from tests.benchmarks import scale
from tests.compiler.native import assert_same


def calls_and_depth(run, n):
    """How many Python functions a run calls, and how deep they nest."""
    calls = depth = deepest = 0

    def profile(frame, event, _):
        nonlocal calls, depth, deepest
        calls += event == "call"
        depth += (event == "call") - (event == "return")
        deepest = max(deepest, depth)

    sys.setprofile(profile)
    try:
        run(n)
    finally:
        sys.setprofile(None)
    return calls, deepest


@pytest.mark.parametrize("case", ["chain-hvp", "fill-grad", "tree-vmap", "tree-adam", "tree-jit", "deep-print"])
def test_work_is_linear_and_the_stack_stays_shallow(case):
    run = scale.CASES[case][1]
    run(8)
    (few, shallow), (many, deep) = calls_and_depth(run, 40), calls_and_depth(run, 160)
    assert many < 4.4 * few
    assert deep < shallow + 20


def test_a_chain_deeper_than_the_recursion_limit():
    def f(x):
        for _ in range(3000):
            x = 1 - x
        return x * x

    assert fg.grad(f)(3.0) == fg.jit(fg.grad(f))(3.0) == 6


def test_an_array_that_is_padded_again_and_again():
    def f(x):
        for _ in range(260):
            x = np.pad(x, (0, 1))
        return x

    np.testing.assert_array_equal(fg.jit(f)(np.eye(2)), np.pad(np.eye(2), (0, 260)))


def test_no_function_grows_with_a_loop_body_or_with_the_arguments(monkeypatch):
    def longest(n):
        def step(x, _):
            for term in terms:
                x = np.sort(x + term, kind="heapsort") / 2  # a call to Python, so each term has statements of its own
            return x, None

        terms, lengths[:] = list(np.ones((n, 1))), []
        assert fg.scan(step, np.ones(1), length=2)[0] == 1
        return max(lengths)

    def link(functions, entry, real=linker.link):
        lengths.extend(len(f.text("")) for f in functions.values())
        return real(functions, entry)

    lengths = []
    monkeypatch.setattr(linker, "link", link)
    monkeypatch.setattr(outlining, "_MAX_FUNCTION", 800)
    monkeypatch.setattr(outlining, "_MAX_LOOP_BODY", 800)
    assert longest(300) < 1.5 * longest(60)


@pytest.mark.parametrize("length", [16, 40, 100])
def test_loops_that_are_cut_into_parts(length, monkeypatch):
    def loss(w, xs):
        def step(carry, x):
            h, total = carry
            h = fg.cond(x[0] > 0, lambda h: np.tanh(h @ w + x), lambda h: h[::-1] / 2, h)
            h = fg.while_loop(lambda h: np.sum(h * h) > 1, lambda h: h / 2, h @ w, max_steps=9)
            return (h, total + np.sum(h)), total * length

        (h, _), ys = fg.scan(step, (xs[0], 0.0), xs)
        return np.sum(h) + np.sum(ys)

    monkeypatch.setattr(outlining, "_MAX_FUNCTION", length)
    monkeypatch.setattr(outlining, "_MAX_LOOP_BODY", length)
    size, rng = 2 + length // 10, np.random.default_rng(length)
    both, args = fg.grad(loss, (0, 1)), (rng.normal(size=(size, size)), rng.normal(size=(7, size)))
    with backend.interpreting():
        want = both(*args)
    assert_same(fg.jit(both)(*args), want)


def test_more_arrays_than_the_stack_takes():
    xs = [np.full(2, i) for i in range(300)]
    np.testing.assert_array_equal(fg.jit(lambda xs: xs[::-1])(xs), xs[::-1])


def test_a_large_graph_is_listed_instead_of_drawn():
    assert fg.make_graph(scale.deep(2000))(1.0)._repr_svg_() is None

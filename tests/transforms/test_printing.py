"""`fg.debug.print` prints what `print` does in plain Python."""

import contextlib

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.control.backend import interpreting

X = np.array([0.5, 2.0, 3.0])
show = fg.debug.print


@pytest.fixture(params=[contextlib.nullcontext, interpreting], ids=["native", "interpreted"])
def lines(request, capsys):
    with request.param():
        yield lambda: capsys.readouterr().out.splitlines()


def straight(x):
    show("start")
    show("{0[0]:.1f} and {total:.1f}", x, total=np.sum(x))
    return np.sum(np.sin(x))


def scanned(x, checkpoint=False):
    def step(total, entry):
        show("step")
        show("{:.1f}", total)
        return total + entry, np.sin(total)

    return fg.scan(step, 0.0, x, checkpoint=checkpoint)[1].sum()


def unused(x):
    fg.fori_loop(0, 2, lambda i, _: show("{}", i), None)
    fg.cond(x[0] > 1, lambda: show("large"), lambda: show("small"))
    return x.sum()


def branching(x):
    def small(x):
        show("small {}", x[0])
        return fg.scan(lambda c, _: (show("inner") or c * c, None), x[1], length=2)[0]

    return fg.cond(x[0] > 1, lambda x: show("large") or x[1] ** 3, small, x)


def halving(x):
    def test(c):
        show("test {}", c)
        return c > 1

    return fg.while_loop(test, lambda c: show("body") or c / 2, x[2], max_steps=5) ** 2


def invariant(x):
    def step(c, _):
        return c * fg.scan(lambda d, e: (show("inner") or d + e * e, None), 0.0, x[:1])[0], None

    return fg.scan(step, x[1], length=2)[0]


@fg.custom_jvp
def ruled(x):
    show("ruled {}", x[0])
    return np.sum(x * x)


ruled.defjvp(lambda xs, ts: (ruled(*xs), 2 * xs[0] @ ts[0]))

STEPS = ["step", "0.0", "step", "0.5", "step", "2.5"]
PROGRAMS = {
    "straight": (straight, ["start", "0.5 and 5.5"]),
    "scan": (scanned, STEPS),
    "checkpointed scan": (lambda x: scanned(x, checkpoint=True), STEPS),
    "unused": (unused, ["0", "1", "small"]),
    "cond": (branching, ["small 0.5", "inner", "inner"]),
    "while": (halving, ["test 3.0", "body", "test 1.5", "body", "test 0.75"]),
    "invariant": (invariant, ["inner", "inner"]),
    "custom rule": (ruled, ["ruled 0.5"]),
}
TRANSFORMS = {
    "plain": lambda f: f,
    "jit": fg.jit,
    "grad": fg.grad,
    "jit of grad": lambda f: fg.jit(fg.grad(f)),
    "grad of jit": lambda f: fg.grad(fg.jit(f)),
    "jit of jit": lambda f: fg.jit(fg.jit(f)),
    "checkpoint": lambda f: fg.jit(fg.grad(fg.checkpoint(f))),
    "eager checkpoint": lambda f: fg.grad(fg.checkpoint(f)),
    "jacfwd": lambda f: fg.jacfwd(f, chunk_size=2),
    "jacrev": fg.jacrev,
    "hessian": fg.hessian,
    "jit of hessian": lambda f: fg.jit(fg.hessian(f)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_once_at_every_call(name, transform, lines):
    f, expected = PROGRAMS[name]
    transformed = TRANSFORMS[transform](f)
    for _ in range(2):
        transformed(X)
        assert lines() == expected


@pytest.mark.parametrize("transform", ["plain", "jit", "grad", "jit of grad"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_once_for_each_example(name, transform, lines):
    f, batch = PROGRAMS[name][0], np.stack([X, X * 4, X / 4, X * 3]).reshape(2, 2, 3)
    for x in batch.reshape(4, 3):
        f(x)
    expected = sorted(lines())
    TRANSFORMS[transform](lambda xs: fg.vmap(fg.vmap(f))(xs).sum())(batch)
    assert sorted(lines()) == expected


def test_plain_values_print_at_every_step_and_call(lines):
    inner = fg.jit(lambda n: show("inner {}", n))
    inner(0)
    outer = fg.jit(lambda x: (fg.fori_loop(0, 2, lambda i, c: inner(7) or c, 0.0), x))
    outer(X), outer(X)
    fg.vmap(lambda x: inner(8) or x)(X)
    assert lines() == ["inner 0", *["inner 7"] * 4, *["inner 8"] * 3]


def test_a_backward_rule_prints_its_cotangent(lines):
    spy = fg.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, g: (show("g = {}", g) or g,))
    gradient = fg.grad(lambda x: fg.scan(lambda c, _: (3 * spy(c), None), x, length=2)[0])
    assert gradient(1.0) == fg.jit(gradient)(1.0) == 9
    assert lines() == ["g = 3.0", "g = 9.0"] * 2


def test_a_fixed_point_prints_only_while_it_is_found(lines):
    def root(a):
        return fg.fixed_point(lambda x: show("step") or (x + a / x) / 2, 1.0)

    root(4.0)
    expected = lines()
    assert np.isclose(fg.grad(root)(4.0), 0.25) and lines() == expected and len(expected) > 3


def test_trees_and_other_objects(lines):
    fg.jit(lambda x, n: show("{} {} {d[k]} {}", None, n, [n > 1, "a"], d={"k": x}))(X, 2)
    assert lines() == [f"None 2 {X} [True, 'a']"]


def test_a_function_that_runs_twice_prints_once(lines):
    cache = {}
    fg.vmap(lambda x: show("{}", x) or x * cache.setdefault("k", 2))(X)
    assert lines() == ["0.5", "2.0", "3.0"]


def test_a_value_in_place_of_the_format():
    with pytest.raises(fg.errors.ArgumentError, match="format string"):
        fg.jit(lambda x: show(x))(X)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("format", ["{:.2f}", "{} {}", "{y}", "{0.y}", "{"])
def test_a_format_that_does_not_fit_its_values(format, transform):
    with pytest.raises(fg.errors.ArgumentError, match=r"cannot fill .* with \(float64\[3\], n=str\)") as caught:
        transform(lambda x: show(format, x, n="a"))(X)
    assert "test_printing.py" in str(caught.value)


def test_values_without_a_field_are_not_dropped_silently():
    with pytest.raises(fg.errors.ArgumentError, match="no field"):
        fg.jit(lambda x: show("x =", x))(X)

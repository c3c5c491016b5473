"""`custom_vjp` and `custom_jvp`."""

import concurrent.futures
import dataclasses
import functools

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.errors import ArgumentError, OverwriteError, RuleError, TracingError
from tests.transforms.checks import POINT, check_transforms, close, raises_here


def with_vjp(f, linear, **options):
    """`f` with the reverse rule `linear(x, g)`."""
    custom = fg.custom_vjp(f, **options)
    custom.defvjp(lambda x: (custom(x), x), lambda x, g: (linear(x, g),))
    return custom


def with_jvp(f, linear):
    custom = fg.custom_jvp(f)
    custom.defjvp(lambda xs, ts: (custom(*xs), linear(*xs, *ts)))
    return custom


either_kind = pytest.mark.parametrize("custom", [with_vjp, with_jvp])


@either_kind
def test_the_rule_is_used_under_every_transform(custom):
    sine = custom(lambda x: fg.stop_gradient(np.sin(x)), lambda x, d: np.cos(x) * d)
    check_transforms(lambda p: sine(p * p) @ p, lambda p: np.sin(p * p) @ p)


@either_kind
def test_closed_over_values_have_their_traced_derivative(custom):
    def f(p):
        held = {"w": p[::-1]}
        return custom(lambda x: np.sin(x * held["w"]), lambda x, d: np.cos(x * held["w"]) * held["w"] * d)(p * p).sum()

    check_transforms(f, lambda p: np.sin(p * p * p[::-1]).sum())


@either_kind
def test_only_the_closure_is_traced(custom):
    def f(p):
        return custom(lambda x: x * p**2, lambda x, d: d * p**2)(POINT).sum()

    check_transforms(f, lambda p: POINT @ p**2)


@either_kind
def test_a_rule_in_a_loop_sees_its_closure_as_it_was_at_the_call(custom):
    def f(x):
        for k in (2.0, 3.0):
            x = custom(lambda x: x * k, lambda x, d: d * k)(x)  # noqa: B023
        return x

    for g in (f, fg.checkpoint(f), lambda x: fg.fori_loop(0, 1, lambda i, c: f(c), x)):
        close(fg.value_and_grad(g)(1.0), (6.0, 6.0))
        close(fg.jvp(g, (1.0,), (1.0,)), (6.0, 6.0))


def test_a_rule_may_keep_a_log():
    calls, total = 0, np.zeros(1)

    def backward(x, g):
        nonlocal calls
        calls += 1
        total[0] += g
        return 2 * g

    f = with_vjp(lambda x: x, backward)
    fg.grad(lambda x: f(f(f(x))))(1.0)
    assert (calls, total[0]) == (3, 7)


def test_a_closed_over_array_that_is_overwritten_before_the_rule_runs():
    def f(x, custom, traced):
        w = np.full_like(x if traced else POINT, 2.0)
        out = custom(lambda x: x * w, lambda x, d: d * w)(x)
        w[:] = 5
        return out.sum()

    close(fg.grad(f)(POINT, with_vjp, True), np.full(3, 2.0))
    close(fg.grad(f)(POINT, with_jvp, False), np.full(3, 2.0))
    for g, custom in ((f, with_vjp), (fg.checkpoint(f), with_jvp)):
        with raises_here(OverwriteError, r"closes over.*\.copy\(\)", "out = custom"):
            fg.grad(g)(POINT, custom, False)


@either_kind
def test_a_write_into_a_closed_over_traced_array_raises(custom):
    def f(x):
        w = x.copy()
        return custom(lambda x: w.fill(7.0) or x, lambda x, d: d)(x).sum()

    with raises_here((TracingError, RuleError), "wrote into a traced array"):
        fg.grad(f)(POINT)


@pytest.mark.parametrize("transform", [fg.grad, fg.jacfwd, fg.vmap])
def test_a_traced_value_that_a_library_hides_raises(transform):
    def outer(p):
        (hidden := concurrent.futures.Future()).set_result(p)
        f = fg.custom_vjp(lambda x: x * hidden.result())
        f.defvjp(lambda x: (x * hidden.result(), None), lambda _, g: (g,))
        return f(p).sum()

    with raises_here(TracingError, "cannot find.*as an argument"):
        transform(outer)(POINT)


def test_a_backward_rule_may_draw_noise_only_under_grad_alone():
    rng = np.random.default_rng(0)
    f = with_vjp(lambda x: x, lambda x, g: g + rng.normal())
    close(fg.grad(f)(1.0), 1 + np.random.default_rng(0).normal())
    for many in (fg.vmap(f), lambda xs: fg.scan(lambda c, x: (c, f(x)), None, xs)[1]):
        with raises_here(TracingError, "drew random"):
            fg.vjp(many, POINT)[1](POINT)


def test_a_rule_must_return_what_the_function_does():
    f = fg.custom_jvp(np.sum)
    f.defjvp(lambda xs, ts: (*xs, *ts))
    with raises_here(RuleError, r"returned float64\[3\], but sum returns float64\[\]"):
        fg.jvp(fg.checkpoint(f), (POINT,), (POINT,))


@either_kind
def test_a_changed_rule_or_closure_is_not_served_from_a_cache(custom):
    for slope in (2.0, 3.0):
        f = custom(lambda x: x, lambda x, d, slope=slope: slope * d)
        close(fg.grad(lambda x, f=f: fg.fori_loop(0, 2, lambda i, c: f(c), x))(1.0), slope**2)


@either_kind
def test_rules_may_branch_on_values_under_grad(custom):
    f = custom(lambda x: x if x > 0 else 0 * x, lambda x, d: d if x > 0 else 0 * d)
    assert [derivative(f)(x) for derivative in (fg.grad, fg.jacfwd) for x in (-1.0, 1.0)] == [0, 1, 0, 1]


def test_nondiff_argnums_keywords_and_defaults():
    @functools.partial(fg.custom_vjp, nondiff_argnums=(0, 2))
    def reverse(f, x, n=2):
        return n * f(x)

    reverse.defvjp(lambda f, x, n: (reverse(f, x, n), x), lambda f, n, x, g: (10 * n * g,))

    @functools.partial(fg.custom_jvp, nondiff_argnums=(0, -1))
    def forward(f, x, n=2):
        return n * f(x)

    @forward.defjvp
    def _(f, n, xs, ts):
        return forward(f, *xs, n), 10 * n * ts[0]

    for f in (reverse, forward):
        for derivative in (fg.grad, fg.jacfwd):
            assert derivative(functools.partial(f, np.sin))(1.0) == 20
            assert derivative(functools.partial(f, np.sin, n=3))(1.0) == 30
            close(derivative(functools.partial(f, np.sin, 1.0))(3.0), np.sin(1.0))


def test_as_methods():
    @dataclasses.dataclass
    class Record:
        w: np.ndarray

        @fg.custom_vjp
        def apply(self, x):
            return self.w @ x

        apply.defvjp(lambda self, x: (self.apply(x), (self, x)), lambda r, g: (Record(g * r[1]), g * r[0].w))

    class Ordinary:
        def __init__(self, w):
            self.w = w

        @functools.partial(fg.custom_jvp, nondiff_argnums=(0,))
        def apply(self, x):
            return self.w @ x

        apply.defjvp(lambda self, xs, ts: (self.apply(*xs), self.w @ ts[0]))

    for cls in (Record, Ordinary):
        check_transforms(lambda p, cls=cls: cls(p * p).apply(np.sin(p)), lambda p: (p * p) @ np.sin(p), order=1)


def test_trees_integers_and_none():
    @fg.custom_vjp
    def f(p, i):
        return {"picked": p["x"][i], "index": i + 1}

    def backward(i, g):
        return {"x": 2 * g["picked"] * (np.arange(3) == i), "unused": None}, None

    f.defvjp(lambda p, i: (f(p, i), i), backward)
    for derivative in (fg.grad, fg.jacfwd):
        slopes = derivative(lambda p: f(p, 1)["picked"])({"x": POINT, "unused": [1.0, 2.0]})
        close(slopes, {"x": np.array([0, 2, 0]), "unused": [0, 0]})


def test_rules_may_overwrite_what_they_are_given():
    def backward(x, g):
        x *= 2
        g *= x
        return g

    out, pullback = fg.vjp(lambda x: with_vjp(np.square, backward)(x) + x, POINT)
    for _ in range(2):
        close(pullback(out), (out * (2 * POINT + 1),))


def test_clipping_a_gradient_works_in_reverse_mode():
    def f(x, bound):
        return 5 * with_vjp(lambda x: x, lambda x, g: np.clip(g, -bound, bound))(x)

    close(fg.vmap(fg.grad(f))(POINT, 10 * POINT), np.array([3, 5, 5]))


NOT_LINEAR = {
    "clip": lambda x, d: np.clip(d, -100, 100),
    "square": lambda x, d: d * d,
    "abs": lambda x, d: abs(d),
    "offset": lambda x, d: d + x,
    "remainder": lambda x, d: d % 7,
    "integer part": lambda x, d: d + d.astype(int),
    "threshold": lambda x, d: np.where(d > 1, d, 0),
    "largest": lambda x, d: np.max(d) * x,
    "in a loop": lambda x, d: fg.fori_loop(0, 1, lambda i, c: np.clip(c, -100, 100), d),
    "python if": lambda x, d: d if d[0] > 0 else -d,
}


@pytest.mark.parametrize("rule", NOT_LINEAR.values(), ids=NOT_LINEAR)
def test_a_rule_that_is_not_linear_cannot_be_transposed(rule):
    with raises_here(RuleError, "forward mode.*linear"):
        fg.jvp(with_vjp(np.sin, rule), (POINT,), (POINT,))
    with raises_here(RuleError, "reverse mode.*linear"):
        fg.vjp(with_jvp(np.sin, rule), POINT)[1](POINT)


@either_kind
def test_a_linear_rule_may_assign_loop_and_differentiate(custom):
    def linear(x, d):
        slope = np.ones_like(d)
        slope[:] = np.cos(x)
        halves = fg.fori_loop(0, 2, lambda i, total: total + d * slope / 4, np.zeros_like(d))
        return halves + fg.vjp(np.sin, x)[1](d)[0] / 2

    for jacobian in (fg.jacfwd, fg.jacrev):
        close(jacobian(custom(np.sin, linear))(POINT), np.diag(np.cos(POINT)))


def gradient_with(forward, backward, **options):
    f = fg.custom_vjp(lambda p: p["a"].sum(), **options)
    f.defvjp(forward or (lambda p: (f(p), None)), backward)
    return fg.grad(f)({"a": POINT, "b": POINT})


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: fg.custom_vjp(np.sin)(1.0), RuleError, r"sin\.defvjp"),
        (lambda: fg.custom_jvp(np.sin)(1.0), RuleError, r"sin\.defjvp"),
        (lambda: gradient_with(lambda p: 1.0, None), RuleError, r"pair \(out, residuals\)"),
        (lambda: gradient_with(None, lambda r, g: g), RuleError, "one cotangent per argument"),
        (lambda: gradient_with(None, lambda r, g: (g * POINT,)), RuleError, "structure"),
        (lambda: gradient_with(None, lambda r, g: ({"a": g, "b": None},)), RuleError, r"at 0\.a has shape \(\)"),
        (lambda: gradient_with(None, None, nondiff_argnums=(1,)), ArgumentError, "nondiff_argnums"),
        (lambda: fg.jacfwd(with_jvp(np.sin, lambda x, t: t[0]))(POINT), RuleError, "tangent of sin has shape"),
    ],
)
def test_bad_input(call, error, match):
    with raises_here(error, match):
        call()

"""`@fg.primitive`, the registry and `fg.implements`."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import funcgrad as fg
from funcgrad.errors import ArgumentError, RuleError, TracingError
from funcgrad.numpy.arrays import dispatch
from tests.transforms.checks import POINT, check_transforms, close, raises_here

ROWS = np.stack([POINT, 2 * POINT])


def opaque_sine(**options):
    return fg.primitive(lambda x: np.vectorize(math.sin, otypes=[float])(x), name="opaque_sine", **options)


def test_one_vjp_rule_gives_every_transform():
    @fg.primitive
    def smooth_ramp(x, *, beta=1.0):
        return np.logaddexp(0, beta * np.asarray(x)) / beta

    smooth_ramp.defvjp(lambda g, out, x, *, beta=1.0: g * scipy.special.expit(beta * x))
    check_transforms(
        lambda p: smooth_ramp(p, beta=2.0) @ smooth_ramp(p), lambda p: np.logaddexp(0, 2 * p) / 2 @ np.logaddexp(0, p)
    )


def test_one_jvp_rule_does_too():
    sine = opaque_sine()
    sine.defjvp(lambda t, out, x: t * np.cos(x))
    check_transforms(lambda p: sine(p) @ p, lambda p: np.sin(p) @ p)


def test_a_solver_with_one_adjoint_solve():
    @fg.primitive
    def scipy_solve(a, b):
        return scipy.linalg.solve(a, b, overwrite_a=True, overwrite_b=True)

    def adjoint(g, x, a, b):
        w = scipy_solve(a.T, g)
        return -w[:, None] * x, w

    scipy_solve.defvjp_all(adjoint)

    def loss(solve):
        return lambda p: np.sum(solve(np.eye(3) + p[:, None] * p**2, p) ** 2)

    check_transforms(loss(scipy_solve), loss(np.linalg.solve))


def test_a_tree_of_results_with_integers_and_flags():
    @fg.primitive
    def summary(x):
        return {"top": (x.max(), int(x.argmax())), "squares": x * x, "large": bool(x.max() > 1), "note": "text"}

    summary.defvjp(lambda g, out, x: g["top"][0] * (np.arange(3) == out["top"][1]) + 2 * x * g["squares"])
    check_transforms(lambda p: summary(p)["top"][0] * summary(p)["squares"][0], lambda p: p.max() * p[0] ** 2)
    assert fg.vmap(summary)(ROWS)["large"].tolist() == [False, True]
    assert fg.scan(lambda c, x: (c, summary(x)["large"]), None, ROWS)[1].tolist() == [False, True]


@pytest.mark.parametrize("define", ["defvjp", "defjvp"])
def test_residuals_serve_first_derivatives_and_refuse_second_ones(define):
    sine = fg.primitive(lambda x: (np.sin(x), {"cos": np.cos(x)}), name="saving_sine", residuals=True)
    getattr(sine, define)(lambda d, saved, x: d * saved["cos"])
    check_transforms(lambda p: sine(p) @ p, lambda p: np.sin(p) @ p, order=1)
    for outer in (fg.grad, fg.jacfwd):
        for inner in (fg.grad, fg.jacfwd):
            for f in (sine, lambda x: fg.fori_loop(0, 2, lambda i, c: sine(c), x)):
                with raises_here(RuleError, "values that it saved"):
                    outer(inner(f))(1.0)


def filling_a_plain_array(g, out, x):
    d = np.zeros(len(x))
    for i in range(len(x)):
        d[i] = g[i] * np.cos(x[i])
    return d


FOREIGN_RULES = {
    "asarray": lambda g, out, x: np.asarray(g) * np.cos(x),
    "assignment": filling_a_plain_array,
    "buffer": lambda g, out, x: np.frombuffer(g.tobytes()) * np.cos(x),
}


@pytest.mark.parametrize("rule", FOREIGN_RULES.values(), ids=FOREIGN_RULES)
def test_a_rule_that_is_foreign_code_serves_reverse_mode_alone(rule):
    sine = opaque_sine()
    sine.defvjp(rule)
    check_transforms(lambda p: sine(p) @ p, lambda p: np.sin(p) @ p, order=1, forward=False)
    close(fg.jacrev(sine)(POINT), np.diag(np.cos(POINT)))
    for transform in (fg.jacfwd, lambda f: fg.jacrev(fg.grad(lambda x: f(x) @ x))):
        with raises_here(RuleError, "opaque_sine.*traceable"):
            transform(sine)(POINT)


def test_a_rule_that_is_not_linear_is_refused_in_forward_mode():
    sine = opaque_sine()
    sine.defvjp(lambda g, out, x: np.tanh(g))
    with raises_here(RuleError, "linear.*tanh", "np.tanh(g)"):
        fg.jvp(sine, (1.0,), (1.0,))


def test_a_rule_of_none_raises_only_for_its_argument():
    scaled = fg.primitive(np.multiply, name="scaled")
    scaled.defvjp(lambda g, out, x, y: g * y, None)
    for derivative in (fg.grad, fg.jacfwd):
        assert derivative(scaled)(2.0, 3.0) == 3
        assert derivative(lambda x: scaled(x, fg.stop_gradient(x)))(2.0) == 2
        assert derivative(lambda x: fg.fori_loop(0, 2, lambda i, c: scaled(c, 3.0), x))(2.0) == 9
        with raises_here(RuleError, "scaled has no VJP rule for argument 1"):
            derivative(scaled, 1)(2.0, 3.0)


def test_foreign_code_may_overwrite_its_arguments_and_reuse_its_result():
    buffer = np.zeros(3)

    @fg.primitive
    def careless(x, *, w):
        np.multiply(x * x, w, out=buffer)
        x[:] = w[:] = np.nan
        return buffer

    careless.defvjp(lambda g, out, x, *, w: 2 * g * out / x)
    w = np.full(3, 2.0)
    check_transforms(lambda p: careless(p, w=w) @ careless(p + 1, w=w), lambda p: 4 * p**2 @ (p + 1) ** 2, order=1)


def test_defbatch_replaces_the_loop():
    shapes = []
    weighted = fg.primitive(np.dot, name="weighted")
    weighted.defbatch(lambda x, w: shapes.append((x.shape, w.shape)) or np.sum(x * w, 1))
    close(fg.vmap(fg.vmap(lambda x: weighted(x, POINT)))(np.stack([ROWS, ROWS])), np.stack([ROWS @ POINT] * 2))
    assert shapes == [((4, 3), (4, 3))]


def test_defshape_spares_the_real_call():
    seen = []
    total = fg.primitive(lambda x: seen.append(x[0]) or x.sum(), name="watched_total")
    total.defshape(lambda x: x[0])
    close(fg.scan(lambda c, x: (c, total(x)), None, ROWS)[1], ROWS.sum(1))
    assert seen == [0.3, 0.6]


def test_shapes_come_from_a_call_on_real_values():
    @fg.primitive
    def needs_a_large_value(x):
        return math.sqrt(x - 100)

    close(fg.scan(lambda c, x: (c, needs_a_large_value(x + c)), 100.0, POINT)[1], np.sqrt(POINT))
    close(fg.vmap(needs_a_large_value)(100 + POINT), np.sqrt(POINT))


def test_an_error_of_the_forward_rule_comes_through_a_loop():
    root = fg.primitive(math.sqrt, name="opaque_root")
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        fg.scan(lambda c, x: (c, root(x)), None, np.array([1.0, -1.0]))


def test_redefinition_replaces_a_users_primitive_and_its_rules():
    for k in (2.0, 3.0):
        scaled = fg.primitive(lambda x, k=k: k * x, name="redefined")
        assert fg.registry["redefined"] is scaled
        for slope in (k, 5.0):
            scaled.defvjp(lambda g, out, x, slope=slope: slope * g)
            loop = fg.value_and_grad(lambda x, f=scaled: fg.fori_loop(0, 2, lambda i, c: f(c), x))
            assert loop(1.0) == (k**2, slope**2)


def test_the_registry_is_read_only_and_built_ins_stay():
    tanh = fg.registry["tanh"]
    assert isinstance(tanh, fg.Primitive)
    with pytest.raises(TypeError):
        fg.registry["tanh"] = None
    with raises_here(RuleError, "built-in.*name="):
        fg.primitive(math.tanh, name="tanh")
    assert fg.primitive(math.tanh) is fg.registry["math.tanh"]
    assert fg.registry["tanh"] is tanh


def test_implements_routes_another_librarys_function(monkeypatch):
    monkeypatch.setattr(dispatch, "implementations", dict(dispatch.implementations))
    with raises_here(TracingError, "cannot follow.*tklmbda"):
        fg.grad(scipy.special.tklmbda)(1.0, 0.0)
    fg.implements(scipy.special.tklmbda)(lambda x, zero: 1 / (1 + np.exp(-x)))
    check_transforms(lambda p: scipy.special.tklmbda(p, 0).sum(), lambda p: scipy.special.expit(p).sum(), order=1)


def bad(forward=np.sin, residuals=False, **rules):
    primitive = fg.primitive(forward, name="bad", residuals=residuals)
    for define, rule in rules.items():
        getattr(primitive, define)(rule)
    return primitive


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: fg.grad(bad())(1.0), RuleError, "bad has no VJP rule.*defvjp"),
        (lambda: fg.jacrev(bad(defvjp=lambda g, out, x: g[0]))(POINT), RuleError, r"VJP of bad.*shape \(\)"),
        (lambda: fg.jacfwd(bad(defjvp=lambda t, out, x: t[:2]))(POINT), RuleError, r"JVP of bad.*shape \(2,\)"),
        (lambda: fg.grad(bad(defvjp=lambda g, out, x: None))(1.0), RuleError, "bad returned None"),
        (lambda: fg.jacfwd(bad(defjvp=lambda t, out, x: None))(1.0), RuleError, "bad returned None"),
        (lambda: fg.grad(bad(defvjp_all=lambda g, out, x: g))(1.0), RuleError, "tuple of 1"),
        (lambda: bad(residuals=True)(1.0), RuleError, r"pair \(out, saved\)"),
        (lambda: fg.vmap(bad(lambda x: x[x > 0.55]))(ROWS), RuleError, "must not depend on the data"),
        (lambda: fg.vmap(bad(lambda x: (x, str(x))))(ROWS), RuleError, "must not depend on the data"),
        (lambda: fg.vmap(bad(defbatch=lambda x: x[:1]))(ROWS), RuleError, "defbatch"),
        (lambda: fg.checkpoint(bad(defshape=np.sum))(POINT), RuleError, "defshape"),
        (lambda: fg.checkpoint(bad(lambda x: 1 / 0))(POINT), RuleError, "Add defshape"),
        (lambda: bad()("text"), ArgumentError, "static ones go by keyword"),
        (lambda: fg.grad(lambda x: bad()(1.0, out=x))(1.0), ArgumentError, "keywords are static"),
        (lambda: fg.grad(lambda w: bad(lambda x: x * w)(1.0))(1.0), TracingError, "closes over a traced value"),
    ],
)
def test_bad_input(call, error, match):
    with raises_here(error, match):
        call()

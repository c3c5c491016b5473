"""Loops, branches and checkpoints, against their plain Python forms."""

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.control import backend
from funcgrad.errors import ArgumentError, ConvergenceError, ShapeError, TracingError
from tests.transforms.checks import POINT, check_transforms, close, peak_memory, raises_here
from tests.transforms.random_programs import Plain

pytestmark = pytest.mark.filterwarnings("error")


def recurrence(lib, p, length=4, **options):
    def step(carry, x):
        return (np.tanh(carry[0] * p[0] + x), carry[0]), carry[1] * x

    (last, _), ys = lib.scan(step, (p[2], 0.5), np.sin(np.arange(length)) * p[1], **options)
    return last + ys @ np.cos(np.arange(length))


def branch(lib, p):
    return lib.cond(p[0] > 0.35, lambda a: np.sum(np.log(p - 0.1) * a), lambda a: np.sum(p**3), p[1])


def filling(lib, p):
    def step(i, x):
        x[i] = x[i - 1] * fg.numpy.take(p, i) + fg.numpy.take(POINT, i)
        return x

    return lib.fori_loop(1, 3, step, p * p).sum()


def growth(lib, p):
    return lib.while_loop(lambda c: c < 2 + p[0], lambda c: c * (1 + p[0]) + p[1] ** 2, p[2], max_steps=6)


def equilibrium(lib, p):
    return lib.fixed_point(lambda x: 0.4 * np.cos(x[::-1] * p) + p[0], np.zeros(3), tol=1e-13).sum()


def recomputed(lib, p):
    return lib.checkpoint(lambda a, *, b: np.sum(np.sin(a * p) * b))(p[0], b=p[1])


@pytest.mark.parametrize("program", [recurrence, branch, filling, growth, equilibrium, recomputed])
def test_under_every_transform(program):
    check_transforms(lambda p: program(fg, p), lambda p: program(Plain, p))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 2, 9, 11])
def test_a_checkpointed_scan(length, reverse):
    def program(lib):
        return lambda p: recurrence(lib, p, length, reverse=reverse, checkpoint=True)

    close(fg.value_and_grad(program(fg))(POINT), (program(Plain)(POINT), Plain.grad(program(Plain))(POINT)))


def test_checkpoints_save_memory():
    def scanned(x, checkpoint):
        return fg.scan(lambda c, _: (np.sin(c), None), x, length=400, checkpoint=checkpoint)[0].sum()

    def unrolled(x, wrap):
        for _ in range(8):
            x = wrap(lambda x: Plain.fori_loop(0, 8, lambda i, x: np.sin(x), x))(x)
        return x.sum()

    x = np.ones(4000)
    with backend.interpreting():  # tracemalloc sees NumPy's arrays
        assert peak_memory(lambda: fg.grad(scanned)(x, True)) < peak_memory(lambda: fg.grad(scanned)(x, False)) / 5
    assert (
        peak_memory(lambda: fg.grad(unrolled)(x, fg.checkpoint))
        < peak_memory(lambda: fg.grad(unrolled)(x, Plain.checkpoint)) / 2
    )


def test_checkpoint_leaves_python_ints_alone():
    f = fg.checkpoint(lambda x, n, axis: sum(x**k for k in range(n)).sum(axis))
    close(fg.grad(f)(POINT, 3, axis=0), 1 + 2 * POINT)


def test_a_body_is_traced_once_whatever_the_length_and_the_transform():
    calls = []

    def step(c, x):
        calls.append(None)
        return c * x, None

    close(fg.hessian(lambda c: fg.scan(step, c, np.ones(1000))[0] ** 2)(1.0), 2.0)
    assert len(calls) == 1


def test_a_body_sees_its_closure_as_it_is_at_each_call():
    table = np.ones(2)
    for scale in (2, 2.0, 0.3, -0.0, 0.0):
        table += 1
        last = fg.scan(lambda c, _: (c * scale * table, None), np.ones(2), length=1)[0]  # noqa: B023
        close(last, scale * table)
        assert np.signbit(last[0]) == np.signbit(scale)


def test_scan_over_trees():
    def step(carry, x):
        return {"n": carry["n"] + 1, "sum": carry["sum"] + x[0]}, [x[1]["b"] * carry["n"], None, "label"]

    result = fg.scan(step, {"n": 0, "sum": 0}, (POINT, {"b": np.ones((3, 2))}), reverse=True)
    close(result, ({"n": 3, "sum": POINT.sum()}, [np.repeat([[2], [1], [0]], 2, 1), None, "label"]))
    assert (result[0]["n"].dtype, result[0]["sum"].dtype) == (np.int64, np.float64)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_an_empty_scan(checkpoint):
    def f(c, xs):
        return fg.scan(lambda c, x: (c * x, c + x), c, xs, checkpoint=checkpoint)

    out, pullback = fg.vjp(f, POINT, np.zeros((0, 3)))
    close((out, pullback(out)), ((POINT, np.zeros((0, 3))),) * 2)


def test_python_scalars_yield_to_float32():
    x = POINT.astype(np.float32)
    results = [
        fg.scan(lambda c, x: (c + 0.1 * x, None), 0, x)[0],
        fg.scan(lambda c, x: (c + 0.5, c * x), 0.0, x)[1],
        fg.fori_loop(0, 3, lambda i, c: c + i * x[0], 0.0),
        fg.while_loop(lambda c: c < 1, lambda c: c + x[0], 0.0),
        fg.cond(False, lambda: x[0], lambda: 0.0),
        fg.fixed_point(lambda c: x[0] * c + 1, 0.0),
        fg.checkpoint(lambda s: s * x)(2.0),
        fg.vmap(lambda n: fg.fori_loop(0, n, lambda i, c: c + i * x, x))(np.arange(3)),
    ]
    assert [result.dtype for result in results] == [np.float32] * len(results)


def test_an_index_out_of_range_raises_in_a_loop_and_names_its_line():
    with pytest.raises(IndexError) as caught:
        fg.fori_loop(0, 4, lambda i, c: c + fg.numpy.take(POINT, i), 0.0)
    assert "take(POINT, i)" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def test_fori_loop_with_traced_bounds():
    def power(x, lo, hi):
        return fg.fori_loop(lo, hi, lambda i, c: c * x + i, 1.0)

    lo, hi = np.array([0, 1, 5]), np.array([2, 2, 3], np.uint8)
    close(fg.vmap(power)(POINT, lo, hi), np.array([0.3**2 + 1, 0.5 + 1, 1]))
    close(fg.vmap(fg.jacfwd(power))(POINT, lo, hi), np.array([0.6, 1, 0]))
    close(fg.grad(lambda x: fg.vmap(power)(x, lo, hi).sum())(POINT), np.array([0.6, 1, 0]))
    assert power(2.0, 3, 1) == 1


def test_the_branch_not_taken_never_raises_warns_or_leaks_a_nan():
    def f(x, i):
        return fg.cond(x > 0, lambda: np.log(x) * fg.numpy.take(POINT, i), lambda: 2 * x)

    xs, indices = np.array([-1.0, 0.0, 4.0]), np.array([7, 7, 1])
    slopes = np.array([2, 2, 0.125])
    close([fg.grad(f)(x, i) for x, i in zip(xs, indices, strict=True)], list(slopes))
    close(fg.vmap(fg.grad(f))(xs, indices), slopes)
    close(fg.vmap(fg.jacfwd(f))(xs, indices), slopes)
    close(fg.grad(lambda xs: fg.vmap(f)(xs, indices).sum())(xs), slopes)
    close(fg.grad(lambda xs: fg.scan(lambda c, x: (c + f(*x), None), 0.0, (xs, indices))[0])(xs), slopes)
    close(fg.vmap(f)(xs[:2], indices[:2]), np.array([-2, 0]))


def test_an_infinite_slope_in_one_example_stays_its_own():
    slopes = fg.grad(lambda xs: fg.vmap(lambda x: fg.cond(x >= 0, np.sqrt, np.negative, x))(xs).sum())
    assert slopes(np.array([0.0, -1.0, 4.0])).tolist() == [np.inf, -1, 0.25]


def test_the_branch_not_taken_is_quiet_on_plain_values_too():
    zero = 0.0
    for fails in (lambda: np.log(zero), lambda: 1 / zero, lambda: POINT[3], lambda: np.linalg.inv(np.zeros((1, 1)))):
        assert fg.cond(zero > 0, fails, lambda: 2.0) == fg.cond(zero == 0, lambda: 2.0, fails) == 2
    close(fg.vmap(lambda x: fg.cond(x > 1, lambda: np.log(zero), lambda: x))(POINT), POINT)
    with pytest.warns(RuntimeWarning):
        fg.cond(True, lambda: np.log(zero), lambda: 2.0)


def test_while_loop_may_take_exactly_max_steps_and_needs_no_bound():
    def f(x, max_steps=None):
        return fg.while_loop(lambda c: c < 10, lambda c: c * x, x, max_steps)

    close(fg.grad(f)(2.0), 32.0)
    close(fg.grad(f)(11.0), 1.0)
    close(fg.vmap(fg.grad(f), (0, None))(np.array([2.0, 4.0, 11.0]), 3), np.array([32, 8, 1]))
    for call, x in ((f, 2.0), (fg.grad(f), 2.0), (fg.vmap(fg.grad(f), (0, None)), np.array([2.0, 4.0]))):
        with raises_here(ConvergenceError, "max_steps=2", "fg.while_loop"):
            call(x, 2)
    close(fg.vmap(fg.grad(f))(np.array([2.0, 4.0])), np.array([32, 8]))


def test_a_fixed_point_has_implicit_derivatives_however_it_started():
    def root(a, start):
        return fg.fixed_point(lambda x: {"x": (x["x"] + a / x["x"]) / 2}, {"x": start})["x"]

    for start in (1.0, 2.0):  # the second is the solution already
        close(fg.grad(root, (0, 1))(4.0, start), (0.25, 0.0))
        close(fg.hessian(root)(4.0, start), -1 / 32)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_fixed_points_derivative_is_accurate_at_any_scale(scale):
    close(fg.grad(lambda a: scale * fg.fixed_point(lambda x: 0.9 * x + a, 0.0))(1.0) / scale, 10.0, 1e-8)


def test_a_fixed_point_converges_in_float32():
    rng = np.random.default_rng(0)
    a = -0.95 * np.eye(40) + 0.002 * rng.normal(size=(40, 40))
    a, b = a.astype(np.float32), rng.normal(size=40).astype(np.float32)
    x, pullback = fg.vjp(lambda b: fg.fixed_point(lambda x: a @ x + b, np.zeros_like(b)), b)
    close((x, *pullback(b)), (np.linalg.solve(np.eye(40) - a, b), np.linalg.solve(np.eye(40) - a.T, b)), 1e-4)


def unchanged(carry, x):
    return carry, None


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: fg.scan(unchanged, 0.0), ShapeError, "length="),
        (lambda: fg.scan(unchanged, 0.0, {"a": POINT, "b": np.ones(2)}), ShapeError, "xs at a: 3, xs at b: 2"),
        (lambda: fg.scan(unchanged, 0.0, POINT, 4), ShapeError, "length: 4"),
        (lambda: fg.scan(unchanged, 0.0, length=-1), ShapeError, "length: -1"),
        (lambda: fg.scan(unchanged, 0.0, 1.0), ShapeError, "no axis"),
        (lambda: fg.scan(lambda c, x: c, 0.0, POINT), ShapeError, r"pair \(carry, y\)"),
        (lambda: fg.scan(lambda c, x: ([c], x), 0.0, POINT), ShapeError, "structure"),
        (lambda: fg.scan(lambda c, x: ({"h": c["h"] + POINT}, x), {"h": 0.0}, POINT), ShapeError, "carry at h"),
        (lambda: fg.scan(lambda c, x: (c + x, x), np.float32(0), POINT), ShapeError, "float32.*float64"),
        (lambda: fg.scan(lambda c, x: (c if x else -c, x), 0.0, POINT), TracingError, "fg.cond"),
        (lambda: fg.fori_loop(0, 2, lambda i, c: c + POINT, 0.0), ShapeError, "fori_loop: the carry starts"),
        (lambda: fg.fori_loop(0, 2, lambda i, c: c + POINT[i], 0.0), TracingError, r"fg\.numpy\.take"),
        (lambda: fg.fori_loop(0, 2.0, lambda i, c: c, 0.0), ArgumentError, "integer bounds"),
        (lambda: fg.while_loop(lambda c: c < 1, np.sin, POINT), ShapeError, "np.any"),
        (lambda: fg.while_loop(lambda c: c < 1, np.sin, 0.0, -1), ArgumentError, "max_steps"),
        (lambda: fg.cond(POINT > 0, np.sin, np.cos, 1.0), ShapeError, "one boolean"),
        (lambda: fg.cond(True, lambda: (1.0,), lambda: 1.0), ShapeError, "one branch returns"),
        (lambda: fg.cond(True, lambda: {"a": POINT}, lambda: {"a": 1.0}), ShapeError, "result at a"),
        (lambda: fg.cond(True, 1.0, 2.0), ArgumentError, "needs a function"),
        (lambda: fg.fixed_point(lambda x: x + 1, 0.0, max_steps=9), ConvergenceError, "max_steps=9"),
        (lambda: fg.fixed_point(lambda x: x * np.nan, 1.0), ConvergenceError, "did not converge"),
        (lambda: fg.fixed_point(lambda x: x, 1), ArgumentError, "floats"),
        (lambda: fg.checkpoint(lambda x: x if x > 0 else -x)(1.0), TracingError, "under checkpoint"),
    ],
)
def test_bad_input(call, error, match):
    with raises_here(error, match):
        call()

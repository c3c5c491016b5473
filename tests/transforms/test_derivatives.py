"""`grad`, `vjp`, `jvp` and the Jacobians: their values, their trees and their errors."""

import copy
import dataclasses
import pickle
from collections import namedtuple

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.errors import ArgumentError, ConversionError, ShapeError, TracingError
from tests.transforms.checks import POINT, close, differences, peak_memory, raises_here

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Model:
    w: np.ndarray
    activation: object
    repeats: int = fg.static(default=2)


def test_python_control_flow_and_print_work_on_traced_values(capsys):
    def power(x, n):
        return 1.0 if n == 0 else x * power(x, n - 1)

    def f(x, *, n):
        while x < 4:
            x = 2 * x
        print(f"{x:.1f}")
        return power(x, n)

    close(fg.grad(f)(1.5, n=3), 3 * 6.0**2 * 4)
    close(fg.jvp(lambda x: f(x, n=3), (1.5,), (1.0,)), (216.0, 432.0))
    assert capsys.readouterr().out == "6.0\n6.0\n"


def test_a_gradient_has_its_arguments_structure_and_dtypes():
    def f(p):
        model = p["model"]
        return model.activation(model.w).sum() * model.repeats + p["pair"].first * 3

    w = POINT.astype(np.float32)
    gradient = fg.grad(f)({"model": Model(w, np.sin), "pair": Pair(1.0, [np.ones(2), None, "name"])})
    close(gradient, {"model": Model(2 * np.cos(w), np.sin), "pair": Pair(3.0, [np.zeros(2), None, "name"])}, 1e-6)
    assert gradient["model"].w.dtype == np.float32


def test_argnums_and_aux():
    def f(a, b, c):
        return a * b * c, {"product": a * b, "note": "text", "anything": range(3)}

    (value, aux), gradients = fg.value_and_grad(f, (-1, 0), has_aux=True)(2.0, 3.0, 5.0)
    assert (value, gradients, aux) == (30, (6, 15), {"product": 6, "note": "text", "anything": range(3)})
    assert fg.vjp(f, 2.0, 3.0, 5.0, has_aux=True)[2] == aux
    assert fg.jvp(f, (2.0, 3.0, 5.0), (1.0, 0.0, 0.0), has_aux=True) == (30, 15, aux)
    for jacobian in (fg.jacfwd, fg.jacrev):
        assert jacobian(f, 1, has_aux=True)(2.0, 3.0, 5.0) == (10, aux)
    assert fg.hessian(f, (0, 1), has_aux=True)(2.0, 3.0, 5.0) == (((0, 5), (5, 0)), aux)


def test_aux_keeps_the_derivatives_of_an_outer_transform():
    close(fg.grad(lambda a: fg.grad(lambda x: (x, x * a**2), has_aux=True)(a)[1])(2.0), 12.0)


def test_python_scalars_are_weak_and_tangents_are_cast():
    x = np.ones(2, np.float32)
    value, tangent = fg.jvp(lambda s, x: (s * 2) * x, (2.0, x), (1.0, np.ones(2)))
    assert value.dtype == tangent.dtype == np.float32
    value, gradient = fg.value_and_grad(lambda s: (s * x).sum())(2.0)
    assert (value.dtype, gradient.dtype) == (np.float32, np.float64)


def test_integers_raise_unless_allowed():
    with raises_here(ArgumentError, r"argument 0 at n has dtype int64.*2\.0.*fg\.static.*allow_int"):
        fg.grad(lambda p: p["x"] * p["n"])({"x": 1.0, "n": 2})
    with raises_here(ArgumentError, "dtype bool"):
        fg.grad(lambda x: x * 1.0)(True)
    assert fg.grad(lambda p: p["x"] * p["n"], allow_int=True)({"x": 1.0, "n": 2}) == {"x": 2.0, "n": 0}
    close(fg.jacrev(lambda x, n: x * n, (0, 1), allow_int=True)(POINT, 2), (2 * np.eye(3), np.zeros(3)))


def test_complex_numbers_follow_the_plain_transpose():
    z = 0.3 + 0.4j
    for derivative in (fg.grad, fg.jacfwd, fg.jacrev):
        close(derivative(np.sin, holomorphic=True)(z), np.cos(z))
    close(fg.grad(lambda z: abs(z) ** 2)(z), 2 * np.conj(z))
    close(fg.vjp(lambda w: w * z, 1j)[1](2j), (2j * z,))


def test_pandas_serves_as_constant_data():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": [4.0, 5.0, 6.0]})
    close(fg.grad(lambda x, frame: np.sum(frame["a"] * x) + np.sum(x @ frame))(POINT, frame), np.array([6, 9, 12]))
    close(fg.vmap(np.sum)(frame), np.array([5, 7, 9]))


def test_copies_are_followed():
    def f(x):
        shallow, deep = copy.copy(x), copy.deepcopy({"x": x})["x"]
        x[:] = 0
        return np.sum(shallow * deep)

    close(fg.grad(f)(POINT), 2 * POINT)


def test_stop_gradient_stops_every_level_and_mode():
    def f(x):
        return x * fg.stop_gradient({"x": x})["x"] ** 2

    assert fg.grad(f)(3.0) == fg.jacfwd(f)(3.0) == 9
    assert fg.hessian(f)(3.0) == fg.grad(fg.grad(f))(3.0) == 0
    close(fg.vmap(fg.grad(f))(POINT), POINT**2)
    close(fg.grad(lambda x: fg.scan(lambda c, x: (c + f(x), None), 0.0, x)[0])(POINT), POINT**2)
    assert fg.grad(lambda x: x * float(fg.stop_gradient(x)))(3.0) == 3


def forward(f):
    return lambda x: fg.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("outer", [fg.grad, forward, fg.jacfwd])
@pytest.mark.parametrize("inner", [fg.grad, forward, fg.jacfwd])
def test_nested_perturbations_are_not_confused(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y)(1.0))(2.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y)(x))(2.0) == 4
    assert outer(lambda x: inner(lambda y: x)(x) + 0.0)(2.0) == 0


def test_a_pullback_made_outside_is_differentiable_inside():
    pullback = fg.vjp(np.sin, POINT)[1]
    close(fg.jacrev(lambda g: pullback(g * g)[0])(POINT), np.diag(2 * POINT * np.cos(POINT)))


def test_a_long_tape_needs_no_recursion():
    def f(x):
        for _ in range(5000):
            x = x * 1.0001
        return x

    close(fg.grad(f)(1.0), 1.0001**5000)


@pytest.mark.parametrize("chunk_size", [None, 1, 2, 100])
@pytest.mark.parametrize("jacobian", [fg.jacfwd, fg.jacrev])
def test_jacobians_over_trees(jacobian, chunk_size):
    def f(p):
        return {"outer": np.sin(p["x"])[:, None] * p["x"][:2] * p["s"], "sum": p["s"] ** 2, "none": p["empty"]}

    blocks = jacobian(f, chunk_size=chunk_size)(p := {"empty": np.zeros(0), "s": 2.0, "x": POINT})
    in_x = differences(lambda x: f(p | {"x": x})["outer"], POINT)
    close(blocks["outer"], {"empty": np.zeros((3, 2, 0)), "s": f(p)["outer"] / 2, "x": in_x})
    close(blocks["sum"], {"empty": np.zeros(0), "s": 4.0, "x": np.zeros(3)})
    close(blocks["none"], {"empty": np.zeros((0, 0)), "s": np.zeros(0), "x": np.zeros((0, 3))})


@pytest.mark.parametrize("jacobian", [fg.jacfwd, fg.jacrev])
def test_one_infinite_slope_spoils_no_other_entry(jacobian):
    np.testing.assert_array_equal(jacobian(np.sqrt)(np.array([0.0, 4.0])), [[np.inf, 0], [0, 0.25]])


@pytest.mark.parametrize("jacobian", [fg.jacfwd, fg.jacrev])
def test_chunk_size_bounds_memory(jacobian):
    def f(x):
        return np.sin(x[:, None] * x).sum(0)

    x = np.linspace(0, 1, 100)
    assert peak_memory(lambda: jacobian(f, chunk_size=4)(x)) < peak_memory(lambda: jacobian(f)(x)) / 8


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_hessian_and_hvp(chunk_size):
    def f(x, s):
        return np.sum(x**3) * s

    close(fg.hessian(f, chunk_size=chunk_size)(POINT, 2.0), np.diag(12 * POINT))
    v = np.array([1.0, -2.0, 0.5])
    close(fg.hvp(f, (POINT, 2.0), (v, 1.0)), (12 * POINT * v + 3 * POINT**2, 3 * POINT**2 @ v))


def test_numpys_own_errors_come_through():
    with pytest.raises(IndexError):
        fg.grad(lambda x: x[3])(POINT)
    with pytest.raises(ValueError, match="broadcast"):
        fg.jvp(lambda x: x + np.ones(2), (POINT,), (POINT,))


def fill_a_plain_array(x):
    np.zeros(3)[0] = x[0]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: fg.grad(np.sin)(POINT), ArgumentError, r"scalar loss.*float64\[3\].*np\.sum"),
        (lambda: fg.grad(lambda x: (x, x))(1.0), ArgumentError, "has_aux=True"),
        (lambda: fg.grad(lambda x: None)(1.0), ArgumentError, "NoneType"),
        (lambda: fg.grad(np.sin, has_aux=True)(1.0), ArgumentError, "pair"),
        (lambda: fg.grad(np.sin)(1j), ArgumentError, "holomorphic=True"),
        (lambda: fg.grad(np.sin, holomorphic=True)(1.0), ArgumentError, "complex"),
        (lambda: fg.grad(1.0), ArgumentError, "needs a function"),
        (lambda: fg.grad(lambda x: x)(x=1.0), ArgumentError, "by position"),
        (lambda: fg.grad(np.add, (0, -2))(1.0, 1.0), ArgumentError, "distinct"),
        (lambda: fg.grad(np.sin, "x")(1.0), ArgumentError, "argnums"),
        (lambda: fg.grad(np.sum)(np.ma.array(POINT)), ArgumentError, "MaskedArray"),
        (lambda: fg.grad(np.sum)(np.ones((2, 2)).view(np.matrix)), ArgumentError, "matrix"),
        (lambda: fg.grad(np.sum)({"a": object()}), ArgumentError, "at a must hold numbers"),
        (lambda: fg.grad(np.sum)(np.sin), ArgumentError, "no array"),
        (lambda: fg.grad(lambda x: pickle.dumps(x))(1.0), TracingError, "pickled"),
        (lambda: fg.grad(fill_a_plain_array)(POINT), ConversionError, "zeros_like"),
        (lambda: fg.jvp(np.sin, POINT, POINT), ArgumentError, r"jvp\(f, \(x,\), \(v,\)\)"),
        (lambda: fg.jvp(np.sin, (POINT,), (1.0,)), ShapeError, r"shape \(\).*shape \(3,\)"),
        (lambda: fg.jvp(np.sin, (1.0,), (1j,)), ArgumentError, "complex"),
        (lambda: fg.jvp(lambda p: p, ({"a": 1.0},), ({"b": 1.0},)), ShapeError, "structure"),
        (lambda: fg.vjp(lambda x: {"y": x}, POINT)[1]({"y": np.ones(2)}), ShapeError, "cotangent at y"),
        (lambda: fg.vjp(lambda x: (x, x), 1.0)[1](1.0), ShapeError, "structure"),
        (lambda: fg.jacfwd(np.sin, chunk_size=0)(POINT), ArgumentError, "chunk_size"),
        (lambda: fg.jacrev(np.sum, chunk_size=1.5)(POINT), ArgumentError, "chunk_size"),
        (lambda: fg.jacfwd(abs)(1j), ArgumentError, "jacrev"),
        (lambda: fg.jacrev(lambda x: x * 1j)(1.0), ArgumentError, "jacfwd"),
    ],
)
def test_bad_input(call, error, match):
    with raises_here(error, match):
        call()

"""`vmap`, against loops over the examples."""

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.errors import ArgumentError, ShapeError, TracingError
from tests.transforms.checks import POINT, close, raises_here

CUBE = np.sin(np.arange(24.0)).reshape(2, 3, 4)


@pytest.mark.parametrize("in_axis", [0, 1, -1])
@pytest.mark.parametrize("out_axis", [0, 1, -1])
def test_axes(in_axis, out_axis):
    def f(x):
        return np.tanh(x @ x.T) + x[0, 0]

    expected = np.stack([f(x) for x in np.moveaxis(CUBE, in_axis, 0)], out_axis)
    close(fg.vmap(f, in_axis, out_axis)(CUBE), expected)


def test_axes_may_be_tree_prefixes_and_keywords_are_mapped():
    def f(p, label, *, shift):
        assert label == "text"
        return {"each": (p["x"][0] * p["w"] + shift, p["x"][1]), "same": p["w"], "repeated": 1.0}

    mapped = fg.vmap(f, [{"x": 1, "w": None}, None], {"each": 0, "same": None, "repeated": 0})
    result = mapped({"x": (CUBE[0].T, CUBE), "w": 2.0}, "text", shift=POINT)
    each = CUBE[0] * 2 + POINT[:, None], CUBE.swapaxes(0, 1)
    close(result, {"each": each, "same": 2.0, "repeated": np.ones(3)})


def test_nested_maps_keep_their_axes_apart():
    close(fg.vmap(lambda a: fg.vmap(lambda b: a - 2 * b)(POINT))(POINT), POINT[:, None] - 2 * POINT)
    close(fg.vmap(lambda a: fg.vmap(lambda b: a)(POINT))(POINT), np.repeat(POINT[:, None], 3, 1))


def test_per_example_gradients():
    xs = CUBE[0].T
    expected = (1 - np.tanh(xs @ POINT) ** 2)[:, None] * xs
    close(fg.vmap(fg.grad(lambda w, x: np.tanh(x @ w)), (None, 0))(POINT, xs), expected)


def test_an_empty_batch_works_through_control_flow():
    def f(x):
        x = fg.cond(x[0] > 0, np.sin, np.cos, x)
        x = fg.while_loop(lambda x: x[0] < 1, lambda x: x + 1, x, max_steps=3)
        return fg.scan(lambda c, x: (c * x, None), 1.0, x)[0]

    close(fg.vmap(fg.value_and_grad(f))(np.zeros((0, 3))), (np.zeros(0), np.zeros((0, 3))))


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (
            lambda: fg.vmap(np.add)(POINT, {"b": np.ones(4)}),
            ShapeError,
            "argument 0 has size 3.*argument 1.b has size 4",
        ),
        (lambda: fg.vmap(np.add)(POINT, 1.0), ShapeError, "argument 1 has 0 axes.*Use None"),
        (lambda: fg.vmap(np.sin, 1)(POINT), ShapeError, "1 cannot be its batch axis"),
        (lambda: fg.vmap(np.sin, None)(POINT), ArgumentError, "no array to map"),
        (lambda: fg.vmap(np.sin, (0, 0))(POINT), ShapeError, "in_axes"),
        (lambda: fg.vmap(np.add, (0, True))(POINT, POINT), ShapeError, "in_axes"),
        (lambda: fg.vmap(np.sin, 0, "rows")(POINT), ShapeError, "out_axes"),
        (lambda: fg.vmap(np.sin, 0, 1)(POINT), ShapeError, "result"),
        (lambda: fg.vmap(lambda x: {"y": x}, 0, None)(POINT), ShapeError, "result at y differs by example"),
        (lambda: fg.vmap(lambda x: x if x > 0 else -x)(POINT), TracingError, "np.where or fg.cond"),
        (lambda: fg.vmap(lambda x: x[x > 0])(CUBE), TracingError, "np.where"),
        (lambda: fg.vmap(lambda i: POINT[i])(np.arange(3)), TracingError, r"fg\.numpy\.take"),
    ],
)
def test_bad_input(call, error, match):
    with raises_here(error, match):
        call()

"""`linearize`, `linear_transpose` and `eval_shape`."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.control import backend
from funcgrad.errors import RuleError, ShapeError
from tests.transforms.checks import POINT, check_transforms, close, raises_here

V = np.array([1.0, -2.0, 0.5])


@pytest.fixture(autouse=True)
def interpreted():
    with backend.interpreting():
        yield


def test_linearize_runs_the_function_once_and_outlives_its_data():
    calls, x, scale = [], POINT.copy(), np.full(3, 2.0)

    def f(x, y):
        calls.append(1)
        return {"a": np.sin(x) * scale * y if y > 0 else x, "n": np.argmax(x)}, "aux"

    out, pushforward, aux = fg.linearize(f, x, 3.0, has_aux=True)
    x[:], scale[:] = 0, 0
    close(out, {"a": 6 * np.sin(POINT), "n": 2})
    for t in (0.0, 1.0):
        close(pushforward(V, t), {"a": 6 * np.cos(POINT) * V + 2 * t * np.sin(POINT), "n": 0})
    assert (aux, calls) == ("aux", [1])
    with raises_here(ShapeError, "tangents"):
        pushforward(V[:2], 1.0)


def test_linearize_through_loops_discarded_entries_and_complex_numbers():
    close(
        fg.linearize(lambda x: fg.scan(lambda c, y: (c * y, c), 1.0, x)[0], POINT)[1](V), POINT.prod() * sum(V / POINT)
    )
    close(fg.linearize(lambda x: fg.while_loop(lambda c: c < 9, lambda c: c * x, x), 2.0)[1](1.0), 32.0)
    with np.errstate(invalid="ignore"):
        close(fg.linearize(lambda x: np.where(x > 0, np.sqrt(x), 0), np.r_[-1.0, 4])[1](np.ones(2)), np.r_[0, 0.25])
    close(fg.linearize(lambda z: (z * z, abs(z)), 3 + 4j)[1](1j), (-8 + 6j, 0.8))
    assert fg.linearize(np.exp, np.float32(0))[1](1.0).dtype == np.float32
    close(fg.linearize(lambda x: 2.0, POINT)[1](V), 0.0)


def test_both_under_every_transform():
    check_transforms(
        lambda x: fg.linearize(lambda y: np.sin(y) @ y, x)[1](x), lambda x: (np.cos(x) * x + np.sin(x)) @ x
    )
    check_transforms(
        lambda x: fg.linear_transpose(lambda y: np.cumsum(x * y), x)(np.sin(x))[0] @ V,
        lambda x: np.sin(x) @ np.cumsum(x * V),
    )
    pushforward = fg.linearize(np.sin, POINT)[1]
    close(fg.jit(pushforward)(V), np.cos(POINT) * V)
    close(fg.vmap(pushforward)(np.eye(3)), np.diag(np.cos(POINT)))
    close(fg.linear_transpose(pushforward, POINT)(V), (np.cos(POINT) * V,))


def test_linear_transpose_needs_only_shapes_and_pickles():
    like = SimpleNamespace(shape=(4,), dtype=np.dtype(np.float32))
    (found,) = pickle.loads(pickle.dumps(fg.linear_transpose(np.diff, like)))(V)
    np.testing.assert_array_equal(found, np.float32([-1, 3, -2.5, 0.5]), strict=True)
    close(fg.linear_transpose(lambda x, y: {"d": x / 2 - y}, 1.0, 1.0)({"d": 1.0}), (0.5, -1.0))


@pytest.mark.parametrize(
    "f", [np.square, np.abs, np.sort, np.floor, fg.nn.relu, lambda x: x + 1, lambda x: fg.map(np.tanh, x)]
)
def test_linear_transpose_refuses_a_function_that_is_not_linear(f):
    with pytest.raises(RuleError, match="linear in its arguments"):
        fg.linear_transpose(f, POINT)(V)


def test_eval_shape_computes_nothing():
    huge = SimpleNamespace(shape=(10**6, 10**6), dtype=np.dtype(np.float32))
    out = fg.eval_shape(lambda x, *, by: {"y": by * x @ x, "n": x.argmax(0), "name": "text"}, huge, by=2.0)
    assert (out["y"].shape, out["y"].dtype, out["y"].ndim, out["y"].size) == (huge.shape, np.float32, 2, 10**12)
    assert repr(out) == "{'y': float32[1000000,1000000], 'n': int64[1000000], 'name': 'text'}"
    assert fg.eval_shape(np.transpose, out["y"]) == pickle.loads(pickle.dumps(out))["y"] != out["n"]
    assert fg.tree.map(lambda x: x.ndim, out) == {"y": 2, "n": 1, "name": "text"}
    close(fg.grad(lambda x: x.sum() * fg.eval_shape(np.outer, x, x).size)(POINT), np.full(3, 9.0))
    with raises_here(ShapeError, "do not fit"):
        fg.eval_shape(np.matmul, huge, POINT)

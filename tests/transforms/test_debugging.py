"""`debug_nans` and `make_graph`."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.errors import NaNError
from tests.transforms.checks import POINT, close, raises_here

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = np.array([4.0, 0.0])


def summed(f):
    return lambda xs: fg.scan(lambda total, x: (total + f(x), None), 0.0, xs)[0]


# Each gives the slopes of a scalar function at every entry of a vector.
REVERSE = {
    "grad": lambda f, xs: np.array([fg.grad(f)(x) for x in xs]),
    "vmap of grad": lambda f, xs: fg.vmap(fg.grad(f))(xs),
    "grad of vmap": lambda f, xs: fg.grad(lambda xs: fg.vmap(f)(xs).sum())(xs),
    "grad of scan": lambda f, xs: fg.grad(summed(f))(xs),
    "scan of grad": lambda f, xs: fg.scan(lambda c, x: (c, fg.grad(f)(x)), None, xs)[1],
    "checkpoint": lambda f, xs: fg.vmap(fg.grad(fg.checkpoint(f)))(xs),
    "cond": lambda f, xs: fg.vmap(fg.grad(lambda x: fg.cond(x < 9, f, f, x)))(xs),
}
FORWARD = {
    "jvp": lambda f, xs: fg.jvp(f, (xs,), (np.ones(2),))[1],
    "jacfwd of scan": lambda f, xs: fg.jacfwd(summed(f))(xs),
}
EVERY = REVERSE | FORWARD


def outside_the_domain(x):
    y = np.log(x - 1)
    return np.sin(y)


def zero_times_infinity(x):
    square = x * x
    root = np.sqrt(square)
    return root + 1


def infinities_cancel(x):
    first = np.sqrt(x)
    second = np.sqrt(x)
    return first - second


def discards_a_nan_slope(x):
    return np.where(x > 0, np.sqrt(x * x) * np.sqrt(x), 0.0)


@pytest.mark.parametrize("slopes", EVERY.values(), ids=EVERY)
def test_a_nan_in_a_value_names_its_line(slopes):
    with fg.debug_nans(), raises_here(NaNError, "debug_nans: log made a NaN", "np.log(x - 1)"):
        slopes(outside_the_domain, X)


@pytest.mark.parametrize("slopes", REVERSE.values(), ids=REVERSE)
def test_a_nan_in_the_backward_pass_names_the_forward_line(slopes):
    assert np.isnan(slopes(zero_times_infinity, X)[1])  # what this caches must not hide the NaN below
    with fg.debug_nans():
        with raises_here(NaNError, "derivative of multiply", "x * x"):
            slopes(zero_times_infinity, X)
        with raises_here(NaNError, "derivative of sqrt", "first = "):
            slopes(infinities_cancel, X)


@pytest.mark.parametrize("slopes", FORWARD.values(), ids=FORWARD)
def test_a_nan_in_a_tangent_names_its_line(slopes):
    with fg.debug_nans(), raises_here(NaNError, "derivative of sqrt", "root = "):
        slopes(zero_times_infinity, X)


@pytest.mark.parametrize("outer", [fg.grad, fg.jacfwd])
def test_a_nan_in_a_second_derivative_is_found(outer):
    slope = fg.grad(lambda x: (x * x) ** 1.5)
    assert np.isnan(outer(slope)(0.0))
    with fg.debug_nans():
        assert slope(0.0) == 0
        with raises_here(NaNError, "derivative", "** 1.5"):
            outer(slope)(0.0)


@pytest.mark.parametrize("slopes", REVERSE.values(), ids=REVERSE)
def test_a_discarded_entry_raises_no_alarm(slopes):
    with fg.debug_nans():
        close(slopes(discards_a_nan_slope, X), np.array([3.0, 0.0]))


def test_neither_does_a_nan_that_came_in_nor_an_infinite_slope():
    with fg.debug_nans():
        close(fg.grad(lambda x: np.sum(np.sin(x)[:1]))(np.array([0.0, np.nan])), np.array([1.0, 0.0]))
        for jacobian in (fg.jacfwd, fg.jacrev):
            assert jacobian(np.sqrt)(X).tolist() == [[0.25, 0], [0, np.inf]]


def test_a_users_rules_are_watched():
    faulty = fg.primitive(np.sqrt, name="faulty_root")
    faulty.defvjp(lambda g, out, x: g * np.nan)
    with fg.debug_nans():
        with raises_here(NaNError, "faulty_root made a NaN", "faulty(-1.0)"):
            faulty(-1.0)
        with raises_here(NaNError, "derivative of faulty_root", "faulty(x)"):
            fg.grad(lambda x: faulty(x))(1.0)


def test_watching_ends_with_the_block_and_can_be_suspended():
    with fg.debug_nans(), fg.debug_nans(False):
        assert np.isnan(fg.grad(outside_the_domain)(0.0))
    assert np.isnan(fg.grad(outside_the_domain)(0.0))


def test_a_graph_lists_its_operations_with_their_types():
    def loss(w, x):
        return fg.scan(lambda c, row: (np.tanh(c * row), None), w, x[1:])[0]

    assert str(fg.make_graph(loss)(np.float32(1), POINT.astype(np.float32))).splitlines() == [
        "loss(v0: float32[], v1: float32[3]):",
        "  v2: float32[2] = getitem[index=(1:)](v1)",
        "  v3: float32[] = scan[carries=1, consts=0, length=2, reverse=False, sums=0](v0, v2)",
        "    body(v4: float32[], v5: float32[]):",
        "      v6: float32[] = multiply(v4, v5)",
        "      v7: float32[] = tanh(v6)",
        "      return v7",
        "  return v3",
    ]


def test_a_graph_shows_what_a_function_with_custom_rules_computes():
    f = fg.custom_jvp(lambda x: np.tanh(x))
    f.defjvp(lambda xs, ts: (f(*xs), ts[0]))
    graph = fg.make_graph(f)(POINT)
    assert "tanh" in str(graph)
    assert "tanh" in graph.to_dot()


NAME = '<b>"a" &amp; \\N \\l {x|y}</b> é'


def drawing_with_awkward_names():
    primitive = fg.primitive(np.sin, name=NAME)

    def f(p):
        return fg.cond(p[NAME] > 0, primitive, np.cos, p[NAME])

    f.__name__ = NAME
    return fg.make_graph(f)({NAME: 1.0})


def test_names_are_escaped_in_dot():
    assert r'label="<b>\"a\" &amp;amp; \\N \\l {x|y}</b> é"' in drawing_with_awkward_names().to_dot()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_plain_text_in_the_drawing():
    svg = ElementTree.fromstring(drawing_with_awkward_names()._repr_svg_())
    texts = [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]
    assert {NAME, f"argument 0.{NAME}"} <= set(texts)


def test_without_graphviz_jupyter_shows_the_listing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert fg.make_graph(np.sin)(1.0)._repr_svg_() is None

import dataclasses
import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import attrs
import numpy as np
import pytest

import funcgrad as fg
from funcgrad.errors import ShapeError


class Point(NamedTuple):
    x: Any
    y: Any


@attrs.frozen
class Validated:
    scale: float = attrs.field(validator=attrs.validators.gt(0))
    power: int = fg.static(default=2)


@dataclasses.dataclass(frozen=True, slots=True)
class Checked:
    scale: float
    power: int = fg.static(default=2)

    def __post_init__(self):
        assert self.scale > 0


def test_containers_round_trip_with_sorted_keys():
    tree = {"b": [1.0, None, (2.0,)], "a": Point(3.0, OrderedDict(z=4.0, y=5.0))}
    leaves, treedef = fg.tree.flatten(tree)
    assert leaves == [3.0, 4.0, 5.0, 1.0, 2.0]
    assert fg.tree.unflatten(treedef, leaves) == tree


def test_strings_callables_and_bools_are_structure():
    tree = ["name", 1.0, np.tanh, True, 2.0]
    assert fg.tree.map(lambda x: -x, tree) == ["name", -1.0, np.tanh, True, -2.0]


@pytest.mark.parametrize("cls", [Validated, Checked])
def test_a_record_is_rebuilt_without_its_checks(cls):
    gradient = fg.grad(lambda p: -(p["it"].scale ** p["it"].power))({"it": cls(2.0, 3)})["it"]
    assert (type(gradient), gradient.scale, gradient.power) == (cls, -12, 3)
    assert cls(2.0).power == 2


@pytest.mark.parametrize("define", [attrs.define, dataclasses.dataclass])
@pytest.mark.parametrize("option", ["factory", "default_factory"])
def test_static_takes_either_librarys_options(define, option):
    @define
    class Layer:
        w: float
        sizes: tuple = fg.static(**{option: lambda: (1, 2)}, metadata={"unit": "m"}, repr=False)

    assert fg.tree.leaves(Layer(1.0)) == [1.0]
    assert fg.tree.map(abs, Layer(-1.0)) == Layer(1.0, (1, 2))


def test_equal_static_values_of_different_types_are_different_structures():
    assert fg.tree.flatten(Checked(1.0, 2))[1] == fg.tree.flatten(Checked(3.0, 2))[1]
    assert fg.tree.flatten(Checked(1.0, 2))[1] != fg.tree.flatten(Checked(1.0, 2.0))[1]


def test_a_cached_property_is_computed_again():
    @dataclasses.dataclass
    class Circle:
        radius: float

        @functools.cached_property
        def square(self):
            return self.radius**2

        def __call__(self):
            return self.square

    circle = Circle(3.0)
    assert circle() == 9
    assert fg.grad(lambda c: c())(circle).radius == 6


@pytest.mark.parametrize("other", [[1.0, "a"], (1.0,), ("a", 1.0), (1.0, 2.0)])
def test_map_needs_one_structure(other):
    with pytest.raises(ShapeError, match="structure"):
        fg.tree.map(max, (1.0, "a"), other)


def test_is_leaf_stops_the_descent():
    assert fg.tree.leaves([Checked(1.0), (2.0,)], lambda x: isinstance(x, Checked)) == [Checked(1.0), 2.0]


def test_ravel_restores_shapes_and_dtypes():
    tree = {"w": np.arange(4, dtype="f4").reshape(2, 2).T, "b": 7.0, "z": np.array([1j]), "name": "x"}
    vector, unravel = fg.tree.ravel(tree)
    np.testing.assert_array_equal(vector, [7, 0, 2, 1, 3, 1j])
    back = unravel(vector)
    np.testing.assert_equal(back, tree)
    assert (back["w"].dtype, type(back["b"])) == (np.float32, np.float64)
    assert not np.shares_memory(back["z"], vector)
    with pytest.raises(ShapeError, match=r"\(6,\)"):
        unravel(vector[1:])


def test_ravel_of_nothing():
    vector, unravel = fg.tree.ravel({"a": None})
    assert (vector.shape, unravel(vector)) == ((0,), {"a": None})


def test_ravel_and_unravel_are_traceable():
    tree = Point(np.array([1.0, 2.0]), 3.0)
    vector, unravel = fg.tree.ravel(tree)
    np.testing.assert_equal(fg.grad(lambda t: np.sum(fg.tree.ravel(t)[0] ** 2))(tree), ([2, 4], 6))
    np.testing.assert_equal(fg.grad(lambda v: unravel(v).x[1] * unravel(v).y)(vector), [0, 3, 2])


def test_register_makes_a_class_a_tree():
    class Box:
        def __init__(self, content, label):
            self.content, self.label = content, label

    fg.tree.register(Box, lambda box: ([box.content], box.label), lambda label, children: Box(*children, label))
    gradient = fg.grad(lambda box: box.content**2)(Box(3.0, 7))
    assert (gradient.content, gradient.label) == (6, 7)


def test_register_replaces_the_automatic_treatment():
    @dataclasses.dataclass
    class Pair:
        a: float
        b: float

    assert fg.tree.leaves(Pair(1.0, 2.0)) == [1.0, 2.0]
    fg.tree.register(Pair, lambda pair: ([pair.a], pair.b), lambda b, children: Pair(*children, b))
    assert fg.tree.leaves(Pair(1.0, 2.0)) == [1.0]

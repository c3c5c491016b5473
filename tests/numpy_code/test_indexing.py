"""Random indices, assignments and chains of views, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import funcgrad as fg
from tests.numpy_code.harness import (
    assert_same,
    cases,
    check,
    check_raises,
    check_values,
    normal,
    under_jvp,
    under_scan,
    under_vjp,
    under_vmap,
)

SHAPES = hnp.array_shapes(min_dims=1, max_dims=4, max_side=3)


@st.composite
def keys(draw, shape):
    """Any valid index: ints, slices, new axes, an ellipsis, and arrays that broadcast together."""
    items, axis, count = [], 0, draw(st.integers(1, 3))
    kinds = ["int", "slice", "slice", "new", "array", "list", "mask", "true"]
    while axis < len(shape) and (kind := draw(st.sampled_from([*kinds, "rest"]))):
        positions, taken = st.integers(-shape[axis], shape[axis] - 1), 1
        if kind == "rest":
            if any(item is ... for item in items):
                continue
            item, taken = ..., draw(st.integers(0, len(shape) - axis))
        elif kind == "mask":
            taken = draw(st.integers(1, len(shape) - axis))
            item = np.zeros(shape[axis : axis + taken], bool)
            item.flat[draw(st.permutations(range(item.size)))[: count if count <= item.size else 1]] = True
        elif kind in ("new", "true"):
            item, taken = None if kind == "new" else True, 0
            kinds.remove(kind)
        elif kind in ("array", "list"):
            item = draw(hnp.arrays(np.int32, st.sampled_from([(), (count,), (2, 1)]), elements=positions))
            item = item.tolist() if kind == "list" else item
        else:
            item = draw(positions if kind == "int" else st.slices(shape[axis]))
        items.append(item)
        axis += taken
    return tuple(items)


@given(st.data(), SHAPES)
def test_reading(data, shape):
    key = data.draw(keys(shape))
    check(lambda x: x[key], normal(*shape), order=1)


@given(st.data(), SHAPES, st.sampled_from(["=", "*=", "add.at"]))
def test_writing(data, shape, how):
    key, x = data.draw(keys(shape)), normal(*shape)
    part = x[key].shape[data.draw(st.integers(0, 2)) :]

    def program(x, value):
        if how == "=":
            x[key] = value
        elif how == "*=":
            x[key] *= value
        else:
            np.add.at(x, key, value)
        return x

    check(program, x, normal(*part, seed=1), order=1)


def views(shape):
    return st.one_of(
        hnp.basic_indices(shape, min_dims=1, allow_newaxis=True).map(lambda key: lambda x: x[key]),
        st.permutations(range(len(shape))).map(lambda axes: lambda x: x.transpose(axes)),
        st.sampled_from(
            [np.ravel, np.copy, lambda x: x.copy(), lambda x: x.reshape(-1), lambda x: x.reshape(shape[::-1])]
        ),
    )


@pytest.mark.slow
@given(st.data(), SHAPES)
def test_chains_of_views(data, shape):
    steps, arrays = [], [normal(*shape)]
    for _ in range(data.draw(st.integers(1, 5))):
        source = data.draw(st.integers(0, len(arrays) - 1))
        view = data.draw(views(arrays[source].shape))
        arrays.append(view(arrays[source]))
        steps.append((source, view, data.draw(st.integers(0, len(arrays) - 1))))

    def program(x):
        arrays = [x]
        for source, view, written in steps:
            arrays.append(view(arrays[source]))
            arrays[written] += np.sin(arrays[written]) * normal(*arrays[written].shape)
        return arrays

    check(program, arrays[0], order=1)


def write_a_row_through_its_view(x, i):
    row = x[i]
    row *= 2
    x[:, i] = row[:2]
    return x, row


@cases(
    (lambda x, i: (x[i], x[:, i], x[i, i], x[..., i, None], x[i, [0, 2]], x.flat[i]), normal(2, 3), -1),
    (lambda x, i: (x[i], x[:, i], x[i, i], np.take(x, i, -1), x[0, i]), normal(2, 3), np.array([[1, 0], [-1, 1]])),
    (lambda i: fg.numpy.take(normal(2, 3), i, 1), np.array([2, 0, 0])),
    (write_a_row_through_its_view, normal(2, 3), 1),
)
def test_traced_indices(f, args):
    check_values(f, *args)


def test_a_traced_index_out_of_range():
    check_raises(IndexError, lambda x, i: x[i], normal(3), 3)


def test_a_mask_that_depends_on_the_data():
    x = normal(2, 3)
    check_values(lambda x: x[x > 0], x, transforms=(under_vjp, under_jvp))
    assert_same(fg.grad(lambda x: np.sum(x[x > 0] ** 2))(x), 2 * np.maximum(x, 0))
    for transform in (under_vmap, under_scan):
        with pytest.raises(fg.errors.TracingError, match=r"np\.where"):
            transform(lambda x: x[x > 0], x)


def test_setdiff1d_is_traced_only_if_its_first_argument_is():
    assert_same(fg.grad(lambda x: np.setdiff1d(x, [2.0]) @ [1, 10])(np.array([5.0, 2, 3])), np.array([10.0, 0, 1]))

    def f(x):
        rest = np.setdiff1d(np.arange(4.0), x)
        assert type(rest) is np.ndarray
        return np.sum(x[rest.astype(int)] ** 2)

    np.testing.assert_array_equal(fg.grad(f)(np.array([0.0, 5.0, 2.0, 7.0])), [0, 10, 0, 14])

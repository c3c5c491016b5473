"""Central differences of the untransformed function, which are the oracle of these tests."""

import copy

import numpy as np

import funcgrad as fg


def differences(f, x, step=1e-6):
    vector, unravel = fg.tree.ravel(x)
    moves = step * np.eye(len(vector))
    return np.array([(f(unravel(vector + move)) - f(unravel(vector - move))) / (2 * step) for move in moves])


def assert_differentiates(traceable, original, x, transform=lambda f: f):
    """`traceable` has the value and the slopes of `original`."""
    value, gradient = transform(fg.value_and_grad(traceable))(x)
    np.testing.assert_allclose(value, original(copy.deepcopy(x)), rtol=1e-9)
    expected = differences(original, x)
    np.testing.assert_allclose(fg.tree.ravel(gradient)[0], expected, rtol=1e-5, atol=1e-6 * max(1, abs(expected).max()))

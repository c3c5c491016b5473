"""Checks that the tests of the transforms share."""

import inspect
import re
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import funcgrad as fg

POINT = np.array([0.3, 0.5, 0.9])
POINT.flags.writeable = False


def close(actual, expected, tolerance=1e-9):
    """Equal trees, with equal shapes and no NaNs."""
    (found, structure), (wanted, wanted_structure) = fg.tree.flatten(actual), fg.tree.flatten(expected)
    assert structure == wanted_structure
    for a, b in zip(found, wanted, strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def differences(f, x, step=1e-3):
    """The Jacobian in a vector, by fourth-order central differences."""
    moves = step * np.eye(len(x))
    return np.stack([8 * (f(x + d) - f(x - d)) - f(x + 2 * d) + f(x - 2 * d) for d in moves], -1) / (12 * step)


def check_transforms(f, reference, order=2, forward=True):
    """`f`, a scalar function of three numbers, has the derivatives of the plain `reference` under each transform."""
    points = np.stack([POINT, POINT * 1.3])
    values = np.array([reference(x.copy()) for x in points])
    slopes = np.stack([differences(reference, x) for x in points])
    close(f(POINT.copy()), values[0])
    close(fg.value_and_grad(f)(POINT), (values[0], slopes[0]), 1e-7)
    close(fg.vmap(fg.value_and_grad(f))(points), (values, slopes), 1e-7)
    close(fg.grad(lambda xs: fg.vmap(f)(xs).sum())(points), slopes, 1e-7)
    close(fg.grad(lambda xs: fg.scan(lambda total, x: (total + f(x), None), 0.0, xs)[0])(points), slopes, 1e-7)
    close(fg.grad(fg.checkpoint(f))(POINT), slopes[0], 1e-7)
    if forward:
        close(fg.jacfwd(f)(POINT), slopes[0], 1e-7)
    if order == 2:
        curvature = differences(lambda x: differences(reference, x), POINT)
        for outer, inner in ((fg.jacfwd, fg.grad), (fg.jacrev, fg.grad), (fg.jacrev, fg.jacfwd)):
            close(outer(inner(f))(POINT), curvature, 1e-6)


@contextmanager
def raises_here(error, match, line=""):
    """The block raises an error that names a line of the calling file, and that line holds the text `line`."""
    file = inspect.stack(0)[2].filename
    with pytest.raises(error) as caught:
        yield
    assert re.search(match, caught.value.args[0])  # not in the quoted line, which may hold the pattern itself
    assert caught.value.source.file == file
    assert line in str(caught.value.source)
    close(fg.grad(np.sin)(0.5), np.cos(0.5))  # the next call works


def peak_memory(call):
    """The most bytes that Python and NumPy hold during a call, once an earlier one has filled any caches."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def calls_made(run):
    """Python's calls, as a measure of work that other processes cannot disturb."""
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += event == "call"

    sys.setprofile(profile)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count

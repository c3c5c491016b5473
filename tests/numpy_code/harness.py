"""One check for plain NumPy code under every transform. NumPy and finite differences are the oracles."""

import copy
import inspect

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.control.backend import interpreting
from funcgrad.ops.casts import weaken


def normal(*shape, dtype=float, seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.normal(size=shape)
    return np.asarray(values + 1j * rng.normal(size=shape) if dtype is complex else values, dtype)


def positive(*shape, dtype=float, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.5, 2, shape).astype(dtype)


def cases(*rows):
    """Parametrise a test by rows of a function and its arguments, each named by its line."""
    ids = [f"line{row[0].__code__.co_firstlineno}" if inspect.isfunction(row[0]) else row[0].__name__ for row in rows]
    return pytest.mark.parametrize(("f", "args"), [(row[0], row[1:]) for row in rows], ids=ids)


def _is_smooth(x):
    return np.result_type(x).kind in "fc"


def _of_smooth(f, args):
    """`f` as a function of its inexact arguments alone, and those arguments."""
    places = [i for i, x in enumerate(args) if _is_smooth(x)]

    def partial(*values):
        given = dict(zip(places, values, strict=True))
        return f(*(given[i] if i in given else copy.copy(x) for i, x in enumerate(args)))

    return partial, tuple(args[i] for i in places)


def _as_given(values, args):
    """Rows of a stack are NumPy scalars. Make each the kind of value that its argument is."""
    return [
        weaken(x) if type(arg) in (int, float, complex) else x[...].copy() if type(arg) is np.ndarray else x
        for x, arg in zip(values, args, strict=True)
    ]


def _stacked(args):
    return tuple(np.stack([x, x]) for x in args)


def _last(tree):
    return fg.tree.map(lambda x: x[-1], tree)


def under_vjp(f, *args):
    f, args = _of_smooth(f, args)
    return fg.vjp(f, *args)[0]


def under_jvp(f, *args):
    f, args = _of_smooth(f, args)
    return fg.jvp(f, args, args)[0]


def under_vmap(f, *args):
    """The other example has its entries in reverse, so that mixing the two up shows."""
    batch = [np.stack([np.flip(x), x]) for x in args]
    return _last(fg.vmap(lambda *rows: f(*_as_given(rows, args)))(*batch))


def under_scan(f, *args):
    with interpreting():
        return _last(fg.scan(lambda _, rows: (None, f(*_as_given(rows, args))), None, _stacked(args))[1])


TRANSFORMS = under_vjp, under_jvp, under_vmap, under_scan


def assert_same(actual, expected, rtol=None, atol=None):
    actual, expected = fg.tree.leaves(actual), fg.tree.leaves(expected)
    assert len(actual) == len(expected)
    for got, want in zip(map(np.asarray, actual), map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        rounding = min(200 * np.finfo(want.dtype).eps, 0.01) if _is_smooth(want) else 0
        np.testing.assert_allclose(got, want, rtol=rtol or rounding, atol=rounding if atol is None else atol)


def _kinds(out):
    return [isinstance(x, np.ndarray) for x in fg.tree.leaves(out)]


def check_values(f, *args, transforms=TRANSFORMS):
    """Entries, shapes, dtypes, and which results are arrays and not scalars, all equal NumPy's."""
    originals, expected = copy.deepcopy(args), f(*copy.deepcopy(args))

    def watched(*traced):
        out = f(*traced)
        assert _kinds(out) == _kinds(expected)
        return out

    for transform in transforms:
        assert_same(transform(watched, *args), expected)
    np.testing.assert_equal(args, originals)


def check_raises(error, f, *args, transforms=TRANSFORMS):
    """NumPy raises this error, and so does each transform."""
    for run in (lambda f, *args: f(*args), *transforms):
        with pytest.raises(error):
            run(f, *copy.deepcopy(args))


def _like(x, seed):
    values = normal(*np.shape(x), dtype=complex if np.iscomplexobj(x) else float, seed=seed)
    return values.astype(np.result_type(x))


def _pairing(xs, ys):
    return sum(np.real(np.sum(x * y)) for x, y in zip(xs, ys, strict=True))


def _difference(f, args, directions, step=1e-6):
    def at(t):
        moved = [x + t * v for x, v in zip(args, directions, strict=True)]
        return fg.tree.leaves(
            f(*(np.array(y) if type(x) is np.ndarray else y for x, y in zip(args, moved, strict=True)))
        )

    return [(ahead - behind) / (2 * step) for ahead, behind in zip(at(step), at(-step), strict=True)]


def check_derivatives(f, *args, order=2):
    """Both modes, alone and with vmap and scan inside and outside, against finite differences."""
    f, args = _of_smooth(f, args)
    everything = tuple(range(len(args)))
    directions = tuple(_like(x, seed) for seed, x in enumerate(args, 10))

    def smooth(*xs):
        return [y for y in fg.tree.leaves(f(*xs)) if _is_smooth(y)]

    weights = [_like(y, seed) for seed, y in enumerate(smooth(*copy.deepcopy(args)), 20)]
    if not weights:
        return

    def loss(*xs):
        return _pairing(smooth(*xs), weights)

    def close(actual, expected):
        assert_same(actual, expected, rtol=1e-5, atol=1e-6)

    slopes, gradient = _difference(smooth, args, directions), fg.grad(loss, everything)
    close(fg.jvp(smooth, args, directions)[1], slopes)
    expected = gradient(*args)
    close(_pairing(expected, directions), _pairing(slopes, weights))
    assert [(g.shape, g.dtype) for g in expected] == [(v.shape, v.dtype) for v in directions]

    def looped(*xs):
        return fg.scan(lambda _, rows: (None, loss(*_as_given(rows, args))), None, _stacked(xs))[1][0]

    def mapped(*xs):
        return fg.vmap(lambda *rows: loss(*_as_given(rows, args)))(*_stacked(xs))[0]

    with interpreting():
        for wrapped in (looped, mapped):
            close(fg.grad(wrapped, everything)(*args), expected)
        close(fg.jvp(looped, args, directions)[1], _pairing(slopes, weights))
    close(_last(fg.vmap(lambda *rows: gradient(*_as_given(rows, args)))(*_stacked(args))), expected)
    if order > 1:
        curvature = _difference(gradient, args, directions)
        close(fg.jvp(gradient, args, directions)[1], curvature)
        close(fg.grad(lambda *xs: _pairing(gradient(*xs), directions), everything)(*args), curvature)


def check(f, *args, order=2, transforms=TRANSFORMS):
    check_values(f, *args, transforms=transforms)
    check_derivatives(f, *args, order=order)


def check_gradient(f, x, expected):
    """A gradient that is known exactly, from both modes, alone and inside vmap and scan."""
    expected = np.asarray(expected, np.result_type(x))
    rtol = 1e-5 if expected.dtype == np.float32 else 1e-9
    with np.errstate(all="ignore"):
        for gradient in (fg.grad(f), lambda x: fg.jacfwd(f)(x).astype(expected.dtype)):
            assert_same(gradient(x), expected, rtol, atol=0)
            for transform in (under_vmap, under_scan):
                assert_same(transform(gradient, x), expected, rtol, atol=0)

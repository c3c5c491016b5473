"""Functions of sampled curves: interpolation, quadrature, slopes, convolution and unwrapping."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, operand, promoted, reshaped
from funcgrad.numpy.arrays.views import laid_out
from funcgrad.numpy.routines.mathematical.miscellaneous import inexact
from funcgrad.numpy.routines.sorting import searchsorted
from funcgrad.ops.casts import cast
from funcgrad.ops.sliding import sliding_dot


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Array:
    x, xp, fp = (array(v).astype(dtype, casting="safe") for v, dtype in ((x, float), (xp, float), (fp, _wide(fp))))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(f"interp: knots of shape {xp.shape} and values of {fp.shape} must be equal, nonempty vectors.")
    if period is not None:
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = take(xp, order), take(fp, order)
        xp, fp = np.hstack([xp[-1] - period, xp, xp[0] + period]), np.hstack([fp[-1], fp, fp[0]])
    below = np.clip(searchsorted(xp, x, "right") - 1, 0, max(len(xp) - 2, 0))
    above = np.minimum(below + 1, len(xp) - 1)
    x0, x1, f0, f1 = take(xp, below), take(xp, above), take(fp, below), take(fp, above)
    with np.errstate(all="ignore"):
        out = (f1 - f0) / (x1 - x0) * (x - x0) + f0
        # A repeated knot or an infinite value spoils the line, but not the value at a knot or on a flat stretch.
        spoilt = np.where(x == x1, f1, np.where((x == x0) | ((f0 == f1) & (x == x)), f0, f0 + f1 + 0 * x))
    out = np.where(out != out, spoilt, out)
    out = np.where(x < xp[0], fp[0] if left is None else left, out)
    return np.where(x > xp[-1], fp[-1] if right is None else right, out)[()]


def _wide(x: Any) -> type:
    return complex if array(x).dtype.kind == "c" else float


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y = array(y)
    if x is not None:
        x = array(x)
        dx = np.diff(x, axis=axis) if x.ndim > 1 else np.swapaxes(np.diff(x)[(None,) * (y.ndim - 1)], -1, axis)
    y = np.swapaxes(y, axis, 0)
    return np.sum(operand(dx) * np.swapaxes(y[1:] + y[:-1], 0, axis) / 2.0, axis)


def _slopes(f: Array, spacing: Any, edge_order: int) -> Array:
    """Along the first axis, from the parabola through each three neighbours."""
    if len(f) <= edge_order:
        raise ShapeError(f"gradient: an axis of length {len(f)} is too short for edge_order={edge_order}.")
    before: Any
    after: Any
    if not np.ndim(spacing := operand(spacing)):
        inner, before, after = (f[2:] - f[:-2]) / (2.0 * spacing), (spacing, spacing), (spacing, spacing)
    elif spacing.shape != f.shape[:1]:
        raise ShapeError(f"gradient: coordinates of shape {spacing.shape} do not fit an axis of length {len(f)}.")
    else:
        steps = reshaped(np.diff(inexact(spacing)), (len(f) - 1,) + (1,) * (f.ndim - 1))
        chords = np.diff(f, axis=0) / steps
        inner = (chords[:-1] * steps[1:] + chords[1:] * steps[:-1]) / (steps[:-1] + steps[1:])
        before, after = steps, steps[::-1]

    def at_edge(f: Array, steps: Any) -> Array:
        chord = (f[1:2] - f[:1]) / steps[0]
        return chord if edge_order == 1 else chord - ((f[2:3] - f[1:2]) / steps[1] - chord) * steps[0] / sum(steps[:2])

    return cast(np.concatenate([at_edge(f, before), inner, -at_edge(f[::-1], after)]), f.dtype)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = inexact(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if len(varargs) < 2 and not any(map(np.ndim, map(operand, varargs))):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order not in (1, 2):
        raise ValueError("'edge_order' must be 1 or 2")
    slopes = tuple(
        laid_out(np.swapaxes(_slopes(np.swapaxes(f, axis, 0), spacing, edge_order), 0, axis))
        for axis, spacing in zip(axes, varargs, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Array:
    a, v = map(np.atleast_1d, promoted((a, v)))
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ShapeError(f"a convolution needs two nonempty vectors, but got shapes {a.shape} and {v.shape}.")
    a, v = (v, a) if len(v) > len(a) else (a, v)
    margins = {"full": (len(v) - 1,) * 2, "same": (len(v) // 2, (len(v) - 1) // 2), "valid": (0, 0)}
    if mode not in margins:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    return sliding_dot(np.pad(a, margins[mode]), v[::-1])


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    a, v = array(a), array(v).conj()
    # With the longer kernel NumPy works backward, which moves the centre of mode "same".
    return convolve(v, a[::-1], mode)[::-1].copy() if len(v) > len(a) else convolve(a, v[::-1], mode)


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Array:
    steps = np.diff(np.ravel(array(ary)))
    return np.concatenate([np.ravel(array(x)) for x in (to_begin, steps, to_end) if x is not None], dtype=steps.dtype)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Array:
    p = np.swapaxes(array(p), axis, -1)
    steps = np.diff(p)
    turns = -np.sign(steps) * np.ceil(abs(steps) / period - 0.5)  # half a turn is left as it is
    turns = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, turns)
    later = p[..., 1:] + cast(np.cumsum(turns, -1) * period, np.result_type(p.dtype, period))
    return laid_out(np.swapaxes(np.concatenate([p[..., :1], later], -1), axis, -1))

"""Weighted averages, covariances and correlations."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.core.errors import ShapeError, user_source
from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, reshaped, stretched
from funcgrad.numpy.arrays.views import as_array
from funcgrad.numpy.routines.mathematical.miscellaneous import inexact
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.checks import require


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = inexact(a)
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        scale = mean.dtype.type(a.size / mean.size)
    else:
        weights = array(weights)
        weights = cast(weights, np.result_type(a.dtype, weights.dtype))
        if weights.shape != a.shape:
            if axis is None:
                raise TypeError("Axis must be specified when shapes of a and weights differ.")
            axes = normalize_axis_tuple(axis, a.ndim)
            if weights.shape != tuple(a.shape[i] for i in axes):
                raise ShapeError(f"average: weights of shape {weights.shape} do not fit axes {axes} of {a.shape}.")
            spread = tuple(n if i in axes else 1 for i, n in enumerate(a.shape))
            weights = reshaped(np.transpose(weights, np.argsort(axes)), spread)
        scale = np.sum(weights, axis, keepdims=keepdims)
        if not is_traced(empty := innermost(scale == 0)) and empty.any():
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        mean = np.sum(a * weights, axis, keepdims=keepdims) / scale
    return (mean, np.copy(stretched(scale, mean.shape))[()]) if returned else mean


def _observation_weights(weights: Any, count: int) -> Array:
    weights = cast(array(weights), np.dtype(float))
    if weights.shape != (count,):
        raise ShapeError(f"cov: weights of shape {weights.shape} do not fit {count} observations.")
    message = "cov: weights cannot be negative."
    return require(weights, ~(weights < 0), error=ShapeError, message=message, source=user_source())


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    tables = [array(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in tables) or (ddof is not None and ddof != int(ddof)):
        raise ShapeError("cov: the data must have at most 2 dimensions, and ddof must be an integer.")
    dtype = np.dtype(dtype or np.result_type(*(x.dtype for x in tables), float))
    # A single row of m is a row of observations only if it is a vector, but one of y always is.
    flips = [not rowvar and tables[0].ndim == 2, not rowvar and len(np.atleast_2d(tables[-1])) != 1]
    rows = np.vstack([cast(x.T if flip else x, dtype) for x, flip in zip(tables, flips, strict=False)])
    count, ddof = rows.shape[1], int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        weighted = centred = rows - np.mean(rows, 1, keepdims=True)
        freedom = max(count - ddof, 0)
    else:
        repeats, trust = (1.0 if w is None else _observation_weights(w, count) for w in (fweights, aweights))
        if not is_traced(whole := innermost(np.all(repeats == np.rint(repeats)))) and not whole:
            raise TypeError("fweights must be integer")
        weights = repeats * trust
        centred = cast(rows - average(rows, 1, weights, keepdims=True), dtype)
        weighted = centred * weights
        freedom = np.maximum(np.sum(weights) - ddof * np.sum(weights * trust) / np.sum(weights), 0)
    return as_array(np.squeeze(centred @ weighted.T.conj() / freedom))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.shape:
        return c / c
    spread = np.sqrt(np.diagonal(c).real)
    c = c / spread[:, None] / spread
    # Clipping only undoes rounding, so the derivative is that of the quotient.
    value = stop_gradient(c)
    clipped = np.clip(value.real, -1, 1)
    return c + (clipped + 1j * np.clip(value.imag, -1, 1) - value if c.dtype.kind == "c" else clipped - value)

"""Counts and sums by bin. They are differentiable in the weights, and edges in what they come from."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import innermost, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, concrete, stretched
from funcgrad.numpy.routines.mathematical.miscellaneous import inexact
from funcgrad.numpy.routines.sorting import searchsorted
from funcgrad.ops.casts import cast
from funcgrad.ops.domains import in_domain
from funcgrad.ops.indexing import add_at


def _sums(bins: Array, weights: Any, length: int) -> Array:
    weights = stretched(np.intp(1), bins.shape) if weights is None else array(weights)
    if weights.shape != bins.shape:
        raise ShapeError(f"weights of shape {weights.shape} do not fit data of shape {bins.shape}.")
    # As in NumPy, a float32 bin does not take its terms one at a time, which would cost it most of its digits.
    wide = np.promote_types(weights.dtype, float) if weights.dtype.kind in "fc" else weights.dtype
    return cast(add_at(np.zeros(length, wide), cast(weights, wide), bins, index=()), weights.dtype)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    x = array(x)
    if not is_traced(plain := innermost(x)) or not minlength:
        if is_traced(plain) and x.ndim == 1 and x.size:
            plain = np.maximum(np.max(plain, keepdims=True), plain.dtype.type(0))  # it alone decides the length
        minlength = len(np.bincount(concrete(plain, "np.bincount", "Pass minlength."), minlength=minlength))
    x = x.astype(np.intp, casting="safe")
    message = "bincount: entries must not be negative, and traced ones must be below minlength."
    x = in_domain(x, (x >= 0) & (x < minlength), message)
    return _sums(x, None if weights is None else array(weights).astype(float, casting="safe"), minlength)


def _edges(a: Array, bins: Any, limits: Any) -> Array:
    if isinstance(bins, str):
        plain = [concrete(x, "a rule for the bins", "Pass their number.") for x in (a, limits and array(limits))]
        bins = len(np.histogram_bin_edges(plain[0], bins, plain[1])) - 1
    if (bins := array(bins)).shape:
        edges, valid = np.copy(bins), np.all(bins[:-1] <= bins[1:])
    else:
        low, high = limits if limits is not None else (np.min(a), np.max(a)) if a.size else (0, 1)
        valid, margin = (bins > 0) & (low <= high) & np.isfinite(high - low), (low == high) * a.dtype.type(0.5)
        edges = np.linspace(low - margin, high + margin, bins + 1)
    return in_domain(edges, valid, "a histogram needs at least one bin, and finite edges that increase.")


def _counted(columns: Sequence[Array], edges: Sequence[Array], density: Any, weights: Any) -> Array:
    """Each axis gets a bin at both ends for what falls outside, which is then dropped."""
    shape, cell = tuple(len(e) + 1 for e in edges), 0
    for x, e in zip(columns, edges, strict=True):
        cell = cell * (len(e) + 1) + searchsorted(e, x, "right") - (x == e[-1])
    counts = _sums(cell, weights, math.prod(shape)).reshape(shape)[(slice(1, -1),) * len(shape)].copy()
    if not density:
        return counts
    volumes = math.prod(np.meshgrid(*(cast(np.diff(e), np.dtype(float)) for e in edges), indexing="ij", sparse=True))
    return counts / volumes / np.sum(counts)


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Array:
    if isinstance(bins, str) and weights is not None:
        raise TypeError("Automated estimation of the number of bins is not supported for weighted data")
    return _edges(inexact(a), bins, range)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    edges = histogram_bin_edges(a, bins, range, weights)
    return _counted([array(a)], [edges], density, weights), edges


@implements(np.histogramdd)
def histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    points = inexact(sample)
    columns = list(points.T if isinstance(sample, np.ndarray) and points.ndim == 2 else np.atleast_2d(points))
    bins, limits = (
        bins if np.iterable(bins) else [bins] * len(columns),
        [None] * len(columns) if range is None else range,
    )
    edges = [_edges(*axis) for axis in zip(columns, bins, limits, strict=True)]
    return cast(_counted(columns, edges, density, weights), np.dtype(float)), edges


@implements(np.histogram2d)
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    shared = np.iterable(bins) and len(bins) > 2  # type: ignore[arg-type]
    counts, edges = histogramdd([x, y], [bins, bins] if shared else bins, range, density, weights)
    return counts, *edges

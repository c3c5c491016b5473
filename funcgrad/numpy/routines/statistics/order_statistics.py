"""Medians, quantiles and percentiles, with and without NaNs, differentiable in the data and the level."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, shape_of, type_of
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import take_along_axis
from funcgrad.numpy.arrays.operands import array, operand, reshaped, stretched
from funcgrad.numpy.arrays.views import laid_out
from funcgrad.numpy.routines.logic_functions import stand_in
from funcgrad.numpy.routines.mathematical.miscellaneous import inexact
from funcgrad.numpy.routines.mathematical.reductions import as_rows
from funcgrad.ops.casts import cast
from funcgrad.ops.domains import in_domain


def _continuous(alpha: float, beta: float) -> Callable[[Array, Array], Array]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# Hyndman and Fan's estimators, as the position of level q among n sorted entries.
_BETWEEN_ENTRIES: dict[str, Callable[[Array, Array], Array]] = {
    "linear": lambda n, q: (n - 1) * q,
    "interpolated_inverted_cdf": _continuous(0, 1),
    "hazen": _continuous(1 / 2, 1 / 2),
    "weibull": _continuous(0, 0),
    "median_unbiased": _continuous(1 / 3, 1 / 3),
    "normal_unbiased": _continuous(3 / 8, 3 / 8),
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q)) / 2,
}
_AT_ENTRIES: dict[str, Callable[[Array, Array], Array]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}


def _of_sorted(a: Array, axis: Any, keepdims: bool, skip_nans: bool, pick: Callable[..., Array]) -> Any:
    """`pick(entry, count)` for each sorted row, on a last axis, and the shape of the reduction."""
    rows, shape = as_rows(a, axis, keepdims)
    rows = np.sort(rows if rows.shape[-1] else np.full((*rows.shape[:-1], 1), np.nan))
    count = np.maximum(np.sum(rows == rows, -1, keepdims=True), 1) if skip_nans else rows.shape[-1]

    def entry(position: Array) -> Array:
        position = cast(position, np.dtype(np.intp))
        return take_along_axis(rows, stretched(position, rows.shape[:-1] + (position.shape[-1:] or (1,))))

    picked, last = pick(entry, count), rows[..., -1:]  # NaNs sort to the end
    return picked if skip_nans else np.where(last != last, last, picked), shape


def _implement_median(function: Any, skip_nans: bool) -> None:
    def middle(entry: Callable[[Array], Array], n: Array) -> Array:
        low, high = entry((n - 1) // 2), entry(n // 2)
        return np.where(n % 2, low, low / 2 + high / 2)

    @implements(function)
    def median(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Array:
        return reshaped(*_of_sorted(inexact(a), axis, keepdims, skip_nans, middle))[()]


def _implement_quantile(function: Any, whole: int, skip_nans: bool) -> None:
    @implements(function)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: Any = False,
    ) -> Array:
        a, q = array(a), operand(q)
        level = stand_in(q) if type_of(q).weak else np.zeros((1,) * len(shape_of(q)), type_of(q).dtype)
        dtype = function(np.zeros(2, a.dtype), level, method=method).dtype
        levels = np.ravel(inexact(q) / whole)
        message = f"{function.__name__}: each level must be in the range [0, {whole}]."
        levels = in_domain(levels, (levels >= 0) & (levels <= 1), message)

        def pick(entry: Callable[[Array], Array], n: Array) -> Array:
            if method in _AT_ENTRIES:
                return entry(np.clip(_AT_ENTRIES[method](n, levels), 0, n - 1))
            position = np.clip(_BETWEEN_ENTRIES[method](n, levels), 0, n - 1)
            below = np.floor(position)
            if is_traced(levels):  # at the last entry, the only slope in the level is that of the stretch before it
                before = np.maximum(below - 1, 0)
                below = np.where((below == n - 1) & np.isfinite(entry(below) - entry(before)), before, below)
            low, high, share = entry(below), entry(np.minimum(below + 1, n - 1)), position - below
            return np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))

        out, shape = _of_sorted(cast(a, dtype), axis, keepdims, skip_nans, pick)
        return laid_out(cast(reshaped(np.moveaxis(out, -1, 0), shape_of(q) + shape), dtype))[()]


_implement_median(np.median, skip_nans=False)
_implement_median(np.nanmedian, skip_nans=True)
_implement_quantile(np.quantile, 1, skip_nans=False)
_implement_quantile(np.nanquantile, 1, skip_nans=True)
_implement_quantile(np.percentile, 100, skip_nans=False)
_implement_quantile(np.nanpercentile, 100, skip_nans=True)

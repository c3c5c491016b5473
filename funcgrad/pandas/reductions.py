"""pandas' reductions, running totals and covariances, on arrays. A NaN that is skipped has a derivative of 0."""

from typing import Any, NoReturn

import numpy as np

from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.mathematics import inexact

REDUCTIONS = {"sum", "prod", "mean", "median", "min", "max", "var", "std", "sem", "skew", "kurt", "any", "all"}
RUNNING = {
    "cumsum": (np.add, 0),
    "cumprod": (np.multiply, 1),
    "cummax": (np.maximum, -np.inf),
    "cummin": (np.minimum, np.inf),
}


def refuse(name: str) -> NoReturn:
    raise TracingError(
        f"funcgrad cannot follow pandas' {name} on a traced value. Compute it with NumPy from .to_numpy(), or use "
        "fg.stop_gradient if no derivative should flow through it."
    )


def check_followed(name: str, known: Any) -> None:
    if name not in known:
        refuse(name)


def _shape_statistic(name: str, x: Array, axis: int | None) -> Array:
    """The unbiased skewness or excess kurtosis, which is 0 for constant data."""
    n = np.sum(x == x, axis).astype(x.dtype)
    centred = np.where(x == x, x - np.nanmean(x, axis, keepdims=True), 0)
    varies = np.nanmax(x, axis) > np.nanmin(x, axis)
    squares = np.where(varies, np.sum(centred**2, axis), 1)
    if name == "skew":
        out = n * np.sqrt(n - 1) / np.maximum(n - 2, 1) * np.sum(centred**3, axis) / squares**1.5
    else:
        excess = n * (n + 1) * np.sum(centred**4, axis) / squares**2 - 3 * (n - 1)
        out = excess * (n - 1) / np.maximum((n - 2) * (n - 3), 1)
    return np.where(n >= (3 if name == "skew" else 4), np.where(varies, out, 0), np.nan)[()]


@np.errstate(all="ignore")
def reduced(name: str, x: Array, axis: int | None, skipna: bool = True, min_count: int = 0, ddof: int = 1) -> Array:
    check_followed(name, REDUCTIONS)
    if name in ("any", "all"):
        return getattr(np, name)(np.where(x == x, x != 0, name == "all" or not skipna), axis)
    if name not in ("sum", "prod", "min", "max") or not x.size:
        x = inexact(x)
    if not x.size:
        return np.full(np.empty(x.shape).sum(axis).shape, {"sum": 0, "prod": 1}.get(name, np.nan), x.dtype)[()]
    present = x == x
    if name in ("skew", "kurt"):
        return np.where(np.all(present, axis) | skipna, _shape_statistic(name, x, axis), np.nan)[()]
    skipping = skipna and (is_traced(present) or not present.all())
    function = getattr(np, "nan" * bool(skipping) + name.replace("sem", "std"))
    if name in ("var", "std", "sem"):
        out, min_count = function(x, axis, ddof=ddof), ddof + 1
    else:
        out = function(x, axis)
    if name == "sem":
        out = out / np.sqrt(np.sum(present, axis)).astype(out.dtype)
    return np.where(np.sum(present, axis) >= min_count, out, np.nan)[()] if min_count > 0 else out


def accumulated(name: str, x: Array, axis: int, skipna: bool = True) -> Array:
    check_followed(name, RUNNING)
    ufunc, identity = RUNNING[name]
    if not skipna or x.dtype.kind != "f":
        return ufunc.accumulate(x, axis)
    return np.where(x == x, ufunc.accumulate(np.where(x == x, x, identity), axis), np.nan)


def gathered(x: Array, positions: np.ndarray, fill: Any = np.nan) -> Array:
    """`x[positions]`, with `fill` where a position is -1."""
    present = (positions >= 0).reshape(positions.shape + (1,) * (x.ndim - 1))
    if present.all():
        return x[positions]
    return np.where(present, x[positions] if len(x) else np.zeros(present.shape, x.dtype), fill)


def grouped(name: str, x: Array, ids: np.ndarray, groups: int, skipna: bool = True, **options: Any) -> Array:
    """A reduction of each group, or a running total within each. A row whose id is -1 is in no group.

    Groups become the rows of a matrix, padded with NaN. Those of like size share one, so padding at most doubles `x`.
    """
    check_followed(name, {*REDUCTIONS, *RUNNING, "first", "last"})
    members = np.argsort(ids, kind="stable")[np.count_nonzero(ids < 0) :]
    sizes = np.bincount(ids[members], minlength=groups)
    starts, size_classes = np.cumsum(sizes) - sizes, np.frexp(sizes)[1]
    parts, places = [x[:0]], np.full(len(x) if name in RUNNING else groups, -1)
    for size_class in np.unique(size_classes):
        chosen = np.flatnonzero(size_classes == size_class)
        steps = np.arange(max(sizes[chosen].max(), 1))
        inside = steps < sizes[chosen, None]
        positions = gathered(members, np.where(inside, starts[chosen, None] + steps, -1), -1)
        rows, done = gathered(x, positions), sum(map(len, parts))
        if name in RUNNING:
            part, targets = accumulated(name, rows, 1, skipna)[inside], positions[inside]
        else:
            part, targets = _of_rows(name, rows, inside, skipna, **options), chosen
        places[targets] = done + np.arange(len(targets))
        parts.append(part)
    out = gathered(np.concatenate(parts[1:] or parts), places)
    if x.dtype.kind in "biu" and name in ("sum", "prod", "cumsum") and options.get("min_count", 0) <= 0:
        return out.astype(np.int64) if (places >= 0).all() else out  # the padding made floats of them
    return out


def _of_rows(name: str, rows: Array, inside: np.ndarray, skipna: bool, **options: Any) -> Array:
    if name in ("first", "last"):
        usable = rows == rows if skipna else inside
        steps = np.arange(rows.shape[1])
        at = np.argmax(usable, 1) if name == "first" else np.max(np.where(usable, steps, 0), 1)
        out = reduced("sum", np.where(steps == at[:, None], rows, np.nan), 1, min_count=1)
        return np.where(np.sum(usable, 1) >= options["min_count"], out, np.nan)
    if name in ("any", "all"):
        return reduced(name, np.where(inside, rows, name == "all"), 1, skipna)
    out = reduced(name, rows, 1, **options)
    return out if skipna else np.where(np.any(inside & (rows != rows), 1), np.nan, out)


@np.errstate(all="ignore")
def covariances(x: Array, ddof: int, min_periods: int | None, normalised: bool) -> Array:
    """The covariance or correlation of each pair of columns, over the rows where both have a value."""
    x = inexact(x)
    present = (x == x).astype(x.dtype)
    centred = np.where(x == x, x - np.nanmean(x, 0), 0)
    counts, sums = present.T @ present, centred.T @ present
    products = centred.T @ centred - sums * sums.T / np.maximum(counts, 1)
    if normalised:
        squares = np.square(centred).T @ present - np.square(sums) / np.maximum(counts, 1)
        scale = squares * squares.T
    else:
        scale = counts - ddof
    usable = (scale > 0) & (counts >= (min_periods or 1))
    scale = np.where(usable, scale, 1)
    return np.where(usable, products / (np.sqrt(scale) if normalised else scale), np.nan)

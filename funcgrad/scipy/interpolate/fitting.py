"""The B-splines that interpolate data, or fit it on given knots. Each is one banded solve."""

from typing import Any

import numpy as np
import scipy.interpolate
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.indexing import take
from funcgrad.ops import masks
from funcgrad.ops.indexing import add_at
from funcgrad.scipy import linalg
from funcgrad.scipy.classes import mirrors
from funcgrad.scipy.interpolate.bsplines import basis, construct
from funcgrad.scipy.replacements import replaces
from funcgrad.scipy.samples import check, doubles, leading

NAMED_ENDS = {"clamped": 1, "natural": 2}  # the derivative that is 0


def _scattered(shape: tuple[int, ...], values: Array, *indices: Array) -> Array:
    return add_at(masks.filled(shape, 0, values.dtype), values, *indices, index=())


def _solved(rows: Array, columns: Array, entries: Array, sums: Array, width: int) -> Array:
    """The solution of a system whose entries lie at most `width` from its diagonal."""
    check(abs(rows - columns) <= width, "The knots do not fit the data, so the spline's equations are singular.")
    width = min(width, len(sums) - 1)
    bands = _scattered((2 * width + 1, len(sums)), entries, width + rows - columns, columns)
    solution = linalg.solve_banded((width, width), bands, sums.reshape(len(sums), -1), check_finite=False)
    return solution.reshape(sums.shape)


def with_ends(inner: Array, first: Any, last: Any, k: int) -> Array:
    """Knots whose ends are each there k + 1 times."""
    return np.pad(np.concatenate([doubles([first]), inner, doubles([last])]), k, "edge")


def not_a_knot(x: Array, k: int) -> Array:
    """The inner knots that leave as many coefficients as points."""
    candidates = x if k % 2 else (x[1:] + x[:-1]) / 2
    return candidates[(k + 1) // 2 : len(candidates) - (k + 1) // 2]


def _periodic(x: Array, y: Array, k: int) -> tuple[Array, Array]:
    check(np.isclose(y[0], y[-1], atol=1e-15), "The first and last values must be equal in a periodic spline.")
    count = len(x) - 1
    breaks = x[:-1] if k % 2 else np.concatenate([x[:1], (x[1:-1] + x[:-2]) / 2])
    turns, places = np.divmod(np.arange(-k, count + k + 1), count)
    t = take(breaks, places) + turns * (x[-1] - x[0])
    columns, entries = basis(t, k, x[:-1])
    # Numbering the unknowns from both ends in turn brings the cyclic matrix's corners into a band.
    rank = np.minimum(2 * np.arange(count), 2 * np.arange(count)[::-1] + 1)
    c = _solved(rank, take(rank, columns % count), entries, take(y, np.argsort(rank), 0), 2 * k)
    return t, take(c, rank[np.arange(count + k) % count], 0)


def _end_conditions(given: Any, shape: tuple[int, ...]) -> list[tuple[int, Array]]:
    if isinstance(given, str):
        if given not in NAMED_ENDS:
            raise ValueError(f"Unknown boundary condition : {given}")
        given = [(NAMED_ENDS[given], np.zeros(shape))]
    return [(order, doubles(value).reshape(1, *shape)) for order, value in given or ()]


def interpolating(x: Array, y: Array, k: int, t: Array | None = None, bc_type: Any = None) -> tuple[Array, Array]:
    """The knots and the coefficients of the spline through `y`, along its axis 0."""
    if x.ndim != 1 or len(x) != len(y) or k < 0:
        raise ValueError(f"Shapes of x {x.shape} and y {y.shape} are incompatible, or the degree {k} is negative.")
    check(x[1:] > x[:-1], "Expect x to be a 1D strictly increasing sequence.")
    named = bc_type if isinstance(bc_type, str) else None
    ends = (
        (None, None) if bc_type is None or named in ("not-a-knot", "periodic") else (named, named) if named else bc_type
    )
    left, right = (_end_conditions(end, y.shape[1:]) for end in ends)
    if k <= 1 and t is None and not (left or right):
        return np.pad(x, (k, 1), "edge"), y
    if named == "periodic":
        if t is not None:
            raise NotImplementedError("For periodic case t is constructed automatically and can not be passed manually")
        return _periodic(x, y, k)
    if t is None:
        t = with_ends(x[1:-1] if left or right else not_a_knot(x, k), x[0], x[-1], k)
    if len(t) - k - 1 - len(x) != len(left) + len(right) or any(not 0 <= order <= k for order, _ in left + right):
        raise ValueError(f"{len(t)} knots of degree {k} do not match {len(x)} points and these boundary derivatives.")
    check(np.all(t[1:] >= t[:-1]) & (t[k] <= x[0]) & (x[-1] <= t[-k - 1]), "The knots must ascend, and span x.")
    equations = [*((x[:1], *each) for each in left), (x, 0, y), *((x[-1:], *each) for each in right)]
    stencils = [basis(t, k, at, order) for at, order, _ in equations]
    columns, entries = (np.concatenate(parts, 1) for parts in zip(*stencils, strict=True))
    sums = np.concatenate([value for *_, value in equations])
    return t, _solved(np.arange(len(sums)), columns, entries, sums, k)


def least_squares(x: Array, y: Array, t: Array, k: int, w: Any) -> Array:
    """The coefficients on the knots `t`, from the normal equations."""
    w = np.ones(x.shape) if w is None else doubles(w)
    if x.ndim != 1 or t.ndim != 1 or not len(x) == len(y) == len(w):
        raise ValueError(f"Shapes of x {x.shape}, y {y.shape}, w {w.shape} and t {t.shape} are incompatible.")
    check(np.all(t[1:] >= t[:-1]) & np.all((t[k] <= x) & (x <= t[-k - 1])), "The knots must ascend, and span x.")
    columns, entries = basis(t, k, x)
    scaled = entries * w * w
    sums = _scattered((len(t) - k - 1, *y.shape[1:]), leading(scaled, y.ndim + 1) * y, columns)
    return _solved(columns[:, None], columns, scaled[:, None] * entries, sums, k)


def _data(x: Any, y: Any, axis: int, check_finite: bool) -> tuple[Array, Array, int]:
    x, y = doubles(x), doubles(y)
    if check_finite:
        check(np.all(np.isfinite(x)) & np.all(np.isfinite(y)), "Array must not contain infs or nans.")
    return x, np.moveaxis(y, axis, 0), normalize_axis_index(axis, y.ndim)


@replaces(scipy.interpolate.make_interp_spline)
def _make_interp_spline(
    x: Any, y: Any, k: int = 3, t: Any = None, bc_type: Any = None, axis: int = 0, check_finite: bool = True
) -> Any:
    x, y, axis = _data(x, y, axis, check_finite)
    t, c = interpolating(x, y, k, t if t is None else doubles(t), bc_type)
    extrapolate = "periodic" if isinstance(bc_type, str) and bc_type == "periodic" and k > 1 else True
    return construct(mirrors[scipy.interpolate.BSpline], t, c, k, extrapolate, axis)


@replaces(scipy.interpolate.make_lsq_spline)
def _make_lsq_spline(
    x: Any, y: Any, t: Any, k: int = 3, w: Any = None, axis: int = 0, check_finite: bool = True, *, method: str = "qr"
) -> Any:
    if method not in ("qr", "norm-eq"):
        raise ValueError(f"Unknown {method =}.")
    x, y, axis = _data(x, y, axis, check_finite)
    return construct(mirrors[scipy.interpolate.BSpline], t, least_squares(x, y, doubles(t), k, w), k, axis=axis)

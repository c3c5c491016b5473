"""An image's values between its pixels, from uniform B-splines, and the geometric transforms that sample them."""

import functools
from typing import Any

import numpy as np
import scipy.ndimage as ndi
import scipy.special
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, concrete
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.scipy.ndimage.arguments import chosen, delivered, pad_mode, per_axis
from funcgrad.scipy.ndimage.filters import filtered
from funcgrad.scipy.replacements import replaces
from funcgrad.scipy.samples import check, doubles, leading, weighted

_MAX_DENSE = 128  # the longest axis whose prefilter is one matrix
_REACH = 9  # for each order, the pixels over which the prefilter's response falls below rounding
_MARGIN = 12  # what SciPy pads with, in the modes that its prefilter lacks
_EXTENSION = {"constant": "mirror", "wrap": "mirror", "grid-mirror": "reflect"}  # of a spline's coefficients


def _check(order: int, mode: str, lowest: int = 0) -> None:
    pad_mode(mode)
    if not lowest <= order <= 5:
        raise RuntimeError(f"spline order {order} is not supported")


@replaces(ndi.spline_filter1d)
def spline_filter1d(input: Any, order: int = 3, axis: int = -1, output: Any = float, mode: str = "mirror") -> Array:
    _check(order, mode)
    x = doubles(input)
    if order > 1 and x.shape[axis := normalize_axis_index(axis, x.ndim)] <= _MAX_DENSE:
        matrix = ndi.spline_filter1d(np.eye(x.shape[axis]), order, mode=mode)
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)
    elif order > 1:
        response = ndi.spline_filter1d(np.pad([1.0], _REACH * order), order)
        boundary = {"nearest": "reflect", "grid-constant": "mirror", **_EXTENSION}.get(mode, mode)
        x = filtered(x, response, [axis], boundary, 0)
    return delivered(x, input, output)


@replaces(ndi.spline_filter)
def spline_filter(input: Any, order: int = 3, output: Any = float, mode: str = "mirror") -> Array:
    _check(order, mode, lowest=2)
    x = doubles(input)
    for axis in range(x.ndim):
        x = spline_filter1d(x, order, axis, mode=mode)
    return delivered(x, input, output)


def _folded(at: Array, size: int, mode: str) -> Array:
    """The place within an axis whose value a boundary mode repeats at `at`, which may be whole or not."""
    if mode in ("mirror", "reflect", "grid-mirror"):
        gap = int(mode != "mirror")  # the mirror is between two pixels
        period = 2 * (size - 1 + gap)
        at = np.where(at < 0, -gap - at, at)
        at = np.where(at < 0, at, at % period) if size > 1 else 0 * at
        return np.where(at >= size, period - gap - at, at)
    if mode == "wrap":  # the first and the last pixel overlap
        turns = np.where(at < 0, np.ceil(at / max(size - 1, 1)) - 1, (at > size - 1) * (at // max(size - 1, 1)))
        return at - stop_gradient(turns) * (size - 1) if size > 1 else 0 * at
    return at % size if mode == "grid-wrap" else at


def _stencil(at: Array, size: int, order: int, mode: str) -> tuple[Array, Array]:
    """The coefficients along one axis that the spline reads at each place, and their weights."""
    at = _folded(at, size, mode) + (1 - order % 2) / 2
    start = np.floor(stop_gradient(at))
    if order == 1 and mode != "grid-wrap":  # on the last pixel, the slope is the one within the image
        start = start - (at == size - 1)
    t = at - start
    weights: list[Any] = [np.ones(at.shape)]
    for k in range(1, order + 1):  # the recurrence of Cox and de Boor
        rising = [0, *((t + (k - 1 - j)) * w for j, w in enumerate(weights))]
        falling = [*((j + 1 - t) * w for j, w in enumerate(weights)), 0]
        weights = [(up + down) / k for up, down in zip(rising, falling, strict=True)]
    start = cast(np.where(abs(start) < 2.0**62, start, 0), np.dtype(np.intp))
    taps = start + leading(np.arange(order + 1) - order // 2, at.ndim + 1)
    return np.clip(_folded(taps, size, _EXTENSION.get(mode, mode)), 0, size - 1), np.stack(weights)


def _sampled(x: Any, places: Any, order: int, mode: str, cval: Any, prefilter: bool) -> Array:
    """The spline through `x` at `places`, which has an array for each of its leading axes. They broadcast."""
    _check(order, mode)
    x, margin = doubles(x), 0
    fill = {"constant_values": cval} if mode == "grid-constant" else {}

    def padded(x: Array, width: int) -> Array:
        return np.pad(x, [(width, width)] * len(places) + [(0, 0)] * (x.ndim - len(places)), pad_mode(mode), **fill)

    if prefilter and order > 1:
        if mode in ("nearest", "grid-constant"):
            x, margin = padded(x, _MARGIN), _MARGIN
        for axis in range(len(places)):
            x = spline_filter1d(x, order, axis, mode=mode)
    if fill:  # a tap that falls outside is clipped to this border
        x, margin = padded(x, 1), margin + 1
    pairs = [(doubles(at) + margin, size) for at, size in zip(places, x.shape, strict=False)]
    out = weighted(x, [_stencil(at, size, order, mode) for at, size in pairs])
    if mode != "constant":
        return out
    inside = functools.reduce(np.logical_and, [(at >= 0) & (at <= size - 1) for at, size in pairs])
    return np.where(leading(inside, out.ndim), out, cval)


@replaces(ndi.map_coordinates)
def map_coordinates(
    input: Any, coordinates: Any, output: Any = None, order: int = 3, mode: str = "constant", cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:  # fmt: skip
    x, places = array(input), array(coordinates)
    if places.ndim < 2 or len(places) != x.ndim or places.dtype.kind == "c":
        raise RuntimeError(f"coordinates must be real, of shape ({x.ndim}, points...), but have shape {places.shape}.")
    return delivered(_sampled(x, places, order, mode, cval, prefilter), x, output)


def _affine(matrix: Array, offset: Any, shape: Any) -> list[Array]:
    """The place in the input of each pixel of a result. A vector stands for a diagonal matrix."""
    grid = np.indices(shape, float, sparse=True)
    return [
        (sum(entry * index for entry, index in zip(row, grid, strict=True)) if matrix.ndim == 2 else row * own) + start
        for row, start, own in zip(matrix, offset, grid * len(matrix), strict=False)
    ]


@replaces(ndi.affine_transform)
def affine_transform(
    input: Any, matrix: Any, offset: Any = 0.0, output_shape: Any = None, output: Any = None, order: int = 3,
    mode: str = "constant", cval: Any = 0.0, prefilter: bool = True,
) -> Array:  # fmt: skip
    x, matrix = array(input), doubles(matrix)
    shape = (output if is_traced(output) else x).shape if output_shape is None else output_shape
    if matrix.shape in ((x.ndim, x.ndim + 1), (x.ndim + 1, x.ndim + 1)):
        check(matrix[x.ndim :] == np.eye(x.ndim + 1)[-1], "A homogeneous matrix's last row must be 0, ..., 0, 1.")
        matrix, offset = matrix[: x.ndim, :-1], matrix[: x.ndim, -1]
    if matrix.shape not in ((x.ndim,), (x.ndim, len(shape))):
        raise RuntimeError(f"an affine matrix of shape {matrix.shape} does not fit an input with {x.ndim} axes.")
    places = _affine(matrix, per_axis(offset, x.ndim), shape)
    return delivered(_sampled(x, places, order, mode, cval, prefilter), x, output)


@replaces(ndi.shift)
def shift(
    input: Any, shift: Any, output: Any = None, order: int = 3, mode: str = "constant", cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:  # fmt: skip
    x = array(input)
    places = [i - by for i, by in zip(np.indices(x.shape, float, sparse=True), per_axis(shift, x.ndim), strict=True)]
    return delivered(_sampled(x, places, order, mode, cval, prefilter), x, output)


@replaces(ndi.zoom)
def zoom(
    input: Any, zoom: Any, output: Any = None, order: int = 3, mode: str = "constant", cval: Any = 0.0,
    prefilter: bool = True, *, grid_mode: bool = False,
) -> Array:  # fmt: skip
    x = array(input)
    sizes = np.rint(array(per_axis(zoom, x.ndim)) * x.shape)
    shape = np.asarray(concrete(sizes, "the shape of zoom's result", "Use affine_transform."), int).tolist()
    places = [
        (i + 0.5) * (old / max(new, 1)) - 0.5 if grid_mode else i * ((old - 1) / max(new - 1, 1))
        for i, old, new in zip(np.indices(shape, float, sparse=True), x.shape, shape, strict=True)
    ]
    return delivered(_sampled(x, places, order, mode, cval, prefilter), x, output)


@replaces(ndi.rotate)
def rotate(
    input: Any, angle: Any, axes: Any = (1, 0), reshape: bool = True, output: Any = None, order: int = 3,
    mode: str = "constant", cval: Any = 0.0, prefilter: bool = True,
) -> Array:  # fmt: skip
    x, angle = array(input), doubles(angle)
    if len(axes := sorted(chosen(axes, x.ndim))) != 2:
        raise ValueError("axes should contain exactly two values")
    if is_traced(angle):  # right angles must give exact zeros, or the border's pixels would fall outside
        waves = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        cos, sin = (v + np.where(angle % 90 == 0, stop_gradient(np.rint(v) - v), 0) for v in waves)
    else:
        cos, sin = scipy.special.cosdg(angle), scipy.special.sindg(angle)
    planes, matrix = np.moveaxis(x, axes, (0, 1)), array([[cos, sin], [-sin, cos]])
    old = new = np.array(planes.shape[:2])
    if reshape:
        new = concrete(np.floor(abs(matrix) @ old + 0.5), "the shape of rotate's result", "Pass reshape=False.")
    places = _affine(matrix, (old - 1) / 2 - matrix @ ((new - 1) / 2), new.astype(int))
    return delivered(np.moveaxis(_sampled(planes, places, order, mode, cval, prefilter), (0, 1), axes), x, output)

"""The linear filters. Each pads its input as the boundary mode says, and slides a kernel over it."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.ndimage as ndi
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, concrete, operand
from funcgrad.ops.casts import cast
from funcgrad.scipy.correlation import correlated
from funcgrad.scipy.ndimage.arguments import chosen, delivered, pad_mode, per_axis, working
from funcgrad.scipy.replacements import Function, replaces

_MIN_SIGMA = 1e-15  # SciPy leaves an axis alone below this


def extended(x: Array, sizes: Sequence[int], axes: Sequence[int], mode: str, cval: Any, origin: Any) -> Array:
    """`x` with the margins that give each entry a window of these sizes."""
    widths = [(0, 0)] * x.ndim
    for axis, size, offset in zip(axes, sizes, per_axis(origin, len(axes)), strict=True):
        widths[axis] = size // 2 + offset, (size - 1) // 2 - offset
        if min(widths[axis]) < 0:
            raise ValueError(f"Invalid origin: it lies outside the {size} weights.")
    return np.pad(x, widths, pad_mode(mode), **({"constant_values": cval} if pad_mode(mode) == "constant" else {}))


def filtered(x: Array, weights: Any, axes: Sequence[int], mode: str, cval: Any, origin: Any = 0) -> Array:
    """The correlation of `x` with `weights`, which has an axis for each of the ascending `axes`."""
    x = working(x, weights := array(weights))
    if weights.ndim != len(axes) or not weights.size:
        raise RuntimeError(f"weights of shape {weights.shape} cannot filter along {len(axes)} axes.")
    kernel = np.expand_dims(cast(weights, x.dtype), [axis for axis in range(x.ndim) if axis not in axes])
    return correlated(extended(x, weights.shape, axes, mode, cval, origin), kernel, skip_zeros=True) if x.size else x


def _separable(x: Any, kernels: Sequence[Any], axes: Sequence[int], mode: Any, cval: Any, origin: Any = 0) -> Array:
    """One vector of weights after another. None leaves an axis alone."""
    x = working(x)
    for kernel, axis, how, offset in zip(kernels, axes, *(per_axis(v, len(axes)) for v in (mode, origin)), strict=True):
        x = x if kernel is None else filtered(x, kernel, [axis], how, cval, offset)
    return x


def _by_weights(flipped: bool) -> tuple[Function, Function]:
    """`correlate` and `correlate1d`, or the convolutions if the weights are `flipped`."""

    def whole(
        input: Any, weights: Any, output: Any = None, mode: str = "reflect", cval: Any = 0.0, origin: Any = 0,
        *, axes: Any = None,
    ) -> Array:  # fmt: skip
        x, weights = array(input), array(weights)
        axes = chosen(axes, x.ndim)
        origins = per_axis(origin, len(axes))
        if len(axes) < x.ndim:  # the weights' axes keep their order, but each origin goes with its entry of `axes`
            origins = [origins[i] for i in np.argsort(axes)]
        if flipped:
            origins = [size % 2 - 1 - offset for size, offset in zip(weights.shape, origins, strict=False)]
        weights = np.flip(weights) if flipped else np.conjugate(weights) if weights.dtype.kind == "c" else weights
        return delivered(filtered(x, weights, sorted(axes), mode, cval, origins), x, output)

    def along(
        input: Any, weights: Any, axis: int = -1, output: Any = None, mode: str = "reflect", cval: Any = 0.0,
        origin: int = 0,
    ) -> Array:  # fmt: skip
        return whole(input, weights, output, mode, cval, origin, axes=axis)

    return whole, along


for _flipped, _originals in enumerate([(ndi.correlate, ndi.correlate1d), (ndi.convolve, ndi.convolve1d)]):
    for _original, _traceable in zip(_originals, _by_weights(bool(_flipped)), strict=True):
        replaces(_original)(_traceable)


def _gaussian(sigma: Any, order: int, truncate: float, radius: int | None) -> Array:
    """The weights whose correlation is the convolution with a Gaussian's derivative of this order."""
    sigma = cast(operand(sigma), np.dtype(float))
    if radius is None:
        radius = int(concrete(np.floor(np.maximum(truncate * sigma + 0.5, 0)), "a Gaussian's width", "Pass radius=."))
    if operator.index(radius) < 0 or order < 0:
        raise ValueError(f"A Gaussian's radius and order must not be negative, but they are {radius} and {order}.")
    offsets, width = np.arange(-radius, radius + 1), np.where(sigma <= _MIN_SIGMA, 1, sigma)
    z = offsets / width
    bell = np.exp(-0.5 * z * z)
    previous, weights = 0, bell / np.sum(bell)
    for n in range(order):  # Hermite's recurrence
        previous, weights = weights, (z * weights - n * previous / width) / width
    return np.where(sigma <= _MIN_SIGMA, offsets == 0, weights)


def _smoothed(
    x: Array, sigma: Any, order: Any, axes: Sequence[int], mode: Any, cval: Any, truncate: float = 4.0,
    radius: Any = None,
) -> Array:  # fmt: skip
    options = zip(*(per_axis(v, len(axes)) for v in (sigma, order, truncate, radius)), strict=True)
    return _separable(x, [_gaussian(*each) for each in options], axes, mode, cval)


@replaces(ndi.gaussian_filter)
def gaussian_filter(
    input: Any, sigma: Any, order: Any = 0, output: Any = None, mode: Any = "reflect", cval: Any = 0.0,
    truncate: float = 4.0, *, radius: Any = None, axes: Any = None,
) -> Array:  # fmt: skip
    x = array(input)
    return delivered(_smoothed(x, sigma, order, chosen(axes, x.ndim), mode, cval, truncate, radius), x, output)


@replaces(ndi.gaussian_filter1d)
def gaussian_filter1d(
    input: Any, sigma: Any, axis: int = -1, order: int = 0, output: Any = None, mode: str = "reflect", cval: Any = 0.0,
    truncate: float = 4.0, *, radius: int | None = None,
) -> Array:  # fmt: skip
    return gaussian_filter(input, sigma, order, output, mode, cval, truncate, radius=radius, axes=axis)


def _gaussian_derivatives(x: Array, sigma: Any, order: int, axes: Any, mode: Any, cval: Any, **widths: Any) -> Array:
    """The derivative along each axis, stacked. SciPy gives each derivative one mode, for all of its axes."""
    modes = per_axis(mode, len(axes := chosen(axes, x.ndim)))
    orders = order * np.eye(len(axes), dtype=int)
    return np.stack(
        [_smoothed(x, sigma, row, axes, how, cval, **widths) for row, how in zip(orders, modes, strict=True)]
    )


@replaces(ndi.gaussian_laplace)
def gaussian_laplace(
    input: Any, sigma: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None,
    **widths: Any,
) -> Array:  # fmt: skip
    return delivered(_gaussian_derivatives(array(input), sigma, 2, axes, mode, cval, **widths).sum(0), input, output)


@replaces(ndi.gaussian_gradient_magnitude)
def gaussian_gradient_magnitude(
    input: Any, sigma: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None,
    **widths: Any,
) -> Array:  # fmt: skip
    slopes = _gaussian_derivatives(array(input), sigma, 1, axes, mode, cval, **widths)
    magnitude = np.sqrt(np.sum(slopes**2, 0)) if slopes.dtype.kind == "c" else np.linalg.norm(slopes, axis=0)
    return delivered(magnitude, input, output)


@replaces(ndi.uniform_filter)
def uniform_filter(
    input: Any, size: Any = 3, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0,
    *, axes: Any = None,
) -> Array:  # fmt: skip
    axes = chosen(axes, (x := array(input)).ndim)
    kernels = [np.full(int(n), 1 / int(n)) if n > 1 else None for n in per_axis(size, len(axes))]
    return delivered(_separable(x, kernels, axes, mode, cval, origin), x, output)


@replaces(ndi.uniform_filter1d)
def uniform_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: str = "reflect", cval: Any = 0.0, origin: int = 0
) -> Array:
    if size < 1:
        raise RuntimeError(f"incorrect filter size {size}")
    return uniform_filter(input, size, output, mode, cval, origin, axes=axis)


@replaces(ndi.laplace)
def laplace(input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None) -> Array:
    modes = per_axis(mode, len(axes := chosen(axes, (x := array(input)).ndim)))
    terms = (filtered(x, [1, -2, 1], [axis], how, cval) for axis, how in zip(axes, modes, strict=True))
    return delivered(sum(terms, start=next(terms, x)), x, output)


def _edge_filter(smoothing: list[int]) -> Function:
    def edges(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Array:
        rank = (x := array(input)).ndim
        axes = sorted(range(rank), key=normalize_axis_index(axis, rank).__ne__)  # `cval` makes their order matter
        modes = [per_axis(mode, rank)[i] for i in axes]
        return delivered(_separable(x, [[-1, 0, 1], *[smoothing] * (rank - 1)], axes, modes, cval), x, output)

    return edges


replaces(ndi.sobel)(_edge_filter([1, 2, 1]))
replaces(ndi.prewitt)(_edge_filter([1, 1, 1]))

"""Convolution and correlation in any number of dimensions."""

from typing import Any

import numpy as np
import scipy.fft
import scipy.signal
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.core.errors import ShapeError, TracingError
from funcgrad.core.types import Array, Shape
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.ops.masks import zeros
from funcgrad.scipy.correlation import correlated
from funcgrad.scipy.replacements import replaces
from funcgrad.scipy.samples import weighted

_FEW_TAPS = 64  # a sum of so many costs less than an FFT
_BOUNDARIES = {
    **{"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"},
    **{"symm": "symmetric", "symmetric": "symmetric"},
}


def _by_taps(x: Array, kernel: Array, full: Shape) -> Array:
    return correlated(np.pad(x, [(n - 1, n - 1) for n in kernel.shape]), np.flip(kernel))


def _by_fft(x: Array, kernel: Array, full: Shape, axes: Any = None) -> Array:
    forward, back = (np.fft.fftn, np.fft.ifftn) if x.dtype.kind == "c" else (np.fft.rfftn, np.fft.irfftn)
    axes = range(x.ndim) if axes is None else axes
    lengths = [scipy.fft.next_fast_len(full[axis], real=x.dtype.kind != "c") for axis in axes]
    return back(forward(x, lengths, axes) * forward(kernel, lengths, axes), lengths, axes) if axes else x * kernel


def _shapes(x: Array, y: Array, mode: str, axes: Any = None) -> tuple[Shape, tuple[slice, ...]]:
    """The full convolution's shape, and the part that `mode` keeps. Axes other than `axes` broadcast."""
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode must be 'full', 'same' or 'valid', but it is {mode!r}.")
    if x.ndim != y.ndim or not (x.size and y.size):
        raise ShapeError(f"convolve needs entries and equally many axes, but got shapes {x.shape} and {y.shape}.")
    slides = np.isin(range(x.ndim), range(x.ndim) if axes is None else axes)
    excess, widest = np.subtract(x.shape, y.shape) * slides, np.maximum(x.shape, y.shape)
    if mode == "valid" and excess.min(initial=0) < 0 < excess.max(initial=0):
        raise ShapeError(f"In 'valid' mode, one of the shapes {x.shape} and {y.shape} must contain the other.")
    full = np.where(slides, np.add(x.shape, y.shape) - 1, widest).tolist()
    kept = {"full": full, "same": x.shape, "valid": np.where(slides, abs(excess) + 1, widest).tolist()}[mode]
    return tuple(full), tuple(slice((n - k) // 2, (n - k) // 2 + k) for n, k in zip(full, kept, strict=True))


@replaces(scipy.signal.convolve)
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    x, y = promoted((in1, in2))
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"method must be 'auto', 'direct' or 'fft', but it is {method!r}.")
    full, kept = _shapes(x, y, mode)
    if not x.ndim:
        return x * y
    if x.dtype.kind not in "fc" or (method == "auto" and min(x.size, y.size) <= _FEW_TAPS):
        method = "direct"
    elif method == "auto":  # an FFT spreads a NaN, and the rounding of a large entry, so only where SciPy's would
        method = scipy.signal.choose_conv_method(zeros(x), zeros(y), mode)
    out = (_by_taps if method == "direct" else _by_fft)(*((y, x) if x.size < y.size else (x, y)), full)
    return out[kept].copy()


@replaces(scipy.signal.correlate)
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    return convolve(in1, np.conjugate(np.flip(array(in2))), mode, method)


def _through_spectra(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Array:
    x, y = promoted((array(in1) * 1.0, array(in2) * 1.0))
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    axes = [axis for axis in axes if 1 not in (x.shape[axis], *y.shape[axis : axis + 1])]
    full, kept = _shapes(x, y, mode, axes)
    return _by_fft(x, y, full, axes)[kept].copy()


replaces(scipy.signal.fftconvolve)(_through_spectra)
replaces(scipy.signal.oaconvolve)(_through_spectra)


def _planar(in1: Any, in2: Any, mode: str, boundary: str, fillvalue: Any, flipped: bool) -> Array:
    """`correlate2d`, or `convolve2d` if the kernel is `flipped`."""
    x, y = promoted((in1, in2))
    if x.ndim != 2 or boundary not in _BOUNDARIES:
        raise ValueError(f"The inputs must be 2-D and the boundary 'fill', 'wrap' or 'symm', not {boundary!r}.")
    _shapes(x, y, mode)
    kernel = np.flip(y) if flipped else np.conjugate(y) if y.dtype.kind == "c" else y
    if mode == "valid" and x.size < y.size:
        return np.flip(correlated(y, np.conjugate(x))) if not flipped else correlated(y, np.flip(x))
    if mode != "valid":
        step = 1 if flipped else -1
        widths = [(n - 1, n - 1) if mode == "full" else (n // 2, (n - 1) // 2)[::step] for n in y.shape]
        how: Any = _BOUNDARIES[boundary]
        x = np.pad(x, widths, how, **({"constant_values": array(fillvalue).reshape(())} if how == "constant" else {}))
    return correlated(x, kernel)


@replaces(scipy.signal.convolve2d)
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Array:
    return _planar(in1, in2, mode, boundary, fillvalue, flipped=True)


@replaces(scipy.signal.correlate2d)
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Array:
    return _planar(in1, in2, mode, boundary, fillvalue, flipped=False)


@replaces(scipy.signal.upfirdn)
def upfirdn(h: Any, x: Any, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: Any = 0) -> Array:
    """Each result that is kept reads only the taps that meet a sample."""
    h, x, _ = promoted((h, x, np.float32(0)))
    if h.ndim != 1 or not h.size or min(up := int(up), down := int(down)) < 1:
        raise ValueError("h must be a nonempty vector, and both up and down must be >= 1")
    if mode not in ("constant", "wrap", "edge", "symmetric", "reflect"):
        raise TracingError(f"funcgrad cannot follow upfirdn with mode={mode!r}. Extend the signal with np.pad first.")
    x, taps = np.moveaxis(x, axis, 0), -(-len(h) // up)
    latest, phase = np.divmod(np.arange(0, (len(x) - 1) * up + len(h), down), up)
    back, fill = np.arange(taps)[:, None], {"constant_values": cval} if mode == "constant" else {}
    x = np.pad(x, [(taps, taps)] + [(0, 0)] * (x.ndim - 1), mode, **fill)  # type: ignore[call-overload]
    return np.moveaxis(weighted(x, [(latest + taps - back, take(np.pad(h, (0, up)), phase + back * up))]), 0, axis)

"""`scipy.signal`: convolution and correlation in any number of dimensions."""

from typing import Any

import numpy as np
import scipy.signal

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array, Shape
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.ops.masks import zeros
from funcgrad.scipy.replacements import replaces, rest_of

__getattr__, __dir__ = rest_of(scipy.signal)

_FEW_TAPS = 64  # so many operations of their own cost less than an FFT, and they compile


def _by_taps(x: Array, kernel: Array, full: Shape) -> Array:
    if x.ndim == 1 and len(kernel) > _FEW_TAPS:
        return np.convolve(x, kernel)
    padded, flipped = np.pad(x, [(n - 1, n - 1) for n in kernel.shape]), np.flip(kernel)
    terms = (
        flipped[tap] * padded[tuple(slice(i, i + n) for i, n in zip(tap, full, strict=True))]
        for tap in np.ndindex(kernel.shape)
    )
    return sum(terms, start=next(terms))


def _by_fft(x: Array, kernel: Array, full: Shape) -> Array:
    forward, back = (np.fft.fftn, np.fft.ifftn) if x.dtype.kind == "c" else (np.fft.rfftn, np.fft.irfftn)
    axes = tuple(range(x.ndim))
    return back(forward(x, full, axes) * forward(kernel, full, axes), full, axes)


@replaces(scipy.signal.convolve)
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    x, y = promoted((in1, in2))
    if mode not in ("full", "same", "valid") or method not in ("auto", "direct", "fft"):
        raise ValueError(f"Invalid mode {mode!r} or method {method!r}.")
    if x.ndim != y.ndim or not (x.size and y.size):
        raise ShapeError(f"convolve needs entries and equally many axes, but got shapes {x.shape} and {y.shape}.")
    if not x.ndim:
        return x * y
    excess = np.subtract(x.shape, y.shape)
    if mode == "valid" and excess.min() < 0 < excess.max():
        raise ShapeError(f"In 'valid' mode, one of the shapes {x.shape} and {y.shape} must contain the other.")
    full = tuple(m + n - 1 for m, n in zip(x.shape, y.shape, strict=True))
    kept = {"full": full, "same": x.shape, "valid": (abs(excess) + 1).tolist()}[mode]
    if x.dtype.kind not in "fc" or (method == "auto" and min(x.size, y.size) <= _FEW_TAPS):
        method = "direct"
    elif method == "auto":  # an FFT spreads a NaN, and the rounding of a large entry, so only where SciPy's would
        method = scipy.signal.choose_conv_method(zeros(x), zeros(y), mode)
    out = (_by_taps if method == "direct" else _by_fft)(*((y, x) if x.size < y.size else (x, y)), full)
    return out[tuple(slice((n - k) // 2, (n - k) // 2 + k) for n, k in zip(full, kept, strict=True))].copy()


@replaces(scipy.signal.correlate)
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    return convolve(in1, np.conjugate(np.flip(array(in2))), mode, method)


@replaces(scipy.signal.fftconvolve)
def fftconvolve(in1: Any, in2: Any, mode: str = "full") -> Array:
    return convolve(array(in1) * 1.0, array(in2) * 1.0, mode, "fft")

"""`np.fft`: NumPy's rules for lengths and axes, on top of the one transform."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, as_shape
from funcgrad.ops.fourier import OPPOSITE, fft


def _norm(norm: str | None) -> str:
    if norm is not None and norm not in OPPOSITE:
        raise ValueError(f'Invalid norm value {norm!r}; should be "backward", "ortho" or "forward".')
    return norm or "backward"


def _along(kind: str, a: Array, n: int | None, axis: int, norm: str | None) -> Array:
    length = a.shape[axis := normalize_axis_index(axis, a.ndim)]
    n = operator.index(n) if n is not None else 2 * (length - 1) if kind == "irfft" else length
    if n < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    needed = n // 2 + 1 if kind == "irfft" else n
    if needed < length:
        a = a[(*(slice(None),) * axis, slice(needed))]
    elif needed > length:
        a = np.pad(a, [(0, needed - length if i == axis else 0) for i in range(a.ndim)])
    return fft(a, kind=kind, n=n, axis=axis, norm=_norm(norm))


def _of_one_axis(kind: str) -> Callable[..., Array]:
    return lambda a, n=None, axis=-1, norm=None: _along(kind, a, n, axis, norm)


def _of_many_axes(kind: str, default_axes: tuple[int, int] | None) -> Callable[..., Array]:
    """Only the last axis has a real transform, which must act while the data are real."""

    def transform(a: Array, s: Any = None, axes: Any = default_axes, norm: str | None = None) -> Array:
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        if s is not None and len(s) != len(axes):
            raise ValueError("Shape and axes have different lengths.")
        kinds = [kind.replace("r", "")] * (len(axes) - 1) + [kind]
        sizes = [None] * len(axes) if s is None else s
        steps = [(k, a.shape[i] if n == -1 else n, i) for k, n, i in zip(kinds, sizes, axes, strict=False)]
        for step in steps if kind == "irfft" else steps[::-1]:
            a = _along(step[0], a, *step[1:], norm)
        return a

    return transform


for _kind in ("fft", "ifft", "rfft", "irfft"):
    implements(getattr(np.fft, _kind))(_of_one_axis(_kind))
    implements(getattr(np.fft, f"{_kind}2"))(_of_many_axes(_kind, (-2, -1)))
    implements(getattr(np.fft, f"{_kind}n"))(_of_many_axes(_kind, None))


@implements(np.fft.hfft)
def hfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return _along("irfft", np.conjugate(a), n, axis, OPPOSITE[_norm(norm)])


@implements(np.fft.ihfft)
def ihfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return np.conjugate(_along("rfft", a, n, axis, OPPOSITE[_norm(norm)]))


def _shift(direction: int) -> Callable[..., Array]:
    def shift(x: Any, axes: Any = None) -> Array:
        x = array(x)
        axes = tuple(range(x.ndim)) if axes is None else as_shape(axes)
        return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)

    return shift


implements(np.fft.fftshift)(_shift(1))
implements(np.fft.ifftshift)(_shift(-1))

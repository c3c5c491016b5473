"""`scipy.fft` and the older `scipy.fftpack`, on top of NumPy's transforms."""

import functools
import operator
from typing import Any

import numpy as np
import scipy.fft
import scipy.fftpack

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, as_shape
from funcgrad.numpy.arrays.views import as_array
from funcgrad.ops.casts import cast
from funcgrad.ops.fourier import OPPOSITE
from funcgrad.scipy.replacements import Function, replaces, rest_of

__getattr__, __dir__ = rest_of(scipy.fft)

_MAX_DENSE = 128  # the longest cosine or sine transform that is one matrix
# Entry n meets wave k at the angle pi (n + a) (k + b) / (length + c).
# For each type, these are a, b, c and the entries that count half.
_WAVES: dict[str, dict[int, tuple[float, float, int, list[int]]]] = {
    "dct": {1: (0, 0, -1, [0, -1]), 2: (0.5, 0, 0, []), 3: (0, 0.5, 0, [0]), 4: (0.5, 0.5, 0, [])},
    "dst": {1: (1, 1, 1, []), 2: (0.5, 1, 0, []), 3: (1, 0.5, 0, [-1]), 4: (0.5, 0.5, 0, [])},
}
_TRANSPOSE = {1: 1, 2: 3, 3: 2, 4: 4}


def _floats(x: Any, plan: Any = None) -> Array:
    if plan is not None:
        raise NotImplementedError("Passing a precomputed plan is not supported by scipy.fft")
    x = array(x)
    return cast(x, np.promote_types(x.dtype, np.float32) if x.dtype.kind in "fc" else np.dtype(float))


def _opposite(norm: str | None) -> str:
    if norm is not None and norm not in OPPOSITE:
        raise ValueError(f'Invalid norm value {norm!r}; should be "backward", "ortho" or "forward".')
    return OPPOSITE[norm or "backward"]


def _lengths_and_axes(x: Array, s: Any, axes: Any) -> tuple[Any, tuple[int, ...]]:
    s = s if s is None else as_shape(s)
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    axes = np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)
    if s is not None and len(s) != len(axes):
        raise ValueError("when given, axes and shape arguments have to be of the same length")
    return s, axes


def _fourier(kind: str, x: Array, s: Any, axes: Any, norm: str | None) -> Array:
    if kind in ("rfft", "ihfft") and x.dtype.kind == "c":
        raise TypeError(f"the input of {kind} must be real")
    if kind == "hfft":
        return _fourier("irfft", np.conjugate(x), s, axes, _opposite(norm))
    if kind == "ihfft":
        return np.conjugate(_fourier("rfft", x, s, axes, _opposite(norm)))
    return getattr(np.fft, f"{kind}n")(x, *_lengths_and_axes(x, s, axes), norm)


def _of_one_axis(kind: str) -> Function:
    def transform(
        x: Any, n: Any = None, axis: int = -1, norm: Any = None, overwrite_x: bool = False, workers: Any = None,
        *, plan: Any = None,
    ) -> Array:  # fmt: skip
        if n is not None and n < 1:
            raise ValueError(f"invalid number of data points ({n}) specified")
        return _fourier(kind, _floats(x, plan), n, axis, norm)

    return transform


def _of_many_axes(kind: str, default: tuple[int, int] | None) -> Function:
    def transform(
        x: Any, s: Any = None, axes: Any = default, norm: Any = None, overwrite_x: bool = False, workers: Any = None,
        *, plan: Any = None,
    ) -> Array:  # fmt: skip
        return _fourier(kind, _floats(x, plan), s, axes, norm)

    return transform


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    replaces(getattr(scipy.fft, _kind))(_of_one_axis(_kind))
    replaces(getattr(scipy.fft, f"{_kind}2"))(_of_many_axes(_kind, (-2, -1)))
    replaces(getattr(scipy.fft, f"{_kind}n"))(_of_many_axes(_kind, None))
replaces(scipy.fft.fftshift)(lambda x, axes=None: np.fft.fftshift(array(x), axes))
replaces(scipy.fft.ifftshift)(lambda x, axes=None: np.fft.ifftshift(array(x), axes))


def _waves(x: Array, family: str, type: int, norm: Any, orthogonalize: bool) -> Array:
    """A cosine or sine transform of real rows, as part of a Fourier transform of twice their length."""
    a, b, excess, halves = _WAVES[family][type]
    index, span = np.arange(x.shape[-1]), x.shape[-1] + excess
    before = np.exp(-1j * np.pi * index * b / span)
    after = 2 * np.exp(-1j * np.pi * a * (index + b) / span) * (1 if family == "dct" else 1j)
    before[halves] *= 0.5**0.5 if orthogonalize else 0.5
    after[_WAVES[family][_TRANSPOSE[type]][3]] *= 0.5**0.5 if orthogonalize else 1
    dtype = np.promote_types(x.dtype, np.complex64)
    return np.real(np.fft.fft(x * before.astype(dtype), 2 * span, norm=norm)[..., : len(index)] * after.astype(dtype))


@functools.lru_cache(32)
def _wave_matrix(length: int, dtype: np.dtype, *options: Any) -> np.ndarray:
    matrix = _waves(np.eye(length), *options).astype(dtype)
    matrix.flags.writeable = False
    return matrix


def _trigonometric(
    name: str, x: Any, type: int = 2, s: Any = None, axes: Any = None, norm: Any = None, overwrite_x: bool = False,
    workers: Any = None, orthogonalize: bool | None = None,
) -> Array:  # fmt: skip
    x, family, opposite = _floats(x), name[-3:], _opposite(norm)
    if type not in _TRANSPOSE:
        raise ValueError(f"invalid {family.upper()} type {type!r}")
    type, scaling = (_TRANSPOSE[type], opposite) if name != family else (type, OPPOSITE[opposite])
    options = family, type, scaling, norm == "ortho" if orthogonalize is None else orthogonalize
    s, axes = _lengths_and_axes(x, s, axes)
    for axis, n in zip(axes, s or [-1] * len(axes), strict=True):
        rows = np.moveaxis(x, axis, -1)
        n = rows.shape[-1] if n == -1 else operator.index(n)
        if min(n, n + _WAVES[family][type][2]) < 1:
            raise ValueError(f"invalid number of data points ({n}) specified")
        rows = np.pad(rows[..., :n], [(0, 0)] * (x.ndim - 1) + [(0, max(n - rows.shape[-1], 0))])
        if n <= _MAX_DENSE:
            rows = rows @ _wave_matrix(n, x.dtype, *options)
        elif x.dtype.kind == "c":
            rows = _waves(rows.real, *options) + 1j * _waves(rows.imag, *options)
        else:
            rows = _waves(rows, *options)
        x = np.moveaxis(rows, -1, axis)
    return as_array(x.copy())


def _along_one_axis(name: str) -> Function:
    return lambda x, type=2, n=None, axis=-1, *args, **kwargs: _trigonometric(name, x, type, n, axis, *args, **kwargs)


def _legacy(name: str) -> tuple[Function, Function]:
    """`fftpack`'s forms for many axes and for one. Its inverses are not scaled."""

    def many(
        x: Any, type: int = 2, shape: Any = None, axes: Any = None, norm: Any = None, overwrite_x: Any = 0
    ) -> Array:
        return _trigonometric(name[-3:], x, _TRANSPOSE.get(type, type) if name[0] == "i" else type, shape, axes, norm)

    return many, lambda x, type=2, n=None, axis=-1, norm=None, overwrite_x=False: many(x, type, n, axis, norm)


for _name in ("dct", "idct", "dst", "idst"):
    replaces(getattr(scipy.fft, _name))(_along_one_axis(_name))
    replaces(getattr(scipy.fft, f"{_name}n"))(functools.partial(_trigonometric, _name))
    for _suffix, _traceable in zip(("n", ""), _legacy(_name), strict=True):
        replaces(getattr(scipy.fftpack, _name + _suffix))(_traceable)


def _replace_legacy_fourier(kind: str) -> None:
    def many(x: Any, shape: Any = None, axes: Any = None, overwrite_x: bool = False) -> Array:
        return _fourier(kind, _floats(x), shape, axes, None)

    replaces(getattr(scipy.fftpack, kind))(lambda x, n=None, axis=-1, overwrite_x=False: many(x, n, axis))
    replaces(getattr(scipy.fftpack, f"{kind}2"))(
        lambda x, shape=None, axes=(-2, -1), overwrite_x=0: many(x, shape, axes)
    )
    replaces(getattr(scipy.fftpack, f"{kind}n"))(many)


_replace_legacy_fourier("fft")
_replace_legacy_fourier("ifft")

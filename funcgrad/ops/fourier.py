"""The discrete Fourier transforms along one axis."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops.masks import Derivative, dense

OPPOSITE = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


@functools.cache
def _result_dtype(kind: str, dtype: np.dtype) -> np.dtype:
    return getattr(np.fft, kind)(np.zeros(2, dtype)).dtype


def _shape(x: ArrayType, *, kind: str, n: int, axis: int, norm: str) -> ArrayType:
    length = n // 2 + 1 if kind == "rfft" else n
    return ArrayType((*x.shape[:axis], length, *x.shape[axis + 1 :]), _result_dtype(kind, x.dtype))


def _vjp(g: Derivative, *, kind: str, n: int, axis: int, norm: str) -> Array:
    g = dense(g)
    if kind in ("fft", "ifft"):  # their matrices are symmetric
        return fft(g, kind=kind, n=n, axis=axis, norm=norm)
    # Each bin but the first and Nyquist's stands for its mirror image too.
    bins = np.arange(n // 2 + 1).reshape(-1, *(1,) * (g.ndim - axis - 1))
    copies = np.where(2 * bins % n, 2, 1).astype(np.finfo(g.dtype).dtype)
    if kind == "rfft":
        return fft(np.conjugate(g) / copies, kind="irfft", n=n, axis=axis, norm=OPPOSITE[norm])
    return np.conjugate(fft(g, kind="rfft", n=n, axis=axis, norm=OPPOSITE[norm])) * copies


def _jvp(tangents: Sequence[Derivative], x: Array, **params: Any) -> tuple[Array, Array]:
    return fft(x, **params), fft(dense(tangents[0]), **params)


# `kind` is fft, ifft, rfft or irfft. The argument already has the length that `n` calls for.
fft: Primitive = Primitive(
    "fft",
    lambda x, *, kind, n, axis, norm: getattr(np.fft, kind)(x, n, axis, norm),
    shape=_shape,
    vjps=(_vjp,),
    jvp=_jvp,
    batch=lambda batched, x, axis, **params: fft(x, axis=axis + 1, **params),
)

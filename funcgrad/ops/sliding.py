"""The product of a kernel with each window of a signal, which convolutions are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.families import align
from funcgrad.ops.masks import Derivative
from funcgrad.ops.shapes import concatenate
from funcgrad.ops.windows import Window

_LONG = 512  # with more terms and more results than this, NumPy's BLAS is quicker by more than the call costs


def _sliding_dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.ndim == y.ndim == 1:
        return np.convolve(x, y[::-1], "valid")
    return np.einsum("...kj,...j->...k", sliding_window_view(x, y.shape[-1], -1), y)


def _shape(x: Any, y: Any) -> ArrayType:
    return ArrayType((*np.broadcast_shapes(x.shape[:-1], y.shape[:-1]), x.shape[-1] - y.shape[-1] + 1), x.dtype)


def _signal_vjp(g: Derivative, y: Array) -> Array:
    g = masks.dense(g)
    short, long = sorted((g, y), key=lambda x: x.shape[-1])
    margin = masks.filled((*long.shape[:-1], short.shape[-1] - 1), 0, long.dtype)
    return sliding_dot(concatenate(margin, long, margin, axis=long.ndim - 1), short[..., ::-1])


def _jvp(tangents: Sequence[Derivative], x: Array, y: Array) -> tuple[Array, Derivative]:
    dx, dy = tangents
    return sliding_dot(x, y), masks.add(
        None if dx is None else sliding_dot(masks.dense(dx), y), None if dy is None else sliding_dot(x, masks.dense(dy))
    )


def _lower(e: Emitter, x: Lazy, y: Lazy) -> Lazy | None:
    if len(x.shape) == len(y.shape) == 1 and min(y.shape[0], x.shape[0] - y.shape[0]) > _LONG:
        return None
    rows = e.windows(x, (Window(len(x.shape) - 1, y.shape[-1]),))
    return e.expand(lambda rows, y: np.sum(rows * y[..., None, :], -1, y.dtype), rows, y)


# `out[..., k] = sum(x[..., k : k + m] * y)`, where y has m entries, x has no fewer, and both have one dtype.
sliding_dot: Primitive = Primitive(
    "sliding_dot",
    _sliding_dot,
    shape=_shape,
    vjps=(_signal_vjp, lambda g, x: sliding_dot(x, masks.dense(g))),
    jvp=_jvp,
    batch=lambda batched, *args: sliding_dot(*align(batched, args)),
    lower=_lower,
)

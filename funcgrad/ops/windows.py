"""The sliding windows of an array, as a strided view, and their transpose, which adds windows back into place."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, Shape
from funcgrad.ops.families import movement
from funcgrad.ops.half_precision import widened


class Window(NamedTuple):
    """`size` taps, `dilation` apart along `axis`. The window's positions are `stride` apart."""

    axis: int
    size: int
    stride: int = 1
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def tap(self, i: int, positions: int) -> slice:
        """The entries that tap `i` meets."""
        return slice(i * self.dilation, i * self.dilation + positions * self.stride, self.stride)


Windows: TypeAlias = tuple[Window, ...]  # along distinct axes


def windowed_shape(shape: Shape, along: Windows) -> Shape:
    """Each window's positions take the place of its axis, and its taps come last."""
    positions = {w.axis: (shape[w.axis] - w.extent) // w.stride + 1 for w in along}
    return (*(positions.get(axis, size) for axis, size in enumerate(shape)), *(w.size for w in along))


def windowed_strides(strides: Shape, along: Windows) -> Shape:
    steps = {w.axis: w.stride for w in along}
    return (*(s * steps.get(axis, 1) for axis, s in enumerate(strides)), *(strides[w.axis] * w.dilation for w in along))


def taps(shape: Shape, along: Windows) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap of windows of this shape: its index in the array, and its index in the windows."""
    rank = len(shape) - len(along)
    for tap in np.ndindex(shape[rank:]):
        spans = {w.axis: w.tap(i, shape[w.axis]) for w, i in zip(along, tap, strict=True)}
        yield tuple(spans.get(axis, slice(None)) for axis in range(rank)), (..., *tap)


def _view(x: Array, *, along: Windows) -> Array:
    x = np.asarray(x)
    return as_strided(x, windowed_shape(x.shape, along), windowed_strides(x.strides, along), writeable=False)


def _copied(x: Array, *, along: Windows) -> Array:
    out = np.zeros_like(x, shape=windowed_shape(x.shape, along))
    for place, tap in taps(out.shape, along):
        out[tap] = x[place]
    return out


def _overlap_add(x: Array, *, along: Windows, shape: Shape) -> Array:
    out = np.zeros_like(x, shape=shape, order="C")
    for i, w in enumerate(along):
        if w.size > x.shape[w.axis]:  # taps and positions play the same part, so loop over the fewer
            axes = [*range(x.ndim)]
            axes[w.axis], axes[len(shape) + i] = len(shape) + i, w.axis
            x = x.transpose(axes)
            along = (*along[:i], Window(w.axis, x.shape[len(shape) + i], w.dilation, w.stride), *along[i + 1 :])
    for place, tap in taps(x.shape, along):
        out[place] += x[tap]
    return out


def _shifted(along: Sequence[Window]) -> Windows:
    return tuple(w._replace(axis=w.axis + 1) for w in along)


windows: Primitive = movement(
    "windows.view",
    _view,
    shape=windowed_shape,
    transpose=lambda g, old, along: overlap_add(widened(g), along=along, shape=old),
    batch=lambda batched, x, along: windows(x, along=_shifted(along)),
    lower=lambda e, x, along: e.windows(x, along),
    on_device=_copied,
)

overlap_add: Primitive = movement(
    "windows.add",
    _overlap_add,
    shape=lambda old, along, shape: shape,
    transpose=lambda g, old, along, shape: windows(g, along=along),
    batch=lambda batched, x, along, shape: overlap_add(x, along=_shifted(along), shape=(x.shape[0], *shape)),
    lower=lambda e, x, along, shape: e.overlap_add(x, along, shape),
    on_device=_overlap_add,
)

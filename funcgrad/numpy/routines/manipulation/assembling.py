"""Functions that turn, cut up or put together arrays, in terms of the basic rearrangements."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import fitted, take
from funcgrad.numpy.arrays.operands import array, concrete
from funcgrad.numpy.arrays.views import as_array, view_of
from funcgrad.numpy.routines.manipulation.rearranging import concatenate, split, with_rank
from funcgrad.ops import masks
from funcgrad.ops.windows import Window, windows

_SIZE_REPAIR = "The result's layout would depend on it: use np.where or np.take."

implements(np.flipud)(lambda m: np.flip(m, 0))
implements(np.fliplr)(lambda m: np.flip(m, 1))
implements(np.diagflat)(lambda v, k=0: np.diag(np.ravel(v), k))
implements(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))
implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, min(ary.ndim - 1, 1)))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
implements(np.dstack)(lambda tup: concatenate([np.atleast_3d(array(x)) for x in tup], 2))


@implements(np.vsplit)
def vsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    if ary.ndim < 2:
        raise ValueError("vsplit only works on arrays of 2 or more dimensions")
    return split(ary, indices_or_sections)


@implements(np.atleast_3d)
def atleast_3d(*arys: Any) -> Any:
    if len(arys) != 1:
        return tuple(map(atleast_3d, arys))
    a = with_rank(arys[0], 2)
    return a[..., None] if a.ndim == 2 else a


@implements(np.rollaxis)
def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    return np.transpose(a, [n - 2 for n in np.rollaxis(np.broadcast_to(0, range(2, a.ndim + 2)), axis, start).shape])


@implements(np.rot90)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = np.flip(m, ((), (second,), (first, second), (first,))[k % 4])
    return np.swapaxes(flipped, first, second) if k % 2 else flipped


@implements(np.block)
def block(arrays: Any) -> Array:
    def survey(x: Any) -> tuple[int, int]:
        """How deep the lists nest, and the largest rank in them."""
        if type(x) is tuple:
            raise TypeError("np.block takes nested lists, and never tuples.")
        if type(x) is not list:
            return 0, np.ndim(x)
        depths, ranks = zip(*map(survey, x), strict=True)
        if len(set(depths)) > 1:
            raise ValueError("List depths are mismatched.")
        return depths[0] + 1, max(ranks)

    def join(x: Any, depth: int) -> Array:
        return concatenate([join(part, depth - 1) for part in x], -depth) if depth else with_rank(x, max(extent))

    extent = survey(arrays)
    return join(arrays, extent[0]) if extent[0] else np.copy(arrays)


@implements(np.resize)
def resize(a: Array, new_shape: Any) -> Array:
    return take(a, np.resize(np.arange(a.size), new_shape)) if a.size else np.zeros_like(a, shape=new_shape)


def _plain_index(obj: Any, function: str) -> Any:
    if isinstance(obj, slice) or (isinstance(obj, list | tuple) and not obj):
        return obj
    return concrete(array(obj), f"the index of {function}", _SIZE_REPAIR)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Array:
    arr, axis = (np.ravel(arr), 0) if axis is None else (array(arr), axis)
    length = arr.shape[normalize_axis_index(axis, arr.ndim)]
    return take(arr, np.delete(np.arange(length), _plain_index(obj, "np.delete")), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Array:
    arr, values = array(arr), array(values)
    old = np.arange(arr.size).reshape(arr.shape)
    new = np.arange(arr.size, arr.size + values.size).reshape(values.shape)
    entries = concatenate([np.ravel(arr), np.ravel(values).astype(arr.dtype)])
    return take(entries, np.insert(old, _plain_index(obj, "np.insert"), new, axis))


@implements(np.trim_zeros)
def trim_zeros(filt: Array, trim: str = "fb", axis: Any = None) -> Array:
    nonzero = np.argwhere(concrete(array(filt) != 0, "np.trim_zeros", _SIZE_REPAIR))
    if (trim := trim.lower()) not in ("f", "b", "fb", "bf"):
        raise ValueError(f"unexpected character(s) in `trim`: {trim!r}")
    index = [slice(None)] * filt.ndim
    for i in range(filt.ndim) if axis is None else normalize_axis_tuple(axis, filt.ndim):
        used = nonzero[:, i]
        index[i] = slice(0)
        if used.size:
            index[i] = slice(used.min() if "f" in trim else None, used.max() + 1 if "b" in trim else None)
    return filt[tuple(index)]


@implements(sliding_window_view)
def sliding_windows(x: Array, window_shape: Any, axis: Any = None, *, writeable: bool = False) -> Array:
    """SciPy asks for `writeable` windows that it only reads. A write into them still raises."""
    sizes = sliding_window_view(masks.zeros(x), window_shape, axis).shape[x.ndim :]  # NumPy checks the arguments
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    along, view = tuple(map(Window, axes, sizes)), x
    for part in [along] if len(set(axes)) == len(axes) else zip(along):
        view = view_of(view, windows, along=part)
    return np.broadcast_to(view, view.shape)  # read-only, as NumPy's is


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Array, *args: Any, **kwargs: Any) -> Array:
    axis = normalize_axis_index(axis, arr.ndim)
    rows = np.moveaxis(arr, axis, -1)
    if 0 in rows.shape[:-1]:
        raise ShapeError("Cannot apply_along_axis when any iteration dimensions are 0")
    results: list[Array] = []
    for index in np.ndindex(rows.shape[:-1]):
        result = array(func1d(rows[index], *args, **kwargs))
        first = results[0] if results else result  # it sets the shape and the dtype
        results.append(fitted(result, first.shape, first.dtype).copy())
    out = np.stack(results).reshape(rows.shape[:-1] + results[0].shape)
    added = range(results[0].ndim)
    return as_array(np.moveaxis(out, [rows.ndim - 1 + i for i in added], [axis + i for i in added]))


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: Array, axes: Any) -> Array:
    rank = a.ndim
    for axis in normalize_axis_tuple(axes, rank, allow_duplicate=True):
        a = func(a, axis)
        a = a if a.ndim == rank else np.expand_dims(a, axis)
        if a.ndim != rank:
            raise ValueError("function is not returning an array of the correct shape")
    return a

"""NumPy's indexing and item assignment, reduced to basic indices and gathers on leading axes."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.tracer import ArrayTracer, bind, innermost, is_traced, snapshot
from funcgrad.core.types import Array, Shape, shape_of, type_of
from funcgrad.numpy.arrays import entries, views
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array, nonzero, operand, reshaped, stretched
from funcgrad.ops import arithmetic, indexing, shapes
from funcgrad.ops.casts import cast
from funcgrad.ops.indexing import Index, part_shape

_ALL = slice(None)
_PLAIN_BOUNDS = {int, type(None)}
_MASK_REPAIR = "The result's size would depend on the data: use np.where(mask, x, 0) instead."


class Gather(NamedTuple):
    """An advanced index: `x[basic]`, transposed by `axes`, indexed by `arrays` and transposed by `result_axes`."""

    basic: Index
    axes: Shape
    arrays: list[Array]
    result_axes: Shape


def _item(item: Any) -> Any:
    """One entry of an index, as an int, a slice of ints, None, Ellipsis, or an integer or boolean array."""
    kind = type(item)
    if kind is int or item is None or item is Ellipsis:
        return item
    if kind is slice:
        if {type(item.start), type(item.stop), type(item.step)} <= _PLAIN_BOUNDS:
            return item
        return slice(*(None if i is None else operator.index(i) for i in (item.start, item.stop, item.step)))
    if isinstance(item, np.integer) and not is_traced(item):
        return int(item)
    item = array(item)
    if kind in (list, tuple, range) and not item.size:
        return item.astype(np.intp)
    if item.dtype.kind not in "biu":
        raise IndexError(f"arrays used as indices must be of integer or boolean type, not {item.dtype}")
    return item


def _is_array(item: Any) -> bool:
    return hasattr(item, "dtype")


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if _is_array(item) and item.dtype.kind == "b" else 1


def _gather(shape: Shape, items: Index) -> Gather:
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"too many indices, or more than one ellipsis, for an array of shape {shape}")
    basic: list[Any] = []
    arrays: dict[int, Array] = {}  # by axis of x[basic]
    for item in items:
        if item is Ellipsis:
            basic += [_ALL] * spare
        elif item is None or type(item) is slice:
            basic.append(item)
        elif type(item) is int or item.dtype.kind != "b":
            arrays[len(basic)] = np.intp(item) if type(item) is int else snapshot(cast(item, np.dtype(np.intp)))
            basic.append(_ALL)
        else:
            mask, start = item, len(basic) - basic.count(None)
            if mask.shape != shape[start : start + mask.ndim]:
                raise IndexError(f"a boolean index of shape {mask.shape} does not match {shape} from axis {start}")
            chosen = nonzero(mask if mask.ndim else reshaped(mask, (1,)), "indexing with a mask", _MASK_REPAIR)
            arrays.update(enumerate(map(operand, chosen), len(basic)))
            basic += [_ALL] * mask.ndim or [None]
    others = [axis for axis in range(len(shape) + basic.count(None)) if axis not in arrays]
    # NumPy puts the index's axes where the arrays stood if they stood together, and first otherwise.
    places = [i for i, item in enumerate(items) if type(item) is int or _is_array(item)]
    before = min(arrays) if places[-1] - places[0] < len(places) else 0
    rank = max(x.ndim for x in arrays.values())
    result_axes = (*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(others)))
    basic_index = () if all(item == _ALL for item in basic) else tuple(basic)
    return Gather(basic_index, (*arrays, *others), list(arrays.values()), result_axes)


def transposed(x: Array, axes: Shape) -> Array:
    return x if axes == tuple(range(len(axes))) else views.view_of(x, shapes.transpose, axes=axes)


def _source(x: Array, gather: Gather) -> Array:
    """The view of `x` whose leading axes the arrays index."""
    return transposed(views.view_of(x, indexing.getitem, index=gather.basic) if gather.basic else x, gather.axes)


def _parse(key: Any) -> tuple[Index, bool]:
    items = tuple(map(_item, key)) if type(key) is tuple else (_item(key),)
    return items, any(map(_is_array, items))


def getitem(x: Array, key: Any) -> Array:
    quick = entries.is_quick(x)
    if quick and (at := (key,) if type(key) is int and len(x._shape) == 1 else entries.position(key, len(x._shape))):
        return x.owner.record_read(x, at)
    items, advanced = _parse(key)
    if not advanced:
        params = {"index": items}
        out = x.owner.record_read(x, items) if quick else bind(indexing.getitem, (x,), params)
        return views.linked(views.as_array(out) if Ellipsis in items else out, x, indexing.getitem, (), params)
    gather = _gather(x.shape, items)
    source = _source(x, gather)
    out = indexing.getitem(source, *gather.arrays, index=())
    if all(type(item) is not ArrayTracer and is_traced(item) for item in items if _is_array(item)):
        # A traced integer index acts as a Python int, so the result is a view.
        views.linked(out, source, indexing.getitem, gather.arrays, {"index": ()})
    return transposed(out, gather.result_axes)


def fitted(value: Any, shape: Shape, dtype: np.dtype) -> Array:
    """`value` as assignment takes it: cast, without leading axes of length 1, and broadcast."""
    if isinstance(value, complex) and type_of(value).weak and dtype.kind in "iuf":
        raise TypeError(f"a complex number cannot be assigned to an array of {dtype}. Assign its .real.")
    value = cast(operand(value), dtype)
    extra = value.ndim - len(shape)
    if extra > 0 and set(value.shape[:extra]) == {1}:
        value = reshaped(value, value.shape[extra:])
    return stretched(value, shape)


def _is_staged_mask(key: Any) -> bool:
    return is_traced(key) and key.dtype.kind == "b" and is_traced(innermost(key))


def update(x: Array, key: Any, value: Any, writer: Any = indexing.setitem) -> None:
    """`x[key] = value`, or `np.add.at(x, key, value)` if `writer` is `add_at`."""
    if writer is indexing.setitem and _is_staged_mask(key) and key.shape == x.shape[: key.ndim]:
        value = cast(operand(value), x.dtype)
        if value.ndim <= x.ndim - key.ndim:  # the same for every selected entry, so no size depends on the data
            mask = reshaped(key, key.shape + (1,) * (x.ndim - key.ndim))
            return views.write(x, arithmetic.where(mask, stretched(value, x.shape), x))
    items, advanced = _parse(key)
    if not advanced:
        return views.write(
            x, views.rewritten(writer, x, fitted(value, part_shape(x.shape, (), items), x.dtype), index=items)
        )
    gather = _gather(x.shape, items)
    target = _source(x, gather)
    gathered = part_shape(target.shape, gather.arrays, ())
    part = fitted(value, tuple(gathered[axis] for axis in gather.result_axes), x.dtype)
    part = transposed(part, shapes.inverse_permutation(gather.result_axes))
    return views.write(target, views.rewritten(writer, target, part, *gather.arrays, index=()))


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Array:
    """`np.take`, also for a plain table with a traced index, as in the body of a loop."""
    a, indices = array(a), array(_item(indices))
    if axis is None:
        a, axis = np.ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    indices = cast(indices, np.dtype(np.intp))
    if mode != "raise" and a.shape[axis]:
        indices = indices % a.shape[axis] if mode == "wrap" else np.clip(indices, 0, a.shape[axis] - 1)
    return views.laid_out(getitem(a, (*(_ALL,) * axis, indices)))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    arr, indices = array(arr), array(indices)
    if axis is None:
        arr, axis = np.ravel(arr), 0
    if arr.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key = list(np.indices(arr.shape, sparse=True))
    key[normalize_axis_index(axis, arr.ndim)] = indices
    return getitem(arr, tuple(key))


class Flat:
    """`x.flat`: an array's entries in C order."""

    def __init__(self, base: Array) -> None:
        self.base = base

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Array:
        return snapshot(getitem(shapes.reshape(self.base, shape=(len(self),)), key))

    def __setitem__(self, key: Any, value: Any) -> None:
        entries, value = shapes.reshape(self.base, shape=(len(self),)), operand(value)
        if shape_of(value):  # NumPy repeats or cuts the values to fit
            wanted = type_of(self[key]).shape
            value = take(value, np.arange(np.prod(wanted, dtype=int)).reshape(wanted), mode="wrap")
        update(entries, key, value)
        views.write(self.base, shapes.reshape(entries, shape=self.base.shape))

    def __funcgrad_array__(self) -> Array:
        return self[:]

"""Reading, overwriting and adding to part of an array.

The part is a basic `index` (ints, slices, None, Ellipsis) or else integer arrays for the leading
axes, never both. A value that is written has exactly the part's shape and the array's dtype.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType, Shape, shape_of
from funcgrad.ops import masks
from funcgrad.ops.families import align, batch_size, types_of, with_batch
from funcgrad.ops.masks import Derivative

Index: TypeAlias = tuple[Any, ...]
_BOOL = np.dtype(bool)


class Scattered(NamedTuple):
    """A cotangent that is `part` at an index and discarded elsewhere. The engine adds it in place."""

    part: Derivative
    arrays: Sequence[Array]
    at: Index


def part_shape(shape: Shape, arrays: Sequence[Any], index: Index) -> Shape:
    if not arrays:
        return masks.filled(shape, False, _BOOL)[index].shape
    return _index_shape(arrays) + shape[len(arrays) :]


def _index_shape(arrays: Sequence[Any]) -> Shape:
    try:
        return np.broadcast_shapes(*map(shape_of, arrays))
    except ValueError:
        raise IndexError(f"index arrays of shapes {[*map(shape_of, arrays)]} do not broadcast together") from None


def _batch_index(batched: Sequence[bool], arrays: Sequence[Array], index: Index, size: int) -> tuple[list, Index]:
    """The same part of each example of a batched array."""
    if not arrays:
        return [], (slice(None), *index)
    return align([True, *batched], [np.arange(size), *arrays]), ()


def _getitem_linearize(wanted: Sequence[bool], keep: Any, x: Array, *arrays: Array, index: Index) -> Any:
    kept = [*map(keep, arrays)]
    return getitem(x, *arrays, index=index), lambda g: (Scattered(g, kept, index),)


def _getitem_jvp(tangents: Sequence[Derivative], x: Array, *arrays: Array, index: Index) -> Any:
    return getitem(x, *arrays, index=index), masks.moved(lambda t: getitem(t, *arrays, index=index), tangents[0])


def _getitem_batch(batched: Sequence[bool], x: Array, *arrays: Array, index: Index) -> Array:
    if not batched[0]:
        return getitem(x, *align(batched[1:], arrays), index=index)
    indices, index = _batch_index(batched[1:], arrays, index, x.shape[0])
    return getitem(x, *indices, index=index)


def _lower_part(e: Any, x: Any, arrays: Sequence[Any], index: Index) -> Any:
    return e.gather(x, arrays) if arrays else e.index(x, index)


getitem: Primitive = Primitive(
    "getitem",
    lambda x, *arrays, index: x[arrays or index],
    shape=lambda x, *arrays, index: ArrayType(part_shape(x.shape, arrays, index), x.dtype),
    linearize=_getitem_linearize,
    jvp=_getitem_jvp,
    batch=_getitem_batch,
    lower=lambda e, x, *arrays, index: _lower_part(e, x, arrays, index),
)


def _writer(name: str, write: Any, linearize: Any, combine: str | None, **rules: Any) -> Primitive:
    def forward(x: Array, part: Array, *arrays: Array, index: Index) -> Array:
        out = np.array(x, order="C" if 0 in x.strides else "K")
        write(out, part, arrays, index)
        return out

    def jvp(tangents: Sequence[Derivative], x: Array, part: Array, *arrays: Array, index: Index) -> Any:
        tangent = masks.joined(lambda *ts: primitive(*ts, *arrays, index=index), tangents[:2], types_of((x, part)))
        return primitive(x, part, *arrays, index=index), tangent

    def batch(batched: Sequence[bool], x: Array, part: Array, *arrays: Array, index: Index) -> Array:
        size = batch_size(batched, (x, part, *arrays))
        indices, index = _batch_index(batched[2:], arrays, index, size)
        return primitive(with_batch(x, batched[0], size), with_batch(part, batched[1], size), *indices, index=index)

    def lower(e: Any, x: Any, part: Any, *arrays: Any, index: Index) -> Any:
        return e.update(x, part, arrays, index, combine)

    primitive: Primitive = Primitive(
        name, forward, shape=lambda x, *_, index: x, linearize=linearize, jvp=jvp, batch=batch, lower=lower, **rules
    )
    return primitive


def _assign(out: np.ndarray, part: Array, arrays: Sequence[Array], index: Index) -> None:
    out[tuple(arrays) or index] = part


def add_in_place(out: np.ndarray, part: Array, arrays: Sequence[Array], index: Index) -> None:
    if not arrays:
        out[index] += part
    elif out.ndim > len(arrays) and out.flags.c_contiguous and out.size:
        # `add.at` is several times quicker on a vector than on rows.
        row = math.prod(out.shape[len(arrays) :])
        starts = np.arange(0, out.size, row).reshape(out.shape[: len(arrays)])[tuple(arrays)]
        np.add.at(out.reshape(-1), np.add.outer(starts, np.arange(row)).reshape(-1), np.reshape(part, -1))
    else:
        np.add.at(out, tuple(arrays), part)


def _last_writes(shape: Shape, arrays: Sequence[Array]) -> Array:
    """Which entries of a part survive the assignment: where an index repeats, the last one wins."""
    index_shape = _index_shape(arrays)
    turn = np.arange(math.prod(index_shape)).reshape(index_shape)
    owner = setitem(masks.filled(shape[: len(arrays)], 0, turn.dtype), turn, *arrays, index=())
    return (getitem(owner, *arrays, index=()) == turn).reshape(index_shape + (1,) * (len(shape) - len(arrays)))


def _setitem_linearize(wanted: Sequence[bool], keep: Any, x: Array, part: Array, *arrays: Array, index: Index) -> Any:
    kept, types = [*map(keep, arrays)], types_of((x, part))

    def pullback(g: Derivative) -> tuple[Derivative, Derivative]:
        g_rest = g_part = None
        if wanted[0]:
            g_rest = masks.joined(lambda *gs: setitem(*gs, *kept, index=index), (g, None), types)
        if wanted[1]:
            g_part = masks.moved(lambda g: getitem(g, *kept, index=index), g)
            if math.prod(_index_shape(kept)) > 1:
                g_part = masks.restrict(g_part, _last_writes(types[0].shape, kept))
        return g_rest, g_part

    return setitem(x, part, *arrays, index=index), pullback


def _add_at_linearize(wanted: Sequence[bool], keep: Any, x: Array, part: Array, *arrays: Array, index: Index) -> Any:
    kept = [*map(keep, arrays)]
    return add_at(x, part, *arrays, index=index), lambda g: (
        g,
        masks.moved(lambda g: getitem(g, *kept, index=index), g),
    )


def _lower_add_at(e: Any, out: Any, x: Any, part: Any, *arrays: Any, index: Index) -> None:
    e.store(out, x, "add")
    e.store(_lower_part(e, out, arrays, index), part, "add")


setitem = _writer("setitem", _assign, _setitem_linearize, None)
add_at = _writer("add_at", add_in_place, _add_at_linearize, "add", lower_add=_lower_add_at)

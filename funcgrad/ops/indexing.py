"""Reading, overwriting and adding to part of an array.

The part is a basic `index` (ints, slices, None, Ellipsis) or else integer arrays for the leading
axes, never both. A value that is written has exactly the part's shape and the array's dtype.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.core.lowering import Combine, Emitter, Lazy
from funcgrad.core.primitive import Primitive, Rule, Subscripts
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType, Shape, shape_of
from funcgrad.devices import workarounds
from funcgrad.ops import masks, reuse
from funcgrad.ops.casts import cast
from funcgrad.ops.families import align, batch_size, types_of, with_batch
from funcgrad.ops.half_precision import HALF, SINGLE, widened
from funcgrad.ops.masks import Derivative, Masked, Nonzero

Index: TypeAlias = tuple[Any, ...]
_BOOL = np.dtype(bool)

# In a loop whose steps touch only parts of arrays, a larger one's derivative has no mask, which would be made whole.
MAX_MASKED = 16
in_sparse_loop: ContextVar[bool] = ContextVar("in_sparse_loop", default=False)


class Scattered(NamedTuple):
    """A cotangent that is `part` at an index and discarded elsewhere. The engine adds it in place."""

    part: Nonzero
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


def basic_index(shape: Shape, index: Index) -> tuple[list[range], list[int | None]]:
    """The positions that a valid basic index takes along each axis, and the source of each axis of its result."""
    items: list[Any] = list(index) if Ellipsis in index else [*index, Ellipsis]
    at = items.index(Ellipsis)
    items[at : at + 1] = [slice(None)] * (len(shape) - sum(item is not None for item in items) + 1)
    spans: list[range] = []
    sources: list[int | None] = []
    for item in items:
        if item is None:
            sources.append(None)
        elif type(item) is slice:
            sources.append(len(spans))
            spans.append(range(shape[len(spans)])[item])
        else:
            position = range(shape[len(spans)])[item]
            spans.append(range(position, position + 1))
    return spans, sources


def _part_subscripts(shape: Shape, index: Index) -> Subscripts:
    """Of an array and its part. Only an axis that the index takes in full and in order may be cut."""
    spans, sources = basic_index(shape, index)
    whole = [i if span == range(shape[i]) else None for i, span in enumerate(spans)]
    return whole, [None if i is None else whole[i] for i in sources]


def _read_subscripts(*shapes: Shape, index: Index) -> Subscripts:
    x, *arrays, _ = shapes
    return [[None] * len(shape) for shape in shapes] if arrays else _part_subscripts(x, index)


def _write_subscripts(*shapes: Shape, index: Index) -> Subscripts:
    x, _, *arrays, _ = shapes
    if arrays:
        return [[None] * len(shape) for shape in shapes]
    whole, part = _part_subscripts(x, index)
    return whole, part, whole


def _batch_index(batched: Sequence[bool], arrays: Sequence[Array], index: Index, size: int) -> tuple[list, Index]:
    """The same part of each example of a batched array."""
    if not arrays:
        return [], (slice(None), *index)
    return align([True, *batched], [np.arange(size), *arrays]), ()


def _getitem(x: Array, *arrays: Array, index: Index) -> Array:
    if len(arrays) == 1 and x.ndim > 1 and np.size(arrays[0]) > 64 and x.flags.c_contiguous:
        return x.take(arrays[0], 0)  # the same rows, several times sooner
    return x[arrays or index]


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


def _lower_part(e: Emitter, x: Lazy, arrays: Sequence[Lazy], index: Index) -> Lazy:
    return e.gather(x, arrays) if arrays else e.index(x, index)


getitem: Primitive = Primitive(
    "getitem",
    _getitem,
    shape=lambda x, *arrays, index: ArrayType(part_shape(x.shape, arrays, index), x.dtype),
    linearize=_getitem_linearize,
    jvp=_getitem_jvp,
    batch=_getitem_batch,
    lower=lambda e, x, *arrays, index: _lower_part(e, x, arrays, index),
    subscripts=_read_subscripts,
    additive=True,
    on_device=workarounds.getitem,
)


def _as_getitem(rule: Rule) -> Rule:
    return lambda *args: rule(*args[:-1], cast(args[-1], np.dtype(np.intp)), index=())


# `x[places]` for two vectors that are not empty. Native code does not check the places, which may be int32.
pick: Primitive = Primitive(
    "pick",
    lambda x, places: x[places],
    shape=lambda x, places: ArrayType(places.shape, x.dtype),
    linearize=_as_getitem(_getitem_linearize),
    jvp=_as_getitem(_getitem_jvp),
    batch=_as_getitem(_getitem_batch),
    lower=lambda e, x, places: e.pick(x, places),
)


def written(
    writer: Primitive, ds: Sequence[Derivative], types: Sequence[ArrayType], arrays: Sequence[Array], index: Index
) -> Derivative:
    """A write of one derivative into another. Nothing looks at more of the mask than the part."""
    value = writer(*map(masks.dense, ds, types), *arrays, index=index)
    if not any(d is None or type(d) is Masked for d in ds):
        return value
    flags = (masks.full_mask(d, of.shape) for d, of in zip(ds, types, strict=True))
    return Masked(value, writer(*flags, *arrays, index=index), clean=True)


def _in_single(types: Sequence[ArrayType]) -> list[ArrayType]:
    """The types in which the derivatives of float16 arrays are summed."""
    return [ArrayType(of.shape, SINGLE) for of in types]


class Unwrite(NamedTuple):
    """The pullback of a write. The engine gives up the cotangent to it, since it passes that on in place."""

    overwrites: bool
    wanted: Sequence[bool]
    types: Sequence[ArrayType]
    arrays: Sequence[Array]
    at: Index

    def __call__(self, g: Nonzero) -> tuple[Derivative, Derivative]:
        g_part = None
        if self.wanted[1]:
            g_part = reuse.detached(masks.moved(lambda g: getitem(g, *self.arrays, index=self.at), g))
            if self.overwrites and math.prod(_index_shape(self.arrays)) > 1:
                g_part = masks.restrict(g_part, _last_writes(self.types[0].shape, self.arrays))
        if self.overwrites and self.wanted[0]:
            types = self.types if g.dtype == self.types[0].dtype else _in_single(self.types)
            g = written(setitem, (g, None), types, self.arrays, self.at)
        return g, g_part


def _writer(name: str, write: Any, on_device: Rule, combine: Combine | None, **rules: Any) -> Primitive:
    def forward(x: Array, part: Array, *arrays: Array, index: Index) -> Array:
        out = reuse.reused_or_copied(x)
        write(out, part, arrays, index)
        return out

    def linearize(wanted: Sequence[bool], keep: Any, x: Array, part: Array, *arrays: Array, index: Index) -> Any:
        pullback = Unwrite(combine is None, wanted, types_of((x, part)), [*map(keep, arrays)], index)
        return primitive(x, part, *arrays, index=index), pullback

    def jvp(tangents: Sequence[Derivative], x: Array, part: Array, *arrays: Array, index: Index) -> Any:
        tangents, types = tangents[:2], types_of((x, part))
        if combine and x.dtype == HALF and math.prod(_index_shape(arrays)) > 1:  # an index may repeat
            tangents, types = [*map(widened, tangents)], _in_single(types)
        if in_sparse_loop.get() and math.prod(x.shape) > MAX_MASKED:
            tangents = [*map(masks.dense, tangents, types)]
        tangent = written(primitive, tangents, types, arrays, index)
        return primitive(x, part, *arrays, index=index), tangent

    def batch(batched: Sequence[bool], x: Array, part: Array, *arrays: Array, index: Index) -> Array:
        size = batch_size(batched, (x, part, *arrays))
        indices, index = _batch_index(batched[2:], arrays, index, size)
        return primitive(with_batch(x, batched[0], size), with_batch(part, batched[1], size), *indices, index=index)

    def lower(e: Emitter, x: Lazy, part: Lazy, *arrays: Lazy, index: Index) -> Lazy:
        return e.update(x, part, arrays, index, combine)

    primitive: Primitive = Primitive(
        name,
        forward,
        shape=lambda x, *_, index: x,
        linearize=linearize,
        jvp=jvp,
        batch=batch,
        lower=lower,
        subscripts=_write_subscripts,
        on_device=lambda x, *args, index: on_device(x, *args, index=index, in_place=reuse.is_given_up(x)),
        **rules,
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
        masks.filled(out.shape[: len(arrays)], False, _BOOL)[tuple(arrays)]  # NumPy's error for an index out of range
        starts = row * np.ravel_multi_index(tuple(arrays), out.shape[: len(arrays)], "wrap")
        np.add.at(out.reshape(-1), np.add.outer(starts, np.arange(row)).reshape(-1), np.reshape(part, -1))
    else:
        np.add.at(out, tuple(arrays), part)


def _last_writes(shape: Shape, arrays: Sequence[Array]) -> Array:
    """Which entries of a part survive the assignment: where an index repeats, the last one wins."""
    index_shape, leading = _index_shape(arrays), shape[: len(arrays)]
    turn = np.arange(math.prod(index_shape)).reshape(index_shape)
    trailing = (1,) * (len(shape) - len(arrays))
    if any(map(is_traced, arrays)) and turn.size**2 < math.prod(leading):  # comparing all pairs is then cheaper
        repeated = turn.reshape(-1, 1) < turn.reshape(-1)
        for i, size in zip(arrays, leading, strict=True):
            flat = np.broadcast_to(i % size, index_shape).reshape(-1)
            repeated = repeated & (flat[:, None] == flat)
        return ~np.any(repeated, axis=1).reshape(index_shape + trailing)
    if any(map(is_traced, arrays)):
        owner = setitem(masks.filled(leading, 0, turn.dtype), turn, *arrays, index=())
    else:  # only the entries that are written are read, or even given memory
        _assign(owner := np.empty(leading, turn.dtype), turn, arrays, ())
    return (getitem(owner, *arrays, index=()) == turn).reshape(index_shape + trailing)


def _lower_add_at(e: Emitter, out: Lazy, x: Lazy, part: Lazy, *arrays: Lazy, index: Index) -> None:
    e.store(out, x, "add")
    e.store(_lower_part(e, out, arrays, index), part, "add")


setitem = _writer("setitem", _assign, workarounds.setitem, None)
add_at = _writer("add_at", add_in_place, workarounds.add_at, "add", lower_add=_lower_add_at, additive=True)

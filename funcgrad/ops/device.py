"""Running primitives on device arrays, with NumPy's results.

Inside a transform a device array is held by a tracer of the lowest level. The engine treats it as it does
a staged value, which it never looks into, so this file is the only one that calls the device's library.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from funcgrad.core.constants import COPY_LIMIT, compact
from funcgrad.core.devices import DEVICE_LEVEL, device_copies, device_types, refuse_host_data, sending_constants
from funcgrad.core.errors import TracingError
from funcgrad.core.nans import check_result, watching_nans
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.tracer import Trace, Tracer, innermost, is_traced, snapshot, tracer_of_type
from funcgrad.core.types import Array, ArrayType, Params, Shape
from funcgrad.ops import (
    arithmetic,
    casts,
    checks,
    extremes,
    floats,
    indexing,
    logic,
    ordering,
    reuse,
    running_products,
    shapes,
)
from funcgrad.ops.families import types_of
from funcgrad.ops.indexing import Index
from funcgrad.ops.matmul import matmul

_REPAIR = "Wrap a function of the device's with @fg.primitive and give it a VJP, or move the data to the host."


class _Device(Trace):
    keeps_values = False

    def __init__(self) -> None:
        super().__init__("a transform of device arrays")
        self.level = DEVICE_LEVEL

    def example(self, tracer: Tracer) -> Array:
        return tracer

    def process(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Any:
        like = next(x.value for x in args if is_traced(x))
        for i, x in enumerate(args):
            if type(x) is np.ndarray:
                what = "a constant" if primitive is casts.attach else f"operand {i} of {primitive.label(params)}"
                refuse_host_data(x, what)
        with device_of(like):
            return self._run(primitive, args, params, like)

    def _run(self, primitive: Primitive, args: Sequence[Array], params: Params, like: Any) -> Any:
        if primitive.nests:
            with sending_constants():
                return _moved(primitive.forward(*_moved(args, like), **params), like)
        if primitive.pointwise:
            out = _pointwise(primitive, args, params, like)
        elif primitive in _FORWARD:
            out = _FORWARD[primitive](*(_sent(x, like) for x in args), **params)
        else:
            raise TracingError(f"{primitive.name} does not run on device arrays. {_REPAIR}")
        if watching_nans.get():
            check_result(primitive.name, [x.value if is_traced(x) else x for x in args], out)
        return [*map(_held, out)] if primitive.multiple else _held(out, weak=primitive is casts.weaken)


DEVICE = _Device()


def device_of(x: Any) -> AbstractContextManager[Any]:
    """Makes the GPU that holds `x` the current one, where CuPy computes and puts every new array, even a copy."""
    device = getattr(x, "device", None)
    return device if isinstance(device, AbstractContextManager) else nullcontext()


def _together(x: Any, y: Any) -> bool:
    return getattr(x, "device", None) == getattr(y, "device", None)


def is_held(x: Any) -> bool:
    """Whether `x` stands for a device array that no transform traces."""
    return is_traced(x) and x.owner is DEVICE


def _held(x: Any, weak: bool = False) -> Tracer:
    """A reduction gives a 0-d array on a device, whose tracer acts as NumPy's scalar does."""
    return tracer_of_type(DEVICE, x, None, ArrayType(x.shape, x.dtype, weak))


def held_copy(x: Any) -> Tracer:
    """The user's device array as an operand, which later writes to the array do not reach."""
    copies = device_copies.get()
    if copies is None:
        device_copies.set(copies := {})
    with device_of(x):
        copy = x.copy()
        if x.size * x.dtype.itemsize > COPY_LIMIT:  # data that is used at every step of a loop is kept once
            earlier = copies.get(id(x))
            if earlier is not None and types_of([earlier]) == types_of([copy]) and _together(earlier, copy):
                copy = earlier if (earlier.view(np.uint8) == copy.view(np.uint8)).all() else copy
            copies[id(x)] = copy
    return _held(copy)


def released(x: Any) -> Any:
    """A held array as the user's own. Anything else passes."""
    if not is_held(x):
        return x
    with device_of(value := snapshot(x).value):
        return value.copy()


def beside(x: Array, anchor: Array) -> Array:
    """A constant, made wherever `anchor` lives."""
    if not device_types or is_traced(x) or not is_traced(anchor):
        return x
    return casts.attach(x, anchor) if device_copies.get() is not None or is_held(innermost(anchor)) else x


def _moved(values: Sequence[Array], like: Any) -> list[Array]:
    """Integer scalars stay on the host, where a loop can count without waiting for the device."""
    stay = (is_traced(x) or not (np.ndim(x) or isinstance(x, np.inexact)) for x in values)
    return [x if flag else _held(_sent(x, like)) for x, flag in zip(values, stay, strict=True)]


def _sent(x: Array, like: Any) -> Any:
    """An operand on the device of `like`, which is current. Only the distinct entries of a broadcast are sent."""
    if is_traced(x):
        return x.value if _together(x.value, like) else x.value.copy()
    entries = compact(x := np.asarray(x))
    sent = np.asarray(entries, like=like)
    return sent if entries is x else np.broadcast_to(sent, x.shape)


def _pointwise(primitive: Primitive, args: Sequence[Array], params: Params, like: Any) -> Any:
    """NumPy chooses the dtypes, since a device knows nothing of Python's weak scalars and may promote otherwise."""
    forward, args = _FORWARD.get(primitive, primitive.forward), casts.without_long_ints(primitive, args, params)
    *dtypes, result = primitive.operand_dtypes(*types_of(args), **params)  # type: ignore[misc]
    values = []
    for x, dtype in zip(args, dtypes, strict=True):
        if not is_traced(x) and np.ndim(x) == 0:
            x = casts.cast(x, dtype)[()]
            values.append(x if isinstance(forward, np.ufunc) else _sent(x, like))  # a kernel takes scalars as they are
        else:
            x = _sent(x, like)
            values.append((x if dtype.kind in "cb" else x.real).astype(dtype, copy=False))
    try:
        return forward(*values, **params).astype(result, copy=False)
    except TypeError as error:  # NumPy has accepted these dtypes, so the device lacks the function or this loop of it
        raise TracingError(
            f"{primitive.name.removeprefix('special_')} does not run on device arrays of dtype {dtypes[-1]}, and the "
            f"function or its derivative needs it. {_REPAIR}"
        ) from error


def _checked(shape: Shape, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """CuPy wraps an index that is out of range around, where NumPy raises."""
    for axis, (positions, size) in enumerate(zip(arrays, shape, strict=False)):
        outside = (positions < -size) | (positions >= size)
        if outside.any():
            first = int(positions.reshape(-1)[outside.reshape(-1)][0])
            raise IndexError(f"index {first} is out of bounds for axis {axis} with size {size}")
    return tuple(arrays)


def _rows(shape: Shape, at: Sequence[Any]) -> Any:
    """The indices of several axes as one. Through NumPy's protocol, CuPy's `ufunc.at` refuses a tuple."""
    rows = at[0]
    for positions, size in zip(at[1:], shape[1:], strict=False):
        rows = rows * size + positions % size  # a negative result counts from the end, as it should
    return rows


def _writable(x: Any) -> Any:
    return x if reuse.is_given_up(x) else x.copy()


def _setitem(x: Any, part: Any, *arrays: Any, index: Index) -> Any:
    at, out = _checked(x.shape, arrays), _writable(x)
    turns = indexing.part_shape(x.shape[: len(at)], at, ())
    if math.prod(turns) > 1:  # where an index repeats CuPy keeps any of the values, so make them all the last
        turn = np.arange(math.prod(turns), like=x).reshape(turns)
        rows, last = _rows(x.shape, at), np.zeros(math.prod(x.shape[: len(at)]), turn.dtype, like=x)
        np.maximum.at(last, rows, turn)
        part = part.reshape(turn.size, *part.shape[len(turns) :])[last[rows]]
    out[at or index] = part
    return out


def _add_at(x: Any, part: Any, *arrays: Any, index: Index) -> Any:
    at = _checked(x.shape, arrays)
    if not at:
        out = _writable(x)
        out[index] += part
        return out
    if x.dtype.kind == "c":
        real, imag = (_add_at(*halves, *at, index=index) for halves in ((x.real, part.real), (x.imag, part.imag)))
        return (real + 1j * imag).astype(x.dtype, copy=False)
    # CuPy's `add.at` takes no dtype but those that CUDA adds atomically.
    out = _writable(x) if x.dtype.kind == "f" else x.astype(np.int64)
    table = out if len(at) == 1 else out.reshape(math.prod(x.shape[: len(at)]), *x.shape[len(at) :])
    np.add.at(table, _rows(x.shape, at), part.astype(out.dtype, copy=False))
    if table is not out and table.base is not out:  # the reshape had to copy
        out = table.reshape(x.shape)
    return out.astype(x.dtype, copy=False)


def _reduction(method: str) -> Rule:
    """CuPy has `reduce` for few of its ufuncs."""

    def forward(x: Any, *, axes: Shape, keepdims: bool) -> Any:
        return getattr(x, method)(axis=axes, keepdims=keepdims).astype(x.dtype, copy=False) if axes else x

    return forward


def _cumsum(x: Any, *, axis: int, reverse: bool) -> Any:
    order = (*(slice(None),) * axis, slice(None, None, -1 if reverse else 1))
    return x[order].cumsum(axis=axis)[order].astype(x.dtype, copy=False)


def _remainder(x: Any, y: Any) -> Any:
    """CuPy floors the rounded quotient, which makes `1.0 % 0.1` zero and `1.0 % inf` NaN."""
    if x.dtype.kind != "f":
        return np.remainder(x, y)
    rest = np.fmod(x, y)
    return np.copysign(np.where(np.sign(rest) == -np.sign(y), rest + y, rest), y)


def _floor_divide(x: Any, y: Any) -> Any:
    if x.dtype.kind != "f":
        return np.floor_divide(x, y)
    rest = np.fmod(x, y)
    return np.where(y == 0, x / y, np.rint((x - rest) / y) - (np.sign(rest) == -np.sign(y)))


_FORWARD: dict[Primitive, Rule] = {
    **{p: p.forward for p in (matmul, shapes.concatenate, shapes.split, checks.require)},
    **dict.fromkeys((casts.attach, casts.weaken, casts.stop_gradient, casts.astype), lambda x, *_, **__: x),
    arithmetic.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    arithmetic.remainder: _remainder,
    logic.floor_divide: _floor_divide,
    floats.imag: lambda x: x.imag,
    shapes.reshape: lambda x, shape: x.reshape(shape),
    shapes.transpose: lambda x, axes: x.transpose(axes),
    shapes.broadcast: lambda x, shape: np.broadcast_to(x, shape),
    shapes.contiguous: lambda x: x,
    shapes.total: _reduction("sum"),
    shapes.cumsum: _cumsum,
    extremes.largest: _reduction("max"),
    extremes.smallest: _reduction("min"),
    running_products.prod: lambda x: _reduction("prod")(x, axes=(x.ndim - 1,), keepdims=False),
    running_products.cumprod: lambda x: x.cumprod(axis=-1).astype(x.dtype, copy=False),
    ordering.argsort: lambda x, kind: x.argsort(axis=-1),  # always stable
    indexing.getitem: lambda x, *arrays, index: x[_checked(x.shape, arrays) or index],
    indexing.setitem: _setitem,
    indexing.add_at: _add_at,
}

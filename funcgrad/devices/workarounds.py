"""Forward rules that give NumPy's results where CuPy's own functions differ. Primitives take them as `on_device`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Rule
from funcgrad.core.types import Shape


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


def getitem(x: Any, *arrays: Any, index: tuple[Any, ...]) -> Any:
    return x[_checked(x.shape, arrays) or index]


def setitem(x: Any, part: Any, *arrays: Any, index: tuple[Any, ...], in_place: bool = False) -> Any:
    """With `in_place`, nothing else can see `x`, so it need not be copied."""
    at = _checked(x.shape, arrays)
    out = x if in_place else x.copy()
    turns = np.broadcast_shapes(*(positions.shape for positions in at))
    if math.prod(turns) > 1:  # where an index repeats CuPy keeps any of the values, so make them all the last
        turn = np.arange(math.prod(turns), like=x).reshape(turns)
        rows, last = _rows(x.shape, at), np.zeros(math.prod(x.shape[: len(at)]), turn.dtype, like=x)
        np.maximum.at(last, rows, turn)
        part = part.reshape(turn.size, *part.shape[len(turns) :])[last[rows]]
    out[at or index] = part
    return out


def add_at(x: Any, part: Any, *arrays: Any, index: tuple[Any, ...], in_place: bool = False) -> Any:
    at = _checked(x.shape, arrays)
    if not at:
        out = x if in_place else x.copy()
        out[index] += part
        return out
    if x.dtype.kind == "c":
        real, imag = (add_at(*halves, *at, index=index) for halves in ((x.real, part.real), (x.imag, part.imag)))
        return (real + 1j * imag).astype(x.dtype, copy=False)
    # CuPy's `add.at` takes no dtype but those that CUDA adds atomically.
    out = (x if in_place else x.copy()) if x.dtype.kind == "f" else x.astype(np.int64)
    table = out if len(at) == 1 else out.reshape(math.prod(x.shape[: len(at)]), *x.shape[len(at) :])
    np.add.at(table, _rows(x.shape, at), part.astype(out.dtype, copy=False))
    if table is not out and table.base is not out:  # the reshape had to copy
        out = table.reshape(x.shape)
    return out.astype(x.dtype, copy=False)


def reduction(method: str) -> Rule:
    """CuPy has `reduce` for few of its ufuncs."""

    def forward(x: Any, *, axes: Shape, keepdims: bool) -> Any:
        return getattr(x, method)(axis=axes, keepdims=keepdims).astype(x.dtype, copy=False) if axes else x

    return forward


def cumsum(x: Any, *, axis: int, reverse: bool) -> Any:
    order = (*(slice(None),) * axis, slice(None, None, -1 if reverse else 1))
    return x[order].cumsum(axis=axis)[order].astype(x.dtype, copy=False)


def remainder(x: Any, y: Any) -> Any:
    """CuPy floors the rounded quotient, which makes `1.0 % 0.1` zero and `1.0 % inf` NaN."""
    if x.dtype.kind != "f":
        return np.remainder(x, y)
    rest = np.fmod(x, y)
    return np.copysign(np.where(np.sign(rest) == -np.sign(y), rest + y, rest), y)


def floor_divide(x: Any, y: Any) -> Any:
    if x.dtype.kind != "f":
        return np.floor_divide(x, y)
    rest = np.fmod(x, y)
    return np.where(y == 0, x / y, np.rint((x - rest) / y) - (np.sign(rest) == -np.sign(y)))

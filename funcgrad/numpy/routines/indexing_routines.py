"""Choosing entries by conditions or by number, and writing them by position or by mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.errors import ShapeError, user_source
from funcgrad.core.tracer import ArrayTracer
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import views
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import take, take_along_axis
from funcgrad.numpy.arrays.operands import array, concrete, operand, reshaped, stretched
from funcgrad.ops.casts import cast
from funcgrad.ops.checks import require
from funcgrad.ops.domains import in_domain
from funcgrad.ops.families import common_dtype, types_of

_BOOL = np.dtype(bool)


def _in_common_dtype(values: Sequence[Any]) -> list[Array]:
    operands = [*map(operand, values)]
    dtype = common_dtype(*types_of(operands))
    return [cast(x, dtype) for x in operands]


def _in_range(indices: Any, length: int, mode: str) -> Array:
    indices = array(indices).astype(np.intp, casting="same_kind")
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return indices % length if mode == "wrap" else np.clip(indices, 0, length - 1) if mode == "clip" else indices


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    *choices, out = _in_common_dtype([*choicelist, default])
    for condition, choice in reversed(list(zip(map(array, condlist), choices, strict=True))):
        if condition.dtype != bool:
            raise TypeError("invalid entry in condlist: should be boolean ndarray")
        out = np.where(condition, choice, out)
    return out


@implements(np.choose)
def choose(a: Any, choices: Sequence[Any], *, mode: str = "raise") -> Array:
    a, *options = np.broadcast_arrays(_in_range(a, len(choices), mode), *_in_common_dtype(choices))
    valid = (a >= 0) & (a < len(options))
    a = require(a, valid, error=ShapeError, message="invalid entry in choice array", source=user_source())
    return take_along_axis(np.stack(options), a[None], 0)[0]


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    x, conditions = array(x), cast(array(condlist), _BOOL)
    conditions = [conditions] if conditions.ndim <= (x.ndim > 0) else list(conditions)
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.any(np.stack(conditions), 0))
    out = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        if callable(piece):  # it sees only its own entries, and need not be elementwise
            if concrete(np.sum(condition), "np.piecewise with a function", "Use np.select."):
                out[condition] = piece(x[condition], *args, **kw)
        else:
            out[condition] = piece
    return out


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None) -> Array:
    if (condition := array(condition)).ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return take(a, np.flatnonzero(condition), axis)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Array:
    return take(arr, np.flatnonzero(array(condition)))


def _target(a: Array) -> Array:
    if type(a) is not ArrayTracer:
        views.refuse_plain_target()
    return a


def _cycled(values: Any, positions: Array, dtype: np.dtype) -> Array:
    return cast(take(values, positions, mode="wrap"), dtype)


@implements(np.put)
def put(a: Array, ind: Any, v: Any, mode: str = "raise") -> None:
    if np.size(v := array(v)) and np.size(ind := array(ind)):
        _target(a).flat[np.ravel(_in_range(ind, a.size, mode))] = v


@implements(np.putmask)
def putmask(a: Array, mask: Any, values: Any) -> None:
    mask = np.reshape(cast(array(mask), _BOOL), a.shape)
    if np.size(values := array(values)):
        _target(a)[...] = np.where(mask, _cycled(values, np.arange(a.size).reshape(a.shape), a.dtype), a)


@implements(np.place)
def place(arr: Array, mask: Any, vals: Any) -> None:
    mask = np.reshape(cast(array(mask), _BOOL), arr.shape)
    if not np.size(vals):
        _target(arr)[...] = in_domain(arr, ~mask, "np.place has no values for the entries that its mask selects.")
        return
    _target(arr)[...] = np.where(mask, _cycled(vals, reshaped(np.cumsum(mask) - 1, arr.shape), arr.dtype), arr)


@implements(np.fill_diagonal)
def fill_diagonal(a: Array, val: Any, wrap: bool = False) -> None:
    diagonal = np.zeros(a.shape, bool)
    np.fill_diagonal(diagonal, True, wrap)
    put(a, np.flatnonzero(diagonal), val)


@implements(np.put_along_axis)
def put_along_axis(arr: Array, indices: Any, values: Any, axis: int | None) -> None:
    indices = array(indices)
    if indices.ndim != (1 if axis is None else arr.ndim):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    if axis is None:
        return put(arr, indices, stretched(array(values), indices.shape))
    key = list(np.indices(arr.shape, sparse=True))
    key[normalize_axis_index(axis, arr.ndim)] = indices
    _target(arr)[tuple(key)] = values

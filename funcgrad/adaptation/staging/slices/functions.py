"""The NumPy functions that take or make lazy arrays. A rule returns `NotImplemented` to ask for ordinary ones."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.adaptation.staging.sequences import INDEX
from funcgrad.adaptation.staging.slices import bounds, extents, indexing, reductions, storage
from funcgrad.adaptation.staging.slices.arrays import (
    Lazy,
    as_windows,
    elementwise,
    formula,
    ordinary,
    presented,
    store,
    window,
    with_size,
)
from funcgrad.adaptation.staging.slices.extents import Extent
from funcgrad.adaptation.staging.slices.storage import Formula, Window
from funcgrad.adaptation.staging.state import value_of
from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import type_of
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array, operand
from funcgrad.ops.casts import cast


def _product(function: Any, a: Any, b: Any) -> Any:
    ranks = {len(window(x).extents) for x in (a, b)}
    if 0 in ranks and function is np.dot:
        return elementwise(np.multiply, *(x if type(x) is Lazy else array(x) for x in (a, b)))
    if not ranks <= ({1, 2} if function in (np.dot, np.matmul) else {1}):
        return NotImplemented
    a = elementwise(np.conjugate, a) if function in (np.vdot, np.vecdot) and a.dtype.kind == "c" else a
    return presented(reductions.product(window(a), window(b)))


def _reduce(function: Any, a: Any, axis: Any = None, **options: Any) -> Any:
    if type(a) is not Lazy or options.keys() - {"dtype", "keepdims", "ddof"}:
        return NotImplemented
    return presented(reductions.reduce(function, a.window, axis, **options))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is None:
        return _reduce(np.linalg.norm, x, axis, keepdims=keepdims)
    if is_traced(ord) or ord not in (1, 2, np.inf, -np.inf) or not (x.ndim == 1 or type(axis) is int):
        return NotImplemented
    if ord == np.inf:  # NumPy's versions differ on an empty vector
        message = "the infinity norm of an empty slice is not compiled. Test its length first."
        extents.require(x.window.sizes[axis or 0] > 0, TracingError, message)
    function = {1: np.sum, 2: np.linalg.norm, np.inf: np.max, -np.inf: np.min}[ord]
    return _reduce(function, x if ord == 2 else abs(x * 1.0), axis, keepdims=keepdims)


def copy_(a: Any) -> Any:
    """It is computed at once, because people copy what they are about to write or overwrite."""
    return presented(storage.computed(a.window.extents, a.dtype, a.window.frozen().entry))


def _astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    dtype = np.dtype(dtype)
    return x if not copy and dtype == x.dtype else elementwise(lambda x: cast(x, dtype), x)


def _asarray(a: Any, dtype: Any = None) -> Any:
    return _astype(a, dtype or a.dtype, copy=False) if type(a) is Lazy else NotImplemented


def transpose(a: Any, axes: Any = None) -> Any:
    axes = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return Lazy(a.window.transposed(axes)) if len(axes) == a.ndim else NotImplemented


def _reshape(a: Any, shape: Any) -> Any:
    shape = tuple(shape) if type(shape) in (list, tuple) else (shape,)
    if a.ndim != 1 or any(type(n) is not int for n in shape):
        return NotImplemented
    if -1 not in shape:
        return with_size(a, math.prod(shape), f"cannot reshape the array into shape {shape}").reshape(shape)
    if sorted(shape) != [-1] + [1] * (len(shape) - 1):
        return NotImplemented
    return a[tuple(slice(None) if n < 0 else None for n in shape)]


def _cross(a: Any, b: Any) -> Any:
    vectors = [x for x in (a, b) if type(x) is Lazy]
    if any(x.ndim != 1 or x.window.extents[0].usual != 3 for x in vectors):
        return NotImplemented
    return np.cross(*(with_size(x, 3, "incompatible dimensions for cross product") for x in (a, b)))


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    limits = {i: x for i, x in enumerate((a_min, a_max)) if x is not None}
    return elementwise(
        lambda a, *own: np.clip(a, *map(dict(zip(limits, own, strict=True)).get, (0, 1))), a, *limits.values()
    )


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    if window(fill_value).extents:
        return NotImplemented
    sizes = [*map(extents.integer, shape if type(shape) in (list, tuple) else [shape])]
    for size in sizes:
        if not bounds.at_most(0, size):
            extents.require(size >= 0, ValueError, "negative dimensions are not allowed")
    return _filled([*map(extents.extent, sizes)], fill_value, dtype or type_of(operand(fill_value)).dtype)


def _filled(shape: Sequence[Extent], value: Any, dtype: Any) -> Any:
    fill = cast(value_of(operand(value)), np.dtype(dtype))
    found = Window.on(Formula(lambda _: fill, (), fill.dtype, tuple(shape)))
    return presented(storage.computed(shape, fill.dtype, found.entry) if storage.has_room(shape) else found)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return NotImplemented if window(fill_value).extents else _filled(a.window.extents, fill_value, dtype or a.dtype)


def arange(*limits: Any, dtype: Any = None) -> Any:
    if not 1 <= len(limits) <= 3 or not all(isinstance(x, int | np.signedinteger) for x in limits):
        return NotImplemented
    start, stop, step = map(extents.integer, (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3])
    if is_traced(step) or not step:
        return NotImplemented
    span = stop - start if step > 0 else start - stop
    size = extents.extent(extents.larger(span if abs(step) == 1 else -(-span // abs(step)), 0))
    if not is_traced(size.size):
        return (start + step * np.arange(int(size.size))).astype(dtype or INDEX)
    return Lazy(Window.on(Formula(lambda at: extents.offset(start, step, *at), (), np.dtype(dtype or INDEX), (size,))))


def _of_vectors(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*args) if all(len(window(x).extents) == 1 for x in args) else NotImplemented


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: functools.partial(_reduce, function) for function in reductions.RULES},
    **{f: functools.partial(_product, f) for f in (np.dot, np.matmul, np.inner, np.vdot, np.vecdot)},
    **{f: lambda x, f=f: elementwise(f, x) if x.dtype.kind != "c" else NotImplemented for f in (np.sinc, np.round)},
    np.linalg.norm: _norm,
    np.where: lambda condition, x, y: elementwise(np.where, condition, x, y),
    np.clip: _clip,
    np.outer: _of_vectors(lambda a, b: presented(reductions.outer(window(a), window(b)))),
    np.cumsum: _of_vectors(lambda a: presented(reductions.cumsum(a.window))),
    np.diff: _of_vectors(lambda a: a[1:] != a[:-1] if a.dtype == np.bool else a[1:] - a[:-1]),
    np.flip: lambda m: m[(slice(None, None, -1),) * m.ndim],
    np.cross: _cross,
    np.copy: copy_,
    np.array: lambda a, dtype=None: copy_(_asarray(a, dtype)) if type(a) is Lazy else NotImplemented,
    np.asarray: _asarray,
    np.astype: _astype,
    np.transpose: transpose,
    np.reshape: _reshape,
    np.full_like: _full_like,
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    **dict.fromkeys((np.zeros_like, np.empty_like), lambda a, dtype=None: _full_like(a, 0, dtype)),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}


def attempt(rule: Callable[..., Any] | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What a rule gives, or `NotImplemented` if it does not take these arguments."""
    try:
        inspect.signature(rule).bind(*args, **kwargs)  # type: ignore[arg-type]
    except TypeError:
        return NotImplemented
    return rule(*args, **kwargs)  # type: ignore[misc]


def _on_ordinary(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    use = f"it calls {name} on"
    return function(*ordinary(tuple(args), use), **{key: ordinary(x, use) for key, x in kwargs.items()})


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], otherwise: Any = None) -> Any:
    """A NumPy function, some of whose arguments are lazy."""
    if (result := attempt(FUNCTIONS.get(function), args, kwargs)) is not NotImplemented:
        return result
    return _on_ordinary(otherwise or function, dispatch.name_of(function), args, kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method == "__call__" and ufunc in FUNCTIONS:
        return call(ufunc, inputs, kwargs)
    if ufunc.nout == 1 and not ufunc.signature and kwargs.keys() <= {"out"}:
        if method == "__call__":
            result = formula(ufunc, *inputs)
            return store(kwargs["out"][0], ufunc.__name__, result) if kwargs else presented(result)
        if method == "at" and ufunc.nin == 2:
            target, key, value = inputs
            return indexing.write(indexing.select(window(target), as_windows(key)), window(value), ufunc)
    return _on_ordinary(getattr(ufunc, method), f"np.{ufunc.__name__}", inputs, kwargs)

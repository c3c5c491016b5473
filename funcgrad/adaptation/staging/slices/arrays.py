"""The lazy array that the user's code sees: its indexing, its elementwise operations, and its ordinary form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.adaptation.staging.sequences import INDEX
from funcgrad.adaptation.staging.slices import bounds, extents, indexing, storage
from funcgrad.adaptation.staging.slices.extents import Extent, refuse
from funcgrad.adaptation.staging.slices.storage import Formula, Window
from funcgrad.adaptation.staging.state import value_of
from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import Tracer, is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import untraced, views
from funcgrad.numpy.arrays.array_likes import is_pandas
from funcgrad.numpy.arrays.operands import array, operand
from funcgrad.ops import indexing as primitives
from funcgrad.ops import shapes
from funcgrad.ops.casts import cast, weaken

_MAX_LEAVES = 32  # a formula that reads more is computed, since sharing within it could double its size at each step
_FEW = 16  # entries, that are computed one by one in place of a loop


def _length(size: Array) -> Array:
    return weaken(size) if is_traced(size) else size


class Lazy:
    """Stands for an ndarray whose shape may be traced. `methods.py` gives it an array's methods."""

    __class__ = property(lambda self: np.ndarray)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, window: Window) -> None:
        self.window: Window
        vars(self)["window"] = window

    dtype: Any = property(lambda self: self.window.dtype)
    shape: Any = property(lambda self: tuple(map(_length, self.window.sizes)))
    ndim: Any = property(lambda self: len(self.window.extents))
    size = property(lambda self: math.prod(self.shape))

    def __funcgrad_length__(self) -> Array:
        return cast(self.window.sizes[0], INDEX)

    def __funcgrad_anchor__(self) -> Array:
        """A tracer that the entries depend on, or None."""
        arrays = (x.store.source for x, _ in indexing.leaves(self.window))
        return untraced.first_traced(
            [*self.window.sizes, *(x for stride in self.window.strides for x in stride), *arrays]
        )


def window(x: Any) -> Window:
    if type(x) is Lazy:
        return x.window
    if is_pandas(type(x)):
        refuse("it combines a pandas object with")
    return Window.on(x if isinstance(x, Tracer) and x.shape else value_of(array(value_of(x))))


def _as_view(x: Window) -> Array:
    """A window of static shape as an ordinary array, which shares its array's writes."""
    source, grid = x.store.source, np.indices([*map(int, x.sizes)], sparse=True)
    indices = [cast(k + np.zeros((1,) * len(grid), INDEX), INDEX) for k in x.located(tuple(grid))]
    anchor = untraced.first_traced([source, *indices])
    if untraced.is_untraced(source) and anchor is not None and untraced.obstacle(untraced.root_of(source)) is None:
        untraced.promote(source, anchor)
    out = primitives.getitem(operand(source), *indices, index=())
    if not is_traced(source):  # a write could not reach it
        if anchor is None and untraced.is_untraced(source):
            refuse("it needs an ordinary view of")
        return views.view_of(out, shapes.broadcast, shape=out.shape)
    out = views.linked(out, source, primitives.getitem, indices, {"index": ()})
    out.link.layout = np.empty([n + 1 for n in out.shape], bool)[(slice(-1),) * out.ndim]  # rows do not join up
    return out


def presented(x: Any) -> Any:
    """A result that nothing else refers to, as the user sees it."""
    if type(x) is not Window:
        return x
    if any(map(is_traced, x.sizes)):
        return Lazy(x)
    if type(x.store.source) is not Formula:
        return x.store.source
    if not 0 < math.prod(x.sizes) <= _FEW:
        return storage.computed(x.extents, x.dtype, x.entry).store.source
    return np.stack([x.entry(at) for at in np.ndindex(x.sizes)]).reshape(x.sizes).copy()


def as_windows(key: Any) -> list[Any]:
    items = key if type(key) is tuple else (key,)
    return [window(x) if type(x) in (Lazy, list, tuple) or getattr(x, "ndim", 0) > 0 else x for x in items]


def limits(key: Any) -> list[Any]:
    """The starts, stops and steps of a key's slices."""
    items = key if type(key) is tuple else (key,)
    return [x for item in items if type(item) is slice for x in (item.start, item.stop, item.step)]


def getitem(x: Any, key: Any, updated: bool = False) -> Any:
    """A view that is to be `updated` stays lazy, since a scatter's derivative must look for repeated positions."""
    selection = indexing.select(window(x), as_windows(key))
    found = indexing.read(selection)
    if selection.indices:
        return presented(found)
    if not found.extents:
        return found.frozen().entry(())
    if any(map(is_traced, found.sizes)) or type(x) is Lazy or updated:
        return Lazy(found)
    if untraced.is_untraced(x) and untraced.obstacle(untraced.root_of(x)) is None:
        untraced.promote(x, untraced.first_traced(limits(key)))
    return _as_view(found)


def setitem(x: Any, key: Any, value: Any) -> None:
    if type(key) is Lazy and key.dtype == np.bool and key.ndim == x.ndim and not window(value).extents:
        for a, b in zip(key.window.sizes, window(x).sizes, strict=True):
            extents.require_equal(a, b, "a boolean index does not match the array", IndexError)
        key, value = ..., elementwise(np.where, key, cast(operand(value), x.dtype), x)
    if not window(value).extents:
        value = cast(operand(value), x.dtype)
    indexing.write(indexing.select(window(x), as_windows(key)), window(value))


def formula(function: Callable[..., Array], *args: Any) -> Window:
    arrays = {i: window(x).frozen() for i, x in enumerate(args) if window(x).extents}
    scalars = {i: x if x is None else value_of(operand(x)) for i, x in enumerate(args) if i not in arrays}

    def sample(x: Array) -> Any:
        return x if not is_traced(x) else x.dtype.type(1).item() if x.weak else x.dtype.type(1)

    samples = [np.ones(0, arrays[i].dtype) if i in arrays else sample(scalars[i]) for i in range(len(args))]
    dtype, shape = function(*samples).dtype, extents.broadcast([x.extents for x in arrays.values()])

    def entry(_: Any, *entries: Array) -> Array:
        given = scalars | dict(zip(arrays, entries, strict=True))
        return function(*map(given.get, range(len(args))))[()]

    found = Window.on(Formula(entry, tuple(x.stretched(shape) for x in arrays.values()), dtype, shape))
    return storage.computed(shape, dtype, found.entry) if len([*indexing.leaves(found)]) > _MAX_LEAVES else found


def elementwise(function: Callable[..., Array], *args: Any) -> Any:
    return presented(formula(function, *args))


def store(out: Any, name: str, result: Window) -> Any:
    """Write a ufunc's result into `out`."""
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast ufunc '{name}' output from {result.dtype} to {out.dtype}")
    if len(result.extents) > out.ndim:
        raise ValueError(f"{name}: the result has more axes than the output")
    indexing.write(indexing.select(window(out), []), result)
    return out


def with_size(x: Any, size: int, message: str) -> Any:
    """A vector as an ordinary array, for a use that needs it to have this size."""
    if type(x) is not Lazy or x.ndim != 1:
        return x
    extents.require_equal(x.window.sizes[0], size, message)
    return _ordinary(x.window._replace(extents=(Extent(size, size),)))


def _ordinary(x: Window) -> Array:
    if type(x.store.source) is Formula:
        storage.writable(x.store)
    return _as_view(x)


def ordinary(x: Any, use: str) -> Any:
    """An ordinary array in place of a lazy one, if its shape allows. `use` is for `refuse`."""
    if type(x) is not Lazy:
        return type(x)(ordinary(item, use) for item in x) if type(x) in (list, tuple) else x
    fixed = []
    for size, _, usual in x.window.extents:
        if is_traced(size):
            # Unrolling or a guard would give the true size, if it came only from Python's loops and jit's arguments.
            if usual is None or all(x.undoes_writes or getattr(x, "resolver", None) for x in bounds.origins(size)):
                refuse(use)
            message = f"{use} a slice of {usual} entries, which reaches past an end of its array. Pad the array."
            extents.require_equal(size, size := usual, message, TracingError)
        fixed.append(Extent(size, int(size)))
    return _ordinary(x.window._replace(extents=tuple(fixed)))

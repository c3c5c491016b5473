"""The lazy array that the user's code sees, and the NumPy functions that it supports."""

import dis
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.adaptation.staging import blocks
from funcgrad.adaptation.staging.sequences import INDEX
from funcgrad.adaptation.staging.slices import bounds, extents, indexing, reductions, storage
from funcgrad.adaptation.staging.slices.extents import Extent, refuse
from funcgrad.adaptation.staging.slices.storage import Formula, Stride, Window
from funcgrad.adaptation.staging.state import value_of
from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import Tracer, is_traced
from funcgrad.core.types import Array, type_of
from funcgrad.numpy.arrays import dispatch, untraced, views
from funcgrad.numpy.arrays.operands import array, operand
from funcgrad.ops import indexing as primitives
from funcgrad.ops import shapes
from funcgrad.ops.casts import cast, weaken

_MAX_LEAVES = 32  # a formula that reads more is computed, since sharing within it could double its size at each step
_FEW = 16  # entries, that are computed one by one in place of a loop


def window(x: Any) -> Window:
    if type(x) is Lazy:
        return x.window
    return Window.on(x if isinstance(x, Tracer) and x.shape else value_of(array(value_of(x))))


def _as_view(x: Window) -> Array:
    """A window of static shape as an ordinary array, which shares its array's writes."""
    source, grid = x.store.source, np.indices(x.sizes, sparse=True)
    if type(source) is Formula:
        refuse("it needs an ordinary view of")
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


def _new(x: Any) -> Any:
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


def _key(key: Any) -> list[Any]:
    items = key if type(key) is tuple else (key,)
    return [window(x) if type(x) in (Lazy, list, tuple) or getattr(x, "shape", ()) else x for x in items]


def limits(key: Any) -> list[Any]:
    """The starts, stops and steps of a key's slices."""
    items = key if type(key) is tuple else (key,)
    return [x for item in items if type(item) is slice for x in (item.start, item.stop, item.step)]


def getitem(x: Any, key: Any, updated: bool = False) -> Any:
    """A view that is to be `updated` stays lazy, since a scatter's derivative must look for repeated positions."""
    selection = indexing.select(window(x), _key(key))
    found = indexing.read(selection)
    if selection.indices:
        return _new(found)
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
        key, value = ..., _elementwise(np.where, key, cast(operand(value), x.dtype), x)
    if not window(value).extents:
        value = cast(operand(value), x.dtype)
    indexing.write(indexing.select(window(x), _key(key)), window(value))


def _formula(function: Callable[..., Array], *args: Any) -> Window:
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


def _elementwise(function: Callable[..., Array], *args: Any) -> Any:
    return _new(_formula(function, *args))


def _store(out: Any, name: str, result: Window) -> Any:
    """Write a ufunc's result into `out`."""
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast ufunc '{name}' output from {result.dtype} to {out.dtype}")
    if len(result.extents) > out.ndim:
        raise ValueError(f"{name}: the result has more axes than the output")
    indexing.write(indexing.select(window(out), []), result)
    return out


def _with_size(x: Any, size: int, message: str, kind: type[Exception] = ValueError) -> Any:
    """A vector as an ordinary array, for a use that needs it to have this size."""
    if type(x) is not Lazy or x.ndim != 1:
        return x
    extents.require_equal(x.window.sizes[0], size, message, kind)
    return _ordinary(x.window._replace(extents=(Extent(size, size),)))


def _ordinary(x: Window) -> Array:
    if type(x.store.source) is not Formula:
        return _as_view(x)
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
        fixed.append(Extent(size, size))
    return _ordinary(x.window._replace(extents=tuple(fixed)))


def _product(function: Any, a: Any, b: Any) -> Any:
    ranks = {len(window(x).extents) for x in (a, b)}
    if 0 in ranks and function is np.dot:
        return _elementwise(np.multiply, *(x if type(x) is Lazy else array(x) for x in (a, b)))
    if not ranks <= ({1, 2} if function in (np.dot, np.matmul) else {1}):
        return NotImplemented
    a = _elementwise(np.conjugate, a) if function in (np.vdot, np.vecdot) and a.dtype.kind == "c" else a
    return _new(reductions.product(window(a), window(b)))


def _reduce(function: Any, a: Any, axis: Any = None, **options: Any) -> Any:
    if type(a) is not Lazy or options.keys() - {"dtype", "keepdims", "ddof"}:
        return NotImplemented
    return _new(reductions.reduce(function, a.window, axis, **options))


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


def _copy(a: Any) -> Any:
    """It is computed at once, because people copy what they are about to write or overwrite."""
    return _new(storage.computed(a.window.extents, a.dtype, a.window.frozen().entry))


def _astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    dtype = np.dtype(dtype)
    return x if not copy and dtype == x.dtype else _elementwise(lambda x: cast(x, dtype), x)


def _asarray(a: Any, dtype: Any = None) -> Any:
    return _astype(a, dtype or a.dtype, copy=False) if type(a) is Lazy else NotImplemented


def _transpose(a: Any, axes: Any = None) -> Any:
    axes = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return Lazy(a.window.transposed(axes)) if len(axes) == a.ndim else NotImplemented


def _reshape(a: Any, shape: Any) -> Any:
    shape = tuple(shape) if type(shape) in (list, tuple) else (shape,)
    if a.ndim != 1 or any(type(n) is not int for n in shape):
        return NotImplemented
    if -1 not in shape:
        return _with_size(a, math.prod(shape), f"cannot reshape the array into shape {shape}").reshape(shape)
    if sorted(shape) != [-1] + [1] * (len(shape) - 1):
        return NotImplemented
    return a[tuple(slice(None) if n < 0 else None for n in shape)]


def _cross(a: Any, b: Any) -> Any:
    vectors = [x for x in (a, b) if type(x) is Lazy]
    if any(x.ndim != 1 or x.window.extents[0].usual != 3 for x in vectors):
        return NotImplemented
    return np.cross(*(_with_size(x, 3, "incompatible dimensions for cross product") for x in (a, b)))


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    limits = {i: x for i, x in enumerate((a_min, a_max)) if x is not None}
    return _elementwise(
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
    return _new(storage.computed(shape, fill.dtype, found.entry) if storage.has_room(shape) else found)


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
        return (start + step * np.arange(size.size)).astype(dtype or INDEX)
    return Lazy(Window.on(Formula(lambda at: extents.offset(start, step, *at), (), np.dtype(dtype or INDEX), (size,))))


def _of_vectors(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*args) if all(len(window(x).extents) == 1 for x in args) else NotImplemented


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: functools.partial(_reduce, function) for function in reductions.RULES},
    **{f: functools.partial(_product, f) for f in (np.dot, np.matmul, np.inner, np.vdot, np.vecdot)},
    **{f: lambda x, f=f: _elementwise(f, x) if x.dtype.kind != "c" else NotImplemented for f in (np.sinc, np.round)},
    np.linalg.norm: _norm,
    np.where: lambda condition, x, y: _elementwise(np.where, condition, x, y),
    np.clip: _clip,
    np.outer: _of_vectors(lambda a, b: _new(reductions.outer(window(a), window(b)))),
    np.cumsum: _of_vectors(lambda a: _new(reductions.cumsum(a.window))),
    np.diff: _of_vectors(lambda a: a[1:] != a[:-1] if a.dtype == np.bool else a[1:] - a[:-1]),
    np.flip: lambda m: m[(slice(None, None, -1),) * m.ndim],
    np.cross: _cross,
    np.copy: _copy,
    np.array: lambda a, dtype=None: _copy(_asarray(a, dtype)) if type(a) is Lazy else NotImplemented,
    np.asarray: _asarray,
    np.astype: _astype,
    np.transpose: _transpose,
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


def _call_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method == "__call__" and ufunc in FUNCTIONS:
        return call(ufunc, inputs, kwargs)
    if ufunc.nout == 1 and not ufunc.signature and kwargs.keys() <= {"out"}:
        if method == "__call__":
            return (
                _store(*kwargs["out"], ufunc.__name__, _formula(ufunc, *inputs))
                if kwargs
                else _elementwise(ufunc, *inputs)
            )
        if method == "at" and ufunc.nin == 2:
            target, key, value = inputs
            return indexing.write(indexing.select(window(target), _key(key)), window(value), ufunc)
    return _on_ordinary(getattr(ufunc, method), f"np.{ufunc.__name__}", inputs, kwargs)


def _length(size: Array) -> Array:
    return weaken(size) if is_traced(size) else size


class Lazy:
    """Stands for an ndarray whose shape may be traced."""

    __class__ = property(lambda self: np.ndarray)
    __hash__ = None  # type: ignore[assignment]
    __getitem__, __setitem__ = getitem, setitem

    def __init__(self, window: Window) -> None:
        vars(self)["window"] = window

    window: Window
    dtype: Any = property(lambda self: self.window.dtype)
    shape: Any = property(lambda self: tuple(map(_length, self.window.sizes)))
    ndim: Any = property(lambda self: len(self.window.extents))
    size = property(lambda self: math.prod(self.shape))
    T = property(_transpose)

    def __funcgrad_length__(self) -> Array:
        return cast(self.window.sizes[0], INDEX)

    def __funcgrad_anchor__(self) -> Array:
        """A tracer that the entries depend on, or None."""
        arrays = (x.store.source for x, _ in indexing.leaves(self.window))
        return untraced.first_traced(
            [*self.window.sizes, *(x for stride in self.window.strides for x in stride), *arrays]
        )

    def __funcgrad_array__(self) -> Array:
        return ordinary(self, "it needs an ordinary array in place of")

    def __funcgrad_carried__(self) -> Array:
        return ordinary(self, "a variable keeps, for after a step or a branch,")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__funcgrad_array__(), dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _call_ufunc(ufunc, method, *inputs, **kwargs)

    def __len__(self) -> int:
        return len(ordinary(self, "Python itself counts or iterates over"))

    def __iter__(self) -> Iterator[Any]:
        frame = sys._getframe(1)
        operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if (
            dis.opname[operation] == "UNPACK_SEQUENCE"
            and dis.opname[frame.f_code.co_code[frame.f_lasti - 2]] != "EXTENDED_ARG"
        ):
            extents.require_equal(self.window.sizes[0], count, f"expected {count} values to unpack")
            rest = [Stride(0, 1, axis) for axis in range(self.ndim - 1)]
            rows = (self.window.viewed([Stride(i), *rest], self.window.extents[1:]) for i in range(count))
            return (Lazy(row) if rest else row.frozen().entry(()) for row in rows)
        return iter(ordinary(self, "Python itself counts or iterates over"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        return getattr(ordinary(self, f"it uses `.{name}` of"), name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        refuse(f"it sets `.{name}` of")

    def __repr__(self) -> str:
        return "an array of traced length" if not blocks.current.get() else refuse("it makes text of")

    def __copy__(self, *_: Any) -> Any:
        return _copy(self)

    __deepcopy__ = __copy__

    def __matmul__(self, other: Any) -> Any:
        return call(np.matmul, (self, other), {})

    def __rmatmul__(self, other: Any) -> Any:
        return call(np.matmul, (other, self), {})

    def __imatmul__(self, other: Any) -> NoReturn:
        refuse("it uses `@=` on")

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def fill(self, value: Any) -> None:
        self[...] = value

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: Any) -> Any:
        return call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})


def _install() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Lazy, name, method)

    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
        f = getattr(operator, f"__{name}__")
        define(f"__r{name}__", lambda self, other, f=f: _elementwise(f, other, self))
        define(f"__i{name}__", lambda self, other, f=f: _store(self, f.__name__, _formula(f, self, other)))
    for (
        name
    ) in "add sub mul truediv floordiv mod pow and or xor lshift rshift lt le eq ne gt ge neg pos abs invert".split():
        define(
            f"__{name}__",
            functools.partialmethod(
                lambda self, f, *other: _elementwise(f, self, *other), getattr(operator, f"__{name}__")
            ),
        )  # type: ignore[arg-type]
    for name in "sum prod mean var std min max argmin argmax any all dot cumsum clip round copy astype".split():
        define(name, lambda self, *args, _f=getattr(np, name), **kwargs: call(_f, (self, *args), kwargs))
    for f in (bool, int, float, complex):
        define(f"__{f.__name__}__", lambda self, f=f: f(ordinary(self, f"it makes a {f.__name__} of")))


_install()

"""Numba's compiled functions, followed through their Python source. Numba is known by its classes' names alone."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import numpy as np

from funcgrad.core.errors import TracingError
from funcgrad.core.journal import journal
from funcgrad.core.scopes import running
from funcgrad.core.tracer import Tracer
from funcgrad.core.types import Array
from funcgrad.numpy import replacements
from funcgrad.numpy.arrays import untraced
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.reuse import Box
from funcgrad.transforms.batching import vmap
from funcgrad.watching.numba_objects import source_of
from funcgrad.watching.objects import cell_value
from funcgrad.watching.observer import Unobserved

Resolve = Callable[[Any], Any]
_PYTHON_NUMBERS = int, float, complex
_VALUES = *_PYTHON_NUMBERS, str, type(None), np.generic, np.ndarray


def replacement_for(callee: Any, resolve: Resolve) -> Any:
    """What to call in place of one of Numba's functions, or None if `callee` is something else."""
    kind = type(callee)
    if kind is type:
        return resolve(range) if callee.__name__ == "prange" and callee.__module__.startswith("numba.") else None
    if kind is MethodType:
        function = replacement_for(callee.__func__, resolve)
        return function and MethodType(function, callee.__self__)
    if source_of(callee) is None:
        return None
    return functools.partial(_call_vectorized if kind.__name__ == "DUFunc" else _call_jitted, callee, resolve)


def _leaves(x: Any) -> Iterator[Any]:
    if issubclass(type(x), tuple | list):
        for item in x:
            yield from _leaves(item)
    else:
        yield x


def _is_plain(x: Any, seen: tuple[int, ...] = ()) -> bool:
    """Whether compiled code can take `x`, and no tracer lies within it."""
    if (source := source_of(x)) is not None:
        cells = () if id(x) in seen else source.__closure__ or ()
        held = _leaves([*map(cell_value, cells)])
        return all(_is_plain(y, (*seen, id(x))) for y in held if issubclass(type(y), Tracer) or source_of(y))
    kind = type(x)
    return issubclass(kind, _VALUES) or kind.__module__.startswith(("numba.", "numpy."))


def _call_compiled(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Numba owns the memory of the arrays that it makes, so they are copied for traced data to be written into."""
    with Unobserved():  # it may compile first
        result, given = callee(*args, **kwargs), [*_leaves([args, *kwargs.values()])]
    if not running.get() or not all(isinstance(x, _VALUES) for x in given):  # a container may keep the result
        return result
    arrays = [x for x in (*given, *_leaves(result)) if isinstance(x, np.ndarray)]

    def owned(x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(owned, x))
        if type(x) is np.ndarray and x.flags.writeable and sum(np.may_share_memory(x, y) for y in arrays) <= 1:
            return untraced.adopted(Box(x.copy("K")))
        return x

    return owned(result)


def _dtype(declared: Any) -> np.dtype | None:
    """That of one of Numba's types, if it is a number's."""
    return np.dtype(declared.name) if declared.name in np.sctypeDict and declared.name != "void" else None


def _converted(x: Any, declared: Any, resolve: Resolve) -> Any:
    """A number, or a tuple of them, as the type that a signature gives it."""
    if type(x) is tuple and hasattr(declared, "types"):
        return tuple(_converted(item, kind, resolve) for item, kind in zip(x, declared.types, strict=True))
    return x if (dtype := _dtype(declared)) is None else resolve(np.asarray)(x).astype(dtype)[()]


def _mismatch(signature: Any, args: tuple[Any, ...]) -> tuple[int, int, int]:
    """Numba converts no array, and prefers the signature with the fewest unsafe conversions, then the fewest safe."""
    arrays = unsafe = safe = 0
    for x, declared in zip(args, signature.args, strict=True):
        if hasattr(declared, "ndim"):
            arrays += (np.ndim(x), array(x).dtype) != (declared.ndim, _dtype(declared.dtype))
        elif (dtype := _dtype(declared)) is not None:
            unsafe += not np.can_cast(array(x).dtype, dtype)
            safe += array(x).dtype != dtype
    return arrays, unsafe, safe


def _call_jitted(callee: Any, resolve: Resolve, /, *args: Any, **kwargs: Any) -> Any:
    # In a staged loop or branch, its writes and draws must be seen.
    if not journal.get() and all(map(_is_plain, _leaves([callee, args, *kwargs.values()]))):
        return _call_compiled(callee, args, kwargs)
    source = source_of(callee)
    if callee._can_compile:  # for any types, since the decorator named none
        return resolve(source)(*args, **kwargs)
    bound = inspect.signature(source).bind(*args, **kwargs)
    bound.apply_defaults()
    values = tuple(bound.arguments.values())
    signature = min(callee.nopython_signatures, key=lambda signature: _mismatch(signature, values))
    for name, declared in zip(list(bound.arguments), signature.args, strict=True):
        bound.arguments[name] = _converted(bound.arguments[name], declared, resolve)
    return _converted(resolve(source)(*bound.args, **bound.kwargs), signature.return_type, resolve)


def _mapped(function: Callable[..., Any], columns: list[Array]) -> Array:
    """`function` of each row, in a Python loop if it needs to see the values."""
    trace = running.get()[-1]
    refusals = trace.refusals
    try:
        return vmap(function)(*columns)
    except TracingError:
        trace.refusals = refusals
    # Branches may return different types, which an array of all the results unifies, as Numba does.
    return replacements.replacement_for(np.array)([*itertools.starmap(function, zip(*columns, strict=True))])


def _call_vectorized(callee: Any, resolve: Resolve, /, *args: Any, out: Any = None, **options: Any) -> Any:
    if _is_plain(callee) and untraced.first_traced([*args, out]) is None:
        with Unobserved():
            return untraced.apply(callee, args, options if out is None else {"out": out, **options})
    if options:
        raise TracingError(f"{callee.__name__} is not followed with the option {next(iter(options))}. Leave it out.")
    if len(args) == callee.nin + 1:
        args, out = args[:-1], args[-1]
    function, given = resolve(source_of(callee)), untraced.substituted(untraced.contents, args)
    operands, result_dtype = [*map(array, given)], None
    if callee._frozen:  # the decorator named the types
        kinds = [x.__class__ if x.__class__ in _PYTHON_NUMBERS else array(x).dtype for x in given]
        *dtypes, result_dtype = callee.ufunc.resolve_dtypes((*kinds, None))
        operands = [x.astype(dtype) for x, dtype in zip(operands, dtypes, strict=True)]
    if shape := np.broadcast_shapes(*(x.shape for x in operands)):
        result = _mapped(function, [np.broadcast_to(x, shape).reshape(-1) for x in operands]).reshape(shape)
    else:
        result = resolve(np.asarray)(function(*(x[()] for x in operands)))
    result = result.astype(result_dtype or result.dtype)
    if out is None:
        return result if shape else result[()]
    (out,) = out if type(out) is tuple else (out,)
    resolve(np.copyto)(out, result)
    return out

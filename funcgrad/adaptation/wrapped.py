"""Reaching the user's function inside `functools.cache`, or inside a transform that was applied elsewhere."""

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from funcgrad.control.jit import Jitted
from funcgrad.core.scopes import running
from funcgrad.core.tracer import ScalarTracer
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.pickling.functions import LocalFunction
from funcgrad.watching.objects import cell_value

Resolve = Callable[[Any], Any]

_CACHE = type(functools.cache(abs))
KINDS = _CACHE, Jitted, LocalFunction
_twins: WeakKeyDictionary[Jitted, Jitted] = WeakKeyDictionary()
_memos: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def _through_cache(cache: Any, resolve: Resolve, /, *args: Any, **kwargs: Any) -> Any:
    """An equal value can have another derivative, so traced arguments are remembered by identity, for one trace."""
    given = [*args, *kwargs.values()]
    if first_traced([*given, *(x for arg in given for x in getattr(arg, "__dict__", {}).values())]) is None:
        return cache(*args, **kwargs)
    memo = _memos.setdefault(running.get()[-1], {})
    key = cache, *kwargs, *map(_identity, given)
    if key not in memo:
        memo[key] = resolve(cache.__wrapped__)(*args, **kwargs), given  # which keeps the ids from being reused
    return memo[key][0]


def _identity(x: Any) -> Any:
    return tuple(map(_identity, x)) if type(x) is tuple else (_identity, id(x)) if isinstance(x, ScalarTracer) else x


def adapting(f: Any, resolve: Resolve) -> Any:
    return functools.wraps(f, updated=())(lambda *args, **kwargs: resolve(f)(*args, **kwargs))


def reaching(wrapper: Any, resolve: Resolve) -> Any:
    """A form of one of the `KINDS` of wrapper that adapts its function."""
    if type(wrapper) is _CACHE:
        return functools.partial(_through_cache, wrapper, resolve)
    f = wrapper.__wrapped__
    if isinstance(wrapper, Jitted):
        if wrapper not in _twins:  # each keeps its own traces
            _twins[wrapper] = twin = object.__new__(Jitted)
            vars(twin).update(wrapper.__getstate__(), _function=adapting(f, resolve))
        return _twins[wrapper]
    return _with_adapted(wrapper.func, f, resolve)


def _with_adapted(closure: Any, f: Any, resolve: Resolve) -> Any:
    """A copy of a transform's closure, or of a decorator around that, with `f` adapted."""

    def replaced(cell: CellType) -> CellType:
        if (x := cell_value(cell)) is f or type(x) is LocalFunction:
            return CellType(adapting(x, resolve))
        return CellType(_with_adapted(x, f, resolve)) if x is vars(closure).get("__wrapped__", cell) else cell

    cells = tuple(map(replaced, closure.__closure__ or ()))
    return FunctionType(closure.__code__, closure.__globals__, None, closure.__defaults__, cells)

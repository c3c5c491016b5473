"""Where rewritten code meets lazy arrays: in indexing, in assignment, and in calls of NumPy's functions."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

from funcgrad.adaptation import callees, hooks
from funcgrad.adaptation.staging import purity
from funcgrad.adaptation.staging.branches import is_abstract
from funcgrad.adaptation.staging.slices import arrays, bounds, functions, methods
from funcgrad.adaptation.staging.slices.arrays import Lazy
from funcgrad.core.tracer import ArrayTracer, Untraced, is_traced
from funcgrad.numpy.arrays.operands import resolved

methods.install()

_HANDLES = ArrayTracer, Untraced
_OF_SIZES: dict[int, Callable[..., Any]] = {
    id(np.arange): functions.arange,
    id(np.full): functions.full,
    id(np.ones): lambda shape, dtype=None: functions.full(shape, 1.0, dtype),
    **dict.fromkeys([id(np.zeros), id(np.empty)], lambda shape, dtype=None: functions.full(shape, 0.0, dtype)),
}
_OF_ARRAYS = {*map(id, functions.FUNCTIONS)}


def _have_no_values(integers: Any) -> bool:
    """Whether some of these are abstract, and `jit` cannot guard on them."""
    abstract = [x for x in integers if is_abstract(x) and not x.shape and x.dtype.kind in "biu"]
    if not all(getattr(trace, "resolver", None) for x in abstract for trace in bounds.origins(x)):
        return True
    return any(is_traced(resolved(x, "a Python integer")) for x in abstract)


def _is_lazy(key: Any) -> bool:
    return Lazy in map(type, key if type(key) is tuple else (key,)) or _have_no_values(arrays.limits(key))


class _Indexed:
    """Stands for an array that is about to be indexed, or to have an item or an attribute assigned."""

    def __init__(self, array: Any, otherwise: Any, updated: bool = False) -> None:
        vars(self)["<arrays>"] = array, otherwise, updated

    def __getitem__(self, key: Any) -> Any:
        array, otherwise, updated = _arrays(self)
        return arrays.getitem(array, key, updated) if _is_lazy(key) else otherwise[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        array = _arrays(self)[0]
        if type(value) is Lazy or _is_lazy(key):
            return arrays.setitem(array, key, value)
        return array.__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        del _arrays(self)[0][key]

    def __getattr__(self, name: str) -> Any:
        return getattr(_arrays(self)[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_arrays(self)[0], name, value)


def _arrays(x: _Indexed) -> tuple[Any, Any, bool]:
    return vars(x)["<arrays>"]


def indexable(x: Any) -> Any:
    numeric = type(x) in _HANDLES or (type(x) is np.ndarray and x.dtype.kind in "biufc")
    return _Indexed(x, hooks.indexable(x)) if numeric and callees.is_staging() else hooks.indexable(x)


def target(x: Any) -> Any:
    return _Indexed(x, x, True) if type(x) in _HANDLES and callees.is_staging() else purity.target(x)


def updating(x: Any) -> Any:
    return x if type(x) is Lazy else purity.updating(x)


def _call(callee: Any, otherwise: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if id(callee) in _OF_SIZES and args:
        sizes = args if callee is np.arange else args[0] if type(args[0]) in (list, tuple) else args[:1]
        if (
            _have_no_values(sizes)
            and (made := functions.attempt(_OF_SIZES[id(callee)], args, kwargs)) is not NotImplemented
        ):
            return made
    return functions.call(callee, args, kwargs, otherwise) if Lazy in map(type, args) else otherwise(*args, **kwargs)


def resolve(callee: Any, otherwise: Any) -> Any:
    """What to call in place of `callee`, which becomes `otherwise` for ordinary arguments."""
    if type(callee) is type(np.sum) or id(callee) in _OF_ARRAYS or id(callee) in _OF_SIZES:
        return functools.partial(_call, callee, otherwise)
    owner: Any = getattr(callee, "__self__", None) if type(callee) in (MethodType, BuiltinFunctionType) else None
    if type(owner) in (np.ndarray, *_HANDLES) and callee == owner.dot:
        return functools.partial(_call, np.dot, lambda _, *args, **kwargs: otherwise(*args, **kwargs), owner)
    return otherwise

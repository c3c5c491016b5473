"""The user's own array containers: objects with `__array__`, `__array_ufunc__` or `__array_function__`.

NumPy would call those methods as they are, and insist on a plain array. Here they are adapted first.
"""

from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from funcgrad.core import placement, tree
from funcgrad.core.origins import is_library
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Params
from funcgrad.numpy.arrays.array_likes import for_each_class, is_pandas

_PROTOCOLS = "__array_ufunc__", "__array_function__"
_DEPTH = 3  # how many objects deep a traced value is looked for

adapters: list[Callable[[Any], Any]] = []  # `adapt`'s `resolve`, which is in a higher layer


def _defines(kind: type, name: str) -> bool:
    return type(method := getattr(kind, name, None)) is FunctionType and not is_library(method.__globals__)


@for_each_class
def is_container(kind: type) -> bool:
    labelled = is_pandas(kind) or kind.__module__.startswith(("xarray.", "polars."))
    return not (labelled or issubclass(kind, np.ndarray)) and any(_defines(kind, n) for n in ("__array__", *_PROTOCOLS))


def _attributes(x: Any) -> list[Any]:
    slots = (name for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ()))
    return [] if callable(x) and not is_container(type(x)) else [
        *getattr(x, "__dict__", {}).values(), *(getattr(x, name, None) for name in slots)
    ]  # fmt: skip


def _holds_traced(values: Iterable[Any]) -> bool:
    for _ in range(_DEPTH + 1):
        if any(map(is_traced, values := tree.leaves([*values, None], lambda x: is_container(type(x))))):
            return True
        values = [part for x in values if not isinstance(x, np.ndarray) for part in _attributes(x)]
    return False


def _call(x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(x, name)
    return (adapters[0](method) if adapters else method)(*args, **kwargs)


def as_array(x: Any) -> Any:
    """What `__array__` gives for a container of traced values, or for each in a list. Any other value stays."""
    if type(x) in (list, tuple) and x and is_container(type(x[0])):
        return type(x)(map(as_array, x))
    if is_container(type(x)) and _defines(type(x), "__array__") and _holds_traced([x]):
        return _call(x, "__array__")
    return x


def among(args: Iterable[Any]) -> list[Any]:
    """The containers among some arguments, and in those lists that start with one."""
    found = []
    for x in args:
        if is_container(type(x)) and not placement.is_external(x):
            found.append(x)
        elif type(x) in (list, tuple) and x and is_container(type(x[0])):
            found += among(x)
    return found


def overridden(function: Any, args: Sequence[Any], kwargs: Params) -> Any:
    """What a container makes of a NumPy function or a ufunc's method on traced values, or else `NotImplemented`."""
    of_ufunc = type(ufunc := getattr(function, "__self__", None)) is np.ufunc
    if not of_ufunc and type(function) is not type(np.sum):
        return NotImplemented
    name = _PROTOCOLS[not of_ufunc]
    owners = {type(x): x for x in among(args) if _defines(type(x), name)}
    for kind in sorted(owners, key=lambda kind: any(other is not kind and issubclass(other, kind) for other in owners)):
        if not _holds_traced(args):
            break
        if of_ufunc:
            result = _call(owners[kind], name, ufunc, function.__name__, *args, **kwargs)
        else:
            types = (*owners, *[np.ndarray] * any(isinstance(x, np.ndarray) for x in args))
            result = _call(owners[kind], name, function, types, tuple(args), kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


def converted(function: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments, with arrays for the containers that `function` only converts. Others get a say in its result."""
    name = function.__name__
    own = ("__array_wrap__", *_PROTOCOLS, name, name.removeprefix("a"))  # `np.amax(x)` is `x.max()`
    converts = name.endswith("array")
    return tuple(
        x if not converts and any(hasattr(y, n) for y in among([x]) for n in own) else as_array(x) for x in args
    )

"""What a function can reach: its closure, its globals and their attributes."""

import collections
import contextvars
import dis
import functools
import gc
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from funcgrad.core.errors import TracingError, is_library
from funcgrad.core.tracer import TRACER_TYPES
from funcgrad.transforms.pickling import LocalFunction

_INERT = {int, float, complex, bool, str, bytes, type(None), np.float64, np.float32, np.int64, np.ufunc}
_HOLDERS = (
    *(tuple, list, dict, set, frozenset, collections.deque, functools.partial, property, staticmethod, classmethod),
    *(types.SimpleNamespace, types.GeneratorType, types.CellType, types.MappingProxyType, functools.cached_property),
    *(np.poly1d, np.vectorize, functools.partialmethod),
)
_HOLDING_LIBRARIES = (
    *("funcgrad.nn", "funcgrad.optim", "funcgrad.transforms.custom", "scipy", "pandas", "numpy.polynomial"),
    *("argparse", "collections", "configparser", "_thread", "weakref"),
)


class Lookup(NamedTuple):
    """The names that some code reads from a module's namespace."""

    namespace: dict[str, Any]
    names: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and modules that some code loads, and every name in it, with the strings that `getattr` may get."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    read = (op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME"))
    strings = (constant for constant in code.co_consts if type(constant) is str and constant.isidentifier())
    names = frozenset([*code.co_names, *strings])
    return frozenset(read).union(*(n for n, _ in inner)), names.union(*(n for _, n in inner))


def _used_by(f: types.FunctionType) -> list[Any]:
    cells = f.__closure__ or ()
    module = f.__globals__.get("__name__")
    if str(module).startswith("funcgrad."):  # ours never rebind a cell, so only what it holds can change
        return gc.get_referents(*cells)
    if is_library(module):
        return [f.__defaults__, f.__kwdefaults__, *cells]
    global_names, names = _names(f.__code__)
    lookup = Lookup(f.__globals__, tuple(names if "globals" in global_names else global_names))
    # By an `import` in the function's body. An attribute that is called `random` is not that module.
    imported = map(sys.modules.get, names if "random" in global_names else names - {"random"})
    return [f.__defaults__, f.__kwdefaults__, vars(f), *cells, lookup, *imported]


def is_holder(item: Any) -> bool:
    """Whether what `item` refers to is the user's to change."""
    kind = type(item)
    if kind is types.FunctionType:
        return not is_library(item.__globals__.get("__name__"))
    if issubclass(kind, _HOLDERS):
        return kind is not LocalFunction
    if kind.__name__ == "BlockValuesRefs":  # pandas lists a column's views here, so merely reading changes it
        return False
    return not issubclass(kind, type | types.ModuleType) and (
        not is_library(kind.__module__) or kind.__module__.startswith(_HOLDING_LIBRARIES)
    )


def _held_by(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind is types.FunctionType:
        return _used_by(item)
    if kind is LocalFunction:
        return (item.func,)
    if kind is Lookup:
        return map(item.namespace.get, item.names)
    if kind is np.ndarray:
        return item.flat if item.dtype.kind == "O" else ()
    if kind in TRACER_TYPES or issubclass(kind, types.ModuleType):
        return ()
    if issubclass(kind, type):
        return () if is_library(item.__module__) else (vars(item), *item.__bases__)
    if kind is contextvars.ContextVar:
        return (item.get(None),)
    if kind is weakref.ref:
        return (item(),)
    if is_holder(item):
        return gc.get_referents(item)
    if hasattr(kind, "__funcgrad_reaches__"):
        return item.__funcgrad_reaches__()
    return getattr(item, "__self__", None), getattr(item, "__func__", None), getattr(item, "__wrapped__", None)


def reachable(*roots: Any) -> Iterable[Any]:
    """The objects that `roots` can reach, apart from plain numbers and what libraries hold."""
    found: dict[int, Any] = {}
    pending, names = list(roots), set[str]()
    asked: dict[types.ModuleType, set[str]] = {}  # a module may be passed to any function, which may read its names
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind not in _INERT and id(item) not in found:
            found[id(item)] = item
            pending.extend(_held_by(item))
            if kind is types.FunctionType and is_holder(item):
                names |= _names(item.__code__)[1]
            elif issubclass(kind, types.ModuleType) and not is_library(item.__name__):
                asked[item] = set()
        for module, done in () if pending else asked.items():
            if new := names - done:
                pending.append(Lookup(vars(module), tuple(new)))
                done |= new
    return found.values()


def generator_states(items: Iterable[Any]) -> list[Callable[[], Any]]:
    """Functions that read the state of NumPy's global generator, and of each generator among `items`."""
    readers: list[Callable[[], Any]] = [lambda: pickle.dumps(np.random.get_state(legacy=False))]
    for item in items:
        if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            readers.append(item.getstate)
        elif isinstance(item, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
            readers.append(functools.partial(pickle.dumps, item))
    return readers


@contextmanager
def refusing_effects(transform: str, f: Callable[..., Any], *arguments: Any) -> Iterator[None]:
    """Raise if the block draws random numbers, or writes into a traced array that `f` closes over.

    Either would happen once, where the user means it to happen for each step or example.
    """
    closed_over = reachable(f)
    reached = [*closed_over, *reachable(*arguments)]
    readers = generator_states(reached)
    # Dask's threads draw from Python's global generator at any time, so there `f` is blamed only if it names that.
    if "distributed" not in sys.modules or any(x is random for x in reached):
        readers.append(random.getstate)
    arrays = [x.link.root if x.link else x for x in closed_over if type(x) in TRACER_TYPES]
    states, versions = [read() for read in readers], [x.version for x in arrays]
    yield
    if states != [read() for read in readers]:
        raise TracingError(
            f"the function drew random numbers under {transform}, which runs it once and would repeat the same draw. "
            "Draw the noise outside and pass it in as an argument."
        )
    if versions != [x.version for x in arrays]:
        refuse_write(transform)


def refuse_write(transform: str) -> NoReturn:
    raise TracingError(
        f"the function wrote into a traced array that it closes over, which {transform} cannot follow. Pass the "
        "array in and return it (in a loop, as part of the carry), or write into a .copy() of it."
    )

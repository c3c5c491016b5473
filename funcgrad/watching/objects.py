"""How to look inside each kind of object, without running any of its code."""

import collections
import contextlib
import functools
import gc
import os
import pathlib
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, KeysView
from typing import Any, NamedTuple

import numpy as np

from funcgrad.core.origins import Origin, origin_of_name
from funcgrad.watching.places import ABSENT, contents

DICTS = {dict, collections.OrderedDict, collections.defaultdict}
CONTAINERS = {list, set, collections.deque, *DICTS}
_METHOD_WRAPPERS = {property, staticmethod, classmethod}
IMMUTABLE = {
    *(tuple, frozenset, slice, *_METHOD_WRAPPERS, types.MethodType, types.MappingProxyType),
    *(types.MethodWrapperType, type({}.keys()), type({}.values()), type({}.items())),
}
CACHE = type(functools.cache(print))
_CACHE_CLASSES = [x for x in gc.get_referents(functools.cache(print)) if isinstance(x, type)]
# Packages that only display, log or import. Their state changes all the time, but affects no result.
SILENT_PACKAGES = {"logging", "warnings", "_py_warnings", "importlib", "IPython", "ipykernel", "matplotlib", "tqdm"}
# Their functions read every attribute of an argument.
REFLECTING_PACKAGES = {"copy", "copyreg", "dataclasses", "inspect", "string", "pickle", "_pickle", "attr", "attrs"}

_STATELESS_PACKAGES = SILENT_PACKAGES | {
    *("threading", "_thread", "concurrent", "multiprocessing", "asyncio", "io", "_io", "socket", "typing", "re"),
    *("_pytest", "optree", "llvmlite", "distributed"),
}
_STATELESS = (
    *(types.CodeType, types.FrameType, types.TracebackType, types.GenericAlias, pathlib.PurePath, range),
    type(np.sum),
    *(np.dtype, np.number, types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
)
_UNOBSERVED_PACKAGES = {*SILENT_PACKAGES, "funcgrad", "numpy", "pandas", "attr", "attrs", "optree", "llvmlite", "dask"}
# Merely reading a pandas object changes these classes' instances, and these attributes.
_PANDAS_BOOKKEEPING = {"BlockValuesRefs", "BlockPlacement"}
_PANDAS_CACHES = {"_cache", "_item_cache", "_cacher", "_is_copy", "str", "dt", "cat", "sparse", "plot"}
_OUR_HOLDERS = "funcgrad.nn", "funcgrad.optim", "funcgrad.scipy.sparse", "funcgrad.transforms.custom"
_PLAIN_BASES = object, threading.local
_COMPILED = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class that is written in Python has
# Their functions give another result each time.
_SOURCES_OF_CHANGE = {"time", "datetime", "_datetime", "uuid", "secrets", "_random"}


def is_source_of_change(x: Any, package: str) -> bool:
    return package in _SOURCES_OF_CHANGE or x is os.urandom or x is os.times


def is_observed(where: Origin) -> bool:
    """Whether this code is traced line by line. Other code is funcgrad's, or has no state that affects results."""
    return not where.standard and where.package not in _UNOBSERVED_PACKAGES


def class_origin(cls: type) -> Origin:
    where = origin_of_name(cls.__module__)
    if where.standard and not cls.__flags__ & _COMPILED and not _is_exported(cls):
        return Origin("")  # the user's: their module shadows a standard one, or `type(...)` made the class
    return where


def _is_exported(cls: type) -> bool:
    name = cls.__qualname__.partition(".")[0]
    return name in getattr(sys.modules.get(cls.__module__), "__dict__", (name,))


class Layout(NamedTuple):
    """How the instances of a class are read."""

    stateless: bool
    opaque: bool  # code that we do not follow may read any part of it
    named: bool  # code that we follow reads its attributes
    library: bool  # some of that code is an installed package's
    record: bool  # a transform that is given one reads all of its fields
    positions: tuple[int, ...]  # MRO indices of the traced classes. References would keep the classes alive
    has_slots: bool

    def followed(self, cls: type) -> list[type]:
        return [cls.__mro__[i] for i in self.positions]

    def slots(self, x: Any) -> dict[str, Callable[[], Any]]:
        members = (item for base in self.followed(type(x)) if self.has_slots for item in vars(base).items())
        slots = ((name, member) for name, member in members if type(member) is types.MemberDescriptorType)
        return {name: functools.partial(_slot_value, slot, x) for name, slot in slots}


_layouts: weakref.WeakKeyDictionary[type, Layout] = weakref.WeakKeyDictionary()


def layout(cls: type) -> Layout:
    try:
        return _layouts[cls]
    except KeyError:
        return _layouts.setdefault(cls, _layout(cls))
    except TypeError:  # its metaclass has no hash
        return _layout(cls)


def is_namespace(cls: type) -> bool:
    return cls is types.SimpleNamespace or (cls.__module__, cls.__name__) == ("argparse", "Namespace")


def _has_own_state(base: type) -> bool:
    """Whether a base class may keep state of its own. A mixin does not, nor does a plain namespace of attributes."""
    if any(base is x for x in _PLAIN_BASES) or is_namespace(base):
        return False
    return "__init__" in vars(base) or "__new__" in vars(base) or bool(base.__flags__ & _COMPILED)


def _is_shared_variable(cls: type) -> bool:
    return cls is threading.local or cls is threading.Event or cls.__module__ == "multiprocessing.sharedctypes"


def _layout(cls: type) -> Layout:
    bases = cls.__mro__
    origins = [*map(class_origin, bases)]
    followed = tuple(i for i, base in enumerate(bases) if is_observed(origins[i]) and not base.__flags__ & _COMPILED)
    opaque = any(_has_own_state(base) for i, base in enumerate(bases) if i not in followed)
    stateless = (
        issubclass(cls, _STATELESS)
        or (origins[0].package in _STATELESS_PACKAGES and not _is_shared_variable(cls))
        or (origins[0].package == "funcgrad" and not cls.__module__.startswith(_OUR_HOLDERS))
        or cls.__name__ in _PANDAS_BOOKKEEPING
    )
    library = any(origins[i].package for i in followed)
    record = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__")
    has_slots = any(vars(bases[i]).get("__slots__") for i in followed)
    return Layout(stateless, opaque, bool(followed) or not opaque, library, record, followed, has_slots)


def special_methods(cls: type) -> list[str]:
    members = list(vars(cls).items())
    return [name for name, x in members if name[:2] == "__" and (callable(x) or type(x) in _METHOD_WRAPPERS)]


def _slot_value(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return ABSENT


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def lacks(members: Any, names: frozenset[str]) -> bool:
    return members.keys().isdisjoint(names)


def count(members: Any) -> int:
    return len(members.keys())


def keys(x: dict[Any, Any]) -> list[Any]:
    return list(collections.OrderedDict.keys(x) if isinstance(x, collections.OrderedDict) else dict.keys(x))


def entries(x: np.ndarray) -> list[Any]:
    """The shape and the entries of an array that holds Python objects, perhaps in some of its fields."""
    if x.dtype.names is None:
        return [*x.shape, *x.ravel().tolist()]
    return [item for name in x.dtype.names for item in entries(x[name])]


def addresses(x: np.ndarray, kept: np.ndarray) -> Hashable:
    """An object array's pointers, as a quick summary. `kept` is a copy that keeps those addresses from being reused."""
    return np.ndarray.tobytes(x), x.shape


def is_from_pandas(cls: type) -> bool:
    return any(class_origin(base).package == "pandas" for base in cls.__mro__)


def pandas_parts(x: Any) -> list[Any]:
    """What one of pandas' objects holds, without what it has only cached."""
    if type(x).__name__.endswith("BlockManager"):
        return [*x.axes, *x.blocks]
    attributes = attribute_dict(x)
    named = (part for item in (attributes or {}).items() if item[0] not in _PANDAS_CACHES for part in item)
    return [*named, *(part for part in gc.get_referents(x) if type(part) is not dict and part is not None)]


def memory_of(x: Any) -> np.ndarray | None:
    """An object's raw memory as an array, if it exposes that through the buffer protocol or DLPack."""
    if issubclass(type(x), np.void):
        return np.frombuffer(x.tobytes(), np.uint8)
    with contextlib.suppress(TypeError, ValueError, BufferError, RuntimeError):
        return np.from_dlpack(x) if hasattr(type(x), "__dlpack__") else np.asarray(memoryview(x))
    return None


def memory_contents(x: Any) -> Hashable:
    return None if (memory := memory_of(x)) is None else contents(memory)


class ThreadAttributes:
    """The attributes that a `threading.local` has in whichever thread asks."""

    def __init__(self, local: threading.local) -> None:
        self._local = local

    def get(self, name: str, default: Any) -> Any:
        return vars(self._local).get(name, default)

    def keys(self) -> KeysView[str]:
        return vars(self._local).keys()


def attribute_dict(x: Any) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def referent(weak: Any) -> Any:
    if type(weak) not in weakref.ProxyTypes:
        return weakref.ref.__call__(weak)
    with contextlib.suppress(ReferenceError, AttributeError):
        return weak.__sizeof__.__self__  # a proxy forwards attributes, so a bound method reveals its referent
    return None


def cache_entries(cache: Any) -> list[Any]:
    """The keys and results that a `functools.lru_cache` holds, with its function."""
    own = attribute_dict(cache)
    parts = [x for x in gc.get_referents(cache) if x is not own and not any(x is y for y in _CACHE_CLASSES)]
    table = next((x for x in reversed(parts) if type(x) is dict), {})
    return [*(x for x in parts if x is not table), *table, *table.values()]


def cache_calls(cache: Any) -> int:
    info = cache.cache_info()
    return info.hits + info.misses


def forget_unused(cache: Any, entries: dict[int, Any], calls: int) -> None:
    """Remove from `entries` those that a bounded `lru_cache` cannot have used since its call count was `calls`.

    This relies on `cache_entries` listing keys and results from least to most recently used.
    """
    size, since = cache.cache_info().currsize, cache_calls(cache) - calls
    if cache.cache_info().maxsize and since >= 0:
        parts, unused = cache_entries(cache), 2 * max(size - since, 0)
        used = {*map(id, parts[unused : 2 * size])}
        for key in {*map(id, parts[:unused])} - used:
            entries.pop(key, None)


def still_holds(cache: Any, entries: dict[int, Any]) -> bool:
    return entries.keys() <= set(map(id, cache_entries(cache)))

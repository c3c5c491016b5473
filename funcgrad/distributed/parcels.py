"""Snapshots of data and of functions, as they travel to the workers."""

import importlib
import os
import pickle
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from types import FunctionType
from typing import Any, TypeAlias

import cloudpickle

from funcgrad.core.origins import origin_of_name
from funcgrad.pickling.functions import goes_by_name
from funcgrad.pickling.sources import Sources
from funcgrad.transforms.foreign import ForeignPrimitive
from funcgrad.watching.reads import Reads, reachable

_INTERPRETER = uuid.uuid4()  # with the process's id, since a fork inherits it
_ABSENT = object()
_patches: list[tuple[Any, str, Any, Any]] = []  # a holder, a name, and its old and new values

# A module's name or a class, one of its variables, and the pickled value.
Setting: TypeAlias = tuple[str | type, str, bytes]


class Parcel:
    """A value as it is now. Dask sends arrays later and without a copy, so it would see the user's later writes."""

    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._head = cloudpickle.dumps(value, buffer_callback=buffers.append)
        self._buffers = [bytes(buffer.raw()) for buffer in buffers]

    def open(self) -> Any:
        """The value. Its arrays are views of the parcel, which the worker keeps anyway."""
        return pickle.loads(self._head, buffers=self._buffers)


def with_forward_rules(*roots: Any) -> list[Any]:
    """`roots`, and the forward rules of the primitives that they use, which tracing has no need to reach."""
    found = {id(root): root for root in roots}
    while True:
        reached = reachable(*found.values()).objects.values()
        rules = [vars(x)["__wrapped__"] for x in reached if isinstance(x, ForeignPrimitive)]
        if all(id(rule) in found for rule in rules):
            return list(found.values())
        found.update((id(rule), rule) for rule in rules)


def _is_users_import(name: str) -> bool:
    """Whether workers import this module, and it is the user's own rather than an installed package."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and name != "__main__" and not origin_of_name(name).package


def _is_plain(attribute: Any) -> bool:
    return type(attribute) is FunctionType or not hasattr(attribute, "__get__")


def _settings(reads: Reads) -> Iterator[Setting]:
    """The variables that are read from imported modules and classes. A pickle holds only the names of those."""
    variables: dict[tuple[str | type, str], Any] = {}
    for (_, name), namespace in reads.globals_read.items():
        if name in namespace and _is_users_import(module := namespace.get("__name__", "")):
            variables[module, name] = namespace[name]
    for x in reads.objects.values():
        if isinstance(x, type) and goes_by_name(x) and _is_users_import(x.__module__):
            variables |= {(x, name): value for name, value in vars(x).items() if _is_plain(value)}
    for (owner, name), value in variables.items():
        reserved = name.startswith("_") and name.endswith("_") and name != "__call__"
        if not reserved and (pickled := _pickled(value)):
            yield owner, name, pickled


def _pickled(value: Any) -> bytes | None:
    with suppress(Exception):  # a lock or a library's handle, of which each process has its own
        return cloudpickle.dumps(value)
    return None


def apply_settings(settings: Iterable[Setting]) -> None:
    """Give imported modules and classes the client's values. Equal ones stay, and so keep their identity."""
    for owner, name, pickled in settings:
        holder = importlib.import_module(owner) if isinstance(owner, str) else owner
        old = vars(holder).get(name, _ABSENT)
        if old is _ABSENT or _pickled(old) != pickled:
            setattr(holder, name, new := pickle.loads(pickled))
            if callable(old) or (old is _ABSENT and isinstance(holder, type)):
                _patches.append((holder, name, old, new))


def undo_patches() -> None:
    """Take back the settings that no later one could: those that hide what is found by name or is inherited."""
    while _patches:
        holder, name, old, new = _patches.pop()
        if vars(holder).get(name) is not new:  # its module has been loaded again
            continue
        if old is _ABSENT:
            delattr(holder, name)
        else:
            setattr(holder, name, old)


def _process() -> tuple[uuid.UUID, int]:
    return _INTERPRETER, os.getpid()


def pack_code(*roots: Any) -> bytes:
    """Functions and classes, with their source and the variables that they read.

    No two results are equal, because the names in a pickle may mean something else once a module is loaded again.
    """
    everything = with_forward_rules(*roots)
    reads = reachable(*everything)
    names = {x.__module__ for x in reads.objects.values() if isinstance(x, FunctionType | type)}
    with ExitStack() as stack:
        for name in names - cloudpickle.list_registry_pickle_by_value():
            if name in sys.modules and getattr(sys.modules[name], "__spec__", True) is None:  # as under `runpy`
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return cloudpickle.dumps((roots, Sources(*everything), list(_settings(reads)), _process(), uuid.uuid4()))


def unpack_code(code: bytes) -> tuple[tuple[Any, ...], list[Setting], bool]:
    """The roots, the settings, and whether another process packed them."""
    roots, sources, settings, sender, _ = pickle.loads(code)
    sources.restore(*with_forward_rules(*roots))
    return roots, settings, sender != _process()

"""Noticing that something a compiled function can reach has changed since it was traced."""

import array
import contextvars
import gc
import itertools
import operator
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from funcgrad.core.constants import COPY_LIMIT, fingerprint, unwritable
from funcgrad.core.devices import is_device_array
from funcgrad.transforms.reach import Lookup, is_holder, reachable

_SEPARATOR = [object()]  # so that an item cannot move from one holder to the next unseen
_BUFFERS = {bytearray, array.array}


def _contents(x: Any) -> Hashable:
    if type(x) in _BUFFERS:
        return bytes(x)
    return (x.tobytes(), x.shape, x.dtype) if x.nbytes <= COPY_LIMIT or x.dtype.kind not in "biufc" else fingerprint(x)


class Watch:
    """The walk is done once. A check is then a few passes in C over what it found."""

    def __init__(self, *roots: Any) -> None:
        items = list(reachable(*roots))
        lookups = [item for item in items if type(item) is Lookup]
        self._namespaces = [lookup.namespace for lookup in lookups for _ in lookup.names]
        self._names = [name for lookup in lookups for name in lookup.names]
        holders = [item for item in items if is_holder(item) and not isinstance(item, tuple)]
        self._holders = [x for holder in holders for x in (holder, _SEPARATOR)]
        self._dicts = [item for item in holders if isinstance(item, dict)]
        self._locals = [item for item in items if issubclass(type(item), contextvars.ContextVar | threading.local)]
        arrays = [item for item in items if issubclass(type(item), np.ndarray)]
        self._read_only = [*filter(unwritable, arrays)]
        self._arrays = [*itertools.filterfalse(unwritable, arrays), *(x for x in items if type(x) in _BUFFERS)]
        self._on_device = any(map(is_device_array, items))  # hashing it would copy it to the host
        self._objects, self._contents = self._read_objects(), [*map(_contents, self._arrays)]

    def _read_objects(self) -> list[Any]:
        objects = gc.get_referents(*self._holders)
        objects += map(dict.get, self._namespaces, self._names)
        if self._dicts:
            objects += itertools.chain(*self._dicts)
        for local in self._locals:  # what these hold depends on who is calling
            objects += [local.get(None)] if type(local) is contextvars.ContextVar else vars(local).values()
        return objects

    def changed(self) -> bool:
        objects = self._read_objects()
        if len(objects) != len(self._objects) or not all(map(operator.is_, objects, self._objects)):
            return True
        if self._on_device or (self._read_only and not all(map(unwritable, self._read_only))):
            return True
        return bool(self._arrays) and [*map(_contents, self._arrays)] != self._contents

"""The state within a block's reach, which code without hooks can change: a property, an operator, a callback."""

import collections
import functools
import io
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from funcgrad.adaptation import callees
from funcgrad.adaptation.staging.state import Record, entries, is_number
from funcgrad.core.journal import Unstageable
from funcgrad.core.origins import is_library

_MAX_ITEMS = 1000  # every block copies what it watches, so it takes only the nearest items and attributes


def records(body: Any) -> dict[int, Record]:
    """A record of each variable, container and object of the user's that a function leads to, by id."""
    found: dict[int, Record] = {}
    seen: set[int] = set()
    pending = collections.deque([("", body)])
    room = _MAX_ITEMS
    while pending:
        name, x = pending.popleft()
        if id(x) in seen or is_number(x) or (isinstance(x, list | dict | tuple) and len(x) > room):
            continue
        seen.add(id(x))
        if isinstance(x, Iterator) and not isinstance(x, io.IOBase):  # what is taken from it cannot be put back
            raise Unstageable(f"it uses the iterator `{name}`")
        if type(x) is FunctionType:
            for variable, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
                value = entries(cell).get(None)
                if not (is_library(x.__globals__) or variable.startswith("<")):
                    found[id(cell)] = Record(cell, variable)
                    pending.append((variable, value))
                elif type(value) is FunctionType:
                    pending.append((variable, value))
        elif isinstance(x, list | dict) or (room > 0 and _is_users_object(x)):
            found[id(x)] = record = Record(x)
            room -= len(record.before)
            pending += [(key if _is_users_object(x) else name, value) for key, value in record.before.items()]
        else:
            pending += [(name, part) for part in _parts(x)]
            room -= len(_parts(x))
    return found


def _is_users_object(x: Any) -> bool:
    return not isinstance(x, type | tuple) and callees.is_users_class(type(x))


def _parts(x: Any) -> tuple[Any, ...]:
    if type(x) is functools.partial:
        return x.func, *x.args, *x.keywords.values()
    if type(x) in (MethodType, BuiltinFunctionType):
        return (x.__self__,)
    return x if isinstance(x, tuple) else ()


def has_changed(record: Record) -> bool:
    """An attribute that only gets its first value is a cache, which may stay."""
    if isinstance(record.holder, list | dict):
        return bool(record.changes()) or record.is_reordered()
    return any(record.before.get(key) is not None for key in record.changes())

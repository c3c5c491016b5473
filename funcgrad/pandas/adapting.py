"""pandas' functions and methods as `fg.adapt` runs them: a plain Series or DataFrame can then take traced arguments."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from funcgrad.core.tracer import is_traced, running
from funcgrad.numpy.arrays.untraced import adopted, first_traced, lend
from funcgrad.ops.reuse import Box, other_references
from funcgrad.pandas import storage, tables
from funcgrad.pandas.storage import TABLES, promoted, settled

_CONSTRUCTORS = {pd.Series: storage.new_series, pd.DataFrame: storage.new_frame}


def adapted_call(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tuple(map(lend, args)), {name: lend(x) for name, x in kwargs.items()}
    owner, name = getattr(callee, "__self__", None), getattr(callee, "__name__", "")
    if not running.get():
        return callee(*args, **kwargs)
    if (callee is pd.isna or callee is pd.notna) and args and is_traced(args[0]):
        return args[0] != args[0] if callee is pd.isna else args[0] == args[0]
    # A new object is promoted at once, so that traced values can be written into it.
    if isinstance(callee, type) and callee in _CONSTRUCTORS:
        return _CONSTRUCTORS[callee](*args, **kwargs)
    if type(owner) in TABLES or isinstance(owner, tables.TracedSeries | tables.TracedFrame):
        given = [*args, *kwargs.values()]
        given += [x for mapping in given if isinstance(mapping, dict) for x in mapping.values()]
        if name == "map" and args and isinstance(args[0], dict) and first_traced(given) is not None:
            args = storage.new_series(args[0]), *args[1:]
        if name == "copy":
            return promoted(callee(*args, **kwargs))
        if name == "insert" and first_traced(given) is not None:
            return tables.TracedFrame.insert(owner, *args, **kwargs)
        in_place = kwargs.get("inplace") or name in ("pop", "update", "isetitem")
        if not in_place and (name == "assign" or first_traced([owner, *given]) is not None):
            callee = getattr(promoted(owner), name, callee)
    result = Box(callee(*args, **kwargs))
    return adopted(result) if result.value is owner or not isinstance(result.value, TABLES) else settled(result.value)


def write_target(box: Box) -> Any:
    """A local variable's Series or DataFrame, promoted if no alias would then miss a write."""
    private = running.get() and type(box.value) in TABLES and other_references(box) == 1
    return promoted(box.value) if private else box.value

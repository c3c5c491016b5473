"""Writing in place where nothing else can see it, so that filling an array costs only as much as is written.

Values are immutable as long as anything refers to them: a tape, a view, another handle or the caller.
Reference counts say when nothing does.
"""

import math
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import numpy as np

from funcgrad.core import placement
from funcgrad.core.scopes import Setting
from funcgrad.core.tracer import TRACER_TYPES
from funcgrad.core.types import Array, Shape
from funcgrad.ops.masks import Masked

SMALL = 512  # entries, below which a copy is quicker than the bookkeeping

# It holds the arrays too, or a new one could take the id of one that the write has dropped.
_given_up: ContextVar[Mapping[int, Array]] = ContextVar("given_up", default=MappingProxyType({}))


class Box:
    """Holds a value in place of a local variable, whose references cannot be counted."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def _references(holder: Any, field: str) -> int:
    return sys.getrefcount(getattr(holder, field))


_ONE = _references(Box([]), "value")


def other_references(holder: Any, field: str = "value") -> int:
    """How many references there are to what `holder` keeps in `field`, besides that one."""
    return _references(holder, field) - _ONE


# Where each kind of holder keeps its arrays.
_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys(TRACER_TYPES, ("value", "payload")),
    Masked: ("value", "mask"),
    Box: ("value",),
}


def sole_arrays(holder: Any) -> dict[int, Array]:
    """The plain arrays by id, at every level of a handle or a box, that only it can reach."""
    found, pending = {}, [holder]
    for item in pending:
        may_write = item.flags.writeable if type(item) is np.ndarray else type(item) in placement.external_types
        if may_write and item.base is None:
            found[id(item)] = item
        pending += [getattr(item, field) for field in _FIELDS.get(type(item), ()) if not other_references(item, field)]
    return found


def giving_up(holder: Any, shape: Shape, write: Callable[..., Any], *args: Any, **params: Any) -> Any:
    """Call `write`, letting it overwrite what only `holder` can reach. The caller must not read that again."""
    if math.prod(shape) <= SMALL:
        return write(*args, **params)
    with Setting(_given_up, sole_arrays(holder)):
        return write(*args, **params)


def is_given_up(x: Array) -> bool:
    return id(x) in _given_up.get()


def reused_or_copied(x: np.ndarray) -> np.ndarray:
    """`x` itself if it has been given up, and otherwise a copy."""
    return x if is_given_up(x) else np.array(x, order="C" if 0 in x.strides else "K")


def detached(part: Any) -> Array:
    """A new part of an array, with copies in place of its views, so that the array stays its holder's alone."""
    if type(part) is np.ndarray or type(part) in placement.external_types:
        return part if part.base is None else part.copy("K")
    for field in _FIELDS.get(type(part), ()):
        setattr(part, field, detached(getattr(part, field)))
    return part

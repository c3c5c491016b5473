"""Flat lists of values and derivatives, as the rules of transforms pass them around."""

import itertools
from collections.abc import Iterable
from typing import TypeVar

from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.masks import Derivative

T = TypeVar("T")


def chosen(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return list(itertools.compress(items, flags))


def spread(items: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """The inverse of `chosen`, with None in the gaps."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def unmasked(ds: Iterable[Derivative]) -> list[Array]:
    """Derivatives as arrays, with None still standing for zero."""
    return [None if d is None else masks.dense(d) for d in ds]

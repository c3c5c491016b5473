"""The operations with which a program checks that it is on the path that it was traced for."""

from typing import Any

import numpy as np

from funcgrad.core.errors import Source
from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType

TITLE = "another path"  # of a guard in a plan


class OffPath(Exception):
    """A guard has failed. `jit` catches it, and its arguments are what needed the value and the user's line."""


def _check(ok: Array, *, use: str, source: Source | None) -> Array:
    if not np.all(ok):
        raise OffPath(use, source)
    return np.True_


def _lower(e: Emitter, ok: Lazy, *, use: str, source: Source | None) -> Lazy:
    e.require(ok, lambda: _check(False, use=use, source=source), TITLE)
    return e.empty(ArrayType((), np.dtype(bool)))  # nothing reads it


# `jit` takes guards out of a graph before any transform sees it, so these rules only make the primitive complete.
guard: Primitive = Primitive(
    "guard.check",
    _check,
    shape=lambda ok, **_: ArrayType((), np.dtype(bool)),
    batch=lambda batched, ok, **params: np.broadcast_to(guard(ok, **params), ok.shape[:1]),
    vjps=(),
    jvp=lambda tangents, ok, **params: (guard(ok, **params), None),
    lower=_lower,
    effect=True,
)


def _positions(mask: Any, *, count: int) -> Array:
    # Where the count was checked by another program, a mask of rounded numbers may differ from the one checked.
    if mask.ndim == 1:
        found = mask.nonzero()[0]
        fits = len(found) == count
    else:
        found, fits = mask.nonzero()[-1], (mask.sum(-1) == count).all()
    if not fits:
        raise OffPath("the count of a mask", None)
    return found.reshape(*mask.shape[:-1], count)


def _lower_positions(e: Emitter, mask: Lazy, *, count: int) -> Lazy:
    _lower(e, e.expand(lambda mask: np.sum(mask, -1) == count, mask), use="the count of a mask", source=None)
    return e.positions(mask, count)


# Where a mask is true along its last axis, given that it is so `count` times.
positions: Primitive = Primitive(
    "mask.positions",
    _positions,
    shape=lambda mask, count: ArrayType((*mask.shape[:-1], count), np.dtype(np.intp)),
    batch=lambda batched, mask, count: positions(mask, count=count),
    vjps=(),
    jvp=lambda tangents, mask, count: (positions(mask, count=count), None),
    lower=_lower_positions,
)

"""Lengths that may be traced, and Python's and NumPy's rules for them. Whatever is proved needless is not staged."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from funcgrad.adaptation.staging import blocks
from funcgrad.adaptation.staging.raises import raise_unless
from funcgrad.adaptation.staging.sequences import INDEX
from funcgrad.adaptation.staging.slices.bounds import at_most, difference, equal, simplified
from funcgrad.core.errors import TracingError
from funcgrad.core.journal import Unstageable
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops import arithmetic, checks
from funcgrad.ops.casts import cast

_HUGE = 2**61  # beyond any length, and safe to add one to


class Extent(NamedTuple):
    """An axis's `size`, a Python int or a traced int64, and the `most` that it can be, which may be infinite."""

    size: Array
    most: float
    usual: int | None = None  # of a slice `i : i + n`, the size when neither end is clamped


def extent(size: Array, most: float = math.inf) -> Extent:
    return Extent(size := simplified(size), min(most, difference(size)[1]))


def refuse(what: str) -> NoReturn:
    """`what` starts a sentence whose object is the slice."""
    reason = f"{what} an array whose length is traced"
    if blocks.current.get():
        raise Unstageable(reason)
    raise TracingError(
        f"funcgrad cannot follow this code, because {reason}. Reduce the array, assign it into another, or index with "
        "i + np.arange(n)."
    )


def require(ok: Any, kind: type[Exception], message: str) -> None:
    if is_traced(ok):
        raise_unless(ok, kind, message)
    elif not ok:
        raise kind(message)


def require_equal(a: Array, b: Array, message: str, kind: type[Exception] = ValueError) -> None:
    if not equal(a, b):
        require(a == b, kind, message)


def integer(x: Any) -> Array:
    """An index or a bound, as a Python int or a traced int64."""
    if not is_traced(x):
        return max(-_HUGE, min(operator.index(x), _HUGE))
    if x.shape or x.dtype.kind not in ("biu" if x.weak else "iu"):
        raise TypeError("slice indices must be integers or None or have an __index__ method")
    return simplified(cast(x, INDEX)[()] if isinstance(x, np.ndarray) else cast(x, INDEX))


def smaller(a: Array, b: Array) -> Array:
    return a if at_most(a, b) else b if at_most(b, a) else arithmetic.minimum(a, b)


def larger(a: Array, b: Array) -> Array:
    return b if at_most(a, b) else a if at_most(b, a) else arithmetic.maximum(a, b)


def _if_negative(x: Array, then: Array, otherwise: Array) -> Array:
    return (
        otherwise
        if at_most(0, x)
        else then
        if at_most(x, -1)
        else cast(arithmetic.where(x < 0, then, otherwise), INDEX)
    )


def offset(start: Array, step: Array, k: Array) -> Array:
    """`start + step * k`."""
    k = k if type(step) is int and step == 1 else step * k
    return k if type(start) is int and start == 0 else start if type(k) is int and k == 0 else start + k


def position(i: Array, size: Array) -> Array:
    """An index, checked and counted from the front."""
    if not (at_most(-size, i) and at_most(i, size - 1)):
        if is_traced(i) and not is_traced(size):
            checks.check_index(i, size=size)
        else:
            require((i < size) & (i >= -size), IndexError, "an index is out of bounds for its axis")
    return simplified(_if_negative(i, i + size, i))


def sliced(key: slice, of: Extent) -> tuple[Array, Array, Extent]:
    """The start, the step and the extent of a slice, as `slice.indices` has them."""
    first, last, step = (None if x is None else integer(x) for x in (key.start, key.stop, key.step))
    if not at_most(1, step := 1 if step is None else step):
        require(step != 0, ValueError, "slice step cannot be zero")
    if first is None and last is None and type(step) is int and abs(step) == 1:
        return (0 if step > 0 else simplified(of.size - 1)), step, of
    low = _if_negative(step, -1, 0)
    high = offset(low, 1, of.size)

    def clamped(bound: Array) -> Array:
        return smaller(bound if at_most(0, bound) else larger(_if_negative(bound, bound + of.size, bound), low), high)

    start = _if_negative(step, high, low) if first is None else clamped(first)
    stop = _if_negative(step, low, high) if last is None else clamped(last)
    span = larger(_if_negative(step, start - stop, stop - start), 0)
    size = span if type(step) is int and abs(step) == 1 else -(-span // abs(step))
    usual = None
    if first is not None and last is not None and type(step) is int and len({*difference(last, first)}) == 1:
        usual = len(range(0, int(difference(last, first)[0]), step))
    return simplified(start), step, extent(size, of.most)._replace(usual=usual)


def is_one(x: Extent) -> bool:
    return type(x.size) is int and x.size == 1


def _joined(a: Extent, b: Extent, kind: type[Exception]) -> Extent:
    if is_one(b) or equal(a.size, b.size):
        return a
    if is_one(a):
        return b
    require((a.size == b.size) | (a.size == 1) | (b.size == 1), kind, "operands could not be broadcast together")
    if type(a.size) is int or type(b.size) is int:
        return a if type(a.size) is int else b
    size = arithmetic.where(a.size == 1, b.size, a.size)
    return Extent(size, max(a.most, b.most), a.usual if a.usual == b.usual else None)


def broadcast(shapes: Sequence[Sequence[Extent]], kind: type[Exception] = ValueError) -> tuple[Extent, ...]:
    columns = ([x[axis] for x in shapes if len(x) >= -axis] for axis in range(-max(map(len, shapes)), 0))
    return tuple(functools.reduce(lambda a, b: _joined(a, b, kind), column) for column in columns)

"""What a `for` loop runs over, as a counter and the item at each of its values."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from funcgrad.adaptation import hooks
from funcgrad.adaptation.staging.branches import is_abstract
from funcgrad.adaptation.staging.raises import raise_unless
from funcgrad.adaptation.staging.state import root_of
from funcgrad.core.types import Array, type_of
from funcgrad.ops import arithmetic
from funcgrad.ops.casts import cast, weaken

INDEX = np.dtype(np.int64)
ENDLESS = 2**61  # the count of a loop that only a `break` or a `return` ends


class Counted(NamedTuple):
    """The items `item(i) for i in range(start, stop, step)`. The bounds are int64, and may be traced."""

    start: Array
    stop: Array
    step: int
    item: Callable[[Array], Any]

    @property
    def count(self) -> Array:  # type: ignore[override]
        span = (self.stop - self.start) if self.step > 0 else (self.start - self.stop)
        return arithmetic.maximum(span if abs(self.step) == 1 else (span + (abs(self.step) - 1)) // abs(self.step), 0)

    def nth(self, k: Array) -> Any:
        return self.item(
            k if type(self.start) is np.int64 and (self.start, self.step) == (0, 1) else self.start + k * self.step
        )


def _first(count: Array, nth: Callable[[Array], Any]) -> Counted:
    return Counted(np.int64(0), cast(count, INDEX), 1, nth)


def _range(*bounds: Any) -> Counted | None:
    if not 1 <= len(bounds) <= 3 or not all(isinstance(x, int | np.integer) for x in bounds):
        return None
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    start, stop = cast(start, INDEX), cast(stop, INDEX)
    if not is_abstract(step):
        return Counted(start, stop, int(step), weaken) if step else None
    raise_unless((step := cast(step, INDEX)) != 0, ValueError, "range() arg 3 must not be zero")
    return _first(-((start - stop) // step), lambda k: weaken(start + k * step))


def _count(start: Any = 0, step: Any = 1) -> Counted | None:
    if not (isinstance(start, int) and isinstance(step, int)):
        return None
    return _first(np.int64(ENDLESS), lambda k: start + weaken(k) * step)


def _enumerate(iterable: Any, start: Any = 0) -> Counted | None:
    inner = counted(iterable)
    return inner and _first(inner.count, lambda k: (weaken(k + start), inner.nth(k)))


def _zip(*iterables: Any, strict: bool = False) -> Counted | None:
    parts: list[Any] = [*map(counted, iterables)]
    if not parts or any(part is None for part in parts):
        return None
    counts = [part.count for part in parts]
    if strict and (any(map(is_abstract, counts)) or len(set(counts)) > 1):
        return None
    return _first(functools.reduce(arithmetic.minimum, counts), lambda k: tuple(part.nth(k) for part in parts))


def _reversed(sequence: Any) -> Counted | None:
    inner = counted(sequence)
    return inner and Counted(inner.count - 1, np.int64(-1), -1, inner.nth)


def _product(*iterables: Any) -> Counted | None:
    parts: list[Any] = [*map(counted, iterables)]
    if not all(isinstance(x, range) or getattr(x, "callee", None) is range for x in iterables) or None in parts:
        return None
    counts = [part.count for part in parts]

    def nth(k: Array) -> tuple[Any, ...]:
        items = []
        for part, count in zip(parts[::-1], counts[::-1], strict=True):
            items.append(part.nth(k % count))
            k = k // count
        return tuple(items[::-1])

    return _first(functools.reduce(arithmetic.multiply, counts, np.int64(1)), nth)


def _ndindex(*shape: Any) -> Counted | None:
    return _product(*(Call(range, (n,), {}) for n in (shape[0] if shape and type(shape[0]) is tuple else shape)))


_BY_CALLEE: dict[int, Callable[..., Counted | None]] = {
    id(callee): rule
    for callee, rule in [
        *((range, _range), (enumerate, _enumerate), (zip, _zip), (reversed, _reversed)),
        *((itertools.product, _product), (itertools.count, _count), (np.ndindex, _ndindex)),
    ]
}


class Call:
    """A call of `range`, `zip` or the like in a loop's header, which is made only if the loop is not compiled."""

    def __init__(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.callee, self.args, self.kwargs = callee, args, kwargs

    def made(self) -> Iterable[Any]:
        return self.callee(*map(made, self.args), **self.kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.made())


def made(x: Any) -> Any:
    return x.made() if type(x) is Call else x


def is_sequence_maker(callee: Any) -> bool:
    return id(callee) in _BY_CALLEE


def counted(x: Any) -> Counted | None:
    """An iterable as a counter, or None if its items can only be had one after another."""
    if type(x) is Call:
        known = x.kwargs.keys() <= {"start", "strict"} and (not x.kwargs or x.callee in (enumerate, zip))
        return _BY_CALLEE[id(x.callee)](*x.args, **x.kwargs) if known else None
    if type(x) is range:
        return _range(x.start, x.stop, x.step) if max(abs(x.start), abs(x.stop)) < 2**62 else None
    if hasattr(x, "__funcgrad_length__"):
        return _first(x.__funcgrad_length__(), lambda k: x[weaken(k)])
    if (root_of(x) is not None and x.shape and type_of(x).dtype.kind in "biufc") or hooks.is_table(x):
        return _first(len(x), lambda k: hooks.indexable(x)[weaken(k)])
    return None

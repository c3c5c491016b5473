"""Python's functions that branch on a number or make an integer of it, for abstract values."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.adaptation import hooks
from funcgrad.adaptation.staging.blocks import Scope
from funcgrad.adaptation.staging.branches import choice, is_abstract, truth
from funcgrad.adaptation.staging.errors import raise_unless
from funcgrad.adaptation.staging.sequences import INDEX, counted
from funcgrad.adaptation.staging.state import is_number, kind_of, root_of
from funcgrad.adaptation.staging.statements import for_loop, total
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops import arithmetic, logic
from funcgrad.ops.casts import cast, weaken


def _picked(better: Any, new: Any, best: Any) -> Any:
    if is_traced(better := truth(better)) and all(is_number(x) and root_of(x) is None for x in (new, best)):
        if kind := kind_of(new).joined(kind_of(best)):
            return kind.dressed(arithmetic.where(better, kind.converted(new), kind.converted(best)))
    return choice(better, lambda: new, lambda: best)


def _extreme(original: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """The first of equal items wins, as in Python."""

    def extreme(*args: Any, **options: Any) -> Any:
        if options.keys() - {"default"} or not args:
            return original(*args, **{name: hooks.resolve(x) if name == "key" else x for name, x in options.items()})
        if len(args) == 1 and (is_traced(args[0]) or hasattr(args[0], "__funcgrad_length__")) and not options:
            items = counted(args[0])
            if items and (is_abstract(items.stop) or items.stop):
                return _of_array(args[0], beats)
        found = list(args[0]) if len(args) == 1 else args
        if not found:
            return original(found, **options)
        return functools.reduce(lambda best, new: _picked(beats(new, best), new, best), found)

    return extreme


def _of_array(x: Any, beats: Callable[[Any, Any], Any]) -> Any:
    best = x[0]

    def step(new: Any) -> None:
        nonlocal best
        best = _picked(beats(new, best), new, best)

    for_loop(x, step, None, Scope(lambda: best, lambda: best), False)
    return best


def _to_integer(
    original: Callable[..., Any], rounded: Callable[[Array], Array], dress: Any = weaken
) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not is_abstract(x := args[0]) or x.shape or x.dtype.kind == "c":
            return original(*args, **kwargs)
        if x.dtype.kind == "f":
            raise_unless(x == x, ValueError, "cannot convert float NaN to integer")
            raise_unless(abs(x) < 2.0**63, OverflowError, "cannot convert this float to an integer of 64 bits")
            x = rounded(x)
        return dress(cast(x, INDEX))

    return convert


def _bool(*args: Any) -> Any:
    return weaken(x) if args and is_traced(x := truth(*args)) else bool(*args)


def _sum(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and (is_traced(args[0]) or hasattr(args[0], "__funcgrad_length__")):
        return total(sum, args[0], lambda item: (item,))
    return sum(*args, **kwargs)


def _quantifier(original: Callable[[Any], bool], decisive: bool) -> Callable[[Any], Any]:
    def quantify(items: Any) -> Any:
        if not (is_abstract(items) and items.ndim == 1):
            return original(items)
        return weaken(np.any(items) if decisive else np.all(items))

    return quantify


def _len(x: Any) -> Any:
    return weaken(x.__funcgrad_length__()) if hasattr(x, "__funcgrad_length__") else len(x)


def _same(x: Any) -> Any:
    return x


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    builtins.min: _extreme(min, lambda new, best: new < best),
    builtins.max: _extreme(max, lambda new, best: new > best),
    builtins.int: _to_integer(int, _same),
    builtins.round: _to_integer(round, logic.rint),
    math.floor: _to_integer(math.floor, logic.floor),
    math.ceil: _to_integer(math.ceil, logic.ceil),
    math.trunc: _to_integer(math.trunc, _same),
    np.int64: _to_integer(np.int64, _same, _same),
    builtins.bool: _bool,
    builtins.sum: _sum,
    builtins.any: _quantifier(any, True),
    builtins.all: _quantifier(all, False),
    builtins.len: _len,
}
BY_IDENTITY = {id(original): replacement for original, replacement in _REPLACEMENTS.items()}

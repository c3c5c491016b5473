"""Python's functions that branch on a number or make an integer of it, for abstract values."""

import builtins
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.adaptation import hooks
from funcgrad.adaptation.staging import folds
from funcgrad.adaptation.staging.branches import is_abstract, truth
from funcgrad.adaptation.staging.raises import raise_unless
from funcgrad.adaptation.staging.sequences import INDEX
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.ops import logic
from funcgrad.ops.casts import cast, weaken


def _is_traced_array(x: Any) -> bool:
    return (is_abstract(x) and bool(x.shape)) or hasattr(x, "__funcgrad_length__")


def _folding(original: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and not options and _is_traced_array(args[0]):
            return folds.over(original, args[0])
        if original in (any, all) and len(args) == 1 and type(args[0]) in (list, tuple):
            return folds.over(original, args[0])
        if not (beats := folds.BEATS.get(id(original))) or not args or options.keys() - {"default"}:
            return hooks.resolve(original)(*args, **options)
        if not (items := list(args[0]) if len(args) == 1 else args):
            return original(items, **options)
        return functools.reduce(lambda best, new: folds.picked(beats(new, best), new, best), items)

    return reduce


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


def _len(x: Any, /) -> Any:
    return weaken(x.__funcgrad_length__()) if hasattr(x, "__funcgrad_length__") else len(x)


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    if not any(map(is_abstract, (a, b, rel_tol, abs_tol))):
        return hooks.resolve(math.isclose)(a, b, rel_tol=rel_tol, abs_tol=abs_tol)
    a, b = (cast(x, np.dtype(float)) for x in (a, b))
    gap, tolerance = abs(a - b), np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return weaken((a == b) | (np.isfinite(gap) & (gap <= tolerance)))


def _same(x: Any) -> Any:
    return x


def within_domain(original: Callable[..., Any], *args: Any) -> Any:
    """One of `math`'s functions, which raise where NumPy's give a NaN or an infinity."""
    result = hooks.resolve(original)(*args)
    if is_abstract(result):
        is_outside = DOMAINS[id(original)]
        if is_outside:
            raise_unless(np.logical_not(is_outside(args[0])), ValueError, "math domain error")
        else:
            raise_unless(
                np.logical_not((args[0] > _MAX_EXPONENT) & (args[0] < np.inf)), OverflowError, "math range error"
            )
    return result


_MAX_EXPONENT = math.log(sys.float_info.max)
# The arguments that each function refuses. None stands for those whose exponential overflows.
DOMAINS: dict[int, Callable[[Any], Any] | None] = {
    id(math.sqrt): lambda x: x < 0,
    **dict.fromkeys(map(id, (math.log, math.log2, math.log10)), lambda x: x <= 0),
    id(math.log1p): lambda x: x <= -1,
    **dict.fromkeys(map(id, (math.asin, math.acos)), lambda x: abs(x) > 1),
    id(math.acosh): lambda x: x < 1,
    id(math.atanh): lambda x: abs(x) >= 1,
    **dict.fromkeys(map(id, (math.exp, math.expm1))),
}
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    builtins.int: _to_integer(int, _same),
    builtins.round: _to_integer(round, logic.rint),
    math.floor: _to_integer(math.floor, logic.floor),
    math.ceil: _to_integer(math.ceil, logic.ceil),
    math.trunc: _to_integer(math.trunc, _same),
    np.int64: _to_integer(np.int64, _same, _same),
    math.isclose: _isclose,
    builtins.bool: _bool,
    builtins.len: _len,
}
_REPLACEMENTS |= {original: _folding(original) for original in (min, max, sum, any, all, math.prod)}
BY_IDENTITY = {id(original): replacement for original, replacement in _REPLACEMENTS.items()}

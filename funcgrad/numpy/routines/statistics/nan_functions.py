"""Reductions that pass over NaNs, whose derivative is exactly 0."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.routines.mathematical import cumulative, reductions
from funcgrad.ops.domains import in_domain


def _filled(a: Any, value: float) -> Array:
    a = array(a)
    return np.where(a != a, value, a) if a.dtype.kind in "fc" else a


def _skipping(function: Any, counterpart: Callable[..., Array]) -> None:
    """Implement `function` by `counterpart`, whose signature it has, on the entries that are numbers."""

    def reduce(a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Array:
        a = array(a)
        return counterpart(a, *args, where=(a == a) & where, **kwargs)

    reduce.__wrapped__ = counterpart  # type: ignore[attr-defined]
    implements(function)(reduce)


_skipping(np.nansum, reductions.sum_)
_skipping(np.nanprod, reductions.prod)
_skipping(np.nanmean, reductions.mean)
implements(np.nancumsum)(lambda a, axis=None, dtype=None: cumulative.cumsum(_filled(a, 0), axis, dtype))
implements(np.nancumprod)(lambda a, axis=None, dtype=None: cumulative.cumprod(_filled(a, 1), axis, dtype))


@implements(np.nanvar)
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Array:
    a = array(a)
    where = (a == a) & where
    out = reductions.var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=where, mean=mean, correction=correction)
    enough = np.sum(where, axis, keepdims=keepdims) > (ddof if correction is None else correction)
    return np.where(enough, out, np.nan)[()] if a.dtype.kind in "fc" else out


implements(np.nanstd)(reductions.root_of(nanvar))


def _implement_extreme(function: Any, position: Any, extreme: Any, locate: Any, worst: float) -> None:
    @implements(function)
    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Array:
        a = array(a)
        out = extreme(_filled(a, worst), axis, keepdims=keepdims, initial=initial, where=where)
        if initial is not None or a.dtype.kind not in "fc":
            return out
        return np.where(np.any(a == a, axis, keepdims=keepdims), out, np.nan)[()]

    @implements(position)
    def find(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
        found = locate(_filled(a, worst), axis, keepdims=keepdims)
        return in_domain(found, np.any(a == a, axis), "All-NaN slice encountered")


_implement_extreme(np.nanmax, np.nanargmax, reductions.max_, np.argmax, -np.inf)
_implement_extreme(np.nanmin, np.nanargmin, reductions.min_, np.argmin, np.inf)

"""`axis`, `keepdims` and `nan_policy`, which SciPy's statistics share.

SciPy removes NaN, which under `jit` would need a guard and under `vmap` a ragged array. Here it is masked.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.stats
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.adaptation import hooks
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import cast
from funcgrad.ops.domains import in_domain
from funcgrad.scipy.replacements import Function, replaces
from funcgrad.scipy.samples import floats
from funcgrad.scipy.stats.standard import quietly


class Sample:
    """Observations along the last axis. If `kept` is given, only those count. A summary keeps that axis."""

    def __init__(self, x: Array, kept: Array | None, axes: tuple[int, ...]) -> None:
        self.x, self.kept, self._axes = x, kept, axes
        self.size = x.shape[-1] if kept is None else np.sum(kept, -1, keepdims=True)
        self.n = cast(array(self.size), np.result_type(x.real.dtype))

    def sum(self, terms: Array) -> Array:
        return np.sum(terms if self.kept is None else np.where(self.kept, terms, 0), -1, keepdims=True)

    def average(self, terms: Array, weights: "Sample | None" = None) -> Array:
        return self.sum(terms) / self.n if weights is None else self.sum(terms * weights.x) / self.sum(weights.x)

    @functools.cached_property
    def mean(self) -> Array:
        return self.average(self.x)

    @functools.cached_property
    def deviations(self) -> Array:
        return self.x - self.mean

    def variance(self, ddof: float = 0) -> Array:
        return self.sum(np.real(self.deviations * np.conj(self.deviations))) / np.maximum(self.n - ddof, 0)

    def quantile(self, x: Array, q: float, method: Any = "linear") -> Array:
        if self.kept is None:
            return np.quantile(x, q, -1, method=method, keepdims=True)
        return np.nanquantile(np.where(self.kept, x, np.nan), q, -1, method=method, keepdims=True)

    def result(self, summary: Array) -> Array:
        """A summary, with the axes that the caller asked for."""
        leading = max(summary.ndim - self.x.ndim, 0)  # as for several moments at once
        return np.expand_dims(summary[..., 0], tuple(axis + leading for axis in self._axes))[()]


def screened(x: Array, nan_policy: str) -> Array:
    if nan_policy not in ("propagate", "omit", "raise"):
        raise ValueError(f"nan_policy must be 'propagate', 'omit' or 'raise', but it is {nan_policy!r}.")
    return (
        in_domain(x, ~np.isnan(x), "the input contains NaN, and nan_policy is 'raise'.") if nan_policy == "raise" else x
    )


def samples(values: list[Any], axis: Any, nan_policy: str, keepdims: bool, paired: bool) -> list[Sample]:
    arrays = [screened(np.atleast_1d(x), nan_policy) for x in floats(*values)]
    rank = max(x.ndim for x in arrays)
    axes = normalize_axis_tuple(range(rank) if axis is None else axis, rank)
    if paired and len(arrays) > 1:
        arrays = [*np.broadcast_arrays(*arrays)]

    def along_last(x: Array) -> Array:
        x = np.moveaxis(np.reshape(x, (1,) * (rank - x.ndim) + x.shape), axes, range(-len(axes), 0))
        return np.reshape(x, (*x.shape[: -len(axes)], math.prod(x.shape[-len(axes) :])))

    arrays = [*map(along_last, arrays)]
    kept = [~np.isnan(x) if nan_policy == "omit" else None for x in arrays]
    if paired and nan_policy == "omit":
        kept = [functools.reduce(np.logical_and, kept)] * len(kept)  # type: ignore[arg-type]
    # What is omitted is replaced, so that its NaN reaches no slope.
    arrays = [x if mask is None else np.where(mask, x, 1) for x, mask in zip(arrays, kept, strict=True)]
    return [Sample(x, mask, axes if keepdims else ()) for x, mask in zip(arrays, kept, strict=True)]


def statistic(*names: str, paired: bool = True) -> Callable[[Function], Function]:
    """Make the decorated function stand in for SciPy's of its name. It gets the arguments in `names` as samples.

    A call with an option that it lacks is followed from SciPy's source.
    """

    def register(formula: Function) -> Function:
        original = getattr(scipy.stats, formula.__name__)
        signature, options = inspect.signature(original), inspect.signature(formula).parameters
        default_axis = signature.parameters["axis"].default if "axis" in signature.parameters else None

        @quietly
        def traceable(*args: Any, _no_deco: bool = False, **kwargs: Any) -> Any:  # SciPy passes that to itself
            given = signature.bind(*args, **kwargs).arguments
            shared = given.pop("axis", default_axis), given.pop("nan_policy", "propagate"), given.pop("keepdims", False)
            given = {key: x for key, x in given.items() if x is not signature.parameters[key].default}
            if not given.keys() <= options.keys():
                return hooks.recompiled(original)(*args, **kwargs)
            present = [name for name in names if name in given]
            found = samples([given[name] for name in present], *shared, paired)
            out = formula(**given | dict(zip(present, found, strict=True)))
            return out if isinstance(out, tuple) else found[0].result(out)

        return replaces(original)(traceable)

    return register

"""Discrete distributions. Their draws have no derivative, and an invalid parameter raises."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.types import Array, Shape
from funcgrad.numpy.arrays.indexing import take, take_along_axis
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops import ordering
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.random import rejection
from funcgrad.ops.random.formulas import F64, U64
from funcgrad.random.arguments import ParameterError, checked, draw_shape, dtype_of, integers, reals
from funcgrad.random.keys import fractions, seeds
from funcgrad.transforms.public import public


@public
def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Array:
    """Booleans that are true with probability `p`, which is resolved as finely as its dtype allows."""
    p = reals(p, "p")
    p = checked(p, (p >= 0) & (p <= 1), "bernoulli's p must lie between 0 and 1. Use np.minimum(p, 1) for a ratio.")
    return fractions(key, draw_shape(shape, p.shape), p.dtype) < p


@public
@np.errstate(over="ignore")
def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = None) -> Array:
    """Integers that are uniform from `minval` to `maxval - 1`. The default dtype is int64."""
    dtype, low, high = dtype_of(dtype, "iu"), integers(minval, "minval"), integers(maxval, "maxval")
    shape, limits = draw_shape(shape, low.shape, high.shape), np.iinfo(dtype)
    valid = (low < high) & (low >= limits.min) & (high - 1 <= limits.max)
    span = cast(high, U64) - cast(low, U64)
    span = checked(span, valid, f"randint needs minval < maxval, and {dtype} must hold minval and maxval - 1.")
    return cast(cast(low, U64) + rejection.below(span, seeds(key, shape)), dtype)


@public
def poisson(key: Any, lam: Any, shape: Any = None, dtype: Any = None) -> Array:
    """Poisson counts with the mean `lam`. The default dtype is int64."""
    dtype, lam = dtype_of(dtype, "iu"), stop_gradient(reals(lam, "lam", F64))
    valid = (lam >= 0) & (lam <= rejection.MAX_RATE)
    lam = checked(lam, valid, f"poisson's lam must lie between 0 and {rejection.MAX_RATE:g}.")
    counts = rejection.poisson(lam, seeds(key, draw_shape(shape, lam.shape)))
    if dtype.itemsize < 8:
        counts = checked(counts, counts <= np.iinfo(dtype).max, f"a Poisson count does not fit {dtype}. Use int64.")
    return cast(counts, dtype)


def _population(x: Any, name: str) -> tuple[Array | None, int]:
    """`(array, 0)`, or `(None, n)` for an integer that stands for `np.arange(n)`."""
    x = array(x)
    if x.shape:
        return x, 0
    if x.dtype.kind not in "iu":
        raise ArgumentError(f"{name} must be an array or an integer, but is a scalar of dtype {x.dtype}.")
    return None, draw_shape(operator.index(x))[0]


@public
def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Array:
    """`x` shuffled along an axis, or `np.arange(x)` for an integer. With `independent`, each line has its own order."""
    x, count = _population(x, "x")
    axis = normalize_axis_index(axis, 1 if x is None else x.ndim)
    if x is None:
        return np.argsort(seeds(key, (count,)))
    if independent:
        return take_along_axis(x, np.argsort(seeds(key, x.shape), axis), axis)
    return take(x, permutation(key, x.shape[axis]), axis)


def _with_replacement(key: Any, weights: Array, shape: Shape) -> Array:
    """Positions in a vector of weights, by searching their running sum. A weight of 0 is never found."""
    sums, u = np.cumsum(cast(weights, F64)), fractions(key, shape, F64)
    return ordering.searchsorted(sums, np.reshape(sums[-1] * (1 - u), -1), side="left").reshape(shape)[()]


def _perturbed(key: Any, logits: Array, shape: Shape) -> Array:
    """Logits plus Gumbel noise. Their descending order is that of drawing without replacement."""
    u = fractions(key, shape, logits.dtype)
    return logits - np.log(-np.log(np.maximum(u, np.finfo(u.dtype).tiny)))


def _without_replacement(key: Any, logits: Array, count: int) -> Array:
    """`count` different positions along the last axis."""
    message = f"cannot draw {count} different items: fewer than that have a probability above 0. Use replace=True."
    logits = checked(logits, np.sum(logits > -np.inf, -1) >= count, message)
    return np.argsort(-_perturbed(key, logits, logits.shape))[..., :count]


@public
@np.errstate(divide="ignore")
def choice(key: Any, a: Any, shape: Any = (), replace: bool = True, p: Any = None, axis: int = 0) -> Array:
    """Items of `a` along an axis, or of `np.arange(a)` for an integer. `p` has their weights, of any sum."""
    (a, count), shape = _population(a, "a"), draw_shape(shape)
    axis, draws = normalize_axis_index(axis, 1 if a is None else a.ndim), math.prod(shape)
    count = count if a is None else a.shape[axis]
    if draws > count and not (replace and count):
        raise ParameterError(f"cannot choose {draws}{'' if replace else ' different'} items from {count}.")
    if p is not None:
        p = stop_gradient(reals(p, "p", F64))
        if p.shape != (count,):
            raise ShapeError(f"p needs a weight for each of the {count} items, but has shape {p.shape}.")
    if p is None or not draws:
        chosen = randint(key, shape, 0, max(count, 1)) if replace else permutation(key, count)[:draws]
    else:
        valid = np.all(p >= 0) & (np.sum(p) > 0) & (np.sum(p) < np.inf)
        p = checked(p, valid, "choice's p must be finite, not negative, and not all 0.")
        chosen = _with_replacement(key, p, shape) if replace else _without_replacement(key, np.log(p), draws)
    chosen = chosen.reshape(shape)[()]
    return chosen if a is None else take(a, chosen, axis)


@public
def categorical(key: Any, logits: Any, axis: int = -1, shape: Any = None, replace: bool = True) -> Array:
    """Positions along an axis, with the probabilities `softmax(logits, axis)`. `shape` ends in the other axes."""
    logits = stop_gradient(reals(logits, "logits"))
    if not logits.shape or not logits.shape[normalize_axis_index(axis, logits.ndim)]:
        raise ShapeError(f"logits needs an axis of categories that is not empty, but has shape {logits.shape}.")
    logits = np.moveaxis(cast(logits, np.promote_types(logits.dtype, np.float32)), axis, -1)
    *batch, count = logits.shape
    shape, top = draw_shape(shape, tuple(batch)), np.max(logits, -1, keepdims=True)
    message = "categorical's logits must have no NaN or +inf, and cannot all be -inf."
    logits = checked(logits, np.isfinite(top), message) - top
    if not replace:
        draws, batch = shape[: len(shape) - len(batch)], list(shape[len(shape) - len(batch) :])
        chosen = _without_replacement(key, np.broadcast_to(logits, (*batch, count)), math.prod(draws))
        return np.moveaxis(chosen, -1, 0).reshape(shape)[()]
    if shape and not batch:  # many draws from one distribution need not each visit every category
        return _with_replacement(key, np.exp(logits), shape)
    return np.argmax(_perturbed(key, logits, (*shape, count)), -1)

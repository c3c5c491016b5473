"""Products along the last axis. No rule divides, so every derivative is right at zeros."""

import functools
from collections.abc import Sequence

import numpy as np

from funcgrad.core.lowering import Emitter, Entry, Lazy, Maths
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.masks import Derivative
from funcgrad.ops.shapes import concatenate, cumsum, total

_MAX_UNROLLED = 8  # a product of up to this many factors is elementwise, and so is fused with its neighbours


def _delayed(x: Array) -> Array:
    """Each row moved on by one place, after a 1."""
    start = masks.filled((*x.shape[:-1], min(1, x.shape[-1])), 1, x.dtype)
    return concatenate(start, x[..., :-1], axis=x.ndim - 1)


def _recurrence(factors: Array, terms: Array) -> Array:
    """`y[i] = factors[i] * y[i - 1] + terms[i]`, in steps that double its reach."""
    reach, axis = 1, terms.ndim - 1
    while reach < terms.shape[-1]:
        later = factors[..., reach:]
        terms = concatenate(terms[..., :reach], terms[..., reach:] + later * terms[..., :-reach], axis=axis)
        factors = concatenate(factors[..., :reach], later * factors[..., :-reach], axis=axis)
        reach *= 2
    return terms


def _reached(value: Array, d: Derivative, reverse: bool) -> Derivative:
    """`value`, discarded wherever the running product meets only discarded entries of `d`."""
    if type(d) is not masks.Masked:
        return value
    return masks.masked(value, cumsum(masks.full_mask(d, d.shape), axis=len(d.shape) - 1, reverse=reverse))


def _cumprod_vjp(g: Derivative, out: Array, x: Array) -> Derivative:
    later = _recurrence(_delayed(x[..., ::-1]), masks.dense(g)[..., ::-1])[..., ::-1]
    return _reached(_delayed(out) * later, g, reverse=True)


def _cumprod_jvp(tangents: Sequence[Derivative], x: Array) -> tuple[Array, Derivative]:
    out = cumprod(x)
    return out, _reached(_recurrence(x, _delayed(out) * masks.dense(tangents[0])), tangents[0], reverse=False)


def _times(m: Maths, x: Entry, y: Entry) -> Entry:
    return x * y


cumprod: Primitive = Primitive(
    "cumprod",
    lambda x: np.cumprod(x, -1, x.dtype),
    shape=lambda x: x,
    vjps=(_cumprod_vjp,),
    jvp=_cumprod_jvp,
    batch=lambda batched, x: cumprod(x),
    lower=lambda e, x: e.accumulate(_times, x, len(x.shape) - 1),
    on_device=lambda x: x.cumprod(axis=-1).astype(x.dtype, copy=False),
)


def _times_the_others(d: Array, x: Array) -> Array:
    return _delayed(cumprod(x)) * _delayed(cumprod(x[..., ::-1]))[..., ::-1] * d


def _prod_vjp(g: Derivative, x: Array) -> Derivative:
    return masks.pointwise(_times_the_others, masks.moved(lambda g: g[..., None], g), (x,), {})


def _prod_jvp(tangents: Sequence[Derivative], x: Array) -> tuple[Array, Derivative]:
    terms = masks.pointwise(_times_the_others, tangents[0], (x,), {})
    return prod(x), masks.moved(lambda t: total(t, axes=(x.ndim - 1,), keepdims=False), terms)


def _lower_prod(e: Emitter, x: Lazy) -> Lazy:
    if x.shape[-1] > _MAX_UNROLLED:
        return e.expand(lambda x: cumprod(x)[..., -1], x)
    ones = masks.filled(x.shape[:-1], 1, x.dtype)
    return e.expand(lambda x: functools.reduce(np.multiply, np.moveaxis(x, -1, 0)) if x.shape[-1] else ones, x)


prod: Primitive = Primitive(
    "prod",
    lambda x: np.multiply.reduce(x, -1, x.dtype),
    shape=lambda x: ArrayType(x.shape[:-1], x.dtype),
    vjps=(_prod_vjp,),
    jvp=_prod_jvp,
    batch=lambda batched, x: prod(x),
    lower=_lower_prod,
    on_device=lambda x: x.prod(axis=(x.ndim - 1,), keepdims=False).astype(x.dtype, copy=False),
)

"""Products along the last axis. No rule divides, so every derivative is right at zeros."""

from collections.abc import Sequence

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.masks import Derivative
from funcgrad.ops.shapes import concatenate, cumsum, total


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


cumprod: Primitive = Primitive(
    "cumprod",
    lambda x: np.cumprod(x, -1, x.dtype),
    shape=lambda x: x,
    vjps=(_cumprod_vjp,),
    jvp=_cumprod_jvp,
    batch=lambda batched, x: cumprod(x),
    on_device=lambda x: x.cumprod(axis=-1).astype(x.dtype, copy=False),
)


def _times_the_others(d: Array, x: Array) -> Array:
    return _delayed(cumprod(x)) * _delayed(cumprod(x[..., ::-1]))[..., ::-1] * d


def _prod_vjp(g: Derivative, x: Array) -> Derivative:
    return masks.pointwise(_times_the_others, masks.moved(lambda g: g[..., None], g), (x,), {})


def _prod_jvp(tangents: Sequence[Derivative], x: Array) -> tuple[Array, Derivative]:
    terms = masks.pointwise(_times_the_others, tangents[0], (x,), {})
    return prod(x), masks.moved(lambda t: total(t, axes=(x.ndim - 1,), keepdims=False), terms)


prod: Primitive = Primitive(
    "prod",
    lambda x: np.multiply.reduce(x, -1, x.dtype),
    shape=lambda x: ArrayType(x.shape[:-1], x.dtype),
    vjps=(_prod_vjp,),
    jvp=_prod_jvp,
    batch=lambda batched, x: prod(x),
    on_device=lambda x: x.prod(axis=(x.ndim - 1,), keepdims=False).astype(x.dtype, copy=False),
)

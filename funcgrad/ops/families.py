"""Constructors that supply the rules which a whole family of primitives shares."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.core.lowering import Emitter, EntryRule, Lazy
from funcgrad.core.primitive import OUT, Primitive, Rule
from funcgrad.core.types import Array, ArrayType, Shape, shape_of, type_of
from funcgrad.ops import masks
from funcgrad.ops.masks import Derivative

_WEAK: dict[str, Any] = {"b": bool, "i": int, "f": float, "c": complex}


def align(batched: Sequence[bool], args: Sequence[Array], rank: int | None = None) -> list[Array]:
    """Give batched arguments `rank` axes after the batch's, so that broadcasting keeps it in front."""
    if rank is None:
        rank = max(len(shape_of(x)) - flag for x, flag in zip(args, batched, strict=True))
    return [
        x.reshape(x.shape[0], *(1,) * (rank + 1 - x.ndim), *x.shape[1:]) if flag and x.ndim <= rank else x
        for x, flag in zip(args, batched, strict=True)
    ]


def batch_size(batched: Sequence[bool], args: Sequence[Array]) -> int:
    return next(x.shape[0] for x, flag in zip(args, batched, strict=True) if flag)


def with_batch(x: Array, flag: bool, size: int) -> Array:
    """`x` with a batch axis, which repeats it if it had none."""
    return x if flag else np.broadcast_to(x, (size, *shape_of(x)))


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def promotable(of: Any) -> Any:
    """A type as `ufunc.resolve_dtypes` takes it."""
    return _WEAK[of.dtype.kind] if of.weak and of.dtype.kind != "b" else of.dtype


def common_dtype(*types: Any) -> np.dtype:
    return np.result_type(*(_WEAK[of.dtype.kind]() if of.weak else of.dtype for of in types))


def ufunc_dtypes(ufunc: np.ufunc) -> Callable[..., Sequence[np.dtype]]:
    def resolve(*types: Any) -> Sequence[np.dtype]:
        if all(of.weak for of in types):
            types = tuple(ArrayType((), of.dtype) for of in types)
        dtypes = ufunc.resolve_dtypes((*map(promotable, types), None))
        if dtypes[-1].kind != "b" or dtypes[0].kind not in "iu":
            return dtypes
        # NumPy compares a Python int by value, even one that the array's dtype cannot hold.
        unsigned = (dtype == np.uint64 and not of.weak for of, dtype in zip(types, dtypes, strict=False))
        return (*(np.dtype(np.uint64 if flag else np.int64) for flag in unsigned), dtypes[-1])

    return resolve


@functools.cache  # equal expressions are found by the identity of their rule
def _with_params(rule: EntryRule, **params: Any) -> EntryRule:
    return functools.wraps(rule)(functools.partial(rule, **params))


def elementwise(
    function: Any,
    *partials: Rule | None,
    lower: EntryRule | None = None,
    name: str | None = None,
    dtypes: Callable[..., Sequence[np.dtype]] | None = None,
    **rules: Any,
) -> Primitive:
    """A broadcasting operation. Each partial multiplies `g` by one argument's slope, and serves both modes.

    `lower(m, *values, **params)` computes real entries in native code, where `m` has the vector maths. `dtypes`
    gives the dtypes that the operands are cast to, then the result's. Other `rules` go to `Primitive`.
    """
    resolve = dtypes or ufunc_dtypes(function)

    def shape(*types: ArrayType, **params: Any) -> ArrayType:
        return ArrayType(np.broadcast_shapes(*(of.shape for of in types)), resolve(*types, **params)[-1])

    def jvp(tangents: Sequence[Derivative], *args: Array, **params: Any) -> tuple[Array, Derivative]:
        out, total = primitive(*args, **params), None
        if out.dtype.kind not in "fc":
            return out, None
        with np.errstate(all="ignore"):  # rules run on discarded entries too
            for vjp, tangent in zip(primitive.vjps or (), tangents, strict=False):
                if vjp is not None and tangent is not None:
                    saved = [out if position == OUT else args[position] for position in vjp.reads]
                    total = masks.add(total, masks.spread(masks.pointwise(vjp.rule, tangent, saved, params), out.shape))
        return out, total

    def lower_entries(e: Emitter, *operands: Lazy, **params: Any) -> Lazy | None:
        *casts, dtype = resolve(*operands, **params)
        return lower and e.map(_with_params(lower, **params) if params else lower, dtype, *map(e.cast, operands, casts))

    name = name or function.__name__
    if lower:
        lower.__name__ = name  # as a printed plan shows it
    primitive: Primitive = Primitive(
        name,
        function,
        shape=shape,
        batch=lambda batched, *args, **params: primitive(*align(batched, args), **params),
        vjps=partials,
        jvp=jvp,
        lower=lower and lower_entries,
        operand_dtypes=resolve,
        **rules,
    )
    return primitive


def movement(name: str, forward: Rule, *, shape: Callable[..., Shape], transpose: Rule, **rules: Any) -> Primitive:
    """A map of one array that only copies, drops or sums entries. It is its own JVP.

    `transpose(g, shape, **params)` takes a cotangent back to the argument, whose shape it is given.
    """

    def vjp(g: Derivative, shape_in: Shape, **params: Any) -> Derivative:
        if type(g) is not masks.Masked:
            return transpose(g, shape_in, **params)
        return masks.moved(lambda g: transpose(g, shape_in, **params), g)

    def jvp(tangents: Sequence[Derivative], x: Array, **params: Any) -> tuple[Array, Derivative]:
        return primitive(x, **params), masks.moved(lambda t: primitive(t, **params), tangents[0])

    primitive: Primitive = Primitive(
        name,
        forward,
        shape=lambda x, **params: ArrayType(shape(x.shape, **params), x.dtype),
        vjps=(vjp,),
        jvp=jvp,
        **rules,
    )
    return primitive


def types_of(args: Sequence[Array]) -> list[ArrayType]:
    return [type_of(x) for x in args]

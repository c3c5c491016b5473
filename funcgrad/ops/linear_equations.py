"""The rules that all solvers of linear equations share, however their coefficients are stored."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.families import align
from funcgrad.ops.masks import Derivative, dense


class Term(NamedTuple):
    """What one array of coefficients adds to the left-hand side. Both functions also get the solver's parameters."""

    product: Rule  # of the coefficients and the solution
    cotangent: Rule  # of the coefficients, from the product's cotangent and the solution


def for_each_matrix(routine: Rule, *args: np.ndarray, like: Any) -> np.ndarray:
    """`routine` over stacks that broadcast. Each result has the dtype and the last two axes of `like`."""
    stack = np.broadcast_shapes(*(x.shape[:-2] for x in args))
    out = np.empty(stack + like.shape[-2:], like.dtype)
    stacks = [np.broadcast_to(x, stack + x.shape[-2:]) for x in args] if stack else args
    for which in np.ndindex(stack) if out.size else ():
        out[which] = routine(*(x[which] for x in stacks))
    return out


def linear_solver(name: str, routine: Rule, terms: Sequence[Term], transposed: Rule, lower: Rule) -> Primitive:
    """A primitive of coefficients and then a right-hand side, which are stacks of matrices of one dtype.

    `routine` solves one system. `transposed` takes the coefficients and the parameters, and returns both for the
    transposed system.
    """

    def forward(*args: np.ndarray, **params: Any) -> np.ndarray:
        return for_each_matrix(functools.partial(routine, **params), *args, like=args[-1])

    def shape(*types: ArrayType, **_: Any) -> ArrayType:
        return ArrayType(np.broadcast_shapes(*(of.shape[:-2] for of in types)) + types[-1].shape[-2:], types[-1].dtype)

    def linearize(wanted: Sequence[bool], keep: Any, *args: Array, **params: Any) -> Any:
        out = primitive(*args, **params)
        kept = [x if flag else keep(x) for x, flag in zip(args[:-1], wanted, strict=False)]

        def pullback(g: Derivative) -> list[Derivative]:
            coefficients, other_params = transposed(*kept, **params)
            g = primitive(*coefficients, dense(g), **other_params)
            pairs = zip(terms, wanted, strict=False)
            return [*(-term.cotangent(g, out, **params) if flag else None for term, flag in pairs), g]

        return out, pullback

    def jvp(tangents: Sequence[Derivative], *args: Array, **params: Any) -> tuple[Array, Derivative]:
        out, total = primitive(*args, **params), tangents[-1]
        for term, t in zip(terms, tangents, strict=False):
            total = total if t is None else masks.add(total, -term.product(dense(t), out, **params))
        return out, primitive(*args[:-1], dense(total), **params)

    primitive: Primitive = Primitive(
        name,
        forward,
        shape=shape,
        linearize=linearize,
        jvp=jvp,
        batch=lambda batched, *args, **params: primitive(*align(batched, args), **params),
        lower=lower,
    )
    return primitive

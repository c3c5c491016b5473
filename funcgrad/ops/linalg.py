"""Solves, inverses, determinants and Cholesky factors of stacks of square matrices.

Operands share a dtype that LAPACK has, and their leading axes broadcast.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.lowering import Emitter, Lazy
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import factorising, masks
from funcgrad.ops.families import align
from funcgrad.ops.masks import Derivative, dense

_BLOCK = 64  # rows, from which products are quicker than a general solve


def conjugate(x: Array) -> Array:
    return np.conjugate(x) if x.dtype.kind == "c" else x


def adjoint(x: Array) -> Array:
    return conjugate(x.mT)


def _per_matrix(x: Array) -> Array:
    """One number per matrix, in a form that broadcasts against the matrices."""
    return np.expand_dims(x, (-2, -1))


def _scaled(g: Derivative, matrices: Array) -> Derivative:
    """Each matrix times its number in `g`. The whole matrix is discarded where that number is."""
    return masks.pointwise(lambda g: g * matrices, masks.moved(_per_matrix, g), (), {})


def _paired(t: Derivative, matrices: Array) -> Derivative:
    """The transpose of `_scaled`."""
    return masks.moved(lambda t: np.sum(t, (-2, -1), t.dtype), masks.pointwise(lambda t: t * matrices, t, (), {}))


def _or_nan(routine: Rule) -> Rule:
    """`routine`, with the parameter `on_failure`. If that is "nan", a matrix that fails gives NaN."""

    def forward(*xs: np.ndarray, on_failure: str = "raise") -> np.ndarray:
        try:
            return routine(*xs)
        except np.linalg.LinAlgError:
            if on_failure == "raise":
                raise
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in xs))
        xs = tuple(np.broadcast_to(x, stack + x.shape[-2:]) for x in xs)
        out = np.full(xs[-1].shape, np.nan, xs[-1].dtype)
        for which in np.ndindex(stack):
            with contextlib.suppress(np.linalg.LinAlgError):
                out[which] = routine(*(x[which] for x in xs))
        return out

    return forward


def of_matrix(
    name: str, forward: Rule, vjp: Rule, tangent: Rule, shape: Rule = lambda x: x, lower: Rule | None = None
) -> Primitive:
    """A function of one matrix. `tangent(t, out, x)` is its forward rule."""

    def jvp(tangents: Sequence[Derivative], x: Array, **params: Any) -> tuple[Array, Derivative]:
        out = primitive(x, **params)
        with np.errstate(all="ignore"):  # rules run on discarded entries too
            return out, tangent(tangents[0], out, x)

    primitive: Primitive = Primitive(
        name,
        forward,
        shape=lambda x, **_: shape(x),
        vjps=(vjp,),
        jvp=jvp,
        batch=lambda batched, x, **params: primitive(x, **params),
        lower=lower,
    )
    return primitive


def solver(name: str, routine: Rule, lower: Rule, transposed: Rule = dict) -> Primitive:
    """Solves by `routine(a, b, **params)`. `transposed(**params)` gives the parameters for the transpose of `a`."""

    def forward(a: np.ndarray, b: np.ndarray, **params: Any) -> np.ndarray:
        if a.ndim > 2 or b.ndim == 2:
            return routine(a, b, **params)
        columns = np.moveaxis(b, -2, 0)  # one factorisation serves the whole stack
        out = routine(a, columns.reshape(len(a), math.prod(columns.shape[1:])), **params)
        return np.moveaxis(out.reshape(columns.shape), 0, -2).copy()

    def linearize(wanted: Sequence[bool], keep: Any, a: Array, b: Array, **params: Any) -> Any:
        out, kept = primitive(a, b, **params), a if wanted[0] else keep(a)

        def pullback(g: Derivative) -> tuple[Derivative, Derivative]:
            g_b = primitive(kept.mT, dense(g), **transposed(**params))
            return -g_b @ out.mT if wanted[0] else None, g_b

        return out, pullback

    def jvp(tangents: Sequence[Derivative], a: Array, b: Array, **params: Any) -> tuple[Array, Derivative]:
        out, (t_a, t_b) = primitive(a, b, **params), tangents
        return out, primitive(a, dense(masks.add(None if t_a is None else -dense(t_a) @ out, t_b)), **params)

    primitive: Primitive = Primitive(
        name,
        forward,
        shape=lambda a, b, **_: ArrayType(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], a.dtype),
        linearize=linearize,
        jvp=jvp,
        batch=lambda batched, a, b, **params: primitive(*align(batched, (a, b)), **params),
        lower=lower,
    )
    return primitive


solve = solver("solve", _or_nan(np.linalg.solve), factorising.solve)

inv = of_matrix(
    "inv",
    _or_nan(np.linalg.inv),
    lambda g, out, **_: -out.mT @ dense(g) @ out.mT,
    lambda t, out, x: -out @ dense(t) @ out,
    lower=factorising.inv,
)


def lower_half(x: Array) -> Array:
    """The lower triangle, with the diagonal halved."""
    weights = np.ones(x.shape[-2:], x.dtype)
    np.fill_diagonal(weights, 0.5)
    return np.tril(x) * weights


def hermitian(x: Array, lower: bool) -> Array:
    """The Hermitian matrix that one triangle of `x` stands for."""
    half = lower_half(x) if lower else lower_half(x.mT).mT
    return half + adjoint(half)


def _substitute(a: np.ndarray, b: np.ndarray, *, lower: bool) -> np.ndarray:
    """By halves, since NumPy has no routine that knows of the zeros."""
    if a.shape[-1] < _BLOCK:
        return np.linalg.solve(a, b) if b.shape[-1] <= a.shape[-1] else np.linalg.inv(a) @ b
    first, last = (slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None))[:: 1 if lower else -1]
    x = _substitute(a[..., first, first], b[..., first, :], lower=lower)
    y = _substitute(a[..., last, last], b[..., last, :] - a[..., last, first] @ x, lower=lower)
    return np.concatenate([x, y] if lower else [y, x], -2)


def triangular_solver(name: str, routine: Rule) -> Primitive:
    """The other triangle must hold zeros."""
    return solver(name, routine, factorising.substitute, lambda lower: {"lower": not lower})


substitute = triangular_solver("linalg.substitute", _substitute)


def _between_inverses(factor: Array, x: Array, transposed: bool = False) -> Array:
    """`inv(m) @ (x + x^H) @ inv(m)^H`, where `m` is the lower triangular `factor` or its transpose."""
    m = factor.mT if transposed else factor
    return substitute(m, adjoint(substitute(m, x + adjoint(x), lower=not transposed)), lower=not transposed)


def _cholesky_cotangent(g: Array, out: Array, largest: int) -> Array:
    """The Hermitian cotangent. Taking halves down to `largest` rows skips most products with zeros."""
    if out.shape[-1] <= largest:
        return _between_inverses(out, lower_half(out.mT @ np.tril(g)), transposed=True)
    first, last = slice(out.shape[-1] // 2), slice(out.shape[-1] // 2, None)
    corner, below = out[..., first, first], conjugate(out[..., last, first])
    bottom = _cholesky_cotangent(g[..., last, last], out[..., last, last], largest)
    right = substitute(corner.mT, adjoint(g[..., last, first] - bottom @ below), lower=False)
    top = _cholesky_cotangent(g[..., first, first] - right @ below, corner, largest)
    return np.block([[top, right], [adjoint(right), bottom]])


def _cholesky_vjp(g: Derivative, out: Array, **_: Any) -> Derivative:
    full = _cholesky_cotangent(dense(g), out, max(2 * _BLOCK, out.shape[-1] // 3))
    return masks.masked(lower_half(full), np.tri(out.shape[-1], dtype=bool), clean=True)


def _cholesky_tangent(t: Derivative, out: Array, x: Array) -> Derivative:
    tangent = out @ lower_half(_between_inverses(out, lower_half(dense(t))))
    return masks.masked(tangent, np.tri(out.shape[-1], dtype=bool))


cholesky = of_matrix(
    "cholesky", _or_nan(np.linalg.cholesky), _cholesky_vjp, _cholesky_tangent, lower=factorising.cholesky
)


def _regular_cofactor(x: Array) -> tuple[Array, Array]:
    """The cofactors of the matrices that have an inverse, and which have none."""
    determinant = _per_matrix(np.linalg.det(x))
    singular = abs(determinant) < np.finfo(x.dtype).tiny
    return determinant * np.linalg.inv(np.where(singular, np.eye(x.shape[-1], dtype=bool), x)).mT, singular


def _singular_cofactor(x: Array, regular: Array, singular: Array) -> Array:
    u, values, vh = np.linalg.svd(np.where(singular & np.isfinite(x), x, 0))
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :])
    products = np.exp(np.sum(np.log(others), -1))  # as NumPy computes a determinant
    rotated = _per_matrix(np.linalg.det(u @ vh)) * np.conjugate(u * products[..., None, :] @ vh)
    return np.where(singular, rotated, regular)


def _cofactor(x: np.ndarray) -> np.ndarray:
    """The slopes of the determinant, which a singular matrix has too."""
    with np.errstate(all="ignore"):
        out, singular = _regular_cofactor(x)
        return _singular_cofactor(x, out, singular) if singular.any() else out


@factorising.of_real
def _lower_cofactor(e: Emitter, x: Lazy) -> Lazy:
    regular, singular = e.expand(_regular_cofactor, x)
    out, any_singular = e.empty(ArrayType(x.shape, x.dtype)), e.expand(np.any, singular)
    e.store(out, regular)
    with e.when(any_singular, True, [x, regular, singular]) as operands:
        e.store(out, e.expand(_singular_cofactor, *operands))
    return out


def _cofactor_slope(d: Derivative, x: Array) -> Array:
    """Cofactors are linear in every row but their own, so no division is needed. The map is its own transpose."""
    own_row = np.eye(x.shape[-1], dtype=bool)[:, :, None]
    replaced = np.where(own_row, dense(d)[..., None, :, :], x[..., None, :, :])
    return np.sum(np.where(own_row, 0, cofactor(replaced)), axis=-3)


cofactor: Primitive = of_matrix(
    "cofactor", _cofactor, _cofactor_slope, lambda t, out, x: _cofactor_slope(t, x), lower=_lower_cofactor
)

det = of_matrix(
    "det",
    np.linalg.det,
    lambda g, x: _scaled(g, cofactor(x)),
    lambda t, out, x: _paired(t, cofactor(x)),
    shape=lambda x: ArrayType(x.shape[:-2], x.dtype),
    lower=factorising.det,
)


def _log_slopes(x: Array, sign: Array) -> Array:
    """The slopes of log(det(x)). For a singular matrix they are NaN: `inv` would raise where `slogdet` does not."""
    singular = _per_matrix(sign == 0)
    inverse = inv(np.where(singular, np.eye(x.shape[-1], dtype=bool), x))
    return inverse.mT * np.where(singular, x.dtype.type(np.nan), 1)


def _imaginary_part(d: Derivative) -> Derivative:
    return None if d is None else masks.pointwise(lambda d: d - np.real(d), d, (), {})


def _slogdet_linearize(wanted: Sequence[bool], keep: Any, x: Array) -> Any:
    sign, logarithm = slogdet(x)

    def pullback(gs: Sequence[Derivative]) -> tuple[Derivative]:
        g_sign, g = gs
        if x.dtype.kind == "c" and g_sign is not None:  # a complex sign turns
            g = masks.add(g, _imaginary_part(dense(g_sign) * sign))
        return (None if g is None else _scaled(g, _log_slopes(x, sign)),)

    return (sign, logarithm), pullback


def _slogdet_jvp(tangents: Sequence[Derivative], x: Array) -> Any:
    sign, logarithm = slogdet(x)
    t = _paired(tangents[0], _log_slopes(x, sign))
    return (sign, logarithm), (sign * dense(_imaginary_part(t)) if x.dtype.kind == "c" else None, t)


slogdet: Primitive = Primitive(
    "slogdet",
    lambda x: [*np.linalg.slogdet(x)],
    shape=lambda x: [ArrayType(x.shape[:-2], x.dtype), ArrayType(x.shape[:-2], np.finfo(x.dtype).dtype)],
    linearize=_slogdet_linearize,
    jvp=_slogdet_jvp,
    batch=lambda batched, x: (slogdet(x), [True, True]),
    lower=factorising.slogdet,
    multiple=True,
)

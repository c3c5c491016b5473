"""Solves, inverses, determinants and Cholesky factors of stacks of square matrices.

Operands share a dtype that LAPACK has, and their leading axes broadcast.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import elimination, masks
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


def _if_small(written_out: Rule) -> Rule:
    return lambda e, a, *rest, **_: e.expand(written_out, a, *rest) if 0 < a.shape[-1] <= elimination.LARGEST else None


def of_matrix(
    name: str, forward: Rule, vjp: Rule, tangent: Rule, shape: Rule = lambda x: x, lower: Rule | None = None
) -> Primitive:
    """A function of one matrix. `tangent(t, out, x)` is its forward rule."""

    def jvp(tangents: Sequence[Derivative], x: Array) -> tuple[Array, Derivative]:
        out = primitive(x)
        with np.errstate(all="ignore"):  # rules run on discarded entries too
            return out, tangent(tangents[0], out, x)

    primitive: Primitive = Primitive(
        name, forward, shape=shape, vjps=(vjp,), jvp=jvp, batch=lambda batched, x: primitive(x), lower=lower
    )
    return primitive


def solver(name: str, routine: Rule, transposed: Rule = dict) -> Primitive:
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
        lower=_if_small(elimination.solve),
    )
    return primitive


solve = solver("solve", np.linalg.solve)

inv = of_matrix(
    "inv",
    np.linalg.inv,
    lambda g, out: -out.mT @ dense(g) @ out.mT,
    lambda t, out, x: -out @ dense(t) @ out,
    lower=_if_small(elimination.inv),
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


def _inverse_of_lower(x: Array) -> Array:
    """By halves, since NumPy has no routine that knows of the zeros."""
    half = x.shape[-1] // 2
    if half < _BLOCK // 2:
        return inv(x)
    first, last = _inverse_of_lower(x[..., :half, :half]), _inverse_of_lower(x[..., half:, half:])
    below = -(last @ x[..., half:, :half] @ first)
    return np.block([[first, masks.zeros(below.mT)], [below, last]])


def _between_inverses(factor: Array, x: Array, transposed: bool = False) -> Array:
    """`inv(m) @ (x + x^H) @ inv(m)^H`, where `m` is the lower triangular `factor` or its transpose."""
    if factor.shape[-1] < _BLOCK:
        m = factor.mT if transposed else factor
        return solve(m, adjoint(solve(m, x + adjoint(x))))
    inverse = _inverse_of_lower(factor).mT if transposed else _inverse_of_lower(factor)
    return inverse @ (x + adjoint(x)) @ adjoint(inverse)


def _cholesky_vjp(g: Derivative, out: Array) -> Derivative:
    full = _between_inverses(out, lower_half(out.mT @ np.tril(dense(g))), transposed=True)
    return masks.masked(lower_half(full), np.tri(out.shape[-1], dtype=bool), clean=True)


def _cholesky_tangent(t: Derivative, out: Array, x: Array) -> Derivative:
    tangent = out @ lower_half(_between_inverses(out, lower_half(dense(t))))
    return masks.masked(tangent, np.tri(out.shape[-1], dtype=bool))


cholesky = of_matrix(
    "cholesky", np.linalg.cholesky, _cholesky_vjp, _cholesky_tangent, lower=_if_small(elimination.cholesky)
)


def _cofactor(x: np.ndarray) -> np.ndarray:
    """The slopes of the determinant, which a singular matrix has too."""
    with np.errstate(all="ignore"):
        determinant = _per_matrix(np.linalg.det(x))
        singular = abs(determinant) < np.finfo(x.dtype).tiny
        identity = np.eye(x.shape[-1], dtype=bool)
        out = determinant * np.linalg.inv(np.where(singular, identity, x)).mT
        if singular.any():
            u, values, vh = np.linalg.svd(np.where(singular & np.isfinite(x), x, 0))
            others = np.where(identity, 1, values[..., None, :]).prod(-1)
            rotated = _per_matrix(np.linalg.det(u @ vh)) * np.conjugate(u * others[..., None, :] @ vh)
            out = np.where(singular, rotated, out)
    return out


def _cofactor_slope(d: Derivative, x: Array) -> Array:
    """Cofactors are linear in every row but their own, so no division is needed. The map is its own transpose."""
    own_row = np.eye(x.shape[-1], dtype=bool)[:, :, None]
    replaced = np.where(own_row, dense(d)[..., None, :, :], x[..., None, :, :])
    return np.sum(np.where(own_row, 0, cofactor(replaced)), axis=-3)


cofactor: Primitive = of_matrix("cofactor", _cofactor, _cofactor_slope, lambda t, out, x: _cofactor_slope(t, x))

det = of_matrix(
    "det",
    np.linalg.det,
    lambda g, x: _scaled(g, cofactor(x)),
    lambda t, out, x: _paired(t, cofactor(x)),
    shape=lambda x: ArrayType(x.shape[:-2], x.dtype),
    lower=_if_small(elimination.det),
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
    lower=_if_small(elimination.slogdet),
    multiple=True,
)

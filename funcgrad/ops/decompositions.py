"""Eigenvalue, singular value and QR decompositions, and the pseudo-inverse, of stacks of matrices.

The rules hold the phase of a complex vector and the length of one from `eig` still, so a caller must fix them.
A vector that rounding alone could turn has a NaN slope, unless the derivative discards its column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import masks
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.linalg import adjoint, conjugate, hermitian, inv, lower_half, solve
from funcgrad.ops.masks import Derivative, Masked, dense


def _decomposition(name: str, forward: Rule, shape: Rule, tangents: Rule, cotangent: Rule) -> Primitive:
    """The rules are `tangents(t, *outs)` and `cotangent(gs, *outs)`. The second is an adjoint, not a transpose."""

    def jvp(ts: Sequence[Derivative], x: Array, **params: Any) -> Any:
        outs = primitive(x, **params)
        with np.errstate(all="ignore"):
            return outs, tangents(dense(ts[0]), *outs, **params) if x.size else [None] * len(outs)

    def linearize(wanted: Sequence[bool], keep: Any, x: Array, **params: Any) -> Any:
        outs, empty = primitive(x, **params), not x.size

        def pullback(gs: Sequence[Derivative]) -> tuple[Derivative]:
            return (None if empty else _conjugated(cotangent([*map(_conjugated, gs)], *outs, **params)),)

        return outs, pullback

    def batch(batched: Sequence[bool], x: Array, **params: Any) -> Any:
        outs = primitive(x, **params)
        return outs, [True] * len(outs)

    primitive: Primitive = Primitive(
        name, forward, shape=shape, jvp=jvp, linearize=linearize, batch=batch, multiple=True
    )
    return primitive


def _conjugated(d: Derivative) -> Derivative:
    return None if d is None else masks.pointwise(conjugate, d, (), {})


def _live_columns(g: Derivative) -> Array:
    return np.any(masks.full_mask(g, g.shape), -2, keepdims=True)


def _in_columns(g: Derivative, x: Array) -> Array:
    """`x`, without the columns that `g` discards."""
    return np.where(_live_columns(g), x, 0) if type(g) is Masked else x


def _identity(values: Array) -> np.ndarray:
    return np.eye(values.shape[-1], dtype=bool)


def _diagonal(x: Array) -> Array:
    return np.diagonal(x, 0, -2, -1).copy()


def _on_diagonal(g: Derivative, values: Array) -> Array:
    return np.where(_identity(values), dense(g, values)[..., None, :], 0)


def _reciprocal(x: Array, values: Array) -> Array:
    """1 / x, or NaN where x is lost in the rounding of the largest of the values."""
    noise = 32 * np.finfo(x.dtype).eps * np.max(abs(stop_gradient(values)), -1)[..., None, None]
    return np.where(abs(x) > noise, 1, x.dtype.type(np.nan)) / x


def _over_gaps(values: Array) -> Array:
    return np.where(_identity(values), 0, _reciprocal(values[..., None, :] - values[..., None], values))


def _shared(d: Array, values: Array) -> Array:
    """Equal values share their slopes equally, as ties in `max` do."""
    tied = (values[..., None] == values[..., None, :]) | _identity(values)
    return np.sum(np.where(tied, d[..., None, :], 0), -1) / np.sum(tied, -1, values.dtype)


def _real_values(x: ArrayType) -> ArrayType:
    return ArrayType((*x.shape[:-2], min(x.shape[-2:])), np.finfo(x.dtype).dtype)


def _eigh_tangents(t: Array, w: Array, v: Array, *, triangle: str, routine: Rule) -> list[Array]:
    inner = adjoint(v) @ hermitian(t, triangle == "L") @ v
    return [_shared(np.real(_diagonal(inner)), w), v @ (inner * _over_gaps(w))]


def _eigh_cotangent(gs: Sequence[Derivative], w: Array, v: Array, *, triangle: str, routine: Rule) -> Derivative:
    g_w, g_v = gs
    left = v * _shared(dense(g_w, w), w)[..., None, :]
    if g_v is not None:
        left = left + v @ _in_columns(g_v, adjoint(v) @ dense(g_v) * _over_gaps(w))
    full, read = left @ adjoint(v), np.tri(w.shape[-1], dtype=bool)
    full = full + adjoint(full)
    if triangle == "L":
        return masks.masked(lower_half(full), read)
    return masks.masked(lower_half(full.mT).mT, read.T)


eigh = _decomposition(
    "eigh",
    lambda x, *, triangle, routine: [*routine(x, triangle)],
    lambda x, **params: [_real_values(x), x],
    _eigh_tangents,
    _eigh_cotangent,
)


def _left_vectors(v: Array) -> Array:
    """The inverse of the eigenvectors. It is NaN if they are all but dependent, as those of a Jordan block are."""
    inverse = inv(v)
    largest = np.max(abs(stop_gradient(inverse)), (-2, -1), keepdims=True)
    return inverse * np.where(largest < np.finfo(v.dtype).eps ** -0.4, 1, v.dtype.type(np.nan))


def _eig_tangents(t: Array, w: Array, v: Array) -> list[Array]:
    inner = _left_vectors(v) @ t @ v
    return [_diagonal(inner), v @ (inner * _over_gaps(w))]


def _eig_cotangent(gs: Sequence[Derivative], w: Array, v: Array) -> Array:
    inner = _on_diagonal(gs[0], w)
    if gs[1] is not None:
        inner = inner + _in_columns(gs[1], adjoint(v) @ dense(gs[1]) * conjugate(_over_gaps(w)))
    return adjoint(_left_vectors(v)) @ inner @ adjoint(v)


def _complex(x: Any) -> np.dtype:
    return np.promote_types(x.dtype, np.complex64)


eig = _decomposition(
    "eig",
    lambda x: [cast(out, _complex(x)) for out in np.linalg.eig(x)],
    lambda x: [ArrayType(x.shape[:-1], _complex(x)), ArrayType(x.shape, _complex(x))],
    _eig_tangents,
    _eig_cotangent,
)


def _determined(extra: Array) -> float:
    """Columns that complete a basis are fixed by the others only if there is one, and it is real."""
    return 1.0 if extra.shape[-1] == 1 and extra.dtype.kind == "f" else np.nan


def _completed(t: Array, basis: Array) -> Array:
    """The tangent of a whole basis, from that of its first columns."""
    first, extra = basis[..., : t.shape[-1]], basis[..., t.shape[-1] :]
    return np.concatenate([t, -_determined(extra) * (first @ (adjoint(t) @ extra))], -1) if extra.size else t


def _folded(g: Derivative, basis: Array, k: int) -> Derivative:
    """The adjoint of `_completed`."""
    if g is None or basis.shape[-1] == k:
        return g
    first, extra = basis[..., :k], basis[..., k:]
    g_first, g_extra = masks.parted(lambda g: (g[..., :k], g[..., k:]), g)
    through = -_determined(extra) * (extra @ (adjoint(dense(g_extra)) @ first))
    return masks.add(g_first, masks.masked(through, np.any(_live_columns(g_extra), -1, keepdims=True)))


def _over_sums(s: Array, vectors: Array) -> Array:
    """The diagonal turns a phase, which real vectors lack."""
    out = _reciprocal(s[..., None, :] + s[..., None], s)
    return out if vectors.dtype.kind == "c" else np.where(_identity(s), 0, out)


def _singular_tangent(basis: Array, s: Array, image: Array) -> Array:
    """The tangent of the vectors on one side, given the tangent times the vectors on the other."""
    u = basis[..., : s.shape[-1]]
    inner = adjoint(u) @ image
    t = u @ ((inner + adjoint(inner)) * _over_gaps(s) + (inner - adjoint(inner)) * _over_sums(s, u)) / 2
    if u.shape[-2] > u.shape[-1]:
        t = t + (image - u @ inner) * _reciprocal(s[..., None, :], s)
    return _completed(t, basis)


def _image_cotangent(basis: Array, s: Array, g: Derivative) -> Array:
    """The adjoint of `_singular_tangent`."""
    u, g = basis[..., : s.shape[-1]], _folded(g, basis, s.shape[-1])
    inner = adjoint(u) @ dense(g)
    even, odd = _in_columns(g, inner * _over_gaps(s)), _in_columns(g, inner * _over_sums(s, u))
    out = u @ (even + adjoint(even) + odd - adjoint(odd)) / 2
    if u.shape[-2] > u.shape[-1]:
        out = out + _in_columns(g, (dense(g) - u @ inner) * _reciprocal(s[..., None, :], s))
    return out


def _svd_tangents(t: Array, u: Array, s: Array, v: Array, *, full: bool) -> list[Array]:
    left, right = u[..., : s.shape[-1]], v[..., : s.shape[-1]]
    image = t @ right
    t_s = _shared(np.real(np.sum(conjugate(left) * image, -2)), s)
    return [_singular_tangent(u, s, image), t_s, _singular_tangent(v, s, adjoint(t) @ left)]


def _svd_cotangent(gs: Sequence[Derivative], u: Array, s: Array, v: Array, *, full: bool) -> Array:
    (g_u, g_s, g_v), left, right = gs, u[..., : s.shape[-1]], v[..., : s.shape[-1]]
    image = left * _shared(dense(g_s, s), s)[..., None, :]
    out = (image if g_u is None else image + _image_cotangent(u, s, g_u)) @ adjoint(right)
    return out if g_v is None else out + left @ adjoint(_image_cotangent(v, s, g_v))


def _basis(x: ArrayType, rows: int, full: bool) -> ArrayType:
    return ArrayType((*x.shape[:-2], rows, rows if full else min(x.shape[-2:])), x.dtype)


def _svd(x: np.ndarray, *, full: bool) -> list[np.ndarray]:
    u, s, vh = np.linalg.svd(x, full)
    return [u, s, adjoint(vh)]


# It gives V, not its adjoint, so that one rule serves both sides.
svd = _decomposition(
    "svd",
    _svd,
    lambda x, full: [_basis(x, x.shape[-2], full), _real_values(x), _basis(x, x.shape[-1], full)],
    _svd_tangents,
    _svd_cotangent,
)


def _upper_part(x: Array) -> Array:
    """What is left of `x` without a skew-Hermitian matrix: an upper triangle with a real diagonal."""
    return x - lower_half(x) + adjoint(lower_half(x))


def _qr_tangents(t: Array, basis: Array, r: Array, *, full: bool) -> list[Derivative]:
    q, image = basis[..., : r.shape[-1]], solve(r.mT, t.mT).mT
    upper = _upper_part(adjoint(q) @ image)
    return [_completed(image - q @ upper, basis), masks.masked(upper @ r, np.tri(r.shape[-1], dtype=bool).T)]


def _qr_cotangent(gs: Sequence[Derivative], basis: Array, r: Array, *, full: bool) -> Array:
    q = basis[..., : r.shape[-1]]
    g_q = dense(_folded(gs[0], basis, r.shape[-1]), q)
    inner = np.triu(dense(gs[1], r)) @ adjoint(r) - adjoint(q) @ g_q
    return adjoint(solve(r, adjoint(g_q + q @ (inner - lower_half(inner - adjoint(inner))))))


def _qr(x: np.ndarray, *, full: bool) -> list[np.ndarray]:
    q, r = np.linalg.qr(x, "complete" if full else "reduced")
    return [q, r[..., : x.shape[-1], :]]


# Of matrices that are not wide. R is square.
qr = _decomposition(
    "qr", _qr, lambda x, full: [_basis(x, x.shape[-2], full), _basis(x, x.shape[-1], True)], _qr_tangents, _qr_cotangent
)


def _pinv_slope(d: Array, a: Array, p: Array) -> Array:
    """At a constant rank. No product is as large as the square of the longer side."""
    if a.shape[-2] < a.shape[-1]:
        return _pinv_slope(d.mT, a.mT, p.mT).mT
    inner = p @ d
    outside = adjoint(inner) @ p
    return p @ adjoint(p) @ (adjoint(d) - adjoint(d) @ a @ p) + outside - p @ a @ outside - inner @ p


def _pinv_jvp(tangents: Sequence[Derivative], x: Array, *, rtol: float) -> tuple[Array, Array]:
    out = pinv(x, rtol=rtol)
    return out, _pinv_slope(dense(tangents[0]), x, out)


# `rtol` may cut off only what is rounding error.
pinv: Primitive = Primitive(
    "pinv",
    lambda x, *, rtol: np.linalg.pinv(x, rtol),
    shape=lambda x, rtol: ArrayType((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype),
    vjps=(lambda g, out, x, **_: _pinv_slope(dense(g), x.mT, out.mT),),
    jvp=_pinv_jvp,
    batch=lambda batched, x, rtol: pinv(x, rtol=rtol),
)

"""Eigenvalue, singular value and QR decompositions, and the pseudo-inverse, of stacks of matrices.

The rules hold the phase of a complex vector and the length of one from `eig` still, so a caller must fix them.
A vector that rounding alone could turn has a NaN slope, unless the derivative discards its column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType
from funcgrad.ops import factorising, masks
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.linalg import adjoint, conjugate, hermitian, inv, lower_half, substitute
from funcgrad.ops.masks import Derivative, Masked, Nonzero, dense

ROUNDING = 32  # units in the last place, within which two computed numbers count as equal


def _decomposition(
    name: str,
    forward: Rule,
    shape: Rule,
    tangents: Rule,
    cotangent: Rule,
    lower: Rule | None = None,
    reads_matrix: bool = False,
) -> Primitive:
    """The rules are `tangents(t, *outs)` and `cotangent(gs, *outs)`. The second is an adjoint, not a transpose.

    With `reads_matrix`, the matrix follows the results.
    """

    def jvp(ts: Sequence[Derivative], x: Array, **params: Any) -> Any:
        outs = primitive(x, **params)
        read = [*outs, x] if reads_matrix else outs
        with np.errstate(all="ignore"):
            return outs, tangents(dense(ts[0]), *read, **params) if x.size else [None] * len(outs)

    def linearize(wanted: Sequence[bool], keep: Any, x: Array, **params: Any) -> Any:
        outs, empty = primitive(x, **params), not x.size
        read = [*outs, x] if reads_matrix else outs

        def pullback(gs: Sequence[Derivative]) -> tuple[Derivative]:
            return (None if empty else conjugated(cotangent([*map(conjugated, gs)], *read, **params)),)

        return outs, pullback

    def batch(batched: Sequence[bool], x: Array, **params: Any) -> Any:
        outs = primitive(x, **params)
        return outs, [True] * len(outs)

    primitive: Primitive = Primitive(
        name, forward, shape=shape, jvp=jvp, linearize=linearize, batch=batch, lower=lower, multiple=True
    )
    return primitive


def conjugated(d: Derivative) -> Derivative:
    return None if d is None else masks.pointwise(conjugate, d, (), {})


def _live_columns(g: Nonzero) -> Array:
    return np.any(masks.full_mask(g, g.shape), -2, keepdims=True)


def _in_columns(g: Derivative, x: Array) -> Array:
    """`x`, without the columns that `g` discards."""
    return np.where(_live_columns(g), x, 0) if type(g) is Masked else x


def known_entries(x: Array) -> Array:
    """The plain entries of `x`, behind the axes of any batches, or None if they come only when the program runs."""
    while is_traced(x):
        x = x.value
    return x


def _surely_all(flags: Array) -> bool:
    return (flags := known_entries(flags)) is not None and bool(flags.all())


def _nan_unless(ok: Array, d: Derivative) -> Derivative:
    """`d`, with NaN where it is neither `ok` nor discarded."""
    if d is None or _surely_all(ok):
        return d
    return masks.pointwise(lambda d: d * np.where(ok, 1, np.finfo(d.dtype).dtype.type(np.nan)), d, (), {})


def _identity(values: Array) -> np.ndarray:
    return np.eye(values.shape[-1], dtype=bool)


def _diagonal(x: Array) -> Array:
    return np.diagonal(x, 0, -2, -1).copy()


def _on_diagonal(g: Derivative, values: Array) -> Array:
    return np.where(_identity(values), dense(g, values)[..., None, :], 0)


def largest(x: Array) -> Array:
    return abs(stop_gradient(x)).max(-1, keepdims=True)


def gap_noise(column: Array, row: Array, scale: Array) -> Array:
    """The distance at which each of two values is lost in the other's rounding, or in that of the largest, `scale`.

    The values of a large float32 matrix are crowded, and one close pair is a small share of any derivative. So the
    largest value counts for less there, down to where ties in the data, which rounding splits by less, still show.
    """
    eps, count = np.finfo(row.dtype).eps, row.shape[-1]
    if eps < np.finfo(np.float32).eps or count <= 32:
        return ROUNDING * eps * scale
    own = np.maximum(abs(stop_gradient(column)), abs(stop_gradient(row)))
    return ROUNDING * eps * np.maximum(own / 2, scale * max(32 / count, 1 / 8))


def _reciprocal(x: Array, noise: Array) -> Array:
    """1 / x, or NaN where x is lost in the noise."""
    return np.where(abs(x) > noise, 1, x.dtype.type(np.nan)) / x


def _noise(values: Array) -> Array:
    return ROUNDING * np.finfo(values.dtype).eps * largest(values)[..., None]


def _over_gaps(values: Array) -> Array:
    column, row = values[..., None], values[..., None, :]
    return np.where(_identity(values), 0, _reciprocal(row - column, gap_noise(column, row, largest(row))))


def shared(d: Array, values: Array) -> Array:
    """Equal values share their slopes equally, as ties in `max` do."""
    tied = (values[..., None] == values[..., None, :]) | _identity(values)
    return np.sum(np.where(tied, d[..., None, :], 0), -1) / np.sum(tied, -1, values.dtype)


def _real_values(x: ArrayType) -> ArrayType:
    return ArrayType((*x.shape[:-2], min(x.shape[-2:])), np.finfo(x.dtype).dtype)


def _eigh_tangents(t: Array, w: Array, v: Array, *, triangle: str, routine: Rule) -> list[Array]:
    inner = adjoint(v) @ hermitian(t, triangle == "L") @ v
    return [shared(np.real(_diagonal(inner)), w), v @ (inner * _over_gaps(w))]


def _eigh_cotangent(gs: Sequence[Derivative], w: Array, v: Array, *, triangle: str, routine: Rule) -> Derivative:
    g_w, g_v = gs
    left = v * shared(dense(g_w, w), w)[..., None, :]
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
    factorising.eigh,
)


def _trusted(w: np.ndarray, v: np.ndarray, left: np.ndarray, x: np.ndarray) -> np.ndarray:
    eps = np.finfo(v.dtype).eps
    independent = abs(left).max((-2, -1))[..., None] < np.full(w.shape, eps**-0.4)
    if independent.all():
        return independent
    # Vectors may look dependent only because of their units. These bounds on each value's error are free of them.
    with np.errstate(all="ignore"):
        right_errors = eps * (abs(x) @ abs(v)) + abs(x @ v - v * w[..., None, :])
        errors = np.sum(abs(left) * right_errors.mT + abs(left @ x - w[..., None] * left) * abs(v).mT, -1)
    gaps = np.min(np.where(_identity(w), np.inf, abs(w[..., None] - w[..., None, :])), -1)
    return independent | (errors < eps**0.25 * gaps)


# Which eigenvalues `w` of `x` have right and left vectors that can be trusted. Those of a Jordan block do not.
_eig_trusted: Primitive = Primitive(
    "eig_trusted",
    _trusted,
    shape=lambda w, *matrices: ArrayType(w.shape, np.dtype(bool)),
    vjps=(),
    batch=lambda batched, *args: _eig_trusted(*args),  # all come from one matrix, and so are batched together
)


def _left_vectors(w: Array, v: Array, x: Array) -> tuple[Array, Array]:
    """The inverse of the eigenvectors, and which of its rows can be trusted."""
    units = largest(v) + np.finfo(v.dtype).tiny  # of the coordinates, which must not decide the pivots
    left = inv(v / units) / units.mT
    return left, _eig_trusted(w, v, left, x)


def _eig_tangents(t: Array, w: Array, v: Array, x: Array) -> list[Array]:
    left, trusted = _left_vectors(w, v, x)
    inner = _nan_unless(trusted[..., None], left @ t @ v)
    return [_diagonal(inner), v @ (inner * _over_gaps(w))]


def _eig_cotangent(gs: Sequence[Derivative], w: Array, v: Array, x: Array) -> Array:
    left, trusted = _left_vectors(w, v, x)
    inner = _on_diagonal(_nan_unless(trusted, gs[0]), w)
    if gs[1] is not None:
        turns = _nan_unless(trusted[..., None], adjoint(v) @ dense(gs[1]) * conjugate(_over_gaps(w)))
        inner = inner + _in_columns(gs[1], turns)
    return adjoint(left) @ inner @ adjoint(v)


def _complex(x: Any) -> np.dtype:
    return np.promote_types(x.dtype, np.complex64)


eig = _decomposition(
    "eig",
    lambda x: [cast(out, _complex(x)) for out in np.linalg.eig(x)],
    lambda x: [ArrayType(x.shape[:-1], _complex(x)), ArrayType(x.shape, _complex(x))],
    _eig_tangents,
    _eig_cotangent,
    reads_matrix=True,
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
    out = _reciprocal(s[..., None, :] + s[..., None], _noise(s))
    return out if vectors.dtype.kind == "c" else np.where(_identity(s), 0, out)


def _singular_tangent(basis: Array, s: Array, image: Array) -> Array:
    """The tangent of the vectors on one side, given the tangent times the vectors on the other."""
    u = basis[..., : s.shape[-1]]
    inner = adjoint(u) @ image
    t = u @ ((inner + adjoint(inner)) * _over_gaps(s) + (inner - adjoint(inner)) * _over_sums(s, u)) / 2
    if u.shape[-2] > u.shape[-1]:
        t = t + (image - u @ inner) * _reciprocal(s[..., None, :], _noise(s))
    return _completed(t, basis)


def _image_cotangent(basis: Array, s: Array, g: Derivative) -> Array:
    """The adjoint of `_singular_tangent`."""
    u, g = basis[..., : s.shape[-1]], _folded(g, basis, s.shape[-1])
    inner = adjoint(u) @ dense(g)
    even, odd = _in_columns(g, inner * _over_gaps(s)), _in_columns(g, inner * _over_sums(s, u))
    out = u @ (even + adjoint(even) + odd - adjoint(odd)) / 2
    if u.shape[-2] > u.shape[-1]:
        out = out + _in_columns(g, (dense(g) - u @ inner) * _reciprocal(s[..., None, :], _noise(s)))
    return out


def _svd_tangents(t: Array, u: Array, s: Array, v: Array, *, full: bool) -> list[Array]:
    left, right = u[..., : s.shape[-1]], v[..., : s.shape[-1]]
    image = t @ right
    t_s = shared(np.real(np.sum(conjugate(left) * image, -2)), s)
    return [_singular_tangent(u, s, image), t_s, _singular_tangent(v, s, adjoint(t) @ left)]


def _svd_cotangent(gs: Sequence[Derivative], u: Array, s: Array, v: Array, *, full: bool) -> Array:
    (g_u, g_s, g_v), left, right = gs, u[..., : s.shape[-1]], v[..., : s.shape[-1]]
    image = left * shared(dense(g_s, s), s)[..., None, :]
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
    factorising.svd,
)


def _upper_part(x: Array) -> Array:
    """What is left of `x` without a skew-Hermitian matrix: an upper triangle with a real diagonal."""
    return x - lower_half(x) + adjoint(lower_half(x))


def _lost_pivots(r: Array) -> tuple[Array, Array, Array]:
    """Which pivots are lost in the rounding of their columns, and the sizes of both."""
    pivots, sizes = np.diagonal(r := abs(r), 0, -2, -1), r.max(-2)
    return pivots <= 8 * np.finfo(r.dtype).eps * sizes, pivots, sizes


def _regular(q: Array, r: Array) -> tuple[Array, Array, Array]:
    """What to add to the diagonal of `r` to make it regular, and which columns of `q` and entries of `r` have slopes.

    A column that depends on those before it leaves its own vector and the later ones to rounding. The earlier
    vectors are those of any matrix that starts alike, such as the regular one.
    """
    if (known := known_entries(r)) is not None and not _lost_pivots(known)[0].any():
        return None, np.True_, np.True_
    (dependent, pivots, sizes), count = _lost_pivots(stop_gradient(r)), r.shape[-1]
    shift = np.where(dependent, np.where(sizes > 0, sizes, 1), 0)[..., None, :]
    if q.shape[-2] == count and q.dtype.kind == "f":  # the others leave the last vector no choice
        dependent = dependent & (np.arange(count) < count - 1)
    so_far = np.sum(dependent[..., None, :] & np.tri(count, dtype=bool), -1)
    # The first lost pivot is the length of a residual, and has a slope as a norm does.
    residual = _identity(pivots) & (dependent & (so_far == 1) & (pivots > 0))[..., None]
    return shift, (so_far == 0)[..., None, :], (so_far == 0)[..., None] | residual


def _shifted(r: Array, shift: Array) -> Array:
    return r if shift is None else r + np.where(_identity(r), shift, 0)


def _qr_tangents(t: Array, basis: Array, r: Array, *, full: bool) -> list[Derivative]:
    q = basis[..., : r.shape[-1]]
    shift, in_q, in_r = _regular(q, r)
    r = _shifted(r, shift)
    image = substitute(r.mT, t.mT, lower=True).mT
    inner = adjoint(q) @ image
    upper = _upper_part(inner)
    t_r = upper @ r if shift is None else upper @ r + (inner - upper) * shift
    t_q = _completed(_nan_unless(in_q, image - q @ upper), basis)
    return [t_q, masks.masked(_nan_unless(in_r, t_r), np.tri(r.shape[-1], dtype=bool).T)]


def _qr_cotangent(gs: Sequence[Derivative], basis: Array, r: Array, *, full: bool) -> Array:
    q = basis[..., : r.shape[-1]]
    shift, in_q, in_r = _regular(q, r)
    g_q = dense(_nan_unless(in_q, _folded(gs[0], basis, r.shape[-1])), q)
    g_r = np.triu(dense(_nan_unless(in_r, gs[1]), r))
    inner = g_r @ adjoint(r) - adjoint(q) @ g_q
    inner = inner - lower_half(inner - adjoint(inner))
    return adjoint(
        substitute(
            _shifted(r, shift), adjoint(g_q + q @ (inner if shift is None else inner + g_r * shift)), lower=False
        )
    )


def _qr(x: np.ndarray, *, full: bool) -> list[np.ndarray]:
    q, r = np.linalg.qr(x, "complete" if full else "reduced")
    return [q, r[..., : x.shape[-1], :]]


# Of matrices that are not wide. R is square.
qr = _decomposition(
    "qr",
    _qr,
    lambda x, full: [_basis(x, x.shape[-2], full), _basis(x, x.shape[-1], True)],
    _qr_tangents,
    _qr_cotangent,
    factorising.qr,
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


def _pinv_by_svd(x: Array, rtol: float) -> Array:
    u, s, v = svd(x, full=False)
    return v * np.where(s > rtol * s[..., :1], 1 / s, 0)[..., None, :] @ adjoint(u)


# `rtol` may cut off only what is rounding error.
pinv: Primitive = Primitive(
    "pinv",
    lambda x, *, rtol: np.linalg.pinv(x, rtol),
    shape=lambda x, rtol: ArrayType((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype),
    vjps=(lambda g, out, x, **_: _pinv_slope(dense(g), x.mT, out.mT),),
    jvp=_pinv_jvp,
    batch=lambda batched, x, rtol: pinv(x, rtol=rtol),
    lower=factorising.of_real(lambda e, x, rtol: e.expand(lambda x: _pinv_by_svd(x, rtol), x)),
)

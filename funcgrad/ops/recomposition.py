"""The product `u * d @ vh` of the factors of one decomposition, differentiated as a function of the matrix.

Where two values meet, their vectors have no slope, but a product that weighs both alike has one. Its rule needs only
the divided differences of the weights, which tend to the weights' own slopes as the values meet.

The operands are `x, y, a, u, s, v, d, slope` and perhaps `fixed`. `x @ y` is the value. `a` is `u * s @ v^H`. The
weights are `d * fixed`, where `d` is one function of each value in `s`, and `slope` is that function's derivative.
Nothing is known of `fixed`, so it must not move where values meet. Values and weights are rows, of shape (..., 1, k).
`sides` is "opposite" for `u * d @ v^H`, "same" for `u * d @ u^H`, and "eigen" if `u` is `v` and `a` is Hermitian.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.casts import stop_gradient
from funcgrad.ops.decompositions import ROUNDING, conjugated, gap_noise, largest, shared
from funcgrad.ops.families import align, batch_size, with_batch
from funcgrad.ops.linalg import adjoint, conjugate
from funcgrad.ops.masks import Derivative, Masked, dense
from funcgrad.ops.matmul import matmul


class _Points(NamedTuple):
    """Points on the graph of the weights."""

    at: Array
    weight: Array
    slope: Array


class _Chords:
    """The divided differences of the weights, and which of the values meet another."""

    def __init__(self, u: Array, s: Array, v: Array, d: Array, slope: Array, fixed: Sequence[Array], sides: str):
        self.points = row = _Points(s, d * fixed[0], slope * fixed[0]) if fixed else _Points(s, d, slope)
        self.slopes_known, self.meeting = not fixed, np.zeros(s.shape[-1], bool)
        column, diagonal = _Points(*(x.mT for x in row)), np.eye(s.shape[-1], dtype=bool)
        # They multiply the Hermitian part of u^H t v, its skew part, and what of the tangent t lies outside u or v.
        self.even, self.odd, self.outside = self._between(column, diagonal, row.slope), None, None
        if sides == "opposite":  # a real vector has no phase to turn
            mirrored = _Points(-column.at, -column.weight, column.slope)
            self.odd = self._between(mirrored, diagonal & (u.dtype.kind != "c"), 0)
        elif sides == "same":
            self.odd = self._between(_Points(-column.at, column.weight, -column.slope), diagonal, 0)
        if u.shape[-2] > u.shape[-1] or (sides == "opposite" and v.shape[-2] > v.shape[-1]):
            self.outside = self._between(_Points(masks.zeros(s), masks.zeros(d), row.slope), np.False_, 0)

    def _between(self, start: _Points, skipped: Array, instead: Any) -> Array:
        """The slopes of the chords from `start` to each point. They are NaN across a jump or a kink."""
        end = self.points
        run, rise, mean = end.at - start.at, end.weight - start.weight, (end.slope + start.slope) / 2
        eps = max(np.finfo(x.dtype).eps for x in (run, rise))
        gap, bend, steepness = abs(stop_gradient(run)), abs(stop_gradient(end.slope - start.slope)), abs(mean)
        misfit, scale = abs(stop_gradient(rise - mean * run)), largest(end.at)
        apart = gap > gap_noise(start.at, end.at, scale)
        smooth = misfit <= ROUNDING * eps * (largest(end.weight) + steepness * scale)
        smooth = smooth & (bend <= eps ** (1 / 3) * largest(end.slope))
        by_slopes = ~apart
        if self.slopes_known:  # they are also the more accurate where the rise has lost half of its digits
            lost = bend * gap <= ROUNDING * eps * (abs(end.weight) + abs(start.weight))
            by_slopes = by_slopes | (lost & (gap <= eps**0.5 * scale))
        # Small float32 values keep their digits, and the slopes at both ends vouch for the chord between them.
        vouched = (2 * misfit <= bend * gap) & (bend < steepness) & (gap > ROUNDING * np.finfo(float).eps * scale)
        self.meeting = self.meeting | np.any(~apart & ~skipped, -2, keepdims=True)
        quotient = rise / np.where(apart | vouched, run, run.dtype.type(np.nan))
        return np.where(skipped, instead, np.where(smooth & by_slopes, mean, quotient))

    def times_unless_meeting(self, derivative: Derivative, d: Array) -> Derivative:
        factor = d * np.where(self.meeting, d.dtype.type(np.nan), 1)
        return _times(masks.spread(derivative, factor.shape), factor)


def _times(derivative: Derivative, factor: Array) -> Derivative:
    return None if derivative is None else masks.pointwise(lambda t: t * factor, derivative, (), {})


def _diagonal_row(x: Array) -> Array:
    return np.diagonal(x, 0, -2, -1).copy()[..., None, :]


def _diagonal_matrix(row: Array) -> Array:
    return np.where(np.eye(row.shape[-1], dtype=bool), row, 0)


def _through_values(row: Array, s: Array) -> Array:
    """What the decomposition's own rule passes through `s`, and so must not be counted here too."""
    return shared(np.real(row)[..., 0, :], s[..., 0, :])[..., None, :]


def _jvp(tangents: Sequence[Derivative], x: Array, y: Array, *rest: Array, sides: str) -> tuple[Array, Derivative]:
    out, (a, u, s, v, d, slope, *fixed) = recomposed(x, y, *rest, sides=sides), rest
    with np.errstate(all="ignore"):
        chords, t, t_d = _Chords(u, s, v, d, slope, fixed, sides), dense(tangents[2], a), tangents[6]
        if fixed:
            t_d = masks.add(_times(t_d, fixed[0]), chords.times_unless_meeting(tangents[8], d))
        image, right = t @ v, v if sides == "opposite" else u
        inner = adjoint(u) @ image
        middle = chords.even * (inner + adjoint(inner)) / 2
        if chords.odd is not None:
            middle = middle + chords.odd * (inner - adjoint(inner)) / 2
        counted = chords.points.slope * _through_values(_diagonal_row(inner), s)
        left, more = u @ (middle + _diagonal_matrix(dense(t_d, d) - counted)), None
        if u.shape[-2] > u.shape[-1]:
            beyond = image - u @ inner
            left, more = left + beyond * chords.outside, adjoint(beyond) if sides == "same" else None
        elif chords.outside is not None:
            more = adjoint(u) @ t - inner @ adjoint(v)
        tangent = left @ adjoint(right)
        return out, masks.spread(tangent if more is None else tangent + u * chords.outside @ more, out.shape)


def _cotangents(g: Derivative, u: Array, s: Array, v: Array, d: Array, slope: Array, *fixed: Array, sides: str) -> list:
    """The adjoint of `_jvp`, for `a`, `d` and `fixed`."""
    chords, right = _Chords(u, s, v, d, slope, fixed, sides), v if sides == "opposite" else u
    image = dense(g) @ right
    inner = adjoint(u) @ image
    even, g_weights = conjugate(chords.even) * inner, _diagonal_row(inner)
    middle = (even + adjoint(even)) / 2
    if chords.odd is not None:
        odd = conjugate(chords.odd) * inner
        middle = middle + (odd - adjoint(odd)) / 2
    middle = middle - _diagonal_matrix(_through_values(conjugate(chords.points.slope) * g_weights, s))
    if u.shape[-2] > u.shape[-1]:
        beyond, within = image * conjugate(chords.outside), inner * conjugate(chords.outside)
        if sides == "same":
            beyond, within = beyond + adjoint(dense(g)) @ u * chords.outside, within + adjoint(inner) * chords.outside
        g_a = (u @ (middle - within) + beyond) @ adjoint(v)
    else:
        g_a = u @ middle @ adjoint(v)
    if u.shape[-2] == u.shape[-1] and chords.outside is not None:
        g_a = g_a + u * conjugate(chords.outside) @ (adjoint(u) @ dense(g) - inner @ adjoint(v))
    if not fixed:
        return [g_a, g_weights]
    return [g_a, g_weights * conjugate(fixed[0]), chords.times_unless_meeting(g_weights, conjugate(d))]


def _linearize(wanted: Sequence[bool], keep: Any, *args: Array, sides: str) -> Any:
    factors = [x if flag else keep(x) for x, flag in zip(args[3:], wanted[3:], strict=True)]

    def pullback(g: Derivative) -> list[Derivative]:
        found = [*map(conjugated, _cotangents(conjugated(g), *factors, sides=sides))]
        if type(g) is Masked:  # a matrix of the stack may be discarded whole
            live = np.any(masks.full_mask(g, g.shape), (-2, -1), keepdims=True)
            found = [masks.restrict(d, live) for d in found]
        g_a, g_d, *g_fixed = found
        return [None, None, g_a, None, None, None, g_d, None, *g_fixed]

    return recomposed(*args, sides=sides), pullback


def _batch(batched: Sequence[bool], x: Array, *rest: Array, sides: str) -> Array:
    x = with_batch(x, batched[0], batch_size(batched, (x, *rest)))
    return recomposed(*align([True, *batched[1:]], (x, *rest)), sides=sides)


recomposed: Primitive = Primitive(
    "recomposed",
    lambda x, y, *factors, sides: matmul.forward(x, y),
    shape=lambda x, y, *factors, sides: matmul.shape(x, y),
    linearize=_linearize,
    jvp=_jvp,
    batch=_batch,
    lower=lambda e, x, y, *factors, sides: e.matmul(matmul.shape(x, y), x, y),
)

"""Activity analysis: finding the entries of a differentiated value that do not depend on the inputs.

Where a dose is 0, `doses / k` is 0 for every `k`. So the derivative of `sqrt(doses / k)` is 0 there, although the chain
rule gives `inf * 0`. A derivative that happens to be 0 does not show that an entry is constant. So the analysis starts
from the data, and follows elementwise operations, shape operations and sums.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.core.primitive import Primitive
from funcgrad.core.tracer import TRACER_TYPES, WeakTracer
from funcgrad.core.types import PYTHON_DTYPES, Array, Params, Shape
from funcgrad.ops import arithmetic, casts, indexing, masks, norms, shapes, transcendental
from funcgrad.ops.floats import stays_at
from funcgrad.ops.masks import Derivative
from funcgrad.ops.windows import windows

ABSORBING = {arithmetic.multiply, arithmetic.divide, arithmetic.power, arithmetic.where}
MOVES = {shapes.reshape, shapes.transpose, shapes.broadcast, shapes.contiguous, indexing.getitem, windows}
_SUMS = {shapes.total, shapes.cumsum}
# Each has an infinite slope at a finite argument.
_STEEP = {
    *(arithmetic.sqrt, arithmetic.cbrt, arithmetic.reciprocal, arithmetic.power),
    *(norms.per_length, norms.cosine),
    *(transcendental.log, transcendental.log2, transcendental.log10),
    *(transcendental.arcsin, transcendental.arccos, transcendental.arccosh),
}
_DATA: Any = object()  # in place of the activity of an operand that is not differentiated


class Activity(NamedTuple):
    """Which entries of a value are constant. None in place of an `Activity` means that any entry may vary."""

    varies: Array  # False at the constant entries; it broadcasts to the value's shape
    singular: bool  # whether a constant entry may be infinite, or have met an infinite slope
    steep: bool = False  # whether the operation that made this value can have an infinite slope at a finite one
    paired: bool = False  # whether the constant entries come only from `x[i] - x[i]`


class Edge(NamedTuple):
    """A differentiated operand, with the values that its VJP rule reads. For `getitem`, `saved` is the index arrays."""

    position: int
    shape: Shape
    saved: Sequence[Array]
    activity: Activity | None


def known_entries(x: Array) -> Any:
    """The plain value under all the tracers of `x`, or None if it is staged. Under `vmap` it has all the examples."""
    while type(x) in TRACER_TYPES:
        x = x.value
    return x


def _extremes(entries: Any) -> tuple[bool, bool]:
    """Whether any is 0, and whether any is infinite. An external array is not searched."""
    if type(entries) is np.ndarray:
        zero = not entries.all() if entries.size > 512 else np.count_nonzero(entries) < entries.size
        return bool(zero), not math.isfinite(abs(np.vdot(entries, entries))) and bool(np.isinf(entries).any())
    if type(entries) in PYTHON_DTYPES or isinstance(entries, np.generic):
        return entries == 0, entries in (math.inf, -math.inf)
    return False, False


def may_absorb(primitive: Primitive, args: Sequence[Array], tangents: Sequence[Derivative]) -> bool:
    """A quick test of whether the undifferentiated operand may make entries constant, as a factor of 0 does."""
    if primitive is arithmetic.where:
        return True
    if tangents[0] is not None and primitive is arithmetic.power:
        return False
    data = args[0] if tangents[0] is None else args[1]
    if type(data) is float or type(data) is int:
        return data in (0, math.inf, -math.inf)
    return (entries := known_entries(data)) is None or True in _extremes(entries)


def _zero_or_infinite(x: Array, activity: Any, divisor: bool = False) -> Activity | None:
    """The constant entries of `x` that are 0 or infinite, so that its product with anything is constant too."""
    if activity is None:
        return None
    if (entries := known_entries(x)) is not None:
        zero, infinite = _extremes(entries)
    elif divisor and type(x) is WeakTracer and activity is _DATA:
        return None  # assume that a Python divisor is not 0, or every later operation would need a `where`
    else:
        zero, infinite = True, activity is not _DATA and activity.singular
    if not (zero or infinite):
        return None
    varies = np.logical_not(stays_at(x, 0) | stays_at(abs(x), math.inf) if infinite else stays_at(x, 0))
    if activity is _DATA:
        return Activity(varies, bool(infinite or divisor))
    return Activity(varies | activity.varies, bool(infinite or divisor), paired=activity.paired)


def _absorbed(primitive: Primitive, edge: Edge, other: Any) -> Activity | None:
    """The entries at which the other operand, whose activity is `other`, makes the result independent of `edge`."""
    if primitive is arithmetic.where:
        (condition,) = edge.saved
        return Activity(np.logical_not(condition) if edge.position == 2 else np.logical_or(condition, False), False)
    if primitive is arithmetic.multiply or (primitive is arithmetic.divide and edge.position == 0):
        return _zero_or_infinite(edge.saved[0], other, divisor=primitive is arithmetic.divide)
    if primitive is arithmetic.power:
        return _zero_or_infinite(edge.saved[1], other) if edge.position == 1 else None
    # The numerator is not saved. It is 0 or infinite where the quotient is, unless the denominator is.
    quotient, denominator = edge.saved
    if (found := _zero_or_infinite(quotient, other)) is None:
        return None
    return Activity(found.varies | (denominator == 0) | (abs(denominator) == math.inf), found.singular)


def _is_steep(primitive: Primitive, first: Edge) -> bool:
    if primitive is arithmetic.power and first.position == 0 and type(n := first.saved[1]) in (int, float):
        return bool(n < 0 or n % 1 != 0)
    return primitive in _STEEP


def _joined(combine: Callable[[Array, Array], Array], parts: Sequence[Activity]) -> Activity:
    varies = functools.reduce(combine, (x.varies for x in parts))
    return Activity(varies, any(x.singular for x in parts), paired=all(x.paired for x in parts))


def _of_elementwise(primitive: Primitive, edges: Sequence[Edge]) -> Activity | None:
    paths = []
    for i, edge in enumerate(edges):
        reasons = [edge.activity]
        if primitive in ABSORBING:
            reasons.append(_absorbed(primitive, edge, edges[1 - i].activity if len(edges) > 1 else _DATA))
        if not any(reasons):
            return None
        paths.append(_joined(operator.and_, [*filter(None, reasons)]))
    joined, steep = _joined(operator.or_, paths), _is_steep(primitive, edges[0])
    if joined.paired and not joined.singular and primitive is arithmetic.add and len(edges) == 1:
        return None  # a softened distance, `sqrt(r2 + eps)`, is not singular and should not pay for a mask
    return joined._replace(singular=joined.singular or steep, steep=steep)


def activity_of(primitive: Primitive, params: Params, edges: Sequence[Edge]) -> Activity | None:
    """The activity of an operation's result."""
    (_, shape, saved, activity), *_ = edges
    if primitive.pointwise:
        activity = _of_elementwise(primitive, edges)
    elif activity and (primitive in MOVES or primitive in _SUMS):
        indices = saved if primitive is indexing.getitem else ()
        varies = primitive(shapes.broadcast(activity.varies, shape=shape), *indices, **params)
        activity = activity._replace(varies=varies, steep=False)
    elif primitive is not casts.weaken:
        return None
    if activity and (entries := known_entries(activity.varies)) is not None:
        return activity if isinstance(entries, np.ndarray | np.bool) and not entries.all() else None
    return activity


def cleared(d: Derivative, activity: Activity | None, primitive: Primitive) -> Derivative:
    """`d`, from an operation's rule, with 0 at the result's constant entries if it could be NaN there.

    An infinite entry is zeroed only if the operation itself is steep, so the derivative of `x / 0` stays `inf`.
    """
    if d is None or not (activity and activity.singular and primitive.pointwise):
        return d
    if not any(vjp and vjp.reads for vjp in primitive.vjps or ()):
        return d
    if activity.steep:
        return zeroed(d, activity)
    return masks.pointwise(lambda d: np.where(activity.varies | np.isinf(d), d, 0), d, (), {})


def is_special(primitive: Primitive) -> bool:
    """Whether it is from `scipy.special`, whose slope in a constant operand may be infinite while another varies."""
    return primitive.name.startswith("special_")


def zeroed(d: Derivative, activity: Activity | None) -> Derivative:
    """`d` with 0 at the constant entries. It uses `where`, since a `Masked` would slow compiled matrix products."""
    return d if activity is None else masks.pointwise(lambda d: np.where(activity.varies, d, 0), d, (), {})


def still_at(found: Array, activity: Activity | None) -> Array:
    """`stays_at` for a differentiated value: true where its primal's answer, `found`, is and the entry is constant."""
    return np.logical_and(found, False if activity is None else np.logical_not(activity.varies))

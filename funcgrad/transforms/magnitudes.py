"""Squares of magnitudes. `abs`, `hypot` and a Euclidean norm have a kink at 0, but their squares are smooth.

The chain rule cannot get past the kink. So where a second derivative may be taken, a trace notes the square of each
magnitude as a smooth sum of products, and keeps that note through scaling and selection. When the magnitude is squared,
the value is still NumPy's, and the derivative is that of the sum.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.core.graph import hashable
from funcgrad.core.primitive import Primitive
from funcgrad.core.scopes import Setting
from funcgrad.core.tracer import TRACER_TYPES, Trace, is_traced, snapshot
from funcgrad.core.types import Array, Params, shape_of, type_of
from funcgrad.ops import arithmetic, casts, floats, masks, norms, shapes
from funcgrad.ops.casts import cast
from funcgrad.ops.indexing import getitem
from funcgrad.ops.matmul import matmul
from funcgrad.transforms.activity import MOVES, known_entries

Terms: TypeAlias = list[tuple[Array, Array]]
# Given two values of a trace, pairs whose equality shows that their derivatives are equal, or None if none can.
Evidence: TypeAlias = Callable[[Array, Array], Terms | None]

MAGNITUDES = {arithmetic.absolute, arithmetic.fabs, norms.root, norms.hypot}
_SCALINGS = {arithmetic.multiply, arithmetic.divide, arithmetic.negative, casts.astype, casts.weaken}
_MAX_TERMS = 8
_busy: ContextVar[Trace | None] = ContextVar("busy", default=None)  # the trace that is computing terms: add no notes


class Magnitude(NamedTuple):
    """The note on a magnitude: its square is the sum of `a * b` over `terms`. Scaling it scales every `a` and `b`.

    Two values with the same `key` and `source` are, when raveled, multiples of the same magnitudes. Their product is
    then the sum of `a * b` with each `a` from one and each `b` from the other.
    """

    terms: Terms
    key: Hashable
    source: Array  # the operand of `abs`, or None
    euclidean: bool  # whether it is a norm or a `hypot`, whose higher derivatives at 0 are NaN. Those of `abs` are 0


def is_differentiated(value: Array) -> bool:
    while type(value) in TRACER_TYPES and not value.owner.keeps_values:
        value = value.value
    return is_traced(value)


def _may_need_curvature_at_zero(value: Array) -> bool:
    if (entries := known_entries(value)) is None:
        return True  # a staged program may be differentiated later
    return is_differentiated(value) and not (isinstance(entries, np.ndarray | np.generic | float) and np.all(entries))


def _spread(x: Array, like: Array) -> Array:
    x = cast(snapshot(x) if is_traced(x) else np.array(x), like.dtype)
    return x if x.shape == like.shape else shapes.broadcast(x, shape=like.shape)


def _new(primitive: Primitive, args: Sequence[Array], notes: Sequence[Magnitude | None], out: Array) -> Magnitude:
    source = snapshot(args[0])
    if primitive is norms.root:
        return Magnitude([(source, masks.filled(out.shape, 1, out.dtype))], object(), None, True)
    if type_of(source).dtype.kind == "c":
        args, notes = (source, floats.imag(source)), (None, None)  # the cast to a real dtype takes the real part
    terms: Terms = []
    for x, note in zip(args, notes, strict=True):
        own = note.terms if note and len(note.terms) < _MAX_TERMS else [(x, x)]
        terms += [(spread := _spread(a, out), spread if b is a else _spread(b, out)) for a, b in own]
    if primitive is norms.hypot:
        return Magnitude(terms, object(), None, True)
    # Equal magnitudes may have terms of opposite signs, so a magnitude of one matches only itself.
    key = (id(source.value), id(source.payload)) if notes[0] else source.shape
    return Magnitude(terms, key, source, bool(notes[0] and notes[0].euclidean))


def _product(first: Magnitude, second: Magnitude, times: Primitive = arithmetic.multiply) -> Array:
    pairs = zip(first.terms, second.terms, strict=True)
    return functools.reduce(arithmetic.add, (times(a, b) for (a, _), (_, b) in pairs))


def _broadcast_key(note: Magnitude, x: Array, out: Array) -> Hashable:
    return note.key if x.size == out.size else (note.key, x.shape, out.shape)


def _primal(x: Array, out: Array) -> Array:
    return x.value if is_traced(x) and x.owner is out.owner else x


def _power(note: Magnitude, base: Array, exponent: Array, out: Array) -> Array | None:
    """The slope of `base**n` in `base**2` is `n / 2 * base**(n - 2)`."""
    r, n = base.value, _primal(exponent, out)
    if not is_traced(exponent) and not shape_of(exponent):
        if n == 2:
            return _product(note, note)
        # `abs` gets the other powers right as it is.
        wanted = np.isreal(n) and n >= 3 and (note.euclidean or n % 2 == 0)
        return _product(note, note) * (n / 2 * np.power(r, n - 2)) if wanted else None
    at_kink = np.logical_and(r == 0, n == 2)
    if note.euclidean:
        return arithmetic.where(at_kink, _product(note, note), out)
    return out + _product(note, note) * at_kink  # the derivative of `out` is 0 there, to every order


def _if_twins(first: Magnitude, second: Magnitude, times: Primitive, out: Array, evidence: Evidence) -> Array | None:
    """The smooth product of notes with one key, if their sources agree, as in `abs(x - 1) * abs(x - 1)`."""
    a, b = first.source, second.source
    if a is b or (a.value is b.value and a.payload is b.payload):
        return _product(first, second, times)
    if a.dtype != b.dtype or (pairs := evidence(a, b)) is None:
        return None
    agree = out.value == 0 if a.dtype.kind == "c" else np.True_  # elsewhere the phases may differ at a higher order
    for x, y in [(a.value, b.value), *pairs]:
        if shape_of(x) != shape_of(y):
            return None
        agree = agree if x is y else agree & np.all(x == y)
    return arithmetic.where(agree, _product(first, second, times), out) if is_traced(agree) or agree.any() else None


def _smooth(
    primitive: Primitive, args: Sequence[Array], notes: Sequence[Any], out: Array, evidence: Evidence
) -> Array | None:
    """If the result is a power of a magnitude, a value with the same derivative that never meets the kink."""
    if primitive is arithmetic.square:
        return _product(notes[0], notes[0])
    if primitive is arithmetic.multiply and all(notes):
        same = _broadcast_key(notes[0], args[0], out) == _broadcast_key(notes[1], args[1], out)
        return _if_twins(notes[0], notes[1], primitive, out, evidence) if same else None
    if primitive is matmul and all(notes) and notes[0].key == notes[1].key:
        is_dot = out.shape[-2:] == (1, 1) and args[0].shape[:-2] == args[1].shape[:-2]
        return _if_twins(notes[0], notes[1], primitive, out, evidence) if is_dot else None
    return _power(notes[0], args[0], args[1], out) if primitive is arithmetic.power and notes[0] else None


def _selected(select: Callable[..., Array], choices: Sequence[Array], notes: Sequence[Any], out: Array) -> Magnitude:
    """The note of a value that `select` picks entrywise from `choices`. A choice `x` with no note has `(x, x)`."""
    columns = [note.terms if note else [(x, x)] for x, note in zip(choices, notes, strict=True)]
    zeros = [(masks.filled(shape_of(x), 0, out.dtype),) * 2 for x in choices]
    terms: Terms = []
    for i in range(max(map(len, columns))):
        pairs = [own[i] if i < len(own) else zero for own, zero in zip(columns, zeros, strict=True)]
        lefts, rights = zip(*pairs, strict=True)
        a = _spread(select(*lefts), out)
        terms.append((a, a if all(map(operator.is_, lefts, rights)) else _spread(select(*rights), out)))
    return Magnitude(terms, object(), None, any(note.euclidean for note in notes if note))


def _keeps_order(primitive: Primitive, params: Params, x: Array, out: Array) -> bool:
    if primitive is getitem:
        return x.size == out.size and all(type(i) is not slice or i.step in (None, 1) for i in params["index"])
    return x.size == out.size and primitive is not shapes.transpose


def _carried(
    primitive: Primitive, args: Sequence[Array], params: Params, notes: Sequence[Any], out: Array
) -> Magnitude | None:
    """The note of a result that scales, moves or selects magnitudes, or None for any other operation."""
    at = 0 if notes[0] else 1
    if primitive is shapes.concatenate:
        return _selected(functools.partial(primitive, **params), args, notes, out)
    # The norms of other orders choose a root at 0, to have its NaN curvature.
    if primitive is arithmetic.where and not any(note and note.euclidean for note in notes):
        return _selected(functools.partial(primitive, args[0]), args[1:], notes[1:], out)
    if primitive is arithmetic.minimum or (primitive is arithmetic.clip and not at):  # as in Huber's loss
        r, *low, high = (_primal(x, out) for x in (args[::-1] if at else args))
        inside = (r < high) & (r >= low[0]) if low else r < high
        return _selected(functools.partial(arithmetic.where, inside), (args[at], out), (notes[at], None), out)
    if (primitive not in _SCALINGS and primitive not in MOVES) or (at and primitive is not arithmetic.multiply):
        return None

    def apply(x: Array) -> Array:
        return primitive(*args[:at], x, *args[at + 1 :], **params)

    note, x = notes[at], args[at]
    if primitive in _SCALINGS:
        key = _broadcast_key(note, x, out)
    elif len(args) > 1:
        key = object()
    else:
        key = note.key if _keeps_order(primitive, params, x, out) else (note.key, x.shape, primitive, hashable(params))
    return note._replace(terms=[(moved := apply(a), moved if b is a else apply(b)) for a, b in note.terms], key=key)


def follow(
    primitive: Primitive, args: Sequence[Array], params: Params, notes: Sequence[Any], out: Any, evidence: Evidence
) -> tuple[Any, Magnitude | None]:
    """The result that a trace should return for an operation on operands with these notes, and that result's note."""
    if not is_traced(out) or out.dtype.kind != "f" or _busy.get() is out.owner:
        return out, None
    if not (_may_need_curvature_at_zero(out.value) if primitive in MAGNITUDES else any(notes)):
        return out, None
    with Setting(_busy, out.owner), np.errstate(all="ignore"):
        if primitive in MAGNITUDES:
            return out, _new(primitive, args, notes, out)
        if (smooth := _smooth(primitive, args, notes, out, evidence)) is None:
            return out, _carried(primitive, args, params, notes, out)
        return type(out)(out.owner, out.value, _spread(smooth, out).payload, out.shape, out.dtype), None

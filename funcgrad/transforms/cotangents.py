"""Fitting cotangents to their values and summing them, in place where the engine owns the sum."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from funcgrad.core.primitive import Rule
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, ArrayType, Params, Shape
from funcgrad.ops import masks
from funcgrad.ops.casts import cast_derivative
from funcgrad.ops.half_precision import HALF, SINGLE, widened
from funcgrad.ops.indexing import Scattered, add_at, add_in_place, written
from funcgrad.ops.masks import Derivative, Masked, Nonzero
from funcgrad.ops.reuse import Box, giving_up, reused_or_copied
from funcgrad.ops.shapes import unbroadcast

Slot: TypeAlias = tuple[int, Shape, np.dtype]  # a traced value's number on its tape, and its type

SMALL = 4096  # entries, below which a new array is cheaper than the bookkeeping
SCALARS = frozenset({np.float64, np.float32})


class Total:
    """A sum of cotangents that nothing else refers to, so it grows in place. A `mask` of None discards nothing."""

    __slots__ = ("mask", "value")

    def __init__(self, value: np.ndarray, mask: np.ndarray | None) -> None:
        self.value = value
        self.mask = mask


class Wide:
    """The cotangent of a float16 value, which stays in float32 until a rule or the caller needs it rounded."""

    __slots__ = ("sum",)

    def __init__(self, sum: Derivative | Total) -> None:
        self.sum = sum


SUMS = frozenset({Total, Wide})


def settled(d: Derivative | Total | Wide, masked: Any = masks.masked, wide: bool = False) -> Derivative:
    """Turn a `Total` or a `Wide` into an ordinary derivative. With `wide`, a `Wide` stays in float32.

    Pass `masked=Masked` to keep the mask without checking whether it discards anything.
    """
    if type(d) is Total:
        return d.value if d.mask is None else masked(d.value, d.mask, clean=True)
    if type(d) is Wide:
        return settled(d.sum, masked) if wide else cast_derivative(settled(d.sum, masked), HALF)
    return d


def fit(d: Nonzero, shape: Shape, dtype: np.dtype) -> Derivative | Wide:
    """`d` summed over its broadcast axes to `shape`, and cast to `dtype`."""
    if d.shape != shape:
        d = masks.moved(lambda g: unbroadcast(g, shape), d)
    if d.dtype == dtype:
        return d
    return Wide(cast_derivative(d, SINGLE)) if dtype == HALF else cast_derivative(d, dtype)


def applier(g: Derivative) -> Rule | None:
    """The function through which to apply an elementwise rule to `g`, or None to call the rule directly."""
    if type(g) is np.ndarray:
        return _uniformly if g.size > SMALL and not any(g.strides) else None
    return masks.pointwise if type(g) is Masked else None


def _uniformly(rule: Rule, g: np.ndarray, saved: Sequence[Array], params: Params) -> Derivative:
    """Apply an elementwise rule to a `g` that is one broadcast number, as the cotangent of a sum's argument is."""
    return masks.spread(rule(g.flat[0], *saved, **params), g.shape)


def _is_plain(d: Derivative | Total) -> bool:
    return not (is_traced(d.value) or is_traced(d.mask) if type(d) is Masked else is_traced(d))


def _in_single(d: Derivative | Total | Wide) -> Derivative | Total:
    return d.sum if type(d) is Wide else widened(d)


def add(earlier: Derivative | Total | Wide, d: Nonzero) -> Derivative | Total | Wide:
    """`earlier + d`, in place if `earlier` is a `Total`. `d` may also be a `Wide`."""
    if type(d) in SCALARS and type(earlier) in SCALARS:
        return earlier + d  # type: ignore[operator]
    if type(d) is Wide or d.dtype == HALF:
        return Wide(add(_in_single(earlier), _in_single(d)))
    if type(earlier) is type(d) is np.ndarray:
        return earlier + d if d.size < SMALL else Total(earlier + d, None)
    if type(earlier) is not Total or not _is_plain(d):
        return masks.add(settled(earlier), d)
    earlier.value += masks.dense(d)
    if type(d) is not Masked:
        earlier.mask = None
    elif earlier.mask is not None:
        earlier.mask |= d.mask
    return earlier


def _as_total(box: Box, shape: Shape, needs_mask: bool) -> Total:
    mask = reused_or_copied(np.asarray(masks.full_mask(box.value, shape))) if needs_mask else None
    return Total(reused_or_copied(np.asarray(masks.dense(box.value))), mask)


def taken_as_total(sums: dict, number: int, shape: Shape) -> Total | None:
    """Pop a sum in a form that may be overwritten. One that is absent or traced stays, and gives None."""
    if type(sums.get(number)) is Total:
        return sums.pop(number)
    if sums.get(number) is None or not _is_plain(sums[number]):
        return None
    box = Box(sums.pop(number))
    return giving_up(box, shape, _as_total, box, shape, True)


def scatter(box: Box, d: Scattered, slot: Slot, needs_mask: bool) -> Derivative | Total | Wide:
    """Add an indexing cotangent to the sum in `box`, which it may overwrite. The cost is that of the indexed part."""
    if slot[2] == HALF:
        box.value = _in_single(box.value)
        return Wide(scatter(box, d._replace(part=widened(d.part)), (*slot[:2], SINGLE), needs_mask))
    of = ArrayType(*slot[1:])
    needs_mask = needs_mask and (box.value is None or type(box.value) in (Masked, Total))
    if not (_is_plain(box.value) and _is_plain(d.part)) or any(map(is_traced, d.arrays)):
        box.value = settled(box.value, Masked) if needs_mask else masks.dense(settled(box.value), of)
        part, types = d.part if needs_mask else masks.dense(d.part), (of, ArrayType(d.part.shape, of.dtype))
        return giving_up(box, of.shape, lambda: written(add_at, (box.value, part), types, d.arrays, d.at))
    if box.value is None:
        box.value = Total(np.zeros(of.shape, of.dtype), np.zeros(of.shape, bool) if needs_mask else None)
    elif type(box.value) is not Total:
        box.value = giving_up(box, of.shape, _as_total, box, of.shape, needs_mask)
    earlier = box.value
    add_in_place(earlier.value, masks.dense(d.part), d.arrays, d.at)
    if earlier.mask is not None and type(d.part) is Masked:
        add_in_place(earlier.mask, masks.full_mask(d.part, d.part.shape), d.arrays, d.at)
    elif earlier.mask is not None:
        earlier.mask[tuple(d.arrays) or d.at] = True
    return earlier

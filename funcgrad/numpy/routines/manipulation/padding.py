"""`np.pad`, in each of its named modes."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.core.errors import ShapeError
from funcgrad.core.tracer import snapshot
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.dispatch import implements
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array, stretched
from funcgrad.numpy.arrays.views import as_array
from funcgrad.ops import shapes
from funcgrad.ops.casts import cast

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_OPTIONS = {
    **{"constant": "constant_values", "linear_ramp": "end_values", "empty": None, "edge": None, "wrap": None},
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
}


def _widths(pad_width: Any, rank: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, rank): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(rank)]
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ShapeError(f"pad: the widths {pad_width} must not be negative. Use a slice to crop.")
    return stretched(widths, (rank, 2)).tolist()


def _border(a: Array, axis: int, side: int, width: int, mode: str, option: Any) -> Array:
    """What goes before (side 0) or after (side 1) an axis, in a mode that computes it."""
    shape = (*a.shape[:axis], width, *a.shape[axis + 1 :])
    if option is not None or mode not in _STATISTICS:
        option = stretched(array(0 if option is None else option), (a.ndim, 2))[axis, side]
    if mode in _STATISTICS:
        near = np.flip(a, axis) if side else a
        border = _STATISTICS[mode](near[(*(slice(None),) * axis, slice(option))], axis, keepdims=True)
        border = np.rint(border) if a.dtype.kind in "iu" else border
    elif mode == "linear_ramp":
        border = np.linspace(option, take(a, -side, axis), width, endpoint=False, dtype=a.dtype, axis=axis)
        border = np.flip(border, axis) if side else border
    else:
        border = option
    return stretched(cast(border, a.dtype), shape)


def _odd_reflection(a: Array, axis: int, widths: list[int], mode: str) -> Array:
    """Point reflections repeat the even ones, up to their sign and a multiple of each end's value."""
    length = a.shape[axis]
    if length == 1:
        return take(a, np.zeros(1 + sum(widths), int), axis)
    places = np.arange(-widths[0], length + widths[1])
    turns = (places // (length - (mode == "reflect"))).reshape(-1, *(1,) * (a.ndim - axis - 1))
    first, last = take(a, [0], axis), take(a, [-1], axis)
    even = take(a, np.pad(np.arange(length), widths, mode), axis)  # type: ignore[call-overload]
    out = np.where(turns % 2, 2 * last - even, even) + (turns - turns % 2).astype(a.dtype) * (last - first)
    before, after = (take(out, np.flatnonzero(side), axis) for side in (places < 0, places >= length))
    return shapes.concatenate(before, a, after, axis=axis)


@implements(np.pad)
def pad(array_: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Array:
    a = array(array_)
    if callable(mode):
        dispatch.refuse("np.pad with a function as its mode")
    if mode not in _OPTIONS or set(options) - {_OPTIONS[mode]}:
        raise ValueError(f"mode {mode!r} is not supported, or does not take the keywords {set(options)}")
    option = next(iter(options.values()), None)
    for axis, widths in enumerate(_widths(pad_width, a.ndim)):
        if not any(widths):
            continue
        if mode not in ("edge", "wrap", "reflect", "symmetric"):
            before, after = (_border(a, axis, side, width, mode, option) for side, width in enumerate(widths))
            a = shapes.concatenate(before, a, after, axis=axis)
        elif option == "odd":
            a = _odd_reflection(a, axis, widths, mode)
        else:
            a = take(a, np.pad(np.arange(a.shape[axis]), widths, mode), axis)
    return as_array(snapshot(a))

"""Recursive filters, forward or both ways, and their states."""

from typing import Any

import numpy as np
import scipy.signal
from numpy.lib.array_utils import normalize_axis_index

from funcgrad.adaptation import hooks
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, concrete, promoted
from funcgrad.ops import masks
from funcgrad.ops.sliding import sliding_dot
from funcgrad.scipy.correlation import correlated
from funcgrad.scipy.replacements import Function, replaces
from funcgrad.scipy.samples import check
from funcgrad.scipy.signal.recursion import recursive_filter, resized

_PADDINGS: dict[str | None, dict[str, Any]] = {
    **{"odd": {"mode": "reflect", "reflect_type": "odd"}, "even": {"mode": "reflect"}},
    **{"constant": {"mode": "edge"}, None: {}},
}


def _inexact(*values: Any) -> list[Array]:
    """The values in their common dtype, or in float64 if that is whole. None stays."""
    arrays = promoted([x for x in values if x is not None])
    converted = iter(arrays if arrays[0].dtype.kind in "fc" else promoted(arrays, float))
    return [None if x is None else next(converted) for x in values]


def _normalised(b: Array, a: Array) -> tuple[Array, Array]:
    """Both polynomials with one length, and with `a[0] == 1`."""
    b, a = np.atleast_1d(b), np.atleast_1d(a)
    if b.ndim != 1 or a.ndim != 1 or not (b.size and a.size):
        raise ValueError(f"b and a must be nonempty vectors, but have shapes {b.shape} and {a.shape}.")
    check(a[0] != 0, "A filter's first coefficient a[0] must not be 0.")
    return resized(b / a[0], max(len(a), len(b))), resized(a / a[0], max(len(a), len(b)))


def _state_after(b: Array, a: Array, x: Array, y: Array) -> Array:
    """What the last inputs and outputs will add to the next outputs."""
    order = len(b) - 1

    def carried(taps: Array, past: Array) -> Array:
        recent = past[..., max(past.shape[-1] - order, 0) :]
        return sliding_dot(resized(recent, 2 * order - 1, before=order - recent.shape[-1]), taps[:0:-1])

    return carried(b, x) - carried(a, y) if order else x[..., :0]


def _filter_rows(b: Array, a: Array, x: Array, state: Array | None, recursive: bool = True) -> Array:
    order = len(b) - 1
    if recursive:
        return recursive_filter(b, a[1:], x, masks.filled((order,), 0, x.dtype) if state is None else state)
    y = correlated(resized(x, x.shape[-1] + order, before=order), b[::-1].reshape(*(1,) * (x.ndim - 1), -1))
    return y if state is None else y + resized(state, x.shape[-1])


def _final(b: Array, a: Array, x: Array, y: Array, state: Array) -> Array:
    final = _state_after(b, a, x, y)
    return final + resized(state[..., x.shape[-1] :], len(b) - 1) if x.shape[-1] < len(b) - 1 else final


@replaces(scipy.signal.lfilter)
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    b, a, x, zi = _inexact(b, a, x, zi)
    recursive, (b, a), x = a.size > 1, _normalised(b, a), np.moveaxis(x, axis, -1)
    if zi is None:
        return np.moveaxis(_filter_rows(b, a, x, None, recursive), -1, axis)
    if zi.ndim != x.ndim or zi.shape[axis] != len(b) - 1:
        raise ValueError(
            f"zi has shape {zi.shape}, but needs {x.ndim} axes and {len(b) - 1} entries along the filter's."
        )
    zi = np.broadcast_to(np.moveaxis(zi, axis, -1), (*x.shape[:-1], len(b) - 1))
    y = _filter_rows(b, a, x, zi, recursive)
    return np.moveaxis(y, -1, axis), np.moveaxis(_final(b, a, x, y, zi), -1, axis)


def _sections(sos: Array) -> Array:
    if (sos := np.atleast_2d(sos)).ndim != 2 or sos.shape[1] != 6:
        raise ValueError(f"sos must have shape (n_sections, 6), but has shape {sos.shape}.")
    check(sos[:, 3] == 1, "sos[:, 3] should be all ones")
    return sos


@replaces(scipy.signal.sosfilt)
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sos, x, zi = _inexact(sos, x, zi)
    sos, axis, finals = _sections(sos), normalize_axis_index(axis, x.ndim), []
    if zi is not None and zi.shape != (expected := (len(sos), *x.shape[:axis], 2, *x.shape[axis + 1 :])):
        raise ValueError(f"Invalid zi shape {zi.shape}: this filter and input need {expected}.")
    y = np.moveaxis(x, axis, -1)
    for i, section in enumerate(sos):
        b, a, state = section[:3], section[3:], None if zi is None else np.moveaxis(zi[i], axis, -1)
        x, y = y, _filter_rows(b, a, y, state)
        if zi is not None:
            finals.append(np.moveaxis(_final(b, a, x, y, state), -1, axis))
    y = np.moveaxis(y, -1, axis)
    return y if zi is None else (y, np.stack(finals))


def _steady(b: Array, a: Array) -> tuple[Array, Array]:
    """The state and the output to which an input of ones settles, for each row of normalised coefficients."""
    check(np.sum(a, -1) != 0, "A filter with a pole at z = 1 has no steady state.")
    gain = np.sum(b, -1, keepdims=True) / np.sum(a, -1, keepdims=True)
    return np.cumsum((b - gain * a)[..., :0:-1], -1)[..., ::-1], gain


@replaces(scipy.signal.lfilter_zi)
def lfilter_zi(b: Any, a: Any) -> Array:
    return _steady(*_normalised(*_inexact(b, a)))[0]


@replaces(scipy.signal.sosfilt_zi)
def sosfilt_zi(sos: Any) -> Array:
    if (sos := _inexact(sos)[0]).ndim != 2 or sos.shape[1] != 6:
        raise ValueError(f"sos must have shape (n_sections, 6), but has shape {sos.shape}.")
    states, gains = _steady(sos[:, :3] / sos[:, 3:4], sos[:, 3:] / sos[:, 3:4])
    return states * np.cumprod(np.concatenate([np.ones((1, 1), sos.dtype), gains[:-1]]), 0)


@replaces(scipy.signal.lfiltic)
def lfiltic(b: Any, a: Any, y: Any, x: Any = None) -> Array:
    b, a, y, x = _inexact(b, a, y, x)
    return _state_after(*_normalised(b, a), y[:0] if x is None else x[::-1], y[::-1])


def _both_ways(run: Function, x: Array, axis: int, padtype: str | None, padlen: int) -> Array:
    """`run` filters rows from the steady state of their first entries."""
    if padtype not in _PADDINGS:
        raise ValueError(f"padtype must be 'even', 'odd', 'constant' or None, but it is {padtype!r}.")
    x, edge = np.moveaxis(x, axis, -1), max(padlen, 0) if padtype else 0
    if x.shape[-1] <= edge:
        raise ValueError(f"The length of the input vector x must be greater than padlen, which is {edge}.")
    y = run(run(np.pad(x, [(0, 0)] * (x.ndim - 1) + [(edge, edge)], **_PADDINGS[padtype]))[..., ::-1])[..., ::-1]
    return np.moveaxis(y[..., edge : edge + x.shape[-1]], -1, axis)


@replaces(scipy.signal.filtfilt)
def filtfilt(
    b: Any, a: Any, x: Any, axis: int = -1, padtype: str | None = "odd", padlen: int | None = None,
    method: str = "pad", irlen: int | None = None,
) -> Array:  # fmt: skip
    if method != "pad":
        return hooks.recompiled(scipy.signal.filtfilt)(b, a, array(x), axis, padtype, padlen, method, irlen)
    b, a, x = _inexact(b, a, x)
    recursive, (b, a) = a.size > 1, _normalised(b, a)
    state = _steady(b, a)[0]

    def run(x: Array) -> Array:
        return _filter_rows(b, a, x, state * x[..., :1], recursive)

    return _both_ways(run, x, axis, padtype, 3 * len(b) if padlen is None else padlen)


@replaces(scipy.signal.sosfiltfilt)
def sosfiltfilt(sos: Any, x: Any, axis: int = -1, padtype: str | None = "odd", padlen: int | None = None) -> Array:
    sos, x = _inexact(sos, x)
    states = sosfilt_zi(sos := _sections(sos))
    if padlen is None and padtype:
        unused = np.min(np.sum(sos[:, 2::3] == 0, 0))
        padlen = 3 * (2 * len(sos) + 1 - int(concrete(unused, "sosfiltfilt's padding", "Pass padlen=.")))

    def run(x: Array) -> Array:
        first = x[..., :1]
        for section, state in zip(sos, states, strict=True):
            x = _filter_rows(section[:3], section[3:], x, state * first)
        return x

    return _both_ways(run, x, axis, padtype, padlen or 0)

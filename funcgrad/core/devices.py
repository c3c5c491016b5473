"""Recognising arrays that live on a device, such as CuPy's."""

from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from funcgrad.core.errors import ArgumentError
from funcgrad.core.scopes import Setting

DEVICE_LEVEL = -2  # of the trace that holds device arrays, which is under every other

device_types: set[type] = set()  # empty in most programs, which then skip everything to do with devices
_host_types: set[type] = set()

# Once the running call has met a device array: the latest copy of each large one, by the array's id.
device_copies: ContextVar[dict[int, Any] | None] = ContextVar("device_copies", default=None)
_engine_running: ContextVar[bool] = ContextVar("engine_running", default=False)


def is_device_array(x: Any) -> bool:
    """Whether `x` follows NumPy's protocols and refuses to turn into a NumPy array. Each type is tried once."""
    kind = type(x)
    if hasattr(kind, "__array_function__") and kind not in _host_types and kind not in device_types:
        (device_types if _stays_away(x) else _host_types).add(kind)
    return kind in device_types


def _stays_away(x: Any) -> bool:
    if issubclass(type(x), np.ndarray) or type(x).__module__.startswith("funcgrad."):
        return False
    with suppress(Exception):  # another library's array, which is converted where it is used
        empty = x[None][:0]  # so that a lazy array computes nothing
        try:
            np.asarray(empty)
        except TypeError:
            return True
    return False


def sending_constants() -> Setting:
    """For work on values that were checked when the user's code ran, so that any host array is the engine's own."""
    return Setting(_engine_running, True)


def refuse_host_data(x: np.ndarray, what: str) -> None:
    """Indices, masks and one repeated number, as from `np.zeros`, may be sent. Data would be copied at every use."""
    if x.dtype.kind in "fc" and x.size > 1 and any(x.strides) and not _engine_running.get() and (x != x.flat[0]).any():
        raise mixing_error(f"{what}, of shape {x.shape},", "the values it meets are")


def mixing_error(host: str, device: str) -> ArgumentError:
    return ArgumentError(
        f"{host} is a NumPy array on the host, but {device} on a device. Move it there with cupy.asarray, or make it "
        "from a device array with np.zeros_like."
    )

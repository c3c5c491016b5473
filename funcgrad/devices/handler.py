"""The answers to `core/placement.py`, where `Handler` describes each method."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from traceback import walk_stack
from typing import Any

import numpy as np

from funcgrad.core import placement
from funcgrad.core.constants import COPY_LIMIT
from funcgrad.core.scopes import running
from funcgrad.core.tracer import TRACER_TYPES, innermost, is_traced, snapshot
from funcgrad.core.types import Array
from funcgrad.devices import mixing
from funcgrad.devices.trace import DEVICE, device_of, on_same_device, wrapped
from funcgrad.ops.casts import attach
from funcgrad.ops.families import types_of

# Once the running call has met a device array: the latest copy of each large one, by the array's id.
_copies: ContextVar[dict[int, Any] | None] = ContextVar("device_copies", default=None)


class _DeviceHandler:
    def wrap(self, x: Any) -> Array:
        copies = _copies.get()
        if copies is None:
            _copies.set(copies := {})
        with device_of(x):
            copy = x.copy()
            if x.size * x.dtype.itemsize > COPY_LIMIT:  # data that is used at every step of a loop is kept once
                earlier = copies.get(id(x))
                if earlier is not None and types_of([earlier]) == types_of([copy]) and on_same_device(earlier, copy):
                    copy = earlier if (earlier.view(np.uint8) == copy.view(np.uint8)).all() else copy
                copies[id(x)] = copy
        return wrapped(copy)

    def is_wrapped(self, x: Any) -> bool:
        return type(x) in TRACER_TYPES and x.owner is DEVICE

    def unwrap(self, x: Array) -> Any:
        with device_of(value := snapshot(x).value):
            return value.copy()

    def copy(self, x: Any) -> Any:
        with device_of(x):
            return x.copy("K")

    def is_involved(self, x: Array) -> bool:
        """The value is asked too, for a pullback or a thread that the call's context does not reach."""
        while type(x) in TRACER_TYPES:
            if x.owner is DEVICE:
                return True
            x = x.value
        return _copies.get() is not None

    def colocated(self, x: Array, anchor: Array) -> Array:
        if is_traced(x) or not is_traced(anchor):
            return x
        return attach(x, anchor) if _copies.get() is not None or self.is_wrapped(innermost(anchor)) else x

    def check_constant(self, x: np.ndarray, transform: str) -> None:
        if _copies.get() is not None:
            mixing.refuse_host_data(x, f"an array that the function uses under {transform}")

    def check_arguments(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mixing.refuse_mixed_arguments(f, args, kwargs)

    def conversion_message(self, target: str) -> str:
        return (
            f"a device array cannot become {target} here. Outside a transform, move it to the host with cupy.asnumpy. "
            "Inside one, fg.stop_gradient(x) gives the device's own array, and fg.numpy.take(table, i) indexes a table."
        )

    def forget_call(self) -> None:
        """Unless another call surrounds this one. No trace is running while a pullback calls a user's rule."""
        if _copies.get() is not None and not running.get():
            call = sys._getframe(1)
            if sum(frame.f_code is call.f_code for frame, _ in walk_stack(call)) == 1:
                _copies.set(None)


def install() -> None:
    """Make transforms accept device arrays."""
    placement.handler = _DeviceHandler()

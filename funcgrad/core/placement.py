"""All that the rest of funcgrad may ask about external arrays: those whose entries NumPy cannot read, as on a GPU.

Inside a transform an external array is *wrapped* in a tracer, so the engine needs no second path for it. The work is
done by the `handler`, which `funcgrad.devices` installs. Most programs never meet such an array. There `external_types`
stays empty, and a hot path tests it before it calls anything here.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol, cast

import numpy as np

from funcgrad.core.scopes import Setting
from funcgrad.core.types import Array


class Handler(Protocol):
    """The operations on external arrays. While `external_types` is empty, only `check_arguments` is called."""

    def wrap(self, x: Any) -> Array:
        """An external array as an operand, which later writes to the array do not reach."""

    def is_wrapped(self, x: Any) -> bool:
        """Whether `x` is a wrapped array that no transform traces. Its `value` is the external array."""

    def unwrap(self, x: Array) -> Any:
        """The external array inside a wrapped one, for the caller to keep."""

    def copy(self, x: Any) -> Any:
        """A copy of an external array, in the same memory."""

    def is_involved(self, x: Array) -> bool:
        """Whether an external array lies under the tracer `x`, or the running call has met one."""

    def colocated(self, x: Array, anchor: Array) -> Array:
        """The NumPy array or scalar `x`, moved to the device of `anchor`."""

    def check_constant(self, x: np.ndarray, transform: str) -> None:
        """Raise if a function that is being staged uses this NumPy array where it needs an external one."""

    def check_arguments(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise if the arguments of a public function hold arrays of both kinds."""

    def conversion_message(self, target: str) -> str:
        """Why a wrapped array cannot become `target`, and what to do."""

    def forget_call(self) -> None:
        """Drop what was kept for a call. The wrapper of every public function calls this on its way in and out."""


handler = cast(Handler, None)  # until `import funcgrad` installs it
external_types: set[type] = set()  # those met so far
_other_types: set[type] = set()
constants_trusted: ContextVar[bool] = ContextVar("constants_trusted", default=False)


def is_external(x: Any) -> bool:
    """Whether `x` follows NumPy's protocols and refuses to turn into a NumPy array. Each type is tried once."""
    kind = type(x)
    if hasattr(kind, "__array_function__") and kind not in _other_types and kind not in external_types:
        (external_types if _refuses_conversion(x) else _other_types).add(kind)
    return kind in external_types


def _refuses_conversion(x: Any) -> bool:
    if issubclass(type(x), np.ndarray) or type(x).__module__.startswith("funcgrad."):
        return False
    with suppress(Exception):  # another library's array, which is converted where it is used
        empty = x[None][:0]  # so that a lazy array computes nothing
        try:
            np.asarray(empty)
        except TypeError:
            return True
    return False


def is_wrapped(x: Any) -> bool:
    return handler.is_wrapped(x) if external_types else False


def unwrapped(x: Any) -> Any:
    """The external array inside `x` if `x` is wrapped, and otherwise `x`."""
    return handler.unwrap(x) if external_types and handler.is_wrapped(x) else x


def colocated(x: Array, anchor: Array) -> Array:
    """A constant that funcgrad has made with NumPy, moved to wherever `anchor` lives."""
    return handler.colocated(x, anchor) if external_types else x


def trusting_constants() -> Setting:
    """A block in which NumPy arrays may meet external ones: the user's were checked earlier, so these are ours."""
    return Setting(constants_trusted, True)

"""`debug_nans`: find the first operation that makes a NaN."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from funcgrad.core import placement
from funcgrad.core.errors import NaNError, Source, user_source
from funcgrad.core.scopes import Setting

watching_nans: ContextVar[bool] = ContextVar("watching_nans", default=False)
# The line that staged the operation now being replayed, which the call stack no longer shows.
replayed_source: ContextVar[Source | None] = ContextVar("replayed_source", default=None)
# Set by `explain`: nothing that was staged earlier is reused, and a derivative gets its operation's line.
explaining: ContextVar[bool] = ContextVar("explaining", default=False)


@contextmanager
def debug_nans(enabled: bool = True) -> Iterator[None]:
    """Raise `NaNError` at the first traced operation that makes a NaN, forward or backward.

    Loops run in the interpreter meanwhile, which is much slower.
    """
    token = watching_nans.set(enabled)
    try:
        yield
    finally:
        watching_nans.reset(token)


class InRule(Source):
    """A `Source` that marks a derivative rule as running. The operations inside the rule are not checked for NaN."""

    __slots__ = ()


def current_source() -> Source | None:
    """The user's line that the running operation belongs to."""
    return replayed_source.get() or user_source()


def in_rule(source: Source | None) -> Setting:
    return Setting(replayed_source, InRule(*source or ("<unknown>", 0)))


def nan_message(what: str) -> str:
    return (
        f"debug_nans: {what} made a NaN. Keep its arguments inside its domain, for instance with np.where or "
        "np.clip before the operation."
    )


def _any_nan(values: Iterable[Any]) -> bool:
    numeric = np.ndarray, np.generic, float, complex, *placement.external_types
    return any(np.any(x != x) for x in values if issubclass(type(x), numeric))


def check_result(what: str, inputs: Iterable[Any], out: Any) -> None:
    """Raise if `out` holds a NaN that did not come in with `inputs`."""
    source, results = replayed_source.get(), out if isinstance(out, tuple | list) else [out]
    if type(source) is not InRule and _any_nan(results) and not _any_nan(inputs):
        raise NaNError(nan_message(what), source)

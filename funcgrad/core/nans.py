"""`debug_nans`: find the first operation that makes a NaN."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from funcgrad.core.errors import NaNError, Source

watching_nans: ContextVar[bool] = ContextVar("watching_nans", default=False)
# The line that staged the operation now being replayed, which the call stack no longer shows.
replayed_source: ContextVar[Source | None] = ContextVar("replayed_source", default=None)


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


@contextmanager
def replaying(source: Source | None) -> Iterator[None]:
    token = replayed_source.set(source)
    try:
        yield
    finally:
        replayed_source.reset(token)


def _any_nan(values: Iterable[Any]) -> bool:
    plain = (np.asarray(x) for x in values if issubclass(type(x), np.ndarray | np.generic | float | complex))
    return any(x.dtype.kind in "fc" and np.isnan(x).any() for x in plain)


def check_result(what: str, inputs: Iterable[Any], out: Any) -> None:
    """Raise if `out` holds a NaN that did not come in with `inputs`."""
    if _any_nan(out if isinstance(out, tuple | list) else [out]) and not _any_nan(inputs):
        raise NaNError(
            f"debug_nans: {what} made a NaN. Keep its arguments inside its domain, for instance with np.where or "
            "np.clip before the operation.",
            replayed_source.get(),
        )

"""Tracebacks that end at the user's line."""

import itertools
import os
from collections.abc import Iterator
from types import TracebackType

from funcgrad.core.errors import Source
from funcgrad.core.origins import is_library


def steps(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def _module(step: TracebackType) -> str:
    return str(step.tb_frame.f_globals.get("__name__"))


def shorten(error: BaseException | None) -> None:
    """Drop funcgrad's frames, with those of the libraries between them and the user's."""
    seen = set()  # an error may be its own cause, and a compiled solver that ignores errors chains thousands
    while error is not None and id(error) not in seen and not os.environ.get("FUNCGRAD_FULL_TRACEBACKS"):
        seen.add(id(error))
        _shorten_one(error)
        error = error.__cause__


def _shorten_one(error: BaseException) -> None:
    kept = []
    for _, run in itertools.groupby(steps(error.__traceback__), lambda step: is_library(step.tb_frame.f_globals)):
        group = list(run)
        if not any(_module(step).startswith("funcgrad.") for step in group):
            kept += group
    short = None
    for step in reversed(kept):
        short = TracebackType(short, step.tb_frame, step.tb_lasti, step.tb_lineno)
    error.with_traceback(short)  # a frozen dataclass refuses an assignment


def failing_source(traceback: TracebackType | None) -> Source | None:
    """The user's line whose operation failed within funcgrad or NumPy, or None if the error began elsewhere."""
    path = list(steps(traceback))
    users = [step for step in path if not is_library(step.tb_frame.f_globals)]
    if users and _module(path[-1]).startswith(("funcgrad.", "numpy.")):
        return Source(users[-1].tb_frame.f_code.co_filename, users[-1].tb_lineno)
    return None

"""Detecting that a tracer was converted to a string which the program may use, as opposed to just print."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from funcgrad.core.errors import Source
from funcgrad.core.origins import is_library
from funcgrad.core.scopes import Setting
from funcgrad.core.tracer import Tracer, example_of
from funcgrad.watching import bytecode

_current: ContextVar["Spelling | None"] = ContextVar("spelling", default=None)


class Spelling(Setting):
    """Records the first line in the block that uses a tracer's string for more than output.

    With `truthful`, such a line gets the string of the tracer's example value in place of a placeholder.
    """

    def __init__(self, truthful: bool) -> None:
        super().__init__(_current, None)
        self.truthful = truthful
        self.source: Source | None = None

    def __enter__(self) -> None:
        _current.set(self)


def spell(x: Tracer, placeholder: str, as_text: Callable[[Any], str]) -> str:
    """The text for `x`. It is called by `x`'s special methods."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("__format__", "__str__", "__repr__") and is_library(frame.f_globals):
        frame = frame.f_back
    spelling = _current.get()
    if spelling is None or x.owner.finished or is_library(frame.f_globals):
        return placeholder
    if bytecode.only_shows(frame.f_code, frame.f_lasti):
        return placeholder
    spelling.source = spelling.source or Source(frame.f_code.co_filename, frame.f_lineno)
    if not spelling.truthful or (example := example_of(x)) is None:
        return placeholder
    return as_text(np.asarray(example).item() if x.weak else example)

"""Warnings and errors for a tracer that gets inside pandas' own code, which cannot follow it."""

import itertools
import re
import sys
from types import FrameType, TracebackType

from funcgrad.core.errors import ConversionError, Source, TracingError, TracingWarning, warn
from funcgrad.core.origins import is_library
from funcgrad.core.tracebacks import steps

# The pandas functions that read a value's `__class__` to choose the dtype of a new column.
INFERRING = frozenset({"sanitize_array", "maybe_infer_to_datetimelike"})
_SHOWS_A_TRACER = re.compile(r"Tracer|Traced<|<Column>|^No matching signature|^Column does")
_WITH_NUMPY = "Compute it with NumPy from each column's .to_numpy()."
_FOR_PRODUCTS = "Write np.dot(table, w), which gives an array."


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _in_pandas(frame: FrameType) -> bool:
    return _module(frame).startswith("pandas.")


def warn_of_objects() -> None:
    """Warn that pandas is storing traced scalars as objects, unless `funcgrad.pandas` called it and converts them."""
    frame = sys._getframe(2)
    if not _in_pandas(frame):
        return
    while frame.f_back and _in_pandas(frame):
        frame = frame.f_back
    if not _module(frame).startswith("funcgrad.pandas."):
        warn(
            TracingWarning,
            "pandas stores these traced numbers as objects, so it will not skip or count a NaN among them or among "
            "what is computed from them. Transform fg.adapt(f), which makes a column of them.",
        )


def pandas_refusal(error: BaseException, traceback: TracebackType | None) -> TracingError | None:
    """The `TracingError` to raise in place of an error inside pandas, or None to leave that error as it is."""
    path = list(steps(traceback))
    inner = [*itertools.takewhile(lambda step: is_library(step.tb_frame.f_globals), reversed(path))][::-1]
    frames = [step.tb_frame for step in inner]
    reworded = isinstance(error, TracingError) and str(error).startswith(("adapt cannot", "pandas' "))
    if reworded or len(inner) == len(path) or not any(map(_in_pandas, frames)):
        return None
    user = path[-len(inner) - 1]
    source = Source(user.tb_frame.f_code.co_filename, user.tb_lineno)
    if isinstance(error, AttributeError) and error.obj is NotImplemented:  # `+=` did not expect `+` to defer
        return ConversionError("a plain pandas object cannot take a traced value in place. Write s = s + x.", source)
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, TracingError):
        cause = cause.__cause__
    if cause is None and not (type(error) in (TypeError, NotImplementedError) and _SHOWS_A_TRACER.search(str(error))):
        return None
    if cause is not None and _module([*steps(cause.__traceback__)][-1].tb_frame).startswith("funcgrad.pandas."):
        return None if cause is error else cause  # it already speaks of pandas
    name = next(frame for frame in frames if _in_pandas(frame)).f_code.co_name
    if name == "new_method":  # the wrapper of every operator
        name = "operator"
    repair = _FOR_PRODUCTS if any(frame.f_code.co_name == "dot" for frame in frames) else _WITH_NUMPY
    if not any(_module(frame) == "funcgrad.pandas.adapting" for frame in frames):
        repair += " If a plain Series or DataFrame was given the traced value, transform fg.adapt(f) instead."
    kind = ConversionError if cause is None else type(cause)
    return kind(f"pandas' {name} needs plain numbers here, and would lose the traced value. {repair}", source)

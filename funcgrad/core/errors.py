"""The errors that funcgrad raises. Each names its cause, its repair and the user's line."""

import linecache
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from funcgrad.core.origins import is_library, origin
from funcgrad.core.scopes import running


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {linecache.getline(self.file, self.line).strip()}".removesuffix(": ")


def user_source() -> Source | None:
    """The innermost line of the user's code that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals):
        frame = frame.f_back
    return None if frame is None else Source(frame.f_code.co_filename, frame.f_lineno)


class FuncgradError(Exception):
    """The base of funcgrad's errors. `source` is the user's line."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message)
        self.source = source or user_source()

    def __str__(self) -> str:
        return f"{self.args[0]}\n  at {self.source}" if self.source else str(self.args[0])


def blame(error: BaseException, source: Source | None) -> None:
    """Add the user's line to an error that is not ours, such as NumPy's."""
    if source and not isinstance(error, FuncgradError) and not hasattr(error, "__notes__"):
        error.add_note(f"  at {source}")


class ArgumentError(FuncgradError, TypeError):
    """A transform or a layer got, or a function returned, the wrong kind of value."""


class ShapeError(FuncgradError, ValueError):
    """Sizes, dtypes or tree structures do not fit together."""


class TracingError(FuncgradError, TypeError):
    """The function did something that funcgrad cannot follow."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message, source)
        if traces := running.get():
            traces[-1].refusals += (self,)


class ConversionError(TracingError):
    """A traced value was handed to code that needs a plain array or number."""


class EscapedTracerError(TracingError):
    """A traced value was used after its transform had returned."""


class OverwriteError(FuncgradError, ValueError):
    """A large plain array was changed while a transform still needed it."""


class RuleError(FuncgradError, TypeError):
    """A derivative rule is missing, or breaks its contract."""


class UntraceableRuleError(RuleError):
    """A rule runs only on plain arrays, so it has no transpose and no derivative of its own."""


class ConvergenceError(FuncgradError, RuntimeError):
    """A loop did not finish within `max_steps`."""


class DensityError(FuncgradError, ValueError):
    """A sparse derivative has turned out dense."""


class NaNError(FuncgradError, FloatingPointError):
    """Under `debug_nans`, an operation made a NaN."""


class FileError(FuncgradError, ValueError):
    """A file is damaged, or is not in a format that this release reads."""


class FuncgradWarning(RuntimeWarning):
    """The base of funcgrad's warnings."""


class CompileWarning(FuncgradWarning):
    """Native code could not be made, or not for every path of a function, so it runs in NumPy, which is slower."""


class StateWarning(FuncgradWarning):
    """A function that is traced once has an effect, of which it cannot be told whether it matters."""


class TracingWarning(FuncgradWarning):
    """The function may have taken another course than it takes on plain values."""


_warned: dict[str, dict[Any, int]] = {}  # by file, as Python's default filter keeps it for each module


def warn(category: type[FuncgradWarning], message: str, source: Source | None = None) -> None:
    """Warn at the user's line. By default Python then shows it once."""
    file, line = source or user_source() or ("<unknown>", 0)
    warnings.warn_explicit(message, category, file, line, registry=_warned.setdefault(file, {}))


def warn_of_swallowed(refusals: Iterable[TracingError]) -> None:
    """These were raised within a function that then returned. A traceback starts at the frame that caught it."""
    for refusal in refusals:
        catcher = refusal.__traceback__ and refusal.__traceback__.tb_frame
        if catcher and origin(catcher.f_globals).package not in ("funcgrad", "pandas"):
            message = f"{catcher.f_code.co_qualname} caught a refusal and went on, so its result may be wrong. Let "
            warn(TracingWarning, f"{message}fg.errors.TracingError pass, and repair this: {refusal}", refusal.source)


def dropped_by_scipy(refusals: Iterable[TracingError]) -> TracingError | None:
    """The first that was raised straight into SciPy's compiled code, which may ignore it and go on with any number."""
    for refusal in refusals:
        raiser = refusal.__traceback__ and refusal.__traceback__.tb_frame
        if isinstance(refusal, ConversionError) and raiser and raiser.f_back:
            packages = [origin(frame.f_globals).package for frame in (raiser, raiser.f_back)]
            if packages == ["funcgrad", "scipy"] and raiser.f_code.co_name in ("_to_float", "_to_complex"):
                return refusal
    return None

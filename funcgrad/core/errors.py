"""The errors that funcgrad raises. Each names its cause, its repair and the user's line."""

import linecache
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARIES = sys.stdlib_module_names | {
    *("funcgrad", "numpy", "scipy", "pandas", "matplotlib", "attr", "attrs", "optree", "llvmlite"),
    *("hypothesis", "pytest", "_pytest", "tqdm", "dask", "distributed", "IPython", "cupy", "cupyx", "cupy_backends"),
}


def is_library(module: str | None) -> bool:
    """Whether a module is Python's, ours or a well-known library's, as opposed to the user's."""
    return module is not None and module.partition(".")[0] in _LIBRARIES


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {linecache.getline(self.file, self.line).strip()}".rstrip(": ")


def user_source() -> Source | None:
    """The innermost line of the user's code that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals.get("__name__")):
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


class NaNError(FuncgradError, FloatingPointError):
    """Under `debug_nans`, an operation made a NaN."""


class FileError(FuncgradError, ValueError):
    """A file is damaged, or is not in a format that this release reads."""


class FuncgradWarning(RuntimeWarning):
    """The base of funcgrad's warnings."""


class CompileWarning(FuncgradWarning):
    """Native code could not be made, so the program runs in NumPy, which is slower."""

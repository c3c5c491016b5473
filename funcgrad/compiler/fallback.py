"""Deciding whether an error is the compiler's own, and telling the user that the interpreter takes over."""

import re
import signal
import warnings
from traceback import walk_tb

from funcgrad.core.errors import CompileWarning, FuncgradError, user_source

_reported: set[str] = set()


def is_compilers(error: Exception) -> bool:
    """Whether `error` may be a failure of the compiler itself, so that the interpreter should take over.

    A mistake in the user's program may be counted too. That is safe, since the interpreter then raises it again.
    """
    if isinstance(error, FuncgradError | MemoryError | Warning):
        return False
    # A signal handler, such as a timeout's, raises in whatever code is running.
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return codes.isdisjoint(frame.f_code for frame, _ in walk_tb(error.__traceback__))


def report(error: Exception) -> None:
    """Warn once for each cause, since a broken LLVM fails every program."""
    cause = f"{type(error).__name__}: {str(error).strip():.300}"
    kind = re.sub(r"\d+", "", cause)  # LLVM's messages number the library and the line
    if kind not in _reported:
        message = (
            f"funcgrad could not make native code ({cause}). The program runs in NumPy instead, one operation at a "
            "time, which is slower. Reinstall llvmlite, and report a bug if that does not help."
        )
        warnings.warn_explicit(message, CompileWarning, *user_source() or ("<unknown>", 0))
        _reported.add(kind)

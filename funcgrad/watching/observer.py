"""Reporting to a `Reads` which lines run, by way of `sys.settrace`."""

import gc
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from funcgrad.core.origins import origin
from funcgrad.core.scopes import Scope
from funcgrad.watching import bytecode, objects
from funcgrad.watching.reads import Reads

_HANDING_TO_THREADS = {"concurrent", "multiprocessing", "queue"}
_PARTLY_FOLLOWED = "funcgrad.core.tree", "funcgrad.transforms.opaque"
_ENTROPY = random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__

_skipped_files: set[str] = set()  # funcgrad's and NumPy's, which make most of the calls
observers: set["Observer"] = set()  # active in any thread. Nearly always empty, so it is a quick first test


class Observer(Scope):
    """Traces the lines that the block runs in this thread.

    If a debugger or a coverage tool already uses `sys.settrace`, `reads` falls back to static analysis ("guessing").
    """

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.entropy = False  # the block made an unseeded generator, or drew from the system's
        self.unseeded = False  # as `entropy`, but not counting a generator that is seeded right afterwards
        self._outer: Any = sys.gettrace()
        self._collecting = gc.isenabled()
        self._all = [self, *listening()]
        self._silent_frame: FrameType | None = None
        self._handlers: dict[tuple[int, int], Any] = {}

    def __enter__(self) -> None:
        if self._outer is None or type(getattr(self._outer, "__self__", None)) is Observer:
            observers.add(self)
            if self._collecting:
                gc.disable()  # the collector's finalizers and callbacks would be traced as the function's own code
            sys.settrace(self._on_call)
        else:
            self.reads.start_guessing()

    def restore(self) -> None:
        if self in observers:
            if sys.gettrace() == self._on_call:
                sys.settrace(self._outer)
            else:  # a debugger has replaced our trace function
                self.reads.start_guessing()
            if self._collecting:
                gc.enable()
            observers.discard(self)
        self._all, self._handlers = [], {}
        vars(self).pop("reads", None)  # the trace functions are in reference cycles, and must not pin the user's arrays

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code.co_filename in _skipped_files or self._silent_frame is not None:
            return None
        key = id(code), id(frame.f_globals)
        if key not in self._handlers:
            self._handlers[key] = self._handler(frame), code, frame.f_globals  # keeps the ids from being reused
        return self._handlers[key][0](frame)

    def _handler(self, frame: FrameType) -> Callable[[FrameType], Any]:
        """Choose the handler for calls of this frame's code. A handler returns the local trace function, or None."""
        code, module, where = frame.f_code, str(frame.f_globals.get("__name__")), origin(frame.f_globals)
        if where.package in objects.SILENT_PACKAGES or code.co_filename.startswith("<frozen importlib"):
            return self._silence
        if module == "funcgrad.transforms.opaque" and code.co_name == "observe":
            return self._silence  # a primitive's forward rule runs afresh each time, so it cannot go stale
        if objects.is_observed(where):
            return self._line_handler(frame, frame.f_globals)
        if module.startswith("funcgrad.scipy") or (module, code.co_name) == ("funcgrad.core.tree", "take_apart"):
            return self._line_handler(frame, None)  # they read the attributes of SciPy's objects and of records
        if where.package in objects.REFLECTING_PACKAGES:
            return self._reflect
        if code in _ENTROPY or code is random.Random.seed.__code__:
            return self._note_entropy
        if where.package in _HANDING_TO_THREADS or code.co_qualname == "Thread.start":
            return self._lose_sight
        if (
            where.package in ("funcgrad", "numpy", "pandas")
            and code.co_filename == frame.f_globals.get("__file__")
            and module not in _PARTLY_FOLLOWED
        ):
            _skipped_files.add(code.co_filename)
        return _ignore

    def _line_handler(self, frame: FrameType, namespace: dict[str, Any] | None) -> Callable[[FrameType], Any]:
        unseen = dict(bytecode.lines(frame.f_code))
        reflecting = {number for number, line in unseen.items() if line.reflects}
        for observer in self._all:
            observer.reads.enter(frame.f_code)

        def on_line(frame: FrameType, event: str = "line", _: Any = None) -> Any:
            if event == "line":
                if line := unseen.pop(frame.f_lineno, None):
                    for observer in self._all:
                        observer.reads.run(line, namespace)
                if frame.f_lineno in reflecting:
                    self._reflect(frame)
            return on_line if unseen or reflecting else None

        return on_line  # at the call too, since a generator resumes in the middle of a line

    def _reflect(self, frame: FrameType) -> None:
        values = list(frame.f_locals.values())
        for observer in self._all:
            observer.reads.reflect(values)

    def _silence(self, frame: FrameType) -> Any:
        def until_return(frame: FrameType, event: str, _: Any) -> Any:
            if event == "return":
                self._silent_frame = None
            return until_return

        self._silent_frame = frame
        return until_return

    def _note_entropy(self, frame: FrameType) -> None:
        if frame.f_locals.get("a") is None:  # `a` is the seed argument of `Random.seed`
            unseeded = not _discards_entropy(frame)
            for observer in self._all:
                observer.entropy = True
                observer.unseeded |= unseeded

    def _lose_sight(self, frame: FrameType) -> None:
        """Work may be passing to another thread, which is not traced. Unless funcgrad sent it, use static analysis."""
        caller: FrameType | None = frame
        while caller is not None and origin(caller.f_globals).standard:
            caller = caller.f_back
        if caller is None or origin(caller.f_globals).package != "funcgrad":
            for observer in self._all:
                observer.reads.start_guessing()


class Unobserved(Scope):
    """Stops observing for a block of funcgrad's own work, which a trace function would slow."""

    def __init__(self) -> None:
        self._observer = sys.gettrace() if listening() else None

    def __enter__(self) -> None:
        if self._observer:
            sys.settrace(None)

    def restore(self) -> None:
        if self._observer:
            sys.settrace(self._observer)


def _discards_entropy(frame: FrameType) -> bool:
    """Whether this entropy is thrown away: NumPy draws some even for `RandomState(0)`, or to copy a generator."""
    caller = frame.f_back
    while caller is not None and origin(caller.f_globals).package == "funcgrad":
        caller = caller.f_back
    return caller is not None and (
        caller.f_globals.get("__name__") == "numpy.random._pickle"
        or bytecode.seeds_legacy_generator(caller.f_code, caller.f_lasti)
    )


def _ignore(frame: FrameType) -> None:
    return None


def listening() -> list[Observer]:
    """The observers of what this thread is running."""
    current = getattr(sys.gettrace(), "__self__", None)
    return current._all if type(current) is Observer and current._silent_frame is None else []

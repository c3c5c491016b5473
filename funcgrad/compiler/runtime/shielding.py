"""Running LLVM where neither a signal handler nor a fork can interrupt it.

An exception between two lines of llvmlite can leave its lock held or free an object twice, and a fork in the middle
would hand the child a lock that no thread will release.
"""

import _thread
import atexit
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@atexit.register
def _wait() -> None:
    """Wait for any work that is still running after Ctrl-C, since it must end before LLVM's destructors run."""
    with _lock:
        pass


def shielded(work: Callable[[], T]) -> T:
    """Run `work()` under a global lock. The main thread hands it to a new one, where signal handlers cannot raise."""
    outcome: dict[str, Any] = {}
    done = threading.Lock()

    def run() -> None:
        try:
            with _lock:
                outcome["result"] = work()
        except BaseException as error:
            outcome["error"] = error
        done.release()

    done.acquire()
    if threading.get_ident() != threading.main_thread().ident or not _started(run):
        run()
    done.acquire()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]


def _started(run: Callable[[], None]) -> bool:
    try:
        _thread.start_new_thread(run, ())  # `threading` has locks of its own that Ctrl-C can leave held
    except RuntimeError:  # Python is exiting, or has no thread to spare
        return False
    return True

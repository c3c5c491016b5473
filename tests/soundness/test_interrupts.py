"""Ctrl-C at each place where Python can deliver it: on entering a function, and after a call of a built-in.

FUNCGRAD_INTERRUPTS sets how many of the places are tried for each call, for a long run.
"""

import contextvars
import functools
import gc
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.soundness import workloads
from tests.soundness.workloads import WORKLOADS, check, in_own_process, posix

COUNT = int(os.environ.get("FUNCGRAD_INTERRUPTS", "4"))
X = np.array([0.3, -0.7, 1.1])


@functools.cache
def caches():
    found = (x for x in gc.get_objects() if type(x) is type(caches) and x.cache_parameters()["maxsize"])
    return [x for x in found if x.__module__.startswith("funcgrad") and not x.__module__.endswith("linker")]


def forget():
    """Make the next call a first one."""
    for cache in caches():
        cache.cache_clear()
    workloads.shared._traces, workloads.outer_product._traces = {}, {}


def watched(call, visit):
    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not watched.__code__:
            visit((frame.f_code, frame.f_lasti))

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)


def interrupted(call, place):
    """The exception, which keeps its frames alive as a notebook does."""

    def visit(here):
        if here == place:
            raise KeyboardInterrupt

    try:
        watched(call, visit)
    except KeyboardInterrupt as error:
        return error


def settings():
    """What funcgrad's context variables hold. All of their defaults are false."""
    return {
        variable.name: x for variable, x in contextvars.copy_context().items() if x and "numpy" not in variable.name
    }


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:jit keeps compiling")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_later_calls_are_right(workload):
    call, places = functools.partial(workload, X), {}
    call()
    forget()
    watched(call, places.setdefault)
    delicate = [place for place in places if place[0].co_filename.endswith(("scopes.py", "shielding.py"))]
    rng, before = random.Random(workload.__name__), settings()
    with ThreadPoolExecutor(1) as other, np.errstate():  # NumPy's own `errstate` can be cut short
        for place in [x for group in (delicate, list(places)) for x in rng.sample(group, min(COUNT, len(group)))]:
            forget()
            error = interrupted(call, place)
            assert settings() == before, (place, error)
            other.submit(check, workload, X).result(60)
            check(workload, X)


@posix
def test_ctrl_c_while_llvm_is_at_work():
    code = """
        import llvmlite.binding as llvm
        emit, resume = llvm.TargetMachine.emit_object, threading.Event()
        def emit_slowly(*args):
            llvm.TargetMachine.emit_object = emit
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            resume.wait()
            return emit(*args)
        llvm.TargetMachine.emit_object = emit_slowly
        signal.signal(signal.SIGINT, signal.default_int_handler)
        f = fg.jit(lambda x: x * x)
        try:
            f(3.0)
        except KeyboardInterrupt:
            resume.set()
            print(f(3.0))
    """
    assert in_own_process(code) == ["9.0"]

"""A pool of threads that share the tasks of one kernel at a time.

The caller claims tasks too, so a worker that is asleep or busy elsewhere delays nothing. A task's
result does not depend on who runs it. Workers spin briefly after a kernel, and then sleep.

A worker that loses its core in the middle of a task holds up the caller for a whole time slice, and one that shares the
caller's core takes half of it. After a sign of either, the caller works alone for a while, longer each time it recurs.
"""

import ctypes
import os
import sys
import threading

import numpy as np

from funcgrad.compiler.ir import host
from funcgrad.compiler.ir.llvm import BOOL, I32, I64, POINTER, Function, Value, Variable
from funcgrad.compiler.runtime import linker

# Offsets, in 64-bit words, of the pool's shared state, spaced to avoid false sharing. `_OPEN` packs the range of
# unclaimed tasks as `first << 32 | end`. From `_WORKERS` on, each worker has a lock and an "asleep" flag.
_OPEN, _FUNCTION, _ARGUMENTS, _DONE, _BUSY, _ALONE_UNTIL, _BACKOFF, _WORKERS = 0, 1, 2, 16, 32, 33, 34, 48
_SPINS, _YIELD_SPINS, _IDLE_SPINS = 20_000, 1 << 7, 1 << 20
_STALL = 1 << 20  # ticks of the cycle counter, which is under a time slice and far over an interrupt
_MAX_STALL, _MAX_BACKOFF = 16 * _STALL, 64  # the pause is a stall's length times the backoff

_memory = linker.immortal(np.zeros(_WORKERS + 2 * host.MAX_THREADS + 16, np.int64))
_pool = _memory[-_memory.ctypes.data % 128 // 8 :]
_starting = threading.Lock()
_started = 0


def _word(f: Function, index: Value | int) -> Value:
    return linker.data(f, "funcgrad_pool", _pool.ctypes.data).at(index, I64)


def _read(word: Value) -> Value:
    return word.function.effect(f"load atomic i64, {word} acquire, align 8", I64)


def _write(word: Value, value: Value | int) -> None:
    word.function.line(f"store atomic {word.function.integer(value)}, {word} release, align 8")


def _update(how: str, word: Value, value: int) -> Value:
    return word.function.effect(f"atomicrmw {how} {word}, i64 {value} acq_rel", I64)


def _pause(f: Function) -> None:
    if host.features().get("sse2"):
        f.call("llvm.x86.sse2.pause")


def _yield_core(f: Function) -> None:
    """Let a thread that waits for this core run: another process's, or one of OpenBLAS's that the caller needs."""
    if sys.platform == "win32":
        f.call(linker.imported(ctypes.windll.kernel32, "SwitchToThread"), returns=I32)
    else:
        f.call("sched_yield", returns=I32)


def _now(f: Function) -> Value:
    return f.call("llvm.readcyclecounter", returns=I64)


def _note_stall(f: Function, ticks: Value) -> None:
    with f.when(ticks > _STALL, rare=True):
        now, ticks, backoff = _now(f), f.least(ticks, _MAX_STALL), _read(_word(f, _BACKOFF))
        recurs = now - _read(_word(f, _ALONE_UNTIL)) < 2 * _MAX_STALL
        _write(_word(f, _BACKOFF), backoff := f.select(recurs, f.least(4 * backoff + 4, _MAX_BACKOFF), 0))
        _write(_word(f, _ALONE_UNTIL), now + ticks * backoff)


def _claim_all(f: Function, from_front: bool) -> None:
    """Claim and run tasks until none is left.

    The caller claims from the front and workers from the back, so a task tends to stay on one core from step to step.
    """
    with f.forever() as stop_unless:
        state = _read(_word(f, _OPEN))
        first, end = state >> 32, state & 0xFFFFFFFF
        stop_unless(first < end)
        claimed = state + (1 << 32 if from_front else -1)
        pair = f.effect(f"cmpxchg {_word(f, _OPEN)}, {state}, {claimed} acq_rel acquire", I64)
        with f.when(f.effect(f"extractvalue {{i64, i1}} {pair.name}, 1", np.dtype(bool))):
            task = first if from_front else end - 1
            f.call(_word(f, _FUNCTION).load(POINTER), _word(f, _ARGUMENTS).load(POINTER), task)
            _update("add", _word(f, _DONE), 1)


@linker.routine
def run_tasks() -> Function:
    """`(function, arguments, count, idle)`: call `function(arguments, task)` for every task.

    While the caller waits for the others, it calls `idle(arguments)` now and then, unless that is null.
    """
    f = Function(POINTER, POINTER, I64, POINTER)
    function, arguments, count, idle = f.parameters
    start, alone = _now(f), Variable(f.constant(True, BOOL))
    # The counters of two cores may differ, so a pause that seems too long is over.
    with f.when((_read(_word(f, _ALONE_UNTIL)) - start).cast(np.uint64) > _MAX_STALL * _MAX_BACKOFF):
        alone.set(_update("xchg", _word(f, _BUSY), 1).equals(1))  # another caller has the pool
    with f.when(alone.get()):
        with f.loop(0, count) as task:
            f.call(function, arguments, task)
        f.leave()
    _word(f, _FUNCTION).store(function)
    _word(f, _ARGUMENTS).store(arguments)
    _write(_word(f, _DONE), 0)
    _write(_word(f, _OPEN), count + (1 << 32))  # the caller runs task 0 without claiming it
    with f.loop(0, f.least(count, host.MAX_THREADS) - 1) as worker:
        lock, asleep = (_word(f, 2 * worker + _WORKERS + i) for i in range(2))
        with f.when(_read(asleep).equals(1)):
            _write(asleep, 0)
            f.call("PyThread_release_lock", lock.load(POINTER))
    f.call(function, arguments, 0)
    _claim_all(f, from_front=True)
    spins, finished = Variable(f.constant(0)), _now(f)
    with f.forever() as stop_unless:
        stop_unless(_read(_word(f, _DONE)) < count - 1)
        _pause(f)
        spins.set(spins.get() + 1)
        with f.when((spins.get() & _IDLE_SPINS - 1).equals(0) & ~idle.is_null(), rare=True):
            f.call(idle, arguments)
    with f.when((spins.get() > 0) & idle.is_null()):  # tasks of unknown length may differ by any amount
        _note_stall(f, (_now(f) - finished) - (finished - start))
    _write(_word(f, _BUSY), 0)
    return f


@linker.routine
def _serve() -> Function:
    f = Function(I64)
    lock, asleep = (_word(f, 2 * f.parameters[0] + _WORKERS + i) for i in range(2))
    lock.store(f.call("PyThread_allocate_lock", returns=POINTER))
    idle, last, wait = Variable(f.constant(0)), Variable(_now(f)), f.constant(1, I32)

    def restart() -> None:
        idle.set(f.constant(0))
        last.set(_now(f))

    f.call("PyThread_acquire_lock", lock.load(POINTER), wait, returns=I32)
    with f.forever():
        state = _read(_word(f, _OPEN))
        with f.when(state >> 32 < state & 0xFFFFFFFF):
            _claim_all(f, from_front=False)
            restart()
        _pause(f)
        with f.when((idle.get() & _YIELD_SPINS - 1).equals(_YIELD_SPINS - 1)):
            _yield_core(f)
        _note_stall(f, (now := _now(f)) - last.get())
        last.set(now)
        idle.set(idle.get() + 1)
        with f.when(idle.get() > _SPINS):
            _write(asleep, 1)
            f.call("PyThread_acquire_lock", lock.load(POINTER), wait, returns=I32)
            restart()
    return f


def start(threads: int) -> None:
    """Start workers until there are this many threads, counting the caller."""
    global _started
    if _started < threads - 1:
        with _starting:
            serve = linker.immortal(ctypes.CFUNCTYPE(None, ctypes.c_int64)(linker.address_of(_serve())))
            while _started < threads - 1:
                threading.Thread(target=serve, args=(_started,), name="funcgrad worker", daemon=True).start()
                _started += 1


def _restart_workers() -> None:
    """A forked child has the pool's memory, but none of its threads."""
    global _started, _starting
    workers, _pool[:], _started, _starting = _started, 0, 0, threading.Lock()
    start(workers + 1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_workers)

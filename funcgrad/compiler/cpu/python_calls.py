"""Calling Python from native code, and from tasks that may be running on other threads.

Tasks share a *context* of words. A task that needs Python for anything but Ctrl-C stops them all, and the calling
thread then runs them again by itself, in order. So they must have no effect but to write their results.
"""

from funcgrad.compiler.ir.llvm import BOOL, I64, POINTER, Function, Value
from funcgrad.compiler.runtime import linker

# `POLL` is a table for the callback that only lets Python handle signals, and takes two words.
POINTERS, FUNCTION, STATE, CALLER, STATUS, POLL, CONTEXT_SIZE = 0, 1, 2, 3, 4, 5, 7
RUNNING, ALONE, STOPPED, RAISED = range(4)


@linker.routine
def call_python() -> Function:
    """`(function, table, thread state) -> ok`. On failure it keeps the GIL, which is needed to propagate the error."""
    f = Function(POINTER, POINTER, I64, returns=BOOL)
    function, table, state = f.parameters
    with f.when(~state.equals(0)):
        f.call("PyEval_RestoreThread", state)
    f.call("PyErr_Clear")  # as at the end of a program
    address = f.call("PyLong_FromVoidPtr", table, returns=POINTER)
    result = f.call("PyObject_CallOneArg", function, address, returns=POINTER)
    f.call("Py_DecRef", address)
    with f.when(result.is_null()):
        f.leave(f.constant(False, BOOL))
    f.call("Py_DecRef", result)
    with f.when(~state.equals(0)):
        f.call("PyEval_SaveThread", returns=I64)
    f.leave(f.constant(True, BOOL))
    return f


def status(context: Value) -> Value:
    return context.function.effect(f"load atomic i64, {context.at(STATUS, I64)} acquire, align 8", I64)


def thread_number(f: Function) -> Value:
    return f.call("PyThread_get_thread_ident", returns=I64) & 0xFFFFFFFF  # a C long, which on Windows has 32 bits


@linker.routine
def call_from_task() -> Function:
    """`(context, table) -> whether the task may go on`."""
    f = Function(POINTER, POINTER, returns=BOOL)
    context, table = f.parameters
    with f.when((now := status(context)) >= STOPPED):
        f.leave(f.constant(False, BOOL))
    with f.when(now.equals(RUNNING) & ~table.load(I64).equals(0)):
        f.effect(f"atomicrmw max {context.at(STATUS, I64)}, i64 {STOPPED} acq_rel", I64)
        f.leave(f.constant(False, BOOL))
    with f.when(~thread_number(f).equals(context.at(CALLER, I64).load(I64))):
        f.leave(f.constant(True, BOOL))
    given = context.at(FUNCTION, I64).load(POINTER), table, context.at(STATE, I64).load(I64)
    with f.when(~(ok := f.call(call_python(), *given, returns=BOOL))):
        f.effect(f"atomicrmw max {context.at(STATUS, I64)}, i64 {RAISED} acq_rel", I64)
    f.leave(ok)
    return f


@linker.routine
def poll() -> Function:
    """`(context)`, for the calling thread while it waits for the others."""
    f = Function(POINTER)
    f.call(call_from_task(), f.parameters[0], f.parameters[0].at(POLL, I64), returns=BOOL)
    return f

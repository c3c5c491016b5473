"""Generating the native function that runs a plan.

It takes a Python function and an array of pointers (to each argument, to the arena, and to the list of the NumPy arrays
that own this memory), and returns whether it succeeded. To call back, it passes that function the address of a table,
which holds the number of the callback, that list, and a pointer to each operand.
"""

import copy
import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from funcgrad.compiler.cpu import python_calls
from funcgrad.compiler.cpu.maths import Maths
from funcgrad.compiler.ir.arrays import Apply, Buffer, Constant, Lazy, View
from funcgrad.compiler.ir.llvm import BOOL, I64, POINTER, Function, Value, Variable
from funcgrad.compiler.ir.plan import (
    Callback,
    Loop,
    Native,
    Outlined,
    Statement,
    StopUnless,
    Strips,
    When,
    body_of,
    walk,
)
from funcgrad.compiler.runtime import linker, threads
from funcgrad.compiler.scheduling.memory import ALIGNMENT, Arena
from funcgrad.compiler.scheduling.outlining import is_inlined

_BYTE = np.dtype(np.uint8)
_POLL = 1 << 26  # instructions between checks for Ctrl-C
_BRIEF = 1 << 14  # a program with fewer instructions and no loop keeps the GIL


def _work(statements: Sequence[Statement]) -> int:
    """The instructions in one pass through a block. Nested loops are left out, since they poll for Ctrl-C too."""
    return sum(
        s.work if isinstance(s, Native | Strips) else 1 if isinstance(s, Loop) else 1 + _work(body_of(s))
        for s in statements
    )


def _is_else_of(first: Statement | None, second: Statement | None) -> bool:
    both = isinstance(first, When) and isinstance(second, When)
    return both and first.condition == second.condition and first.taken and not second.taken  # type: ignore[union-attr]


class Driver:
    def __init__(self, statements: Sequence[Statement], arguments: int, arena: Arena) -> None:
        self.functions: dict[str, Function] = {}
        self.callbacks = [Callback(lambda: None)]  # entering Python is enough for it to handle a signal
        self._names: dict[str, str] = {}
        self._arena, self._count = arena, arguments
        self._longest = max((len(s.views()) for s in walk(statements)), default=0)
        self._in_loop = self._in_outlined = self._in_strip = False
        self._in_task = False  # if so, `_python` is the context of `python_calls`

        f = Function(POINTER, POINTER, returns=BOOL)
        self._begin("run", f, f.parameters[0], f.parameters[1], f.constant(0))
        brief = _work(statements) < _BRIEF and not any(isinstance(s, Loop) for s in walk(statements))
        self._state = f.constant(0) if brief else f.call("PyEval_SaveThread", returns=I64)
        self._block(statements, None)
        if not brief:
            f.call("PyEval_RestoreThread", self._state)
        f.leave(f.constant(True, BOOL))

    def _begin(self, name: str, f: Function, python: Value, pointers: Value, strip: Value) -> None:
        self.f = self.functions[name] = f
        self._python, self._pointers, self._strip = python, pointers, strip
        self._maths, self._table = Maths(f), f.allocate(I64, self._longest + 2)
        self._stack: dict[Buffer, Value] = {}
        self._read_first = functools.cache(functools.partial(f.load_first, pointers))
        scratch, self._owners = self._read_first(self._count), self._read_first(self._count + 1)
        self._scratch = scratch.at(-f.pure(f"ptrtoint {scratch} to i64", I64) & ALIGNMENT - 1, _BYTE)
        self._poll_countdown = Variable(f.constant(_POLL))

    def _outlined(self, outlined: Outlined) -> None:
        """Emit an outlined function and a call to it.

        The countdown to the next check for Ctrl-C is passed by pointer, so that short loops in the callee advance it
        too.
        """
        inner, name = copy.copy(self), f"part{len(self.functions)}"
        g = Function(POINTER, POINTER, I64, I64, POINTER, returns=BOOL)
        python, pointers, strip, inner._state, countdown = g.parameters
        inner._begin(name, g, python, pointers, strip)
        inner._in_loop = inner._in_outlined = outlined.in_loop
        inner._poll_countdown.set(countdown.load(I64))
        inner._block(outlined.body, None)
        countdown.store(inner._poll_countdown.get())
        g.leave(g.constant(True, BOOL))
        given = self._python, self._pointers, self._strip, self._state, self._poll_countdown.pointer
        self._leave_unless(self.f.call(name, *given, returns=BOOL))

    def _strips(self, strips: Strips) -> None:
        """Emit a parallel block. Workers cannot call Python, so Ctrl-C is checked only after every strip has ended."""
        inner, name, g = copy.copy(self), f"strips{len(self.functions)}", Function(POINTER, I64)
        inner._begin(name, g, g.address(0), *g.parameters)
        inner._in_strip, inner._in_loop, inner._in_outlined, inner._state = True, False, False, g.constant(0)
        inner._pointer(strips.index).store(inner._strip)
        inner._block(strips.body, None)
        self._run_tasks(name, self._pointers, strips.tasks)

    def _run_tasks(self, name: str, arguments: Value, count: int, idle: str | None = None) -> None:
        f = self.f
        waiting = linker.pointer_to(f, idle) if idle else f.address(0)
        f.call(threads.run_tasks(), linker.pointer_to(f, name), arguments, count, waiting)

    def _interruptible(self, strips: Strips) -> None:
        """Emit a parallel block whose tasks may raise, or run for any length of time."""
        f, name, inner = self.f, f"task{len(self.functions)}", copy.copy(self)
        g = Function(POINTER, I64, returns=BOOL)
        context, strip = g.parameters
        inner._begin(name, g, context, g.load_first(context, python_calls.POINTERS), strip)
        inner._in_task, inner._in_loop, inner._in_outlined, inner._state = True, False, False, g.constant(0)
        inner._leave_unless(python_calls.status(context) < python_calls.STOPPED)
        inner._pointer(strips.index).store(strip)
        inner._block(strips.body, None)
        g.leave(g.constant(True, BOOL))
        shared = f.allocate(I64, python_calls.CONTEXT_SIZE)
        words = self._pointers, self._python, self._state, python_calls.thread_number(f), python_calls.RUNNING, 0
        for i, word in enumerate([*words, self._owners]):
            shared.at(i, I64).store(f.integer(word))
        self._run_tasks(name, shared, strips.tasks, python_calls.poll())
        with f.when(python_calls.status(shared).equals(python_calls.STOPPED), rare=True):
            shared.at(python_calls.STATUS, I64).store(f.constant(python_calls.ALONE))
            with f.loop(0, strips.tasks) as task:
                f.call(name, shared, task, returns=BOOL)
        self._leave_unless(python_calls.status(shared) < python_calls.STOPPED)

    def _leave_unless(self, ok: Value) -> None:
        if not self._in_strip:
            with self.f.when(~ok, rare=True):
                self.f.leave(self.f.constant(False, BOOL))

    def _block(self, statements: Sequence[Statement], stop_unless: Callable[[Value], None] | None) -> None:
        for before, statement, after in zip([None, *statements], statements, [*statements[1:], None], strict=False):
            match statement:
                case Native():
                    inline = is_inlined(statement, self._in_loop, self._in_outlined)
                    # A call would let a buffer's address escape, and keep it out of the registers.
                    self._native(statement, inline or (statement.tiny and self._arena.uses_stack(statement)))
                    if statement.work > _POLL:
                        self._call_back(0)
                case Callback():
                    self.callbacks.append(statement)
                    self._call_back(len(self.callbacks) - 1)
                case When() if not _is_else_of(before, statement):
                    condition = self._scalar(statement.condition)
                    with self.f.when(condition if statement.taken else ~condition, statement.rare) as otherwise:
                        self._block(statement.body, stop_unless)
                        if _is_else_of(statement, after):
                            otherwise()
                            self._block(body_of(after), stop_unless)  # type: ignore[arg-type]
                case Loop():
                    self._loop(statement)
                case Strips():
                    (self._interruptible if statement.interruptible else self._strips)(statement)
                case Outlined():
                    self._outlined(statement)
                case StopUnless() if stop_unless:
                    stop_unless(self._scalar(statement.condition))

    def _loop(self, loop: Loop) -> None:
        f, index = self.f, self._pointer(loop.index)
        index.store(f.constant(0))
        with f.forever() as stop_unless:
            outer, self._in_loop = self._in_loop, True
            self._block(loop.body, stop_unless)
            self._in_loop = outer
            index.store(index.load(I64) + 1)
            self._poll_countdown.set(
                self._poll_countdown.get() - (_work(loop.body) + 1000 * sum(isinstance(s, Callback) for s in loop.body))
            )
            with f.when(self._poll_countdown.get() < 0, rare=True):
                self._poll_countdown.set(f.constant(_POLL))
                self._call_back(0)

    def _call_back(self, number: int) -> None:
        if self._in_strip:
            return
        f = self.f
        for i, value in enumerate(
            [f.constant(number), self._owners, *map(self._pointer, self.callbacks[number].operands)]
        ):
            self._table.at(i, I64).store(value)
        if self._in_task:
            self._leave_unless(f.call(python_calls.call_from_task(), self._python, self._table, returns=BOOL))
        else:
            self._leave_unless(f.call(python_calls.call_python(), self._python, self._table, self._state, returns=BOOL))

    def _native(self, native: Native, inline: bool) -> None:
        f = self.f
        pointers, scalars = [*map(self._pointer, native.operands)], [*map(self._scalar, native.scalars)]
        if inline:
            return native.write(f, f.constant(0), pointers, scalars)
        for i, value in enumerate([*pointers, *scalars]):
            self._table.at(i, I64).store(value)
        g = Function(POINTER, I64)
        given = [g.parameters[0].at(i, I64).load(value.dtype) for i, value in enumerate([*pointers, *scalars])]
        native.write(g, g.parameters[1], given[: len(pointers)], given[len(pointers) :])
        name = self._names.setdefault(g.text(""), f"kernel{len(self._names)}")  # identical kernels are compiled once
        self.functions[name] = g
        if native.tasks == 1:
            return f.call(name, self._table, 0)
        return self._run_tasks(name, self._table, native.tasks)

    def _pointer(self, view: View) -> Value:
        return self._start(view.buffer).at(view.offset, view.dtype)

    def _start(self, buffer: Buffer) -> Value:
        if buffer.alias_of:
            return self._pointer(buffer.alias_of).at(self._scalar(buffer.shift) if buffer.shift else 0, buffer.dtype)
        if buffer.address:
            return self.f.pure(f"inttoptr {self._scalar(buffer.address)} to ptr", POINTER)
        if buffer.argument is not None and self._in_loop:
            return self._read_first(buffer.argument)
        if buffer.argument is not None:  # loaded at each use, since there may be too many arguments to keep live
            return self._pointers.at(buffer.argument, POINTER).load(POINTER)
        if stride := self._arena.strides.get(buffer):
            return self._scratch.at(self._strip * stride, _BYTE).at(self._arena.offsets[buffer], _BYTE)
        if buffer in self._arena.on_stack and buffer not in self._stack:
            self._stack[buffer] = self.f.allocate(buffer.dtype, buffer.size)
        return self._stack.get(buffer) or self._scratch.at(self._arena.offsets[buffer], _BYTE)

    def _scalar(self, x: Lazy) -> Value:
        if type(x) is Apply:
            return x.rule(self._maths, *map(self._scalar, x.operands)).cast(x.dtype)
        if type(x) is Constant:
            return self.f.constant(x.number, x.dtype)
        assert type(x) is View  # a scalar is never a concatenation
        return self._pointer(x).load(x.dtype)


class _Operand:
    """Exposes native memory to NumPy. It keeps the memory's `owners` alive, since a traceback may outlive the call."""

    def __init__(self, view: View, address: int, owners: object) -> None:
        self.owners = owners
        strides = tuple(stride * view.dtype.itemsize for stride in view.strides)
        layout = {"shape": view.shape, "typestr": view.dtype.str, "strides": strides}
        self.__array_interface__ = {"version": 3, "data": (address, False), **layout}


def call_back(callbacks: Sequence[Callback], table: int) -> None:
    callback = callbacks[ctypes.c_int64.from_address(table).value]
    addresses = (ctypes.c_uint64 * len(callback.operands)).from_address(table + 16)
    owners = ctypes.py_object.from_address(table + 8).value
    callback.run(*(np.asarray(_Operand(*pair, owners)) for pair in zip(callback.operands, addresses, strict=True)))

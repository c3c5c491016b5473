"""Checking the invariants that a plan must satisfy after every pass."""

from collections.abc import Iterator, Sequence

from funcgrad.compiler.ir.arrays import AnyLength, Buffer, Concatenation, View, size_of
from funcgrad.compiler.ir.plan import (
    Callback,
    Kernel,
    Loop,
    Native,
    Statement,
    StopUnless,
    Strips,
    When,
    body_of,
    calls_python,
)
from funcgrad.compiler.ir.printer import listing


def _is_inside(view: View) -> bool:
    """Whether a view stays within its buffer, taking any offset that is computed at run time as 0."""
    reaches = [stride * (size - 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    start, buffer = view.offset, view.buffer
    while buffer.alias_of:
        start, buffer = start + buffer.alias_of.offset, buffer.alias_of.buffer
    # A loop of no steps has rows of an empty buffer.
    if (
        not size_of(view)
        or not buffer.size
        or buffer.address
        or any(isinstance(size, AnyLength) for size in view.shape)
    ):
        return True
    return start + sum(min(r, 0) for r in reaches) >= 0 and start + sum(max(r, 0) for r in reaches) < buffer.size


def _kernel_faults(kernel: Kernel, written: set[Buffer]) -> Iterator[str]:
    for store in kernel.stores:
        if not store.dest.shape == store.value.shape == kernel.shape:
            yield "a store has another shape than its kernel"
        if store.dest.dtype != store.value.dtype and not store.combine:
            yield "a store changes the dtype"
    for x in kernel.values():
        if type(x) is Concatenation:
            yield "a concatenation was not taken apart"
        elif type(x) is View and x.buffer.root not in written and x.buffer.root.is_temporary:
            yield "a kernel reads a buffer that nothing has written"


def _faults(statement: Statement, written: set[Buffer], in_loop: bool) -> Iterator[str]:
    kernel = statement.kernel if isinstance(statement, Native) else statement
    if isinstance(kernel, Kernel):
        yield from _kernel_faults(kernel, written)
    if not all(map(_is_inside, kernel.views() if isinstance(kernel, Kernel) else statement.views())):
        yield "a view reaches past its buffer"
    if isinstance(statement, When | StopUnless) and (statement.condition.dtype != bool or statement.condition.shape):
        yield "a condition is not one boolean"
    if isinstance(statement, StopUnless) and not in_loop:
        yield "a loop's exit is not directly in its body"
    if isinstance(statement, Strips) and calls_python(statement.body, statement.interruptible):
        yield "a worker thread would call Python"
    if isinstance(kernel, Kernel):
        written.update(store.dest.buffer.root for store in kernel.stores)
    if isinstance(statement, Native | Callback | Loop | Strips):
        written.update(view.buffer.root for view in statement.views())


def verify(name: str, statements: Sequence[Statement]) -> None:
    """Raise `AssertionError` at the first broken invariant. `name` is the pass that has just run."""
    written: set[Buffer] = set()

    def check(block: Sequence[Statement], in_loop: bool) -> None:
        for statement in block:
            for fault in _faults(statement, written, in_loop):
                raise AssertionError(f"after {name}, {fault}:\n{listing([statement])}")
            check(body_of(statement), isinstance(statement, Loop))

    check(statements, False)

"""The operations on the stacks that hold a loop's residuals. Each body has a stack of its own, of equal records."""

from typing import Any

from funcgrad.compiler.loops.accesses import internal
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import ArrayType


class Stack:
    def __init__(self, record: list[ArrayType]) -> None:
        self.record = record


def operation(name: str, shape: Any) -> Primitive:
    def lower(e: Any, *values: Any, stack: Stack) -> Any:
        return getattr(e, name)(stack, *values) or []

    return internal(f"stack.{name}", shape=shape, lower=lower, multiple=True, effect=True)


open_stack = operation("open_stack", lambda stack: [])
push = operation("push", lambda *values, stack: [])
pop = operation("pop", lambda stack: stack.record)

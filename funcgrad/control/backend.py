"""The one hook through which loops run. It is the interpreter unless a compiler has been installed."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from funcgrad.core.nans import watching_nans
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.tracer import TRACER_TYPES, bind
from funcgrad.core.types import Array, Params

Program: TypeAlias = Callable[..., list[Array]]  # of a scan's length, and then the arguments

# Of a primitive and its parameters other than `length`. It returns None for what it cannot compile.
compiler: Callable[[Primitive, Params], Program | None] | None = None
override: ContextVar[Hashable] = ContextVar("override", default=None)  # of the host, as the machine to run on
_INTERPRETER = "interpreter"


def _program(primitive: Primitive, params: Params) -> Program | None:
    if compiler is None or override.get() == _INTERPRETER or watching_nans.get():
        return None
    return compiler(primitive, {name: value for name, value in params.items() if name != "length"})


def run(primitive: Primitive, interpret: Rule, args: Sequence[Array], params: Params) -> list[Array]:
    # A tracer here wraps an external array, which native code cannot read.
    program = _program(primitive, params) if TRACER_TYPES.isdisjoint(map(type, args)) else None
    if program:
        return program(params.get("length", 0), *args)
    with np.errstate(all="ignore"):  # as native code is, since a graph forgets the errstate that it was staged under
        return interpret(*args, **params)


class Runner:
    """`bind` for a primitive that is run again and again. It remembers the program, for plain arguments."""

    def __init__(self, primitive: Primitive, **params: object) -> None:
        self.primitive, self.params = primitive, params
        self.program: Program | None = None

    def __call__(self, args: Sequence[Array], length: int | None = None) -> list[Array]:
        if override.get() is None and not watching_nans.get() and TRACER_TYPES.isdisjoint(map(type, args)):
            self.program = self.program or _program(self.primitive, self.params)
            if self.program:
                return self.program(length or 0, *args)
        return bind(self.primitive, args, self.params if length is None else {**self.params, "length": length})


@contextmanager
def overriding(machine: Hashable) -> Iterator[None]:
    token = override.set(machine)
    try:
        yield
    finally:
        override.reset(token)


def interpreting() -> AbstractContextManager[None]:
    """Run loops with NumPy, one operation at a time. This is the compiler's oracle."""
    return overriding(_INTERPRETER)

"""The one hook through which loops run. It is the interpreter unless a compiler has been installed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from funcgrad.core.nans import watching_nans
from funcgrad.core.primitive import Primitive, Rule
from funcgrad.core.types import Array, Params

# It returns the results, or None for a loop that it cannot compile.
Compiler: TypeAlias = Callable[[Primitive, Sequence[Array], Params], list[Array] | None]

compiler: Compiler | None = None
_interpreting: ContextVar[bool] = ContextVar("interpreting", default=False)


def is_compiling() -> bool:
    return not (_interpreting.get() or watching_nans.get())


def run(primitive: Primitive, interpret: Rule, args: Sequence[Array], params: Params) -> list[Array]:
    if compiler is not None and is_compiling():
        results = compiler(primitive, args, params)
        if results is not None:
            return results
    return interpret(*args, **params)


@contextmanager
def interpreting() -> Iterator[None]:
    """Run loops with NumPy, one operation at a time. This is the compiler's oracle."""
    token = _interpreting.set(True)
    try:
        yield
    finally:
        _interpreting.reset(token)

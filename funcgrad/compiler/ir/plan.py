"""The statements that a program is made of, between lowering and code generation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from funcgrad.compiler.ir.arrays import Apply, Lazy, View, in_order
from funcgrad.core.errors import Source
from funcgrad.core.types import Shape


def _add(m: Any, x: Any, y: Any) -> Any:
    return x + y


def _maximum(m: Any, x: Any, y: Any) -> Any:
    return m.maximum(x, y)


def _minimum(m: Any, x: Any, y: Any) -> Any:
    return m.minimum(x, y)


COMBINE: dict[str, Callable[..., Any]] = {"add": _add, "maximum": _maximum, "minimum": _minimum}


def identity_of(combine: str | None, dtype: np.dtype) -> Any:
    """The value that a reduction starts from."""
    if combine == "add":
        return 0
    if dtype.kind == "b":
        return combine == "minimum"
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if combine == "maximum" else highest


class Store(NamedTuple):
    """`dest = value`, or with `combine` a reduction into `dest`. If `final`, later kernels may reuse it from there."""

    dest: View
    value: Lazy
    combine: str | None = None
    final: bool = False


@attrs.define(eq=False)
class Kernel:
    """One fused loop nest: stores of the same shape, none of which reads what another writes."""

    shape: Shape
    position: int
    stores: list[Store] = attrs.Factory(list)
    loads: dict[Apply, View] = attrs.Factory(dict)  # expressions that are loaded instead of recomputed

    def values(self) -> list[Lazy]:
        roots = [x for store in self.stores for x in (store.value, store.dest.gather) if x is not None]
        return in_order(roots, self.loads)

    def views(self) -> list[View]:
        return list(dict.fromkeys([*(x for x in self.values() if type(x) is View), *(s.dest for s in self.stores)]))


@attrs.frozen(eq=False)
class Native:
    """Native code that runs as `tasks` parallel tasks: a vectorised kernel, a matrix product or its packing.

    `write(function, task, pointers, scalars)` emits the code of a task, given a pointer to each operand's first entry.
    """

    write: Callable[..., None]
    operands: Sequence[View]
    scalars: Sequence[Lazy]
    tasks: int
    work: int  # in instructions, roughly
    title: str
    tiny: bool = False  # whether it touches only a few entries, at fixed places
    kernel: Kernel | None = None  # the kernel that this implements. If there is none, the first operand is the output

    def views(self) -> list[View]:
        return [*self.operands, *(x for x in self.scalars if type(x) is View)]


@attrs.frozen(eq=False)
class Callback:
    """A call to Python, with the operands as NumPy arrays. If it raises, so does the program."""

    run: Callable[..., Any]
    operands: Sequence[View] = ()
    title: str = ""
    source: Source | None = None

    def views(self) -> list[View]:
        return list(self.operands)


@attrs.frozen(eq=False)
class When:
    condition: View
    body: list["Statement"]
    rare: bool = False
    taken: bool = True  # the value of `condition` for which the body runs

    def views(self) -> list[View]:
        return [self.condition]


@attrs.frozen(eq=False)
class Loop:
    """`body`, until a `StopUnless` directly in it fails. `index` counts the steps done."""

    index: View
    body: list["Statement"]
    most_steps: int | None = None
    source: Source | None = None

    def views(self) -> list[View]:
        return [self.index]


@attrs.frozen(eq=False)
class StopUnless:
    condition: View

    def views(self) -> list[View]:
        return [self.condition]


@attrs.frozen(eq=False)
class Strips:
    """A parallel loop that runs `body` once per task. Each has its number in `index`, and private temporaries.

    If it is `interruptible`, its tasks may have guards and loops of unknown length, and may be run a second time.
    """

    index: View
    tasks: int
    work: int
    body: list["Statement"]
    interruptible: bool = False

    def views(self) -> list[View]:
        return [self.index]


@attrs.frozen(eq=False)
class Outlined:
    """Consecutive statements of a long block, moved into a function of their own."""

    body: list["Statement"]
    in_loop: bool

    def views(self) -> list[View]:
        return []


Statement: TypeAlias = Kernel | Native | Callback | When | Loop | StopUnless | Strips | Outlined


def body_of(statement: Statement) -> list[Statement]:
    return statement.body if isinstance(statement, When | Loop | Strips | Outlined) else []


def calls_python(statements: Sequence[Statement], except_to_raise: bool = False) -> bool:
    skipped = {s for s in statements if except_to_raise and isinstance(s, When) and s.rare}
    return any(
        isinstance(s, Callback) or calls_python(body_of(s), except_to_raise) for s in statements if s not in skipped
    )


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        yield from walk(body_of(statement))

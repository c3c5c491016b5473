"""From lowering rules to a callable program, and the cache of compiled loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.compiler import host, recycling, threads
from funcgrad.compiler.arrays import Lazy, View, size_of
from funcgrad.compiler.builder import I64, is_native
from funcgrad.compiler.driver import Driver, as_builtin
from funcgrad.compiler.emitter import Emitter, NotNative
from funcgrad.compiler.host import Target
from funcgrad.compiler.kernels import realise
from funcgrad.compiler.loops import AnyLength
from funcgrad.compiler.memory import ALIGNMENT, Arena
from funcgrad.compiler.plan import Kernel, Native, Statement, body_of, walk
from funcgrad.compiler.sharing import share
from funcgrad.core.errors import ShapeError
from funcgrad.core.graph import Graph
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import Array, ArrayType, Params, Shape, type_of

_BYTE = np.dtype(np.uint8)


def _realise(statements: list[Statement], target: Target, depth: int = 0) -> None:
    for statement in statements:
        _realise(body_of(statement), target, depth + 1)
    statements[:] = [new for s in statements for new in (realise(s, target, depth) if isinstance(s, Kernel) else [s])]


def _is_stacked(of: Any) -> bool:
    return bool(of.shape) and isinstance(of.shape[0], AnyLength)


def _layout(of: Any) -> tuple[bool, Shape, np.dtype]:
    return _is_stacked(of), of.shape[_is_stacked(of) :], of.dtype


def _allocator(of: Any) -> Callable[[Shape, np.dtype], np.ndarray]:
    return recycling.empty if _is_stacked(of) or size_of(of) * of.dtype.itemsize >= recycling.SMALL else np.empty


class Program:
    """Native code for `lower(emitter, *inputs) -> results`. The leading axis of a type may be an `AnyLength`."""

    def __init__(self, lower: Callable[..., Sequence[Lazy]], types: Sequence[ArrayType], target: Target) -> None:
        if not all(is_native(of.dtype) for of in types):
            raise NotNative
        e = Emitter(target)
        results = lower(e, *map(e.argument, types))
        self.literals = [e.literals[i] for i in range(len(types), len(e.arguments))]
        for result in results:
            self._return(e, result)
        self.inputs = [*map(_layout, types)]
        self.outputs = [(_allocator(of), *_layout(of)) for of in results]

        statements = e.blocks[0].statements
        share(statements)
        _realise(statements, target)
        arena = Arena(statements)
        space = ArrayType((arena.size + ALIGNMENT,), _BYTE)
        self.arena = functools.partial(_allocator(space), space.shape, space.dtype)
        self.threads = max((s.tasks for s in walk(statements) if isinstance(s, Native)), default=1)
        self.run = as_builtin(Driver(statements, len(e.arguments), arena))

    @staticmethod
    def _return(e: Emitter, result: Lazy) -> None:
        out = e.argument(ArrayType(result.shape, result.dtype))
        if _is_stacked(result):
            result.buffer.home = out  # type: ignore[union-attr]
        else:
            e.deliver(out, result)

    def __call__(self, args: Sequence[Array], steps: int = 0) -> list[Array]:
        arrays = [np.asarray(x, None, "C") for x in args]
        for x, (stacked, shape, dtype) in zip(arrays, self.inputs, strict=True):
            if x.shape != ((steps, *shape) if stacked else shape) or x.dtype != dtype:
                raise ShapeError(f"compiled code for {ArrayType(shape, dtype)} was given {type_of(x)}.")
        return self.unchecked(arrays, steps)

    def unchecked(self, arrays: Sequence[np.ndarray], steps: int = 0) -> list[Array]:
        """Run on arrays that are known to be in C order and to have the types that were compiled for."""
        outs = [make((steps, *shape) if stacked else shape, dtype) for make, stacked, shape, dtype in self.outputs]
        if self.threads > 1:
            threads.start(self.threads)
        self.run(*arrays, *self.literals, *outs, self.arena())
        return [out if out.ndim else out[()] for out in outs]


@functools.lru_cache(maxsize=256)
def _compiled(primitive: Primitive, target: Target, counted: bool, *items: tuple[str, Any]) -> Program | None:
    params, length = dict(items), AnyLength()
    types = params["body"].in_types

    def lower(e: Emitter, *operands: View) -> Sequence[Lazy]:
        if not counted:
            return primitive.lower(e, *operands, **params)  # type: ignore[misc]
        length.count = operands[-1]
        return primitive.lower(e, *operands[:-1], **params, length=length)  # type: ignore[misc]

    if counted:
        fixed = params["consts"] + params["carries"]
        types = [*types[:fixed], *(of.stacked(length) for of in types[fixed:]), ArrayType((), I64)]
    try:
        return Program(lower, types, target)
    except NotNative:
        return None


def run(primitive: Primitive, args: Sequence[Array], params: Params) -> list[Array] | None:
    """Run a primitive that has a body as one native function. A scan's length is an argument, so it costs no compile."""
    params = params.copy()
    steps = params.pop("length", None)
    program = _compiled(primitive, host.current(), steps is not None, *params.items())
    if program is None:
        return None
    return program(args) if steps is None else program((*args, np.int64(steps)), steps)


def direct_call(primitive: Primitive, body: Graph, consts: Sequence[Array]) -> Callable[..., list[Array]] | None:
    """A function of the remaining arguments, for a caller that has matched their types to `body` itself."""
    program = _compiled(primitive, host.current(), False, ("body", body))
    if program is None:
        return None
    types = body.in_types[len(consts) :]
    return lambda args: program.unchecked(
        [*consts, *[np.asarray(x, of.dtype, "C") for x, of in zip(args, types, strict=True)]]
    )

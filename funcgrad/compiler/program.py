"""From lowering rules to a callable program, and the cache of compiled loops."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.cpu import entry
from funcgrad.compiler.cpu.driver import Driver, call_back
from funcgrad.compiler.cpu.vectorising import vectorise
from funcgrad.compiler.ir.arrays import AnyLength, Buffer, View
from funcgrad.compiler.ir.host import Target
from funcgrad.compiler.ir.llvm import I64
from funcgrad.compiler.ir.plan import Native, Statement, Strips, walk
from funcgrad.compiler.lowering.emitter import Emitter, NotNative, can_hold
from funcgrad.compiler.lowering.loops import StripsCallPython
from funcgrad.compiler.lowering.pairs import Pair, whole
from funcgrad.compiler.runtime import linker, stack_memory, threads
from funcgrad.compiler.scheduling.memory import ALIGNMENT, Arena
from funcgrad.compiler.scheduling.outlining import outline
from funcgrad.compiler.scheduling.sharing import share
from funcgrad.control.adjoint import adjoint_p
from funcgrad.control.backend import Program
from funcgrad.control.loops import while_p
from funcgrad.control.scan import scan_p
from funcgrad.core.graph import Graph, hashable
from funcgrad.core.primitive import Primitive
from funcgrad.core.types import ArrayType, type_of
from funcgrad.transforms.flat import chosen
from funcgrad.transforms.opaque import OpaquePrimitive
from funcgrad.transforms.rules import Rules

_BYTE = np.dtype(np.uint8)


class Plan(NamedTuple):
    """A program that is ready to be written as LLVM text."""

    statements: list[Statement]
    arguments: list[Buffer]  # the number of steps, the inputs, the literals and the results
    literals: list[np.ndarray]
    results: list[ArrayType]
    arena: Arena
    table: int  # the words in the table of its stacks, which follows the literals, or 0 if it has none


# Hooks that are called after every pass, with its name and the statements. The tests put the verifier here.
after_pass: list[Callable[[str, Sequence[Statement]], None]] = []


def make_plan(lower: Callable[..., Any], types: Sequence[ArrayType], target: Target) -> Plan:
    """The plan of `lower(emitter, *inputs) -> results`. The leading axis of a type may be an `AnyLength`."""
    for of in types:
        if not can_hold(of.dtype):
            raise NotNative(of.dtype, None)
    try:
        e = Emitter(target, strip_mining=True)
        results = lower(e, *map(e.argument, types))
    except StripsCallPython:
        e = Emitter(target, strip_mining=False)
        results = lower(e, *map(e.argument, types))
    if table := e.table.size * (e.table.size > stack_memory.HEADER):
        e.table.argument = len(e.arguments)
        e.arguments.append(e.table)
    made = [ArrayType(result.shape, result.dtype) for result in results]
    for result, out in zip(results, map(e.argument, made), strict=True):
        if type(result) in (View, Pair) and entry.is_stacked(result):
            whole(result).buffer.alias_of = whole(out)
        else:
            e.store_result(out, result)

    def report(name: str) -> None:
        for listener in after_pass:
            listener(name, statements)

    statements = e.blocks[0].statements
    report("lowering")
    share(statements)
    report("sharing")
    vectorise(statements, target)
    report("vectorising")
    statements = outline(statements)
    report("outlining")
    return Plan(statements, e.arguments, e.literals, made, Arena(statements), table)


def compile_program(lower: Callable[..., Any], types: Sequence[ArrayType], target: Target) -> Program:
    statements, arguments, literals, made, arena, table = make_plan(lower, types, target)
    driver = Driver(statements, len(arguments), arena)
    threads.start(max((s.tasks for s in walk(statements) if isinstance(s, Native | Strips)), default=1))
    program = entry.builtin(
        linker.link(driver.functions, "run"),
        functools.partial(call_back, driver.callbacks),
        [*types, *map(type_of, literals), *[ArrayType((table,), I64)] * bool(table)],
        [*made, ArrayType((arena.size + ALIGNMENT,), _BYTE)],
    )
    program = stack_memory.with_stacks(program, table) if table else program
    return (lambda *args: program(*args, *literals)) if literals else program


def _compile(primitive: Primitive, target: Target, *items: tuple[str, Any]) -> Program | None:
    params, length = dict(items), AnyLength()
    if primitive is adjoint_p:
        loop = params["loop"]
        types = [loop.out_types[0], *loop.in_types, *chosen(loop.out_types, params["seeded"])]
    else:
        types = params["body"].in_types
    if primitive is scan_p:  # its length is an argument, so that a new one costs no compile
        fixed, params["length"] = params["consts"] + params["carries"], length
        types = [*types[:fixed], *(of.stacked(length) for of in types[fixed:])]

    def lower(e: Emitter, *operands: Any) -> Any:
        if primitive in (while_p, adjoint_p):  # as a node of a graph, which the passes for loops work on
            return e.expand(functools.partial(primitive, **params), *operands, as_list=True)
        return primitive.lower(e, *operands, **params)  # type: ignore[misc]

    try:
        return compile_program(lower, types, target)
    except NotNative:
        return None


def _new_cache() -> Callable[[Hashable], list[Program | None]]:
    """An LRU cache that maps each key to a list, which stays empty until the caller appends the program."""
    return functools.lru_cache(maxsize=256)(lambda key: [])


cache: Any = _new_cache()


def _cache_key(x: Any, called: list[OpaquePrimitive]) -> Hashable:
    """A parameter as a cache key, without the user's derivative rules, which do not affect the generated code.

    Any user-defined primitives in it are appended to `called`.
    """
    if type(x) is Rules:
        return _cache_key(x.graph, called)
    if type(x) is Graph and x.foreign:
        called += [node.primitive for node in x.nodes if isinstance(node.primitive, OpaquePrimitive)]
        return x.key(lambda params: hashable({name: _cache_key(value, called) for name, value in params.items()}))
    return x


def compiled(primitive: Primitive, target: Target, *items: tuple[str, Any]) -> Program | None:
    """The cached program of a primitive that has a body, or None if it has a dtype that native code lacks.

    A program that calls user-defined primitives is cached on the newest of them, because the global cache would keep
    them alive.
    """
    called: list[OpaquePrimitive] = []
    key = primitive, target, *((name, _cache_key(value, called)) for name, value in items)
    own = cache
    if called:
        keeper = max(called, key=operator.attrgetter("serial"))
        own = keeper.programs = keeper.programs or _new_cache()
    if not (found := own(key)):
        found.append(_compile(primitive, target, *items))
    return found[0]

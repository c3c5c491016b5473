"""Outlining: splitting long blocks into functions, since LLVM's compile time is superlinear in a function's length."""

from collections.abc import Sequence

import attrs

from funcgrad.compiler.ir.plan import Loop, Native, Outlined, Statement, StopUnless, Strips, When

# In instructions.
_STATEMENT = 16
_MAX_FUNCTION = 256 * _STATEMENT
_MAX_LOOP_BODY = 2 * _MAX_FUNCTION  # higher for a loop's body, since outlining forces its values out of registers
_MAX_INLINED = 256  # a longer kernel is called, so that its repeats in a long body share one function


def is_inlined(native: Native, in_loop: bool, in_outlined: bool) -> bool:
    return native.tiny and in_loop and not (in_outlined and native.work > _MAX_INLINED)


def _length(statement: Statement, in_loop: bool) -> int:
    if isinstance(statement, When | Loop):
        return _STATEMENT + sum(_length(s, in_loop or isinstance(statement, Loop)) for s in statement.body)
    return _STATEMENT + (statement.work if isinstance(statement, Native) and statement.tiny and in_loop else 0)


def _outline_inside(s: Statement, in_loop: bool) -> Statement:
    if isinstance(s, Strips):  # a function of its own
        return attrs.evolve(s, body=outline(s.body))
    return attrs.evolve(s, body=outline(s.body, in_loop or isinstance(s, Loop))) if isinstance(s, When | Loop) else s


def outline(statements: Sequence[Statement], in_loop: bool = False) -> list[Statement]:
    block = [_outline_inside(statement, in_loop) for statement in statements]
    lengths = [_length(statement, in_loop) for statement in block]
    if sum(lengths) <= (_MAX_LOOP_BODY if in_loop else _MAX_FUNCTION) or len(block) == 1:
        return block
    cut: list[Statement] = []
    room = 0
    for statement, length in zip(block, lengths, strict=True):
        if isinstance(statement, StopUnless):  # it leaves the loop, so it stays in the loop's function
            cut.append(statement)
            room = 0
            continue
        if length > room:
            cut.append(outlined := Outlined([], in_loop))
            room = _MAX_FUNCTION
        outlined.body.append(statement)
        room -= length
    return cut

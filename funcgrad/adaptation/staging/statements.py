"""Running a `for` or a `while` statement: compiled if it can be, and otherwise unrolled."""

import itertools
from collections.abc import Callable
from typing import Any

from funcgrad.adaptation import callees, hooks
from funcgrad.adaptation.staging import blocks, loops, sequences
from funcgrad.adaptation.staging.blocks import Scope
from funcgrad.adaptation.staging.branches import branch, decided, is_abstract, negation, truth
from funcgrad.adaptation.staging.sequences import Counted
from funcgrad.core import journal
from funcgrad.core.errors import CompileWarning, user_source, warn
from funcgrad.core.scopes import running
from funcgrad.core.tracer import is_traced

SHORT = 4  # an innermost loop of up to this many steps is unrolled
_MANY_OPERATIONS = 100_000  # about a minute of compiling

Flag = Callable[[], Any] | None


def _nothing() -> None:
    pass


def _compiled(counted: Counted | None, going: Any, step: Callable[[Any], Any], scope: Scope, body: Any) -> str | None:
    """Run the loop as one node, or return why it cannot be."""
    commit, reason = blocks.attempt(lambda: loops.stage(counted, going, step, scope, body))
    if commit:
        if record := journal.rolling.get():
            record.used, record.loops[user_source()] = True, None
        commit()
    return reason


class _Unrolling:
    """Notes why a loop is unrolled, and warns as soon as it is clear that that will take long."""

    def __init__(self, reason: str, steps: int | None) -> None:
        self.reason, self.steps, self.source = reason, steps, user_source()
        self.nodes: list[Any] = next((trace.nodes for trace in reversed(running.get()) if trace.stages), [])
        self.start, self.warned = len(self.nodes), False
        if record := journal.rolling.get():
            record.loops[self.source] = reason

    def after(self, taken: int) -> None:
        operations = len(self.nodes) - self.start
        expected = operations * (self.steps or taken) // taken
        if expected > _MANY_OPERATIONS and operations > _MANY_OPERATIONS // 100 and not self.warned:
            self.warned = True
            message = f"this loop is being unrolled into {expected:,} operations or more, which will take minutes."
            warn(CompileWarning, f"{message} It was not compiled as a loop because {self.reason}.", self.source)


def _refuse(reason: str) -> str:
    return f"this loop cannot be compiled, because {reason}"


def for_loop(iterable: Any, step: Callable[[Any], None], ended: Flag, scope: Scope, nested: bool) -> None:
    """`ended()` says whether a step has left the loop, and `nested` whether there are loops in its body."""
    if not callees.is_staging():
        for item in hooks.reached(iterable):
            step(item)
            if ended and ended():
                break
    elif not (counted := sequences.counted(iterable)):
        reason = f"it runs over a {getattr(iterable, 'callee', type(iterable)).__name__}"
        _unroll(iterable, step, ended, scope, _Unrolling(reason, None), 0)
    else:
        count = counted.count
        is_short = not is_abstract(count) and count <= (1 if nested else SHORT)
        refusal, taken = ("it is short", 0) if is_short else _compiled_for(counted, step, ended, scope)
        if refusal is not None:
            steps = decided(count, _refuse(refusal), int)
            unrolling = _Unrolling(refusal, None if steps == sequences.ENDLESS else steps)
            _unroll(iterable, step, ended, scope, unrolling, taken)


def _compiled_for(counted: Counted, step: Callable[[Any], None], ended: Flag, scope: Scope) -> tuple[str | None, int]:
    """Run the loop as one node. Returns why it cannot be, if so, and how many steps were taken in finding that out."""

    def staged_step(item: Any) -> Any:
        step(item)
        return negation(ended()) if ended else True

    reason = _compiled(counted, True, staged_step, scope, step)
    if reason is None or loops.RETYPED not in reason or is_abstract(counted.count):
        return reason, 0
    going = staged_step(counted.item(counted.start))  # the first step may give the lasting types
    rest = counted._replace(start=counted.start + counted.step)
    return None if going is False else _compiled(rest, going, staged_step, scope, step), 1


def _unroll(
    iterable: Any, step: Callable[[Any], None], ended: Flag, scope: Scope, unrolling: _Unrolling, taken: int
) -> None:
    """Run the steps after those `taken`, each in a branch if an earlier one may have left the loop."""
    items = itertools.islice(hooks.reached(iterable), taken, None)
    may_have_effects = unrolling.steps is None and type(iterable) not in (list, tuple)  # of taking an item
    while True:
        stop = ended() if ended else False
        if is_traced(stop) and may_have_effects:
            if decided(stop, _refuse(unrolling.reason)):
                return
        elif not is_traced(stop) and stop:
            return
        if (item := next(items, items)) is items:
            return
        branch(stop, _nothing, lambda: step(item), scope)
        unrolling.after(taken := taken + 1)


def while_loop(test: Callable[[], Any], step: Callable[[], None], ended: Flag, scope: Scope) -> None:
    going: Any = True

    def retest() -> None:
        nonlocal going
        going = truth(test())

    def stop() -> None:
        nonlocal going
        going = False

    def staged_step(_: None = None) -> Any:
        step()
        branch(ended() if ended else False, stop, retest, scope.including(lambda: going))
        return going

    retest()
    unrolling = None
    for taken in itertools.count():
        if going is False:
            return
        if taken < 2 and callees.is_staging() and (not unrolling or loops.RETYPED in unrolling.reason):
            first = going
            if (reason := _compiled(None, first, staged_step, scope, step)) is None:
                return
            going, unrolling = first, _Unrolling(reason, None)
        if is_traced(going) and not decided(going, _refuse(unrolling.reason if unrolling else "")):
            return
        step()
        if ended and (decided(ended(), _refuse(unrolling.reason)) if unrolling and is_traced(ended()) else ended()):
            return
        retest()
        if unrolling:
            unrolling.after(taken + 1)

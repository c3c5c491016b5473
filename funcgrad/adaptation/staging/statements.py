"""Running a `for` or a `while` statement: compiled if it can be, and otherwise unrolled."""

import itertools
from collections.abc import Callable
from typing import Any

from funcgrad.adaptation import hooks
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
    def staged_step(item: Any) -> Any:
        step(item)
        return negation(ended()) if ended else True

    def unless_ended(item: Any) -> None:
        branch(ended() if ended else False, _nothing, lambda: step(item), scope)

    if not hooks.is_staging():
        for item in iterable:
            step(item)
            if ended and ended():
                break
        return
    counted, taken, count = sequences.counted(iterable), 0, None
    reason: Any = f"it runs over a {getattr(iterable, 'callee', type(iterable)).__name__}"
    if counted:
        count = counted.count
        reason = "it is short"
        if is_abstract(count) or count > (1 if nested else SHORT):
            if (reason := _compiled(counted, True, staged_step, scope, step)) is None:
                return
            if loops.RETYPED in reason and not is_abstract(count):  # the first step may give the lasting types
                going, taken = staged_step(counted.item(counted.start)), 1
                rest = counted._replace(start=counted.start + counted.step)
                if going is False or (reason := _compiled(rest, going, staged_step, scope, step)) is None:
                    return
    unrolling = _Unrolling(reason, None if count is None else decided(count, _refuse(reason), int))
    items = itertools.islice(iterable, taken, None)
    while not (ended and not is_traced(stop := ended()) and stop):
        # Taking an item may have effects, unless it comes from a counter.
        if (
            ended
            and is_traced(stop)
            and not counted
            and type(iterable) not in (list, tuple)
            and decided(stop, _refuse(reason))
        ):
            return
        if (item := next(items, items)) is items:
            return
        unless_ended(item)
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
        if taken < 2 and hooks.is_staging() and (not unrolling or loops.RETYPED in unrolling.reason):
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

"""Python's functions that reduce many items to one, as loops that can be compiled."""

import math
import operator
from collections.abc import Callable
from typing import Any

from funcgrad.adaptation import callees, hooks, special_methods
from funcgrad.adaptation.staging.blocks import Scope
from funcgrad.adaptation.staging.branches import branch, choice, negation, truth
from funcgrad.adaptation.staging.raises import raise_unless
from funcgrad.adaptation.staging.state import is_number, kind_of, root_of
from funcgrad.adaptation.staging.statements import for_loop
from funcgrad.core.tracer import is_traced
from funcgrad.ops import arithmetic
from funcgrad.ops.casts import weaken

BEATS = {id(min): operator.lt, id(max): operator.gt}
_STARTS = {id(sum): 0, id(math.prod): 1, id(any): False, id(all): True, id(min): 0, id(max): 0}


def picked(better: Any, new: Any, best: Any) -> Any:
    """`new if better else best`."""
    scalars = is_traced(better := truth(better)) and all(is_number(x) and root_of(x) is None for x in (new, best))
    if scalars and (kind := kind_of(new).joined(kind_of(best))):
        return kind.dressed(arithmetic.where(better, kind.converted(new), kind.converted(best)))
    return choice(better, lambda: new, lambda: best)


class Fold:
    """A call of `sum` or its kin. The clauses of a generator expression become `each`, `when` and `add`."""

    def __init__(self, callee: Any) -> None:
        result: Any = _STARTS[id(callee)]
        empty: Any = id(callee) in BEATS

        def add(item: Any) -> None:
            nonlocal result, empty
            if beats := BEATS.get(id(callee)):  # the first of equal items wins
                result, empty = choice(empty, lambda: item, lambda: picked(beats(item, result), item, result)), False
            elif callee in (any, all):
                result = weaken(found) if is_traced(found := truth(item)) else found
            else:
                result = special_methods.OPERATORS["add" if callee is sum else "mul"](result, item)

        def value() -> Any:
            if is_traced(empty):
                raise_unless(negation(empty), ValueError, f"{callee.__name__}() of no items")
            return callee(()) if empty is True else result

        self.add, self.value = add, value
        self._ended = {id(any): lambda: result, id(all): lambda: negation(result)}.get(id(callee))
        self._scope = Scope(lambda: (result, empty), lambda: (result, empty))

    def each(self, iterable: Any, step: Callable[[Any], Any]) -> None:
        for_loop(iterable, step, self._ended, self._scope, False)

    def when(self, test: Any, body: Callable[[], Any]) -> None:
        branch(test, body, lambda: None, self._scope)


def fold(callee: Any, clauses: Callable[[Fold], Any], generator: Callable[[], Any]) -> Any:
    """`callee(generator())`, where `clauses` runs the same generator expression."""
    if id(callee) not in _STARTS or not callees.is_staging():
        return hooks.resolve(callee)(generator())
    clauses(running := Fold(callee))
    return running.value()


def over(callee: Any, iterable: Any) -> Any:
    running = Fold(callee)
    running.each(iterable, running.add)
    return running.value()

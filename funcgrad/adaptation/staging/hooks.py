"""What rewritten code calls while a graph is staged or a batch is traced. On plain values each acts as Python does."""

import functools
from typing import Any

import numpy as np

from funcgrad.adaptation import hooks, special_methods
from funcgrad.adaptation.staging import blocks, branches, errors, folds, numbers, purity, raises, sequences, statements
from funcgrad.adaptation.staging.slices import hooks as slices
from funcgrad.adaptation.staging.state import Partial
from funcgrad.core import journal
from funcgrad.core.tracer import Untraced, is_traced

indexable, reached, holder, updated = slices.indexable, hooks.reached, hooks.holder, hooks.updated
globals().update(special_methods.OPERATORS)
Scope, refuse = blocks.Scope, journal.refuse_in_block
branch, choice, both, either = branches.branch, branches.choice, branches.both, branches.either
truth, negation, chain, identical = branches.truth, branches.negation, branches.chain, branches.identical
contains = branches.contains
for_loop, while_loop, fold = statements.for_loop, statements.while_loop, folds.fold
raising, catching, variable = errors.raising, raises.catching, errors.variable
target, updating, will_rebind = slices.target, slices.updating, purity.will_rebind


def _zeroed(empty: Any) -> Any:
    """Uninitialised memory would be a constant of the program, different in each trace."""

    def make(*args: Any, **kwargs: Any) -> Any:
        if (x := empty(*args, **kwargs)).dtype != object and not is_traced(x):
            (x.value if type(x) is Untraced else x)[...] = np.zeros((), x.dtype)
        return x

    return make


def resolve(callee: Any) -> Any:
    if id(callee) in numbers.BY_IDENTITY:
        return numbers.BY_IDENTITY[id(callee)]
    if id(callee) in numbers.DOMAINS and journal.journal.get():
        return functools.partial(numbers.within_domain, callee)
    purity.check_call(callee)
    resolved = hooks.resolve(callee)
    return slices.resolve(callee, _zeroed(resolved) if callee is np.empty or callee is np.empty_like else resolved)


def sequence(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call in the header of a `for` loop."""
    if sequences.is_sequence_maker(callee) or hooks.resolve(callee) is range:
        return sequences.Call(callee if sequences.is_sequence_maker(callee) else range, args, kwargs)
    return resolve(callee)(*map(sequences.made, args), **kwargs)


def method(owner: Any, name: str, *args: Any) -> Any:
    return getattr(owner, name)(*args)


def write_target(box: list[Any]) -> Any:
    box[0] = errors.defined(box[0])
    return hooks.write_target(box)


def returned(result: Any) -> Any:
    (cell,) = blocks.cells(result).values()
    return value.value if type(value := cell.cell_contents) is Partial else value

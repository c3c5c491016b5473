"""What rewritten code calls while a graph is staged or a batch is traced. On plain values each acts as Python does."""

from typing import Any

import numpy as np

from funcgrad.adaptation import hooks
from funcgrad.adaptation.staging import blocks, branches, errors, numbers, purity, sequences, statements
from funcgrad.adaptation.staging.state import Partial
from funcgrad.core import journal

indexable, matmul, multiply = hooks.indexable, hooks.matmul, hooks.multiply
Scope, refuse = blocks.Scope, journal.refuse_in_block
branch, choice, both, either = branches.branch, branches.choice, branches.both, branches.either
truth, negation, chain, identical = branches.truth, branches.negation, branches.chain, branches.identical
for_loop, while_loop, total = statements.for_loop, statements.while_loop, statements.total
raising, catching, defined = errors.raising, errors.catching, errors.defined
target, updating, will_rebind = purity.target, purity.updating, purity.will_rebind

# Uninitialised memory would be a constant of the program, different in each trace.
_ZEROED = {id(np.empty): np.zeros, id(np.empty_like): np.zeros_like}


def resolve(callee: Any) -> Any:
    if id(callee) in numbers.BY_IDENTITY:
        return numbers.BY_IDENTITY[id(callee)]
    purity.check_call(callee)
    return hooks.resolve(_ZEROED.get(id(callee), callee))


def sequence(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call in the header of a `for` loop."""
    if sequences.is_sequence_maker(callee) or hooks.resolve(callee) is range:
        return sequences.Call(callee if sequences.is_sequence_maker(callee) else range, args, kwargs)
    return resolve(callee)(*map(sequences.made, args), **kwargs)


def write_target(box: list[Any]) -> Any:
    box[0] = defined(box[0])
    return hooks.write_target(box)


def returned(result: Any) -> Any:
    (cell,) = blocks.cells(result).values()
    return value.value if type(value := cell.cell_contents) is Partial else value

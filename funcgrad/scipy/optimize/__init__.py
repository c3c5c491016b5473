"""`scipy.optimize`. A solver's result is differentiated through the equation that it satisfies, or else refused."""

import functools
from types import FunctionType
from typing import Any

import numpy as np
import scipy.optimize

from funcgrad.core.types import ArrayType
from funcgrad.numpy.arrays.operands import array
from funcgrad.scipy.optimize import elementwise, fitting, minima, roots  # noqa: F401
from funcgrad.scipy.replacements import followed, holds_traced, replacements, replaces, rest_of
from funcgrad.scipy.solving.calls import by_name, refuse, run_opaque
from funcgrad.scipy.solving.results import real


@replaces(scipy.optimize.linear_sum_assignment)
def linear_sum_assignment(cost_matrix: Any, maximize: bool = False) -> Any:
    """Its results are indices, so no derivative is lost."""
    costs = array(cost_matrix)
    solve = functools.partial(scipy.optimize.linear_sum_assignment, maximize=maximize)
    types = [ArrayType((min(costs.shape, default=0),), np.dtype(np.intp))] * 2
    return tuple(run_opaque("linear_sum_assignment", solve, (solve.func, maximize), types, costs))


def _with_traced_limits(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """SciPy checks and broadcasts zeros, which the traced arguments then replace."""
    given = by_name(cls, args, kwargs)
    traced = {name: real(cls.__name__, x) for name, x in given.items() if holds_traced(x)}
    record = cls(**given | {name: np.zeros(x.shape) for name, x in traced.items()})
    vars(record).update({name: np.broadcast_to(x, getattr(record, name).shape) for name, x in traced.items()})
    return record


for _cls in scipy.optimize.Bounds, scipy.optimize.LinearConstraint:
    replaces(_cls)(functools.partial(_with_traced_limits, _cls))

for _name in scipy.optimize.__all__:
    if type(_original := getattr(scipy.optimize, _name)) is FunctionType:
        if _name.startswith("rosen"):
            replacements[id(_original)] = followed(_original)
        globals()[_name] = replacements.get(id(_original)) or refuse(_original)

__getattr__, __dir__ = rest_of(scipy.optimize)

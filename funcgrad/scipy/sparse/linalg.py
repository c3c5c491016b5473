"""`scipy.sparse.linalg`. A solver's derivative is that of the exact solution."""

from typing import Any

import numpy as np
import scipy.sparse.linalg

from funcgrad.numpy.arrays import dispatch
from funcgrad.scipy.replacements import replaces, rest_of
from funcgrad.scipy.sparse import algebra, direct, iterative  # noqa: F401  # the solvers register their stand-ins
from funcgrad.scipy.sparse.entries import entries_of, structure
from funcgrad.scipy.sparse.matrices import TracedSparse
from funcgrad.scipy.sparse.receptive import StandIn, members_of


class LinearOperator(scipy.sparse.linalg.LinearOperator, metaclass=StandIn):
    """SciPy's class. Within a transform, its `matvec` may close over traced values."""


@replaces(scipy.sparse.linalg.matrix_power)
def _matrix_power(A: Any, power: int) -> Any:
    return TracedSparse.of(algebra.matrix_power(entries_of(A), structure(power)))


@replaces(scipy.sparse.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: int | None = None) -> Any:
    entries = entries_of(x).summed().styled(old_style=False)
    if axis is None and ord in (None, "fro", "f"):
        return np.linalg.norm(entries.values)
    if axis is None and ord in (1, -1, np.inf, -np.inf):
        sums = algebra.total(entries.but(values=abs(entries.values)), 0 if abs(ord) == 1 else 1)
        return np.max(sums) if ord > 0 else np.min(sums)
    power = 2 if ord is None else ord
    if type(axis) is not int or not 0 < power < np.inf:
        dispatch.refuse(f"the sparse norm with ord={ord} and axis={axis}", "Use np.linalg.norm on .toarray().")
    return algebra.total(entries.but(values=abs(entries.values) ** power), axis) ** (1 / power)


__getattr__, __dir__ = rest_of(scipy.sparse.linalg)
globals().update(members_of(scipy.sparse.linalg))

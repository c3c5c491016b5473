"""`scipy.optimize.elementwise`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult, elementwise

from funcgrad.control.implicit import Diagonal
from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays.operands import array
from funcgrad.scipy.optimize.optimality import gradient
from funcgrad.scipy.replacements import replacements, rest_of
from funcgrad.scipy.solving.calls import Call, Solver, follows
from funcgrad.scipy.solving.results import FLAG, converged, estimate, finished, floats, real
from funcgrad.scipy.solving.solutions import root_near

_LIMITS = "xl0", "xm0", "xr0", "xmin", "xmax", "factor"


def _solve(solver: Solver, f: Callable[[Array], Array], start: np.ndarray, **given: Any) -> Mapping[str, Any]:
    """SciPy drops the entries that are done, and may try an entry at two points at once. `f` takes one whole array."""
    latest = np.array(start)

    def on_entries(x: np.ndarray, index: np.ndarray) -> np.ndarray:
        result, pending = np.empty(x.shape), np.arange(x.size)
        while len(pending):
            entries, first = np.unique(index.ravel()[pending].astype(int), return_index=True)
            latest.flat[entries] = x.flat[pending[first]]
            result.flat[pending[first]] = np.ravel(f(latest))[entries]
            pending = np.delete(pending, first)
        return result

    found = solver(f=on_entries, args=(np.arange(start.size).reshape(start.shape),), **given)
    failed = np.unique(np.extract(~found.success, found.status))
    converged(solver, {"success": found.success, "message": f"some entries have the status {failed}"})
    return {name: x for name, x in found.items() if not name.startswith("_")}


def _run(call: Call, points: Sequence[Any], count: int, names: str) -> tuple[Callable[[Array], Array], dict[str, Any]]:
    """The function of a vector, and what SciPy finds. A bracket has `count` points."""
    args = [*map(array, call.take_args(unpacked=np.iterable(call["args"])))]
    start, *others = np.broadcast_arrays(*(real(call.name, x) for x in points), *args)
    f, shape = call.callback(call.given.pop("f"), start, args=others[len(points) - 1 :]), start.shape
    fields = {name: floats(shape) for name in names.split()} | {"success": ArrayType(shape, FLAG.dtype)}
    fields |= dict.fromkeys(["status", "nfev", "nit"], ArrayType(shape, np.dtype(np.int32)))
    fields |= dict.fromkeys(["bracket", "f_bracket"], floats((count, *shape)))
    found = call.run(_solve, fields, f=f, start=start, **call.given)
    found |= {name: tuple(found[name]) for name in ("bracket", "f_bracket")}
    return lambda x: np.ravel(real(call.name, f(x.reshape(shape)))), found


@follows(elementwise.find_root, elementwise.find_minimum)
def _find(call: Call) -> Any:
    f, found = _run(call, call["init"], len(call["init"]), "x f_x")
    equation, goal = (f, "root") if call.name == "find_root" else (functools.partial(gradient, f), "minimum")
    x = root_near(call, equation, np.ravel(real(call.name, found["x"])), kind=Diagonal, goal=goal)
    return OptimizeResult(finished(call, found, {"x": x, "f_x": f(x)}))


@follows(elementwise.bracket_root, elementwise.bracket_minimum)
def _bracket(call: Call) -> Any:
    points = [call[name] for name in _LIMITS if call[name] is not None]
    f, found = _run(call, points, 2 if call.name == "bracket_root" else 3, "")
    anchor = np.sum(f(np.ravel(found["bracket"][0]))) + sum(np.sum(real(call.name, x)) for x in points)
    for name in ("bracket", "f_bracket"):
        found[name] = tuple(estimate(call.solver, name, x, anchor) for x in found[name])
    return OptimizeResult(found)


globals().update({name: replacements[id(getattr(elementwise, name))] for name in elementwise.__all__})
__getattr__, __dir__ = rest_of(elementwise)

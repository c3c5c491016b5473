"""`fixed_point`: the solution of `x = f(x)`, differentiated by the implicit function theorem."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from funcgrad.control import bodies
from funcgrad.control.bodies import cut
from funcgrad.control.loops import Limit, run_while, step_limit
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.graph import Graph
from funcgrad.core.types import Array, Tree
from funcgrad.ops import masks
from funcgrad.ops.families import types_of
from funcgrad.transforms.flat import unmasked
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.public import public
from funcgrad.transforms.rules import Rules, custom_call
from funcgrad.transforms.staging import stage
from funcgrad.transforms.tape import vjp_flat

# Rounding can keep an iteration circling its solution. That counts as converged once the steps have been
# no smaller than their smallest for `_PATIENCE` turns, if they are within `_NOISE` times the dtype's precision.
_PATIENCE, _NOISE = 20, 256


def _largest(arrays: Sequence[Array], floor: float) -> Array:
    return functools.reduce(np.maximum, (np.max(abs(x)) for x in arrays if x.size), np.float64(floor))


class _Equation:
    """`x = graph(*consts, *x)`. A step has converged when it moves x by `tol` times x's size, or `unit` if larger."""

    def __init__(self, graph: Graph, tol: float, limit: Limit, unit: float) -> None:
        self.graph, self.limit, self.unit = graph, limit, unit
        self.precision = max((float(np.finfo(of.dtype).eps) for of in graph.out_types), default=0.0)
        self.tol = max(tol, 4 * self.precision)
        self.consts = len(graph.inputs) - len(graph.outputs)

    def solve(self, *args: Array) -> list[Array]:
        return custom_call(*args, rules=Rules("fixed_point", self._iterate, self._vjp, self._jvp))

    def _iterate(self, *args: Array) -> list[Array]:
        consts, init = cut(args, self.consts)

        def step(state: tuple) -> tuple:
            _, smallest, stalled, x = state
            new = self.graph(*consts, *x)
            change = _largest([a - b for a, b in zip(new, x, strict=True)], 0)
            stalled = np.where(change < smallest, 0, stalled + 1)
            tol = np.where(stalled < _PATIENCE, self.tol, max(self.tol, _NOISE * self.precision))
            done = np.isfinite(change) & (change <= tol * _largest(new, self.unit))
            return done, np.minimum(smallest, change), stalled, new

        start = np.False_, np.float64(np.inf), np.int64(0), list(init)
        return run_while("fixed_point", lambda state: ~state[0], step, start, self.limit)[-1]

    def _solve_linear(self, f: Callable[..., Sequence[masks.Derivative]]) -> list[Array]:
        """A derivative's own fixed point. Its scale is arbitrary, so its tolerance is relative alone."""
        types = self.graph.out_types
        graph, consts = stage(lambda *x: [*map(masks.dense, f(*x), types)], types, "fixed_point")
        return _Equation(graph, self.tol, self.limit, 0).solve(*consts, *map(masks.zeros, types))

    def _jvp(self, tangents: Sequence[Array], *args: Array) -> Any:
        x = self.solve(*args)
        point = [*args[: self.consts], *x]
        return x, self._solve_linear(lambda *t: jvp_flat(self.graph, point, [*tangents[: self.consts], *t])[1])

    def _vjp(self, wanted: Sequence[bool], *args: Array) -> Any:
        x = self.solve(*args)

        def backward(point: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            in_x = vjp_flat(self.graph, point, [False] * self.consts + [True] * len(x), once=False)[2]
            w = self._solve_linear(lambda *w: [*map(masks.add, gs, in_x(w)[self.consts :])])
            ds = vjp_flat(self.graph, point, [*wanted[: self.consts], *[False] * len(x)])[2](w)
            return unmasked(ds)

        return x, [*args[: self.consts], *x], backward


@public
def fixed_point(f: Callable[[Tree], Tree], init: Tree, tol: float = 1e-10, max_steps: int = 1000) -> Tree:
    """Iterate `x = f(x)` until no entry moves by more than `tol * max(1, abs(x).max())`, or raise.

    Derivatives, in whatever `f` closes over, come from the solution alone and not from the iteration.
    If `tol` is finer than the dtype allows, the iteration stops where rounding keeps it from improving.
    """
    message = (
        f"fixed_point did not converge to tol={tol} in max_steps={max_steps}. Raise either, or damp the iteration "
        "(x + 0.5 * (f(x) - x)) so that it contracts."
    )
    limit = step_limit("fixed_point", max_steps, message)
    body, start = bodies.stage_loop("fixed_point", f, (init,), (), list)
    if not all(of.inexact for of in types_of(start)):
        raise ArgumentError("fixed_point needs an x of floats. Close over any integers, and write 1.0 for 1.")
    return tree.unflatten(body.out_def, _Equation(body.graph, tol, limit, 1).solve(*body.consts, *start))

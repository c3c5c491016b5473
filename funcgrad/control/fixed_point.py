"""`fixed_point`: the solution of `x = f(x)`, differentiated by the implicit function theorem."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from funcgrad.control.bodies import cut
from funcgrad.control.carries import stage_loop
from funcgrad.control.loops import Limit, run_while, step_limit
from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError
from funcgrad.core.graph import Graph
from funcgrad.core.types import Array
from funcgrad.ops import masks
from funcgrad.ops.families import types_of
from funcgrad.ops.masks import Derivative
from funcgrad.transforms.flat import unmasked
from funcgrad.transforms.forward import jvp_flat
from funcgrad.transforms.public import public
from funcgrad.transforms.rules import Rules, custom_call
from funcgrad.transforms.staging import derive, stage
from funcgrad.transforms.tape import vjp_flat

X = TypeVar("X")

# Rounding can keep an iteration circling its solution. That counts as converged once the step size has not reached a
# new minimum for `_PATIENCE` steps, if the steps are within `_NOISE` times the dtype's epsilon.
_PATIENCE, _NOISE = 20, 256
_DERIVATIVE_STEPS = 4  # a derivative gets this many times `max_steps`, since its small entries converge last
_STEADY = 1e-3  # successive terms of a series count as equal if their relative change is below this


def _largest(arrays: Iterable[Array], floor: float = 0) -> Array:
    return functools.reduce(np.maximum, (np.max(abs(x)) for x in arrays if x.size), np.float64(floor))


def _largest_beyond(moves: Sequence[Array], bounds: Iterable[Array]) -> Array:
    """The largest of the moves that exceed their own bounds, or 0."""
    return _largest(np.where(abs(move) <= bound, 0, move) for move, bound in zip(moves, bounds, strict=True))


class _Progress(NamedTuple):
    """The state of an iteration. A step's size is its largest move among the entries that have not converged."""

    x: list[Array]
    peaks: list[Array]  # each entry's largest magnitude so far
    best: list[Array]  # `x` after the smallest step, and in the end the result
    smallest: Array = np.float64(np.inf)
    stalled: Array = np.int64(0)  # steps since the smallest
    steps: Array = np.int64(0)
    was_close: Array = np.False_
    done: Array = np.False_


class _Equation:
    """`x = graph(*consts, *x)`. Unless it is `strict`, reaching the limit is no error."""

    def __init__(self, graph: Graph, tol: float, limit: Limit, strict: bool) -> None:
        self.graph, self.limit, self.strict = graph, limit, strict
        self.precision = max((float(np.finfo(of.dtype).eps) for of in graph.out_types), default=0.0)
        self.tol, self.noisy_tol = max(tol, 4 * self.precision), max(tol, _NOISE * self.precision)
        self.consts = len(graph.inputs) - len(graph.outputs)

    def solve(self, *args: Array) -> list[Array]:
        return custom_call(*args, rules=Rules("fixed_point", self._iterate, self._vjp, self._jvp))

    def _iterate(self, *args: Array) -> list[Array]:
        consts, init = cut(args, self.consts)
        start = _Progress([*init], [*map(abs, init)], [*init])
        step = functools.partial(self._step, consts)
        if self.strict:
            return run_while("fixed_point", lambda state: ~state.done, step, start, self.limit).best
        end = run_while("fixed_point", lambda state: ~state.done & (state.steps < self.limit.steps), step, start, None)
        return [np.where(end.done, *pair)[()] for pair in zip(end.best, end.x, strict=True)]

    def _step(self, consts: Sequence[Array], old: _Progress) -> _Progress:
        """One iteration, with the test for convergence.

        `x` must first converge relative to its largest entry. The remaining steps refine each entry relative to itself.
        """
        x, tol = self.graph(*consts, *old.x), self.tol
        moves, peaks = [*map(np.subtract, x, old.x)], [*map(np.maximum, map(abs, x), old.peaks)]
        # An entry that tends to 0 never converges relative to itself, so its peak gives it a floor.
        scales = (np.maximum(abs(entries), tol * np.minimum(peak, 1)) for entries, peak in zip(x, peaks, strict=True))
        change, size = _largest(moves), _largest_beyond(moves, (tol * scale for scale in scales))
        finite = np.isfinite(change)
        improved = finite & (size < old.smallest)
        stalled, steps = np.where(improved, 0, old.stalled + 1), old.steps + 1
        close = finite & (change <= np.where(stalled < _PATIENCE, tol, self.noisy_tol) * _largest(x, 1))

        # Steps that keep moving `x` one way are progress and not rounding noise, even if they have stopped shrinking.
        drift = _largest_beyond([*map(np.subtract, x, old.best)], (stalled * tol * abs(entries) for entries in x))
        circling = (stalled >= _PATIENCE) & (2 * drift <= stalled * old.smallest)
        last = steps == self.limit.steps
        accepted = close & ((size == 0) | circling | last)
        best = [np.where(improved | accepted, *pair) for pair in zip(x, old.best, strict=True)]
        done = accepted | (old.was_close & (last | ~finite))  # refining may lead away from a repelling solution
        return _Progress(x, peaks, best, np.minimum(old.smallest, size), stalled, steps, old.was_close | close, done)

    def _solve_linear(self, linear: Callable[..., Sequence[Derivative]], given: Sequence[Derivative]) -> list[Array]:
        """The solution of `x = given + linear(x)`."""
        types = self.graph.out_types
        graph, consts = stage(lambda *x: [*map(masks.dense, linear(*x), types)], types, "fixed_point")
        offsets = [*map(masks.dense, given, types)]
        equation = _LinearEquation(graph, self.tol, self.limit, self.strict)
        return equation.solve(*offsets, *consts, *map(masks.zeros, types))

    def _jvp(self, tangents: Sequence[Array], *args: Array) -> Any:
        x = self.solve(*args)
        point = [*args[: self.consts], *x]
        direct = jvp_flat(self.graph.silent, point, [*tangents[: self.consts], *[None] * len(x)])[1]
        return x, self._solve_linear(
            lambda *t: jvp_flat(self.graph.silent, point, [*[None] * self.consts, *t])[1], direct
        )

    def _vjp(self, wanted: Sequence[bool], *args: Array) -> Any:
        x = self.solve(*args)

        def backward(point: Sequence[Array], gs: Sequence[Array]) -> list[Array]:
            in_x = vjp_flat(self.graph.silent, point, [False] * self.consts + [True] * len(x), once=False)[2]
            w = self._solve_linear(lambda *w: in_x(w)[self.consts :], gs)
            ds = vjp_flat(self.graph.silent, point, [*wanted[: self.consts], *[False] * len(x)])[2](w)
            return unmasked(ds)

        return x, [*args[: self.consts], *x], backward


class _LinearEquation(_Equation):
    """A derivative's equation, `x = offsets + linear(*consts, *x)`, whose first arguments are the offsets.

    It is summed as a Neumann series. Its terms keep shrinking below the rounding error of the largest entries, which
    differences of iterates would not, so every entry can be held to its own tolerance.
    """

    def __init__(self, linear: Graph, tol: float, limit: Limit, strict: bool) -> None:
        self.linear, count = linear, len(linear.outputs)
        affine = derive(lambda *args: [*map(np.add, args, linear(*args[count:]))], linear.out_types + linear.in_types)
        super().__init__(affine, tol, limit, strict)

    def _iterate(self, *args: Array) -> list[Array]:
        offsets, consts = cut(args[: self.consts], len(self.linear.outputs))

        def step(state: tuple) -> tuple:
            _, steps, old, peaks, x = state
            terms = self.linear(*consts, *old)
            x, peaks = [*map(np.add, x, terms)], [*map(np.maximum, map(abs, terms), peaks)]
            return self._converged(steps + 1, old, terms, peaks, x), steps + 1, terms, peaks, x

        start = np.False_, np.int64(0), [*offsets], [*map(abs, offsets)], [*offsets]
        limit = Limit(
            _DERIVATIVE_STEPS * self.limit.steps, f"The derivative of {self.limit.message}", self.limit.source
        )
        if self.strict:
            return run_while("fixed_point", lambda state: ~state[0], step, start, limit)[-1]
        return run_while("fixed_point", lambda state: ~state[0] & (state[1] < limit.steps), step, start, None)[-1]

    def _converged(self, steps: Array, old: list[Array], terms: list[Array], peaks: list[Array], x: list[Array]) -> Any:
        tol, change, largest = self.tol, _largest(terms), _largest(x)
        # If the solution is not unique, as with Sinkhorn's potentials, small errors leave terms that never shrink.
        steady = _largest(map(np.subtract, terms, old)) <= _STEADY * change
        close = np.isfinite(largest) & (change <= np.where(steady, self.noisy_tol, tol) * largest)
        last = steps == _DERIVATIVE_STEPS * self.limit.steps
        residue = np.where(steady | last, _NOISE * tol, self.precision)
        bounds = (np.maximum(tol * abs(entries), residue * peak) for entries, peak in zip(x, peaks, strict=True))
        # The series may keep reaching new, ever smaller entries, so after `max_steps` negligible terms are ignored.
        negligible = np.where(steps < self.limit.steps, 0, tol ** (_DERIVATIVE_STEPS - 1)) * largest
        return close & (_largest_beyond(terms, bounds) <= negligible)


@public
def fixed_point(
    f: Callable[[X], X],
    init: X,
    tol: float = 1e-10,
    max_steps: int = 1000,
    unconverged: Literal["raise", "return"] = "raise",
) -> X:
    """Iterate `x = f(x)` until no entry moves by more than `tol` times its own size.

    It stops short of that where rounding keeps it from improving, or after `max_steps`. It then raises, unless the
    moves came within `tol * max(1, abs(x).max())`. Derivatives, in whatever `f` closes over, come from the solution
    alone and not from the iteration. They converge in every entry or raise, in up to `4 * max_steps` steps.

    With `unconverged="return"` neither raises: the result is the last iterate, and so is a derivative.
    """
    if unconverged not in ("raise", "return"):
        raise ArgumentError(f"fixed_point: unconverged must be 'raise' or 'return', not {unconverged!r}.")
    message = (
        f"fixed_point did not converge to tol={tol} in max_steps={max_steps}. Raise either, or damp the iteration "
        "(x + 0.5 * (f(x) - x)) so that it contracts."
    )
    limit = step_limit("fixed_point", max_steps, message)
    body, start = stage_loop("fixed_point", f, (init,), (), list)
    if not all(of.inexact for of in types_of(start)):
        raise ArgumentError("fixed_point needs an x of floats. Close over any integers, and write 1.0 for 1.")
    equation = _Equation(body.graph, tol, limit, strict=unconverged == "raise")
    return tree.unflatten(body.out_def, equation.solve(*body.consts, *start))

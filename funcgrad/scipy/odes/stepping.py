"""The loop of adaptive steps, whatever the method and the equation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from funcgrad.control.cond import cond
from funcgrad.control.loops import while_loop
from funcgrad.core.types import Array
from funcgrad.scipy.odes.system import System, largest

Extra = TypeVar("Extra")
Slope: TypeAlias = Callable[[Array, Array], Array]

EPS = float(np.finfo(float).eps)
_MAX_FORCED = 1000  # steps that are taken although their error is too large, because no shorter one exists
_HALVINGS = 64
_FAILED = (
    "the step size fell below the spacing of the floats. The solution or its derivative blows up there, or the "
    "right-hand side or its derivative is not finite. Check the model and its parameters, or end the span earlier."
)


class Field(NamedTuple):
    """An equation as a method sees it.

    The state starts with `blocks` rows of `width` entries, each driven only by itself and those before it, and all with
    the Jacobian of `core`. Any entries after them are integrals that drive nothing.
    """

    f: Slope
    core: Slope
    width: int
    blocks: int
    rtol: Array
    atol: Array
    max_step: Array
    end: Array
    strict: bool  # whether every entry must meet its tolerance, or only their mean square, as in SciPy
    sparse: Any = None  # the `Plan` of a large system's Jacobian
    entries: Slope | None = None  # its entries
    transposed: bool = False  # whether the Jacobian of `core` is the transpose of that

    def scale(self, y: Array, other: Array) -> Array:
        return self.atol + self.rtol * np.maximum(abs(y), abs(other))

    def norm(self, x: Array) -> Array:
        return largest(x) if self.strict else np.sqrt(np.mean(x * x))


class State(NamedTuple):
    t: Array
    y: Array
    slope: Array
    h: Array  # the length to try next
    target: Array  # which the next step may not cross
    work: Array  # the counts of evaluations, factorisations and steps


class Attempt(NamedTuple):
    y: Array
    slope: Array
    error: Array  # in units of the tolerance
    growth: Array  # of the step's length
    memory: Any
    evaluations: Array
    factorisations: Array
    coefficients: Callable[[], list[Array]]  # of the powers of the step's fraction in the change of y, from the first


class Method(Protocol):
    order: int  # of the error estimate
    degree: int  # of the interpolant

    def memory(self, field: Field, y: Array) -> Any:
        """What one step leaves for the next, at the start."""

    def attempt(self, field: Field, state: State, h: Array, memory: Any) -> Attempt: ...

    def suits(self, field: Field, state: State, memory: Any) -> Array:
        """Whether to go on with it, if there is another method to change to."""


def interpolated(polynomial: Array, fraction: Array) -> Array:
    y = polynomial[-1]
    for k in range(len(polynomial) - 2, -1, -1):
        y = y * fraction + polynomial[k]
    return y


class Step(NamedTuple):
    """An attempt that began at `old`. If it was rejected, `new` has the same time and state."""

    old: State
    new: State
    h: Array
    accepted: Array
    polynomial: Callable[[], Array]  # a function, so that only the steps that need it pay for it

    def at(self, polynomial: Array, t: Array) -> Array:
        return interpolated(polynomial, (t - self.old.t) / self.h)

    def bracket(self, polynomial: Array, is_past: Slope) -> tuple[Array, Array, Array, Array]:
        """The time and the state just before `is_past(t, y)` turns true, and just after."""

        def halve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            count, t_before, y_before, t_after, y_after = carry
            y = self.at(polynomial, t := (t_before + t_after) / 2)
            past = is_past(t, y)
            before = np.where(past, t_before, t), np.where(past, y_before, y)
            return count + 1, *before, np.where(past, t, t_after), np.where(past, y, y_after)

        def is_wide(carry: tuple[Array, ...]) -> Array:
            middle = (carry[1] + carry[3]) / 2
            return (carry[0] < _HALVINGS) & (carry[1] < middle) & (middle < carry[3])

        whole: Any = np.int64(0), self.old.t, self.old.y, self.new.t, self.new.y
        return while_loop(is_wide, halve, whole)[1:]


def _first_step(field: Field, t: Array, y: Array, slope: Array, order: int) -> Array:
    """The rule of Hairer, Nørsett and Wanner, from the sizes of the first two derivatives."""
    scale, span = field.scale(y, y), field.end - t
    size, speed = field.norm(y / scale), field.norm(slope / scale)
    trial = np.minimum(np.where(np.minimum(size, speed) < 1e-5, 1e-6, 0.01 * size / speed), span)
    change = np.fmax(speed, field.norm((field.f(t + trial, y + trial * slope) - slope) / scale) / trial)
    return np.minimum(100 * trial, np.where(change <= 1e-15, 1e-6, (0.01 / change) ** (1 / (order + 1))))


def start(field: Field, methods: Sequence[Method], t: Array, y: Array, target: Array, first_step: Array) -> State:
    slope = field.f(t, y)
    # A sensitivity's slope may be undefined at this one point, as for a square root at 0. Its integral is not.
    slope = np.where(np.isfinite(slope) | (np.arange(len(y)) < field.width), slope, 0)
    h = cond(first_step > 0, lambda: first_step, lambda: _first_step(field, t, y, slope, methods[0].order))
    return State(t, y, slope, h, target, np.array([2, 0, 0]))


def march(
    system: System,
    field: Field,
    methods: Sequence[Method],
    state: State,
    extra: Extra,
    after: Callable[[Step, Extra], tuple[State, Extra]],
    going: Callable[[State, Extra], Array],
) -> tuple[State, Extra]:
    """Take steps while `going`, with each method for as long as it suits. `after` gives the state to go on from."""
    degree = max(method.degree for method in methods)

    def with_method(method: Method, state: State, extra: Extra) -> tuple[State, Extra]:
        def test(carry: tuple[State, Extra, Any, Array]) -> Array:
            goes = going(*carry[:2])
            return goes if method is methods[-1] else goes & method.suits(field, carry[0], carry[2])

        def body(carry: tuple[State, Extra, Any, Array]) -> tuple[State, Extra, Any, Array]:
            old, extra, memory, forced = carry
            shortest = 10 * EPS * abs(old.t) + 1e-300
            length = np.maximum(np.minimum(old.h, field.max_step), shortest)
            t = np.minimum(old.t + length, old.target)
            tried = method.attempt(field, old, h := t - old.t, memory)
            stuck = ~(tried.error < 1) & ~(length > shortest)
            # A jump in the slope of an entry that is 0 can need a shorter step than there is. A pole moves y far more.
            harmless = (largest(tried.y - old.y) < 1e-8 * (1 + largest(old.y))) & (forced < _MAX_FORCED)
            accepted = (tried.error < 1) | stuck
            following = np.where(accepted & (t == old.target), np.maximum(length, h * tried.growth), h * tried.growth)
            new = State(
                system.require(np.where(accepted, t, old.t), ~stuck | harmless, _FAILED),
                np.where(accepted, tried.y, old.y),
                np.where(accepted, tried.slope, old.slope),
                np.where(accepted | (h > shortest), following, 0.0),
                old.target,
                old.work + np.stack([tried.evaluations, tried.factorisations, accepted]),
            )

            def polynomial() -> Array:
                return np.stack([old.y, *tried.coefficients(), *[np.zeros(old.y.shape)] * (degree - method.degree)])

            return *after(Step(old, new, h, accepted, polynomial), extra), tried.memory, forced + stuck

        first: Any = state, extra, method.memory(field, state.y), np.int64(0)
        return while_loop(test, body, first)[:2]

    for method in methods:
        state, extra = with_method(method, state, extra)
    return state, extra


def growth(error: Array, order: int, was_rejected: Array, safety: Array = 0.9) -> Array:
    """The factor for the next step's length. A NaN for the error gives the smallest."""
    return np.minimum(np.fmax(safety * error ** (-1 / (order + 1)), 0.2), np.where(was_rejected, 1.0, 10.0))


def combination(weights: Sequence[float] | np.ndarray, vectors: Sequence[Array]) -> Array:
    first, *rest = (float(weight) * vector for weight, vector in zip(weights, vectors, strict=False) if weight)
    return sum(rest, first)

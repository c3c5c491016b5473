"""Explicit Runge-Kutta pairs, with the tableaux of SciPy's classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from funcgrad.core.types import Array
from funcgrad.scipy.odes.stepping import Attempt, Field, State, combination, growth

_STIFF_STEPS = 15  # by which those that stability limits must outnumber the others


class Pair:
    """Its memory is whether the last attempt was rejected, and the evidence of stiffness."""

    def __init__(self, tableau: Any) -> None:
        self.tableau, self.order = tableau, tableau.error_estimator_order
        self.interpolant = self._interpolant()  # for each power from the first, the weights of the stages
        self.degree = len(self.interpolant)

    def _interpolant(self) -> np.ndarray:
        return self.tableau.P.T

    def _error(self, field: Field, stages: Sequence[Array], scale: Array) -> Array:
        return field.norm(combination(self.tableau.E, stages) / scale)

    def _extended(self, field: Field, state: State, h: Array, stages: list[Array]) -> list[Array]:
        """With the stages that only the interpolant needs."""
        return stages

    def memory(self, field: Field, y: Array) -> tuple[Array, Array]:
        return np.False_, np.int64(0)

    def attempt(self, field: Field, state: State, h: Array, memory: tuple[Array, Array]) -> Attempt:
        (was_rejected, stiffness), stages = memory, [state.slope]
        for weights, node in zip(self.tableau.A[1:], self.tableau.C[1:], strict=True):
            point = state.y + h * combination(weights, stages)
            stages.append(field.f(state.t + float(node) * h, point))
        y = state.y + h * combination(self.tableau.B, stages)
        stages.append(field.f(state.t + h, y))
        error = h * self._error(field, stages, scale := field.scale(state.y, y))
        # The last two stages of RK45 have the same time, so their difference shows the largest eigenvalue.
        limited = h * field.norm((stages[-1] - stages[-2]) / scale) > 2 * field.norm((y - point) / scale)
        memory = ~(error < 1), np.maximum(stiffness + np.where(limited, 1, -1), 0)

        def coefficients() -> list[Array]:
            extended = self._extended(field, state, h, stages)
            return [h * combination(weights, extended) for weights in self.interpolant]

        work = np.int64(len(stages) - 1), np.int64(0)
        return Attempt(y, stages[-1], error, growth(error, self.order, was_rejected), memory, *work, coefficients)

    def suits(self, field: Field, state: State, memory: tuple[Array, Array]) -> Array:
        """Until the equation is stiff, and the steps that remain would cost more than an implicit method's matrices."""
        steps = 2000 if field.sparse else min(300 + field.width**3 / 200, 100_000)
        return (memory[1] < _STIFF_STEPS) | (field.end - state.t < state.h * steps)


class EighthOrder(Pair):
    """DOP853, which blends two estimates of the error, and takes three more stages to interpolate."""

    def _interpolant(self) -> np.ndarray:
        count, stages = self.tableau.n_stages, np.eye(self.tableau.D.shape[1])
        change = self.tableau.B @ stages[:count]
        terms = [change, stages[0] - change, 2 * change - stages[0] - stages[count], *self.tableau.D]
        # Term k multiplies x (1 - x) x (1 - x) ..., with k + 1 factors.
        powers = np.zeros((len(terms) + 1, len(terms)))
        for k in range(len(terms)):
            powers[: k + 2, k] = polynomial.polyfromroots([i % 2 for i in range(k + 1)]) * (-1) ** ((k + 1) // 2)
        return powers[1:] @ terms

    def _error(self, field: Field, stages: Sequence[Array], scale: Array) -> Array:
        fifth, third = (field.norm(combination(e, stages) / scale) for e in (self.tableau.E5, self.tableau.E3))
        return np.where(fifth == 0, 0.0, fifth * (fifth / np.hypot(fifth, 0.1 * third)))

    def _extended(self, field: Field, state: State, h: Array, stages: list[Array]) -> list[Array]:
        for weights, node in zip(self.tableau.A_EXTRA, self.tableau.C_EXTRA, strict=True):
            stages = [*stages, field.f(state.t + float(node) * h, state.y + h * combination(weights, stages))]
        return stages

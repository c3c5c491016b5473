"""Comparing one function's Jacobian, by either mode, with finite differences.

Small arrays are compared entry by entry. Larger ones are cut into groups, each probed along one
random direction, and a group that disagrees is cut again until a single entry is to blame.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from funcgrad.testing import differences
from funcgrad.testing.differences import Judgement, Tolerance, Verdict, Windows
from funcgrad.testing.flat import Flat, Layout, coarsest
from funcgrad.transforms.forward import jvp
from funcgrad.transforms.reverse import vjp

# Groups per array. Higher orders have many more arrays, and each evaluation is itself a derivative.
_FIRST_ORDER_GROUPS, _HIGHER_ORDER_GROUPS = 64, 3
_NEIGHBOURS = 32  # enough to land on every side of a few kinks that meet


class Accuracy(NamedTuple):
    rtol: float
    atol: float
    step: float | None


def random_weights(size: int, seed: int) -> np.ndarray:
    """Of either sign, never near 0 and seldom 1, so that a rule which misuses its cotangent shows."""
    uniform = np.random.default_rng(seed).uniform(-1, 1, size)
    return uniform + np.copysign(0.5, uniform)


def _groups(spans: Sequence[range], most: int) -> list[slice]:
    groups: list[slice] = []
    for span in spans:
        count = min(len(span), most)
        bounds = [span.start + len(span) * i // count for i in range(count + 1)] if count else []
        groups += map(slice, bounds, bounds[1:])
    return groups


def _only(weights: np.ndarray, group: slice) -> np.ndarray:
    probe = np.zeros_like(weights)
    probe[group] = weights[group]
    return probe


def _sums(values: np.ndarray, groups: Sequence[slice]) -> np.ndarray:
    """The sum over each of consecutive groups, along the last axis."""
    return np.add.reduceat(values[..., : groups[-1].stop], [group.start for group in groups], axis=-1)


class Jacobian:
    """The derivative of a flat function at its point.

    `outer` names the modes that made that function. `wide` is the same derivative in float64, already checked.
    """

    def __init__(self, flat: Flat, accuracy: Accuracy, outer: Sequence[str], wide: "Jacobian | None") -> None:
        self.flat, self.accuracy, self.outer, self.wide = flat, accuracy, outer, wide
        self.most_groups = _HIGHER_ORDER_GROUPS if outer else _FIRST_ORDER_GROUPS
        self.inputs, self.outputs = Layout(flat.inputs, flat.input_names), Layout(flat.outputs, flat.output_names)
        self.x, self.y = self.inputs.vector(flat.inputs), self.outputs.vector(flat.outputs)
        self.tangent, self.cotangent = random_weights(self.x.size, 0), random_weights(self.y.size, 1)
        self.limits = coarsest([*flat.inputs, *flat.outputs])

    @functools.cached_property
    def whole(self) -> "_Block":
        """It keeps its differences, so the second mode costs none."""
        return _Block(self, self.inputs.spans, self.outputs.spans)

    def check(self, mode: str) -> bool:
        """Raise if an entry is wrong. Return whether the differences could judge every argument."""
        block = self.whole
        claim, judgement = block.compare(mode)
        decided = self._decided(judgement.verdict)
        while (refuted := judgement.verdict == Verdict.REFUTED).any():
            excess = np.nan_to_num(abs(claim - judgement.slope) / judgement.error, nan=np.inf)
            worst = np.unravel_index(np.where(refuted, excess, -1).argmax(), refuted.shape)
            column, row = (range(s.start, s.stop) for s in (block.columns[worst[0]], block.rows[worst[1]]))
            if len(column) == len(row) == 1:
                values = claim[worst], judgement.slope[worst], judgement.error[worst]
                if self._holds_nearby(mode, column, row, *values[:2]):
                    return False
                raise AssertionError(self._describe(mode, column.start, row.start, *values))
            block = _Block(self, [column], [row])
            claim, judgement = block.compare(mode)
        return decided

    def _holds_nearby(self, mode: str, column: range, row: range, claim: float, slope: float) -> bool:
        """Whether the claim is the true slope on some side of this point.

        Where kinks meet, as in `clip(x, x, x)`, a function can be smooth along an axis and have no derivative.
        """
        for seed in range(_NEIGHBOURS):
            x = self.x + 1e-3 * np.where(self.x == 0, 1, self.x) * random_weights(self.x.size, seed)
            if np.isfinite((y := self.value_at(x))[row.start]):
                flat = self.flat._replace(inputs=self.inputs.leaves(x), outputs=self.outputs.leaves(y))
                block = _Block(Jacobian(flat, self.accuracy, self.outer, None), [column], [row])
                if (block.jacobian.claim(mode, block.columns, block.rows).item() - slope) / (claim - slope) > 0.75:
                    return block.compare(mode)[1].verdict.item() in (Verdict.CONFIRMED, Verdict.ZERO)
        return False

    def _decided(self, verdict: np.ndarray) -> bool:
        """Whether each argument has a confirmed slope, or at least an entry that is known to move nothing."""
        leaves = np.array([self.inputs.leaf_at(column.start) for column in self.whole.columns])
        known = (verdict == Verdict.CONFIRMED).any(axis=1) | (verdict == Verdict.ZERO).all(axis=1)
        return set(leaves[known]) == set(leaves)

    def _describe(self, mode: str, column: int, row: int, claim: float, slope: float, error: float) -> str:
        weight, label = self.tangent[column] * self.cotangent[row], " over ".join([mode, *self.outer])
        return (
            f"wrong derivative of order {len(self.outer) + 1} in mode {label}\n"
            f"  of: {self.outputs.name(row)}\n"
            f"  in: {self.inputs.name(column)}, which is {self.x[column]:.9g}\n"
            f"  the rules give:          {claim / weight + 0:.9g}\n"
            f"  finite differences give: {slope / weight + 0:.9g} (within {error / abs(weight):.1g})"
        )

    def value_at(self, x: np.ndarray) -> np.ndarray:
        try:
            return self.outputs.vector(self.flat.function(*self.inputs.leaves(x)))
        except Exception:  # the step left the function's domain, which any error may signal
            return np.full_like(self.y, np.nan)

    def claim(self, mode: str, columns: Sequence[slice], rows: Sequence[slice]) -> np.ndarray:
        """What the rules give for each group of inputs and each group of outputs."""
        if mode == "fwd":
            return np.array([_sums(self._pushed(column) * self.cotangent, rows) for column in columns])
        return np.array([_sums(self._pulled(row) * self.tangent, columns) for row in rows]).T

    def _pushed(self, column: slice) -> np.ndarray:
        tangents = self.inputs.leaves(_only(self.tangent, column))
        return self.outputs.vector(jvp(self.flat.function, self.flat.inputs, tangents)[1])

    @functools.cached_property
    def _pullback(self) -> Callable[..., Any]:
        return vjp(self.flat.function, *self.flat.inputs)[1]

    def _pulled(self, row: slice) -> np.ndarray:
        # A pullback is the plain transpose, so conjugating both ends gives that of the real Jacobian.
        cotangents = [np.conjugate(g) for g in self.outputs.leaves(_only(self.cotangent, row))]
        return self.inputs.vector([np.conjugate(d) for d in self._pullback(cotangents)])


class _Block:
    """Part of a Jacobian, in groups. Its arrays are indexed by input group and then by output group."""

    def __init__(self, jacobian: Jacobian, inputs: Sequence[range], outputs: Sequence[range]) -> None:
        self.jacobian, accuracy, limits = jacobian, jacobian.accuracy, jacobian.limits
        self.columns, self.rows = _groups(inputs, jacobian.most_groups), _groups(outputs, jacobian.most_groups)
        self.steps = [differences.steps_at(jacobian.x[column], limits, accuracy.step) for column in self.columns]
        shape = len(Windows._fields), max(map(len, self.steps)), len(self.columns), len(self.rows)
        self.windows = np.full(shape, np.nan)
        self.sampled = np.zeros(shape[1:3], bool)
        entries = np.outer([c.stop - c.start for c in self.columns], [r.stop - r.start for r in self.rows])
        negligible = np.array([[differences.negligible_slope(jacobian.x[column], limits)] for column in self.columns])
        self.tolerance = Tolerance(accuracy.rtol, accuracy.atol + float(limits.tiny), negligible, 1 / entries)

    def compare(self, mode: str) -> tuple[np.ndarray, Judgement]:
        """What `mode` claims, and the verdict. A column takes smaller steps only while it is in doubt."""
        claim = self.jacobian.claim(mode, self.columns, self.rows)
        doubtful = np.broadcast_to(np.isfinite(_sums(self.jacobian.y, self.rows)), claim.shape)
        for rung in range(len(self.sampled)):
            for column in np.flatnonzero(doubtful.any(axis=1) & ~self.sampled[rung]):
                if rung < len(self.steps[column]):
                    self.windows[:, rung, column] = self._window(self.columns[column], self.steps[column][rung])
                    self.sampled[rung, column] = True
            doubtful = doubtful & ~differences.settled(claim, Windows(*self.windows[:, rung]), self.tolerance)
            if not doubtful.any():
                break
        judgement = differences.judge(claim, Windows(*self.windows[:, : rung + 1]), self.tolerance)
        refuted = judgement.verdict == Verdict.REFUTED
        if self.jacobian.wide and refuted.any():
            # float32 can round away all that a step changes, so float64's word counts for more.
            checked = self.jacobian.wide.claim(mode, self.columns, self.rows)
            rounding = 10 * float(self.jacobian.limits.eps) * abs(checked[np.isfinite(checked)]).max(initial=0)
            vouched = abs(claim - checked) <= self.tolerance.allowed(checked) + rounding
            judgement.verdict[refuted & vouched] = Verdict.UNDECIDED
        return claim, judgement

    def _window(self, column: slice, step: float) -> np.ndarray:
        jacobian = self.jacobian
        move = step * _only(jacobian.tangent, column)
        values = np.array([jacobian.value_at(jacobian.x + offset * move) for offset in differences.OFFSETS])
        changes = (values - jacobian.y) * jacobian.cotangent
        sizes = jacobian.outputs.magnitudes(abs(values).max(axis=0)) * abs(jacobian.cotangent)
        position = abs(jacobian.x[column]).max()
        return differences.window(_sums(changes, self.rows), _sums(sizes, self.rows), position, step, jacobian.limits)

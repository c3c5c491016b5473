"""Finite differences that know their own error, and the verdict that they give on a claimed slope.

A window samples a function at six points within one step of the centre. A ladder is a series of
windows with ever smaller steps, since no one step suits every function.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

RUNGS = 7  # for each of a ladder's two scales
_RESOLUTION = 5e-4  # a window confirms a slope only if it would have seen a fault of 0.1%
_RADII = np.array([1, 0.5772, 0.2718])  # in no simple ratio, or a rounded function could look straight
OFFSETS = np.concatenate([_RADII, -_RADII])


def _limit_weights(radii: np.ndarray, powers: list[int]) -> np.ndarray:
    """Richardson's weights: they take values at `radii` to radius 0, by cancelling these powers of it."""
    return np.linalg.inv(radii[:, None] ** np.array([0, *powers]))[0]


def _stencils() -> np.ndarray:
    """Rows that give the slope, its change from the next lower order, and half the jump in slope at a kink."""
    slope = _limit_weights(_RADII, [2, 4])
    change = slope - [0, *_limit_weights(_RADII[1:], [2])]
    kink = _limit_weights(_RADII, [1, 3])
    return np.block([[slope, -slope], [change, -change], [kink, kink]]) / (2 * abs(OFFSETS))


_STENCILS = _stencils()
_RESIDUAL_GAINS = np.array([30, 2])  # with these, noise shows in a residual at least as much as in the slope
_ROUNDING_GAIN = 8  # roundings of the function's value that can reach the slope


def steps_at(x: np.ndarray, limits: np.finfo, first: float | None) -> np.ndarray:
    """A ladder's steps. A function may vary on the scale of `x`, as log does, or of 1, as sin does."""
    eps, sizes = float(limits.eps), abs(x[np.isfinite(x) & (x != 0)])
    relative = eps**0.125 * (max(1e-7, 32 * eps) / eps**0.125) ** (np.arange(RUNGS) / (RUNGS - 1))
    if first is not None:
        return relative * (first / relative[0])
    upper = relative * sizes.max(initial=1)
    lower = relative * max(sizes.min(initial=1), float(limits.tiny) / eps)
    return np.concatenate([upper, lower[lower < upper[-1] / 2]])


def negligible_slope(x: np.ndarray, limits: np.finfo) -> float:
    """What rounding may leave of terms that should cancel. Those of `x / x` grow as `x` shrinks."""
    return 100 * float(limits.eps) / abs(x[np.isfinite(x) & (x != 0)]).min(initial=1)


class Windows(NamedTuple):
    """What windows found. In a ladder, each field has the rung as its first axis."""

    step: np.ndarray
    slope: np.ndarray
    residual: np.ndarray  # the error that the samples show: truncation, noise or a kink
    rounding: np.ndarray  # the error that the dtype allows, whether it shows or not
    steepness: np.ndarray  # the largest change over the step, which is 0 only where the function is flat


def window(changes: np.ndarray, size: np.ndarray, position: float, step: float, limits: np.finfo) -> np.ndarray:
    """The fields of `Windows`, from the changes at `OFFSETS` in values of this size, around this position."""
    estimates = _STENCILS @ changes / step
    steepness = abs(changes).max(axis=0) / step
    rounding = _ROUNDING_GAIN * (float(limits.eps) * (size + position * steepness) + float(limits.tiny)) / step
    residual = _RESIDUAL_GAINS @ abs(estimates[1:])
    # A rule may overflow on its way to a slope that is near the dtype's limit.
    usable = (steepness < float(limits.max) ** 0.9) & np.isfinite(rounding)
    return np.where(usable, [np.full_like(size, step), estimates[0], residual, rounding, steepness], np.nan)


class Verdict(IntEnum):
    UNDECIDED = 0
    ZERO = 1  # the function does not move, and the claim agrees
    CONFIRMED = 2
    REFUTED = 3


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    negligible: np.ndarray  # a slope that may be claimed for a flat function
    screening: np.ndarray  # scales `rtol` for a sum of entries, so that it hides no fault in one of them

    def allowed(self, slope: np.ndarray) -> np.ndarray:
        return self.rtol * self.screening * abs(slope) + self.atol


def settled(claim: np.ndarray, found: Windows, tolerance: Tolerance) -> np.ndarray:
    """Where one window agrees with the claim so well that smaller steps could add nothing."""
    error = found.residual + found.rounding
    agrees = abs(claim - found.slope) <= tolerance.allowed(found.slope) + error
    sharp = error <= tolerance.rtol * found.steepness + tolerance.atol
    return np.where(found.steepness == 0, abs(claim) <= tolerance.negligible, agrees & sharp)


class Judgement(NamedTuple):
    verdict: np.ndarray
    slope: np.ndarray  # the most exact estimate that can be trusted
    error: np.ndarray


def judge(claim: np.ndarray, ladder: Windows, tolerance: Tolerance) -> Judgement:
    """The verdict on each entry of a Jacobian. Windows that were not sampled are NaN."""
    step, slope, residual, rounding, steepness = ladder
    flat = steepness == 0
    error = residual + rounding + flat * tolerance.negligible
    miss = np.nan_to_num(abs(claim - slope), nan=np.inf, posinf=np.inf) - tolerance.allowed(slope)
    agrees = miss <= error

    # Noise is the same at every step, so the finer windows guard against one that was smooth by luck.
    noise = np.fmax.accumulate((residual * step)[::-1])[::-1] / step
    bound = error + 3 * noise
    # A function that moves only under larger steps may be rounded inside, and not really flat.
    stalled = flat & np.logical_or.accumulate(steepness > 0)
    sampled_finer = np.cumsum(np.isfinite(slope)[::-1], axis=0)[::-1] - 1
    trusted = (noise <= 0.05 * steepness + rounding) & ~stalled & (sampled_finer >= 2)
    # A coarse window steps over fine detail, so it yields to a finer one that sides with the claim.
    overruled = np.zeros_like(trusted)
    for rung in range(1, len(slope)):
        overruled[:rung] |= agrees[rung] & (abs(slope[:rung] - slope[rung]) > error[rung])
    refuted = (trusted & ~overruled & (miss > bound)).any(axis=0)

    # A singular entry spreads NaN along its row in forward mode, and along its column in reverse.
    sharp = ~flat & (error <= max(_RESOLUTION, tolerance.rtol) * steepness + tolerance.atol)
    singular = ~(trusted | sharp | (flat & ~stalled)).any(axis=0)
    refuted &= np.isfinite(claim) | ~(singular.any(axis=0) | singular.any(axis=1, keepdims=True))

    still = (agrees & (steepness <= rounding + tolerance.negligible)).any(axis=0) & (abs(claim) <= tolerance.negligible)
    verdict = np.select(
        [(agrees & sharp).any(axis=0), refuted, still],
        [Verdict.CONFIRMED, Verdict.REFUTED, Verdict.ZERO],
        Verdict.UNDECIDED,
    )
    best = np.where(trusted & ~overruled, bound, np.inf).argmin(axis=0)[None]
    return Judgement(verdict, np.take_along_axis(slope, best, 0)[0], np.take_along_axis(bound, best, 0)[0])

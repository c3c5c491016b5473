"""Rates that change with the number of updates so far."""

from collections.abc import Callable
from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.optim.updates import Rate, check_setting, rate_at
from funcgrad.pickling.functions import portable


def cosine_decay(init_value: Any, decay_steps: Any, alpha: Any = 0.0) -> Callable[[Array], Array]:
    """Half a cosine from `init_value` down to `alpha * init_value`, where it stays after `decay_steps` updates."""
    check_setting("cosine_decay: decay_steps", decay_steps, lambda steps: steps > 0, "positive")

    def schedule(count: Array) -> Array:
        remaining = (1 + np.cos(np.pi * np.minimum(count / decay_steps, 1))) / 2
        return init_value * (alpha + (1 - alpha) * remaining)

    return portable(schedule)


def warmup(rate: Rate, steps: Any) -> Callable[[Array], Array]:
    """A straight line from 0 up to `rate` over `steps` updates. If `rate` is a schedule, it starts there."""
    check_setting("warmup: steps", steps, lambda steps: steps >= 0, "at least 0")

    def schedule(count: Array) -> Array:
        return np.where(count < steps, count / np.maximum(steps, 1), 1) * rate_at(rate, np.maximum(count - steps, 0))

    return portable(schedule)

"""Noise that regularises training."""

from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.nn.inputs import floats
from funcgrad.ops.casts import cast
from funcgrad.random.arguments import checked, draw_shape, reals
from funcgrad.random.keys import fractions
from funcgrad.transforms.public import public


@public
def dropout(key: Any, x: Any, rate: Any) -> Array:
    """`x` with each entry set to 0 with probability `rate`, and the rest divided by `1 - rate`, which keeps the mean.

    The entries that stay are those of `fg.random.bernoulli(key, 1 - rate, x.shape)`. A rate of 0 changes nothing.
    """
    x, rate = floats(x, "dropout"), reals(rate, "rate")
    keep = 1 - checked(rate, (rate >= 0) & (rate <= 1), "dropout's rate must lie between 0 and 1.")
    kept = fractions(key, draw_shape(x.shape, keep.shape), keep.dtype) < keep
    return np.where(kept, x * cast(1 / np.where(keep > 0, keep, 1), x.dtype), 0)[()]

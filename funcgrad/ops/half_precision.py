"""Sums of float16 derivatives, which are taken in float32: in float16, 2048 + 1 is 2048."""

from typing import Any

import numpy as np

from funcgrad.ops.casts import cast_derivative
from funcgrad.ops.masks import Derivative

HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)


def widened(d: Derivative) -> Any:
    """`d` in the dtype that it is summed in. The engines cast a rule's result back."""
    return cast_derivative(d, SINGLE) if d is not None and d.dtype == HALF else d

"""The part of Student's log density that depends on the data, with a slope in `df` that keeps its digits."""

from typing import Any

import numpy as np

from funcgrad.core.types import Array
from funcgrad.ops.arithmetic import patched
from funcgrad.ops.families import elementwise, ufunc_dtypes


def _spread(squared: Array, df: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.where(np.equal(df, np.inf), squared, (df + 1) * np.log1p(squared / df))[()]


def _lower(m: Any, squared: Any, df: Any) -> Any:
    return m.where(df.equals(np.inf), squared, (df + 1) * m.log1p(squared / df))


def _slope_in_df(g: Array, x: Array, y: Array) -> Array:
    u = x / y
    share = u / (1 + u)

    def series() -> Array:
        return u * u * (1 / 2 - u * (2 / 3 - u * (3 / 4 - u * (4 / 5 - u * (5 / 6)))))

    return (patched(np.log1p(u) - share, (y > 100) & (u < 1e-3), series) - share / y) * g


# (y + 1) * log1p(x / y), for the squared deviation x and y degrees of freedom
spread = elementwise(
    _spread,
    lambda g, x, y: (1 + 1 / y) / (1 + x / y) * g,
    _slope_in_df,
    name="student_spread",
    dtypes=ufunc_dtypes(np.divide),
    lower=_lower,
)

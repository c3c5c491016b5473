"""`rolling`, `expanding` and `ewm`, which pandas computes in compiled code of its own."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from funcgrad.core.errors import ShapeError, TracingError, user_source
from funcgrad.core.types import Array
from funcgrad.numpy.operands import array
from funcgrad.ops.checks import require
from funcgrad.pandas import reductions
from funcgrad.pandas.column import Column
from funcgrad.pandas.storage import labelled_like, values


class _Windows:
    """Each name in `_followed` is a method, which `_reduced` computes for every row."""

    _followed: ClassVar[set[str]]
    _reduced: Callable[..., Array]

    def __init__(self, table: Any, unfollowed: dict[str, Any]) -> None:
        for option in unfollowed:
            reductions.refuse(f"windows with `{option}`")
        data = values(table).astype(float)
        self._table, self._data = table, np.where(np.isinf(data), np.nan, data)  # as pandas does

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._followed:
            reductions.refuse(f"{type(self).__name__.lower()}().{name}")
        return lambda *args, **kwargs: labelled_like(self._table, self._reduced(name, *args, **kwargs))


class Rolling(_Windows):
    """Each window is a row of a matrix, padded with NaN."""

    _followed = reductions.REDUCTIONS - {"sem", "skew", "kurt", "prod", "any", "all"}

    def __init__(
        self, table: Any, window: Any, min_periods: Any = None, center: bool = False, closed: Any = None, **rest: Any
    ) -> None:
        super().__init__(table, rest)
        rows = pd.Series(np.arange(len(table)), table.index).rolling(window, 0, center, closed=closed)
        first, last = rows.min().fillna(0).to_numpy(int), rows.max().fillna(-1).to_numpy(int)
        positions = first[:, None] + np.arange(np.max(last - first, initial=0) + 1)
        self._positions = np.where(positions <= last[:, None], positions, -1)
        default = window if isinstance(window, int | np.integer) else 1
        self._least = default if min_periods is None else min_periods

    def _reduced(self, name: str, ddof: int = 1) -> Array:
        windows = reductions.gathered(self._data, self._positions)
        enough = np.sum(windows == windows, 1) >= self._least
        return np.where(enough, reductions.reduced(name, windows, 1, ddof=ddof), np.nan)


class Expanding(_Windows):
    _followed: ClassVar = {"sum", "mean", "min", "max"}

    def __init__(self, table: Any, min_periods: int = 1, **rest: Any) -> None:
        super().__init__(table, rest)
        self._least = min_periods

    def _reduced(self, name: str) -> Array:
        ufunc, identity = reductions.RUNNING["cumsum" if name == "mean" else f"cum{name}"]
        present = self._data == self._data
        out, counts = ufunc.accumulate(np.where(present, self._data, identity), 0), np.cumsum(present, 0)
        out = out / np.maximum(counts, 1) if name == "mean" else out
        return np.where(counts >= max(self._least, name != "sum"), out, np.nan)


def _decayed_sums(x: Array, decay: Array) -> Array:
    """`y[t] = x[t] + decay * y[t - 1]`, in passes that each double how far back the sums reach."""
    reach = 1
    while reach < len(x):
        x = np.concatenate([x[:reach], x[reach:] + decay * x[:-reach]])
        decay, reach = decay * decay, 2 * reach
    return x


class Ewm(_Windows):
    """The rate of decay may be traced, so that it can be fitted."""

    _followed: ClassVar = {"mean"}

    def __init__(
        self,
        table: Any,
        com: Any = None,
        span: Any = None,
        halflife: Any = None,
        alpha: Any = None,
        min_periods: int = 0,
        adjust: bool = True,
        **rest: Any,
    ) -> None:
        super().__init__(table, rest)
        if sum(x is not None for x in (com, span, halflife, alpha)) != 1:
            raise ValueError("Must pass exactly one of com, span, halflife and alpha")
        if halflife is not None:
            alpha = -np.expm1(-np.log(2) / halflife)
        elif alpha is None:
            alpha = 2 / (span + 1) if com is None else 1 / (1 + com)
        message = "ewm needs 0 < alpha <= 1, com >= 0, span >= 1 or halflife > 0."
        alpha = array(alpha)
        alpha = require(alpha, (alpha > 0) & (alpha <= 1), error=ShapeError, message=message, source=user_source())
        self._alpha, self._least, self._adjust = alpha, max(min_periods, 1), adjust

    def _reduced(self, name: str) -> Array:
        columns = [self._data] if self._data.ndim == 1 else list(self._data.T)
        return np.stack([*map(self._mean, columns)], -1).reshape(self._data.shape)

    def _mean(self, x: Array) -> Array:
        present = ~(column := Column(x)).isna()
        rows, counts = np.flatnonzero(present), np.cumsum(present)
        weights = present.astype(float)
        if not self._adjust:
            if np.any(np.diff(rows) > 1):  # the weights after a gap depend on pandas' version
                raise TracingError("funcgrad cannot follow ewm(adjust=False) across NaNs. Use dropna or fillna first.")
            weights = np.where(counts == 1, weights, weights * self._alpha)
        terms = weights * np.where(present, column.data, 0), weights
        totals, norms = (_decayed_sums(term, 1 - self._alpha)[rows] for term in terms)
        return reductions.gathered(totals / norms, np.where(counts >= self._least, counts - 1, -1))

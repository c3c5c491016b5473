"""`debug_nans` for derivatives. A rule also runs on discarded entries, so only what it keeps is checked."""

from collections.abc import Iterable

import numpy as np

from funcgrad.core.errors import NaNError, Source
from funcgrad.core.nans import nan_message
from funcgrad.core.types import Array, type_of
from funcgrad.ops import masks
from funcgrad.ops.checks import require
from funcgrad.ops.masks import Derivative, Masked


def has_nan(ds: Iterable[Derivative]) -> Array:
    """Whether any entry that is not discarded is a NaN. The answer may be traced."""
    found: Array = np.False_
    for x in (masks.dense(d) for d in ds if d is not None):
        if type_of(x).inexact:
            found = found | np.any(x != x)
    return found


def checked(d: Derivative, excused: Array, what: str, source: Source | None) -> Derivative:
    """`d`, with a check that raises `NaNError` if it holds a NaN, unless `excused` is true."""
    if d is None or not type_of(masks.dense(d)).inexact or type_of(masks.dense(d)).weak:
        return d
    value = require(masks.dense(d), excused | ~has_nan([d]), error=NaNError, message=nan_message(what), source=source)
    return Masked(value, d.mask, clean=True) if type(d) is Masked else value

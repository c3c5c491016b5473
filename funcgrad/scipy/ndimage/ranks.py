"""The filters that choose one entry of each window by its rank. That entry gets the slope."""

from typing import Any

import numpy as np
import scipy.ndimage as ndi
from numpy.lib.stride_tricks import sliding_window_view

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.scipy.ndimage.arguments import chosen, delivered, per_axis
from funcgrad.scipy.ndimage.filters import extended
from funcgrad.scipy.replacements import Function, replaces


def _by_windows(choose: Function) -> Function:
    def apply(
        input: Any, size: Any = None, footprint: Any = None, output: Any = None, mode: str = "reflect",
        cval: Any = 0.0, origin: Any = 0, *, axes: Any = None,
    ) -> Array:  # fmt: skip
        axes = chosen(axes, (x := array(input)).ndim)
        if footprint is None and size is None:
            raise RuntimeError("no footprint or filter size provided")
        inside = np.ones(per_axis(size, len(axes)), bool) if footprint is None else np.asarray(footprint, bool)
        if inside.ndim != len(axes) or list(axes) != sorted(axes):
            raise RuntimeError(f"a footprint of shape {inside.shape} needs as many axes, ascending, but got {axes}.")
        windows = sliding_window_view(extended(x, inside.shape, axes, mode, cval, origin), inside.shape, axes)
        return delivered(choose(windows.reshape(*x.shape, -1) if inside.all() else windows[..., inside]), x, output)

    return apply


replaces(ndi.minimum_filter)(_by_windows(lambda entries: np.min(entries, -1)))
replaces(ndi.maximum_filter)(_by_windows(lambda entries: np.max(entries, -1)))
replaces(ndi.median_filter)(_by_windows(lambda entries: np.sort(entries)[..., entries.shape[-1] // 2]))


@replaces(ndi.rank_filter)
def rank_filter(input: Any, rank: int, *args: Any, **kwargs: Any) -> Array:
    return _by_windows(lambda entries: np.sort(entries)[..., rank])(input, *args, **kwargs)

"""The arguments that all of `ndimage` shares: values for each axis, boundary modes and `output`."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import is_traced, snapshot
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array, operand
from funcgrad.numpy.arrays.views import as_array
from funcgrad.ops.casts import cast

_PAD_MODES = {
    **{"reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge"},
    **{"wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant"},
}


def pad_mode(mode: str) -> Any:
    """`np.pad`'s name for a boundary mode."""
    if not isinstance(mode, str) or mode not in _PAD_MODES:
        raise RuntimeError(f"boundary mode {mode!r} is not supported. Use one of {', '.join(_PAD_MODES)}.")
    return _PAD_MODES[mode]


def chosen(axes: Any, rank: int) -> tuple[int, ...]:
    return normalize_axis_tuple(range(rank) if axes is None else axes, rank)


def per_axis(value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple) and not np.ndim(value):
        return [value] * count
    if len(value) != count:
        raise RuntimeError(f"a sequence of {len(value)} values was given for {count} axes.")
    return list(value)


def working(x: Any, *others: Any) -> Array:
    """`x` as the floats to compute in, which are complex if any of the `others` are."""
    x = array(x)
    dtype = np.promote_types(x.dtype, np.float32) if x.dtype.kind in "fc" else np.dtype(float)
    return cast(x, np.promote_types(dtype, np.complex64) if any(np.iscomplexobj(operand(v)) for v in others) else dtype)


def delivered(result: Array, x: Any, output: Any) -> Array:
    """`result` in the array or the dtype that `output` names, or else in the dtype of the input `x`."""
    is_array = is_traced(output) or isinstance(output, np.ndarray)
    dtype = output.dtype if is_array else array(x).dtype if output is None else np.dtype(output)
    if result.dtype.kind == "c" and not is_array:
        dtype = np.promote_types(dtype, np.complex64)
    if dtype.kind not in "fc":
        raise TracingError(
            f"scipy.ndimage would round this result to {dtype}, which has no derivative. Convert the input to floats, "
            "or pass output=float."
        )
    if not is_array:
        return as_array(snapshot(cast(result, dtype)))
    if not is_traced(output):
        raise TracingError("scipy.ndimage cannot write traced values into a plain output=. Use the result instead.")
    if output.shape != result.shape:
        raise RuntimeError(f"output has shape {output.shape}, but the result has shape {result.shape}.")
    output[...] = result
    return output

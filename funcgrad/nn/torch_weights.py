"""Finding one recurrent layer's weights in a PyTorch `state_dict`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from funcgrad.core.errors import ArgumentError, ShapeError

_MOST_LISTED = 8


def torch_weights(
    cell: str, gates: int, arrays: Mapping[str, Any], prefix: str, layer: int, reverse: bool
) -> list[np.ndarray]:
    """Copies of `w_ih`, `w_hh`, `bias_ih` and `bias_hh` in funcgrad's layout, and in at least float32."""
    what = f"{cell}.from_torch"
    if not isinstance(arrays, Mapping):
        raise ArgumentError(f"{what} takes a dict of arrays, not a {type(arrays).__name__}. Pass fg.load(path).")
    start, end = prefix and prefix.removesuffix(".") + ".", f"_l{layer}{'_reverse' if reverse else ''}"
    if f"{start}weight_hr{end}" in arrays:
        raise ShapeError(f"{what}: this layer was made with proj_size, and {cell} has no projection. Use fg.scan.")
    names = [f"{start}{part}{end}" for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    names = names if any(name in arrays for name in names[2:]) else names[:2]
    for name in names:
        if name not in arrays:
            layers = [key for key in arrays if "weight_ih_l" in key][:_MOST_LISTED]
            raise ShapeError(f"{what}: there is no {name!r}. Set prefix, layer and reverse to match one of {layers}.")
    found = [np.asarray(arrays[name]) for name in names]
    if found[1].ndim != 2 or found[1].shape[0] != gates * found[1].shape[1]:
        raise ShapeError(
            f"{what}: {names[1]!r} has shape {found[1].shape}, where {cell} has ({gates}H, H). Use the class that "
            "PyTorch's model used: RNN has H rows, GRU 3H and LSTM 4H."
        )
    dtype = np.result_type(np.float32, *found)  # in float16, the sum of the two biases would be rounded
    zeros = [np.zeros(len(found[1]), dtype) for _ in range(4 - len(found))]
    return [*(np.array(x.T, dtype, order="C") for x in found), *zeros]

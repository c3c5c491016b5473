"""Finding one layer's weights in a PyTorch `state_dict`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from funcgrad.core.errors import ArgumentError, ShapeError

_MOST_LISTED = 8

# `end` is the layer and direction, which a single-step cell lacks. `form` is what pruning and the like add to the name.
_KEY = re.compile(
    r"(?P<start>.*?)(?P<parametrized>parametrizations\.)?(?P<part>(?:weight|bias)_(?:ih|hh|hr))"
    r"(?P<end>_l\d+(?:_reverse)?|)(?P<form>.*)"
)
_PLAIN_KEY = re.compile(
    r"(?P<start>(?:.*?\.)??)(?P<parametrized>parametrizations\.)?(?P<part>weight|bias)(?P<end>)(?P<form>(?:[._].*)?)"
)
_REMOVERS = {"_g": "remove_weight_norm", "_u": "remove_spectral_norm", "_mask": "prune.remove"}


def _check_mapping(what: str, arrays: Any) -> None:
    if not isinstance(arrays, Mapping):
        raise ArgumentError(f"{what} takes a dict of arrays, not a {type(arrays).__name__}. Pass fg.load(path).")


def torch_kernel(arrays: Mapping[str, Any], prefix: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Copies of a convolution's weight, in funcgrad's layout, and of its bias if it has one. In at least float32."""
    what, start = "Conv.from_torch", prefix and prefix.removesuffix(".") + "."
    _check_mapping(what, arrays)
    keys = [key for name in arrays if (key := _PLAIN_KEY.fullmatch(str(name)))]
    parts = {key["part"] for key in keys if key["start"] == start}
    w = _parameter(what, arrays, keys, start, "weight", "") if "weight" in parts else None
    if w is None or w.ndim < 3:
        kernels = [key.string for key in keys if np.ndim(arrays[key.string]) > 2][:_MOST_LISTED]
        raise ShapeError(f"{what}: there is no kernel '{start}weight'. Set prefix to match one of {kernels}.")
    b = _parameter(what, arrays, keys, start, "bias", "") if "bias" in parts else None
    dtype = np.result_type(np.float32, w)
    return np.array(np.moveaxis(w, (0, 1), (-1, -2)), dtype, order="C"), None if b is None else np.array(b, dtype)


def torch_weights(
    cell: str, gates: int, arrays: Mapping[str, Any], prefix: str, layer: int, reverse: bool
) -> list[np.ndarray]:
    """Copies of `w_ih`, `w_hh`, `bias_ih` and `bias_hh` in funcgrad's layout, and in at least float32."""
    what = f"{cell}.from_torch"
    _check_mapping(what, arrays)
    keys = [key for name in arrays if (key := _KEY.fullmatch(str(name)))]
    start, end = prefix and prefix.removesuffix(".") + ".", f"_l{layer}{'_reverse' if reverse else ''}"
    layers = {(key["start"], key["end"]) for key in keys if key["part"].startswith("weight")}
    if end == "_l0" and (start, end) not in layers and (start, "") in layers:
        end = ""
    own = {key["part"] for key in keys if (key["start"], key["end"]) == (start, end)}
    if "weight_hr" in own:
        raise ShapeError(f"{what}: this layer was made with proj_size, and {cell} has no projection. Use fg.scan.")
    parts = ["weight_ih", "weight_hh", *(["bias_ih", "bias_hh"] if own & {"bias_ih", "bias_hh"} else [])]
    found = [_parameter(what, arrays, keys, start, part, end) for part in parts]
    if found[1].ndim != 2 or found[1].shape[0] != gates * found[1].shape[1]:
        raise ShapeError(
            f"{what}: '{start}weight_hh{end}' has shape {found[1].shape}, where {cell} has ({gates}H, H). Use the "
            "class that PyTorch's model used: RNN has H rows, GRU 3H and LSTM 4H."
        )
    if len(found) == 2 and (signs := _signs_of_biases(arrays, keys, layers, start, len(found[1]))):
        raise ShapeError(
            f"{what}: there is no '{start}bias_ih{end}' or '{start}bias_hh{end}', yet {signs[:_MOST_LISTED]} suggest "
            "that this layer has biases. Add them under those names or, if it has none, pass only its two weights."
        )
    dtype = np.result_type(np.float32, *found)  # in float16, the sum of the two biases would be rounded
    zeros = [np.zeros(len(found[1]), dtype) for _ in range(4 - len(found))]
    return [*(np.array(x.T, dtype, order="C") for x in found), *zeros]


def _parameter(
    what: str, arrays: Mapping[str, Any], keys: list[re.Match[str]], start: str, part: str, end: str
) -> np.ndarray:
    name = start + part + end
    if name in arrays:
        return np.asarray(arrays[name])
    pieces = [key for key in keys if key.group("start", "part", "end") == (start, part, end)]
    forms = {key["form"] for key in pieces}
    if forms == {"_orig", "_mask"}:  # pruned
        return np.asarray(arrays[f"{name}_orig"]) * np.asarray(arrays[f"{name}_mask"])
    if pieces:
        parametrized = any(key["parametrized"] for key in pieces)
        remover = "parametrize.remove_parametrizations" if parametrized else None
        remover = remover or next((function for form, function in _REMOVERS.items() if form in forms), None)
        repair = f"Call torch.nn.utils.{remover}(module, {part + end!r}) before saving"
        raise ShapeError(
            f"{what}: there is no {name!r}, only {[key.string for key in pieces]}, from which PyTorch computes it. "
            f"{repair if remover else 'Add its value under that name'}."
        )
    if part.startswith("bias"):
        raise ShapeError(f"{what}: there is no {name!r}, though the other bias is there. PyTorch has both. Add it.")
    layers = [key.string for key in keys if key["part"] == "weight_ih"][:_MOST_LISTED]
    raise ShapeError(f"{what}: there is no {name!r}. Set prefix, layer and reverse to match one of {layers}.")


def _signs_of_biases(
    arrays: Mapping[str, Any], keys: list[re.Match[str]], layers: set[tuple[str, str]], start: str, rows: int
) -> list[str]:
    """Biases of the right size in this module, whose layers all have them or none does, or beside no weights."""
    biases = (key for key in keys if key["part"].startswith("bias"))
    signs = [key.string for key in biases if key["start"] == start or (key["start"], key["end"]) not in layers]
    if f"{start}weight" not in arrays:  # or the bias is that weight's
        renamed = re.compile(rf"{re.escape(start)}(b|bias|biases)(_?[ih]h?)?(_l\d+(_reverse)?)?")
        signs += [name for name in arrays if name not in signs and renamed.fullmatch(str(name))]
    return [name for name in signs if tuple(np.shape(arrays[name])) == (rows,)]

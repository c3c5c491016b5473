"""`from_torch`, against weights and outputs that PyTorch 2.13 saved with safetensors.

The file holds `xs`, and under each module's prefix its `state_dict` and its `output` for `xs`. The half-precision
modules' outputs were computed in float32.
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from funcgrad import nn
from funcgrad.errors import ArgumentError, ShapeError
from funcgrad.storage import load

ARRAYS = load(Path(__file__).parent / "files" / "pytorch.safetensors")


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("variant", "layers"), [("", 2), ("_no_bias", 1)])
def test_stacked_bidirectional_modules(kind, variant, layers):
    prefix, xs = f"{kind.__name__.lower()}{variant}.", ARRAYS["xs"]
    for layer in range(layers):
        ways = [kind.from_torch(ARRAYS, prefix, layer, reverse)(xs, reverse=reverse)[0] for reverse in (False, True)]
        xs = np.concatenate(ways, axis=-1)
    assert_allclose(xs, ARRAYS[f"{prefix}output"], atol=1e-6, strict=True)


@pytest.mark.parametrize("prefix", ["float16", "bfloat16"])
def test_half_precision_becomes_float32(prefix):
    cell = nn.LSTM.from_torch(ARRAYS, prefix)
    assert cell.bias.dtype == np.float32
    assert_allclose(cell(ARRAYS["xs"])[0], ARRAYS[f"{prefix}.output"], atol=1e-6)


def test_a_bare_module_has_no_prefix_and_is_copied():
    state = {"weight_ih_l0": np.array([[2.0]]), "weight_hh_l0": np.array([[3.0]])}
    cell = nn.RNN.from_torch(state)
    state["weight_ih_l0"] *= 0
    assert_allclose(cell(np.ones((2, 1)))[0][:, 0], [np.tanh(2), np.tanh(2 + 3 * np.tanh(2))])


BAD_CALLS = {
    "prefix": (ARRAYS, "encoder", ShapeError, "no 'encoder.weight_ih_l0'.*'gru.weight_ih_l0'"),
    "class": (ARRAYS, "gru", ShapeError, r"shape \(6, 2\), where LSTM has \(4H, H\)"),
    "one bias": ({k: x for k, x in ARRAYS.items() if "bias_hh" not in k}, "lstm", ShapeError, "no 'lstm.bias_hh_l0'"),
    "projection": (ARRAYS | {"lstm.weight_hr_l0": np.ones((1, 2))}, "lstm", ShapeError, "proj_size"),
    "path": ("model.safetensors", "", ArgumentError, r"fg\.load"),
}


@pytest.mark.parametrize(("arrays", "prefix", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_what_does_not_fit_is_explained(arrays, prefix, error, message):
    with pytest.raises(error, match=message):
        nn.LSTM.from_torch(arrays, prefix)

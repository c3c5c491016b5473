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


def renamed(prefix, rename):
    """One module's first layer, with each name changed."""
    return {rename(k.removeprefix(prefix)): x for k, x in ARRAYS.items() if k.startswith(prefix) and k.endswith("_l0")}


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
@pytest.mark.parametrize("variant", ["", "_no_bias"])
def test_single_step_cells(kind, variant):
    prefix, xs = f"{kind.__name__.lower()}{variant}.", ARRAYS["xs"]
    state = renamed(prefix, lambda name: "cell." + name.removesuffix("_l0"))
    assert_allclose(kind.from_torch(state, "cell")(xs)[0], kind.from_torch(ARRAYS, prefix)(xs)[0])
    with pytest.raises(ShapeError, match=r"no 'cell\.weight_ih_l1'.*'cell\.weight_ih'"):
        kind.from_torch(state, "cell", layer=1)


def test_pruned_parameters_are_masked():
    state = renamed("lstm.", lambda name: f"{name}_orig")
    state |= {name.replace("_orig", "_mask"): np.float32(x > 0) for name, x in state.items()}
    cell = nn.LSTM.from_torch(state)
    assert_allclose(cell.w_hh, np.maximum(ARRAYS["lstm.weight_hh_l0"].T, 0))
    assert_allclose(cell.bias, np.maximum(ARRAYS["lstm.bias_ih_l0"], 0) + np.maximum(ARRAYS["lstm.bias_hh_l0"], 0))


WEIGHTS = {"m.weight_ih_l0": np.ones((8, 3)), "m.weight_hh_l0": np.ones((8, 2))}
SIGNS_OF_BIASES = {
    "weight norm": (["m.bias_ih_l0_g", "m.bias_ih_l0_v"], r"remove_weight_norm\(module, 'bias_ih_l0'\)"),
    "spectral norm": (["m.bias_ih_l0_orig", "m.bias_ih_l0_u", "m.bias_ih_l0_v"], "remove_spectral_norm"),
    "parametrized": (["m.parametrizations.bias_ih_l0.original"], "remove_parametrizations"),
    "no mask": (["m.bias_ih_l0_orig"], "Add its value"),
    "only the second": (["m.bias_hh_l0"], "the other bias is there"),
    "another prefix": (["module.m.bias_ih_l0", "module.m.bias_hh_l0"], r"module\.m\.bias_ih_l0.* suggest"),
    "no prefix": (["bias_ih_l0", "bias_hh_l0"], "suggest"),
    "another layer's": (["m.weight_ih_l1", "m.bias_ih_l1"], "suggest"),
    "a cell's": (["m.bias_ih", "m.bias_hh"], "suggest"),
    "merged": (["m.bias"], "suggest"),
}


@pytest.mark.parametrize(("names", "message"), SIGNS_OF_BIASES.values(), ids=SIGNS_OF_BIASES)
def test_biases_that_cannot_be_found_are_not_taken_for_zeros(names, message):
    with pytest.raises(ShapeError, match=message):
        nn.LSTM.from_torch(WEIGHTS | dict.fromkeys(names, np.ones(8)), "m")


def test_other_modules_biases_are_no_sign():
    others = "m.head.bias", "m.weight", "m.bias", "m.inner.weight_ih_l0", "m.inner.bias_ih_l0", "bias"
    state = WEIGHTS | dict.fromkeys(others, np.ones(8)) | {"narrow.bias_ih_l0": np.ones(4)}
    assert not nn.LSTM.from_torch(state, "m").bias.any()


@pytest.mark.parametrize("name", ["b", "b_ih_l0", "b_h", "biases"])
def test_a_bias_under_a_shorter_name_is_not_taken_for_zeros(name):
    arrays = {"weight_ih_l0": np.ones((8, 3)), "weight_hh_l0": np.ones((8, 2)), name: np.ones(8)}
    with pytest.raises(ShapeError, match=name):
        nn.LSTM.from_torch(arrays)

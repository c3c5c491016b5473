"""Every built-in primitive runs without a call to Python, and so does its derivative, but for those listed here."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import funcgrad as fg
from funcgrad.ops.special import IN_PARTS
from tests.samples import SAMPLES

_QUADRATURE = "an adaptive quadrature, which costs far more than the call"
EXCEPTIONS = {
    "special_gamma_in_shape": _QUADRATURE,
    "special_beta_in_shapes": _QUADRATURE,
    "special_riemann_zeta": "SciPy exports no C function for it. With no derivative, it mostly takes constants",
    "special_carlson": "a quadrature, which costs far more than the call",
    "special_spherical": "SciPy's C function takes its options in a structure of Cython's",
    **dict.fromkeys(
        ["special_wofz", "special_lambertw", "special_hankel1", "special_hankel2"],
        "SciPy's C function returns a complex value, which each platform passes in its own way",
    ),
    **{f"special_{ufunc.__name__}": "SciPy's C function returns several values through pointers" for ufunc in IN_PARTS},
    **dict.fromkeys(
        ["eig", "eig_trusted", "sqrtm", "logm"], "the QR iteration of a general matrix takes about as long as the call"
    ),
}


def with_slopes(function, args):
    floats = [i for i, x in enumerate(args) if np.asarray(x).dtype.kind == "f"]

    def total(*args):
        return sum((np.sum(x).real for x in fg.tree.leaves(function(*args)) if x.dtype.kind in "fc"), np.float64(0))

    return lambda *args: (function(*args), fg.grad(total, tuple(floats))(*args) if floats else ())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
@settings(max_examples=1, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_call_to_python(sample, data):
    args = data.draw(sample.arguments(np.float64))
    if sample.name in EXCEPTIONS:
        assert fg.explain(sample.function)(*args).callbacks, "it is native, so take it off the list"
    else:
        calls = fg.explain(with_slopes(sample.function, args))(*args).callbacks
        assert not [call.text for call in calls if call.text.partition(",")[0] not in EXCEPTIONS]


def test_the_list_names_primitives_with_samples():
    assert EXCEPTIONS.keys() <= {sample.name for sample in SAMPLES}

"""Everything that NumPy lets a tracer override is differentiable, constant, or refused with a reason.

`python -m tests.numpy_code.test_coverage` writes docs/coverage.md.
"""

import collections
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import overrides

import funcgrad as fg
from funcgrad.errors import TracingError
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.refusals import reason_for

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
SUBMODULES = "linalg fft lib.stride_tricks lib.scimath lib.recfunctions polynomial.polynomial strings char"
# Their results are integers, booleans, labels, text, types or steps.
CONSTANT = """
    all allclose any argmax argmin argpartition argsort argwhere around array2string array_equal array_equiv
    array_repr array_str bitwise_and bitwise_count bitwise_or bitwise_xor can_cast ceil common_type count_nonzero
    device diag_indices_from digitize dtype einsum_path empty_like equal fix flags flatnonzero floor floor_divide gcd
    greater greater_equal invert isclose iscomplex iscomplexobj isfinite isin isinf isnan isneginf isposinf isreal
    isrealobj itemsize lcm left_shift less less_equal lexsort logical_and logical_not logical_or logical_xor
    matrix_rank may_share_memory
    min_scalar_type nanargmax nanargmin nbytes ndim nonzero not_equal ones_like packbits ravel_multi_index
    result_type right_shift rint round searchsorted shape signbit size spacing tril_indices_from
    triu_indices_from trunc unpackbits unravel_index zeros_like
"""
CONVERSIONS = dict.fromkeys((".item", ".tolist"), "A Python number holds no derivative. fg.adapt follows these.")


def functions():
    """By name. NumPy lists its private functions too, and those of whichever modules are imported."""
    for name in SUBMODULES.split():
        importlib.import_module(f"numpy.{name}")
    modules = {"numpy", *(f"numpy.{name}" for name in SUBMODULES.split())}
    listed = [
        f
        for f in overrides.get_overridable_numpy_array_functions()
        if f.__module__ in modules and not f.__name__.startswith("_")
    ]
    ufuncs = [f for f in overrides.get_overridable_numpy_ufuncs() if getattr(np, f.__name__, None) is f]
    return {dispatch.name_of(f): f for f in listed} | {f"np.{f.__name__}": f for f in ufuncs}


def refusal_of(use):
    """The message with which a use of a traced array is refused, or None."""
    try:
        fg.vjp(lambda x: (use(x), x)[1], np.ones((2, 2)))
    except TracingError as error:
        return str(error)
    except (TypeError, ValueError):  # a method that is followed, and wants arguments
        pass
    return None


def use_of(name):
    return lambda x: member() if callable(member := getattr(x, name)) else member


def classes():
    """Each name's class: "differentiable", "constant", the reason for refusing it, or None."""
    followed = {name: f in dispatch.implementations for name, f in functions().items()}
    followed |= {f".{name}": not refusal_of(use_of(name)) for name in dir(np.ndarray) if not name.startswith("_")}

    def kind(name):
        return "constant" if name.rpartition(".")[2] in CONSTANT.split() else "differentiable"

    return {
        name: kind(name) if followed[name] else CONVERSIONS.get(name) or reason_for(name) for name in sorted(followed)
    }


def page():
    groups = collections.defaultdict(lambda: collections.defaultdict(list))
    for name, kind in classes().items():
        module, _, member = name.rpartition(".")
        groups[kind][module or "ndarray"].append(f"`{member}`")
    text = (
        f"# Coverage of NumPy\n\nEvery function, ufunc and ndarray attribute that NumPy {release()} lets a traced "
        "value override.\n[NumPy code](numpy.md) has the limits. `python -m tests.numpy_code.test_coverage` writes "
        "this page.\n"
    )
    for kind, meaning in (("differentiable", "Derivatives flow through"), ("constant", "No derivative flows through")):
        modules = groups.pop(kind)
        text += f"\n## {kind.title()} ({sum(map(len, modules.values()))})\n\n{meaning} these.\n\n"
        text += "| in | names |\n|---|---|\n"
        text += "".join(f"| `{module}` | {', '.join(names)} |\n" for module, names in modules.items())
    text += f"\n## Refused ({sum(len(names) for modules in groups.values() for names in modules.values())})\n\n"
    text += "These raise `TracingError`.\n\n| in | names | why |\n|---|---|---|\n"
    for reason, modules in groups.items():
        text += "".join(f"| `{module}` | {', '.join(names)} | {reason} |\n" for module, names in modules.items())
    return text


def release():
    return ".".join(np.__version__.split(".")[:2])


def test_everything_is_classed():
    assert [name for name, kind in classes().items() if kind is None] == []


def test_refusals_give_their_reason():
    for name, f in functions().items():
        if f not in dispatch.implementations:
            with pytest.raises(TracingError, match=re.escape(str(reason_for(name)))):
                dispatch.call(f, (), {})
    for name, kind in classes().items():
        if name.startswith(".") and kind not in ("differentiable", "constant") and name not in CONVERSIONS:
            assert kind in refusal_of(use_of(name[1:]))


def test_the_page_is_current():
    if f"NumPy {release()} " not in PAGE.read_text():
        pytest.skip("the page lists another release of NumPy")
    assert PAGE.read_text() == page(), "Run python -m tests.numpy_code.test_coverage"


if __name__ == "__main__":
    PAGE.write_text(page())

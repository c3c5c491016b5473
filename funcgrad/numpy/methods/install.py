"""The one place that gives the core's tracer classes their array methods, of which the core knows nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from funcgrad.core.tracer import ArrayTracer, ScalarTracer, Tracer, Untraced, WeakTracer
from funcgrad.numpy.methods import attributes, conversions, numbers, operators, scalars, untraced_arrays

_OF_ANY_CLASS = "__module__", "__dict__", "__weakref__", "__doc__", "__firstlineno__", "__static_attributes__"


def _members(cls: type) -> dict[str, Any]:
    return {name: x for name, x in vars(cls).items() if name not in _OF_ANY_CLASS}


def _special(methods: Mapping[str, Any]) -> dict[str, Any]:
    return {f"__{name}__": method for name, method in methods.items()}


def install() -> None:
    common = {
        **_members(operators.Common),
        **_special(operators.BINARY_AND_UNARY),
        **_members(attributes.Common),
        **attributes.DELEGATES,
        **attributes.HINTS,
        **conversions.CONVERSIONS,
    }
    # Every other ndarray attribute gets a member that raises. One `__getattr__` would slow all attribute lookups.
    others = (name for name in dir(np.ndarray) if name[0] != "_" and name not in common and not hasattr(Tracer, name))
    on_scalars = scalars.quickened(operators.BINARY_AND_UNARY | operators.ON_SCALARS, weak=False)
    on_scalars |= {"array_ufunc": scalars.array_ufunc, "hash": conversions.to_key}
    members = {
        Tracer: common | {name: attributes.unfollowed(name) for name in others},
        ArrayTracer: _members(operators.OfArrays) | _members(attributes.OfArrays) | _special(operators.IN_PLACE),
        ScalarTracer: _members(operators.OfScalars) | _special(on_scalars),
        WeakTracer: _special(scalars.quickened(operators.ON_PYTHON_NUMBERS, weak=True)),
        Untraced: untraced_arrays.MEMBERS,
    }
    for cls, own in members.items():
        for name, member in own.items():
            setattr(cls, name, member)
    numbers.make_uniterable(ScalarTracer, WeakTracer)

"""SciPy for traced values. Each submodule has the whole namespace of SciPy's, and is SciPy on plain values.

Importing this package does not import SciPy: a submodule is loaded on first use.
"""

import importlib
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from funcgrad.scipy.replacements import for_methods, replacements

_SUBMODULES = "linalg", "signal", "sparse", "special", "stats"
_unloaded = {f"scipy.{name}" for name in _SUBMODULES}


def replacement_for(callee: Any) -> Callable[..., Any] | None:
    """The traceable stand-in for one of SciPy's callables, or None. Ufuncs need none."""
    for name in sys.modules.keys() & _unloaded:  # a callee can only come from a module that is loaded
        importlib.import_module(f"funcgrad.{name}")
        _unloaded.discard(name)
    if type(callee) is not MethodType:
        return replacements.get(id(callee))
    return next(filter(None, (find(callee) for find in for_methods)), None)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(importlib.import_module("scipy"), name)

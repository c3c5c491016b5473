"""Modules that mirror NumPy's, with each function's replacement in its place."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from funcgrad.numpy.replacements import replacement_for


def mirrored(module: str, name: str) -> Any:
    """What stands for an attribute of one of NumPy's modules."""
    if name.startswith("_") and name not in ("__all__", "__version__", "__array_namespace_info__"):
        raise AttributeError(f"module 'funcgrad.{module}' has no attribute {name!r}")
    return _MIRRORS.get(f"{module}.{name}") or replacement_for(getattr(importlib.import_module(module), name))


def _mirror(module: str) -> ModuleType:
    mirror = ModuleType(f"funcgrad.{module}", f"`{module}`, for traced values too.")
    vars(mirror).update(
        __getattr__=functools.partial(mirrored, module), __dir__=lambda: dir(importlib.import_module(module))
    )
    sys.modules.setdefault(mirror.__name__, mirror)  # for `from funcgrad.numpy.fft import rfft`
    return mirror


_MIRRORS = {name: _mirror(name) for name in ("numpy.linalg", "numpy.fft", "numpy.lib", "numpy.lib.stride_tricks")}

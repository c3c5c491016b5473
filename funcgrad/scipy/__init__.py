"""SciPy for traced values. Each submodule has the whole namespace of SciPy's, and is SciPy on plain values.

Importing this package does not import SciPy: a submodule is loaded on first use.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

__all__ = [
    "fft", "integrate", "interpolate", "linalg", "ndimage", "optimize", "signal", "sparse", "spatial", "special",
    "stats",
]  # fmt: skip


def __getattr__(name: str) -> _Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _import_module(f"{__name__}.{name}") if name in __all__ else getattr(_import_module("scipy"), name)


def __dir__() -> list[str]:
    return __all__

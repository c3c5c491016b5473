"""Telling the user's modules from libraries. A module's path decides, since the user's may have any name."""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_WELL_KNOWN = {
    *("scipy", "pandas", "matplotlib", "attr", "attrs", "optree", "llvmlite", "hypothesis", "pytest", "_pytest"),
    *("tqdm", "dask", "distributed", "IPython", "cupy", "cupyx", "cupy_backends", "numba"),
}


class Origin(NamedTuple):
    package: str  # the top-level name, or "" for the user's own code
    standard: bool = False

    @property
    def well_known(self) -> bool:
        """Whether it is Python's, funcgrad, NumPy or a listed library. Errors and `adapt` skip such code."""
        return self.standard or self.package in _WELL_KNOWN or self.package in ("funcgrad", "numpy")


_USER = Origin("")


@functools.lru_cache(maxsize=4096)
def _origin(name: str, file: str | None) -> Origin:
    package = name.partition(".")[0]
    if file is None and name.startswith("namedtuple_"):  # the globals of a named tuple's generated constructor
        return Origin("collections", standard=True)
    if package in ("funcgrad", "numpy") or (file and ("site-packages" in file or "dist-packages" in file)):
        return _USER if name == "__main__" else Origin(package)
    standard = package in sys.stdlib_module_names and (file is None or file.startswith(_STANDARD_LIBRARY))
    return Origin(package, standard=True) if standard else _USER


def origin(namespace: Mapping[str, Any]) -> Origin:
    """The origin of the module that has these globals."""
    return _origin(namespace.get("__name__") or "", namespace.get("__file__"))


def origin_of_name(module: str | None) -> Origin:
    """The origin of an object with this `__module__`, which for compiled code may not be a key of `sys.modules`."""
    name = module if type(module) is str else ""
    found = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    return origin(getattr(found, "__dict__", {}))


@functools.lru_cache(maxsize=4096)
def _is_well_known(name: str | None, file: str | None) -> bool:
    return _origin(name or "", file).well_known


def is_library(namespace: Mapping[str, Any]) -> bool:
    return _is_well_known(namespace.get("__name__"), namespace.get("__file__"))

"""The C loops of NumPy's linear algebra, which native code calls without Python.

Each sets up the very LAPACK call that `np.linalg` makes, so its vectors have the same signs. Where LAPACK fails, it
fills the results with NaN.
"""

import ctypes
import re
from typing import NamedTuple

import numpy as np

from funcgrad.compiler.runtime import linker


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, from NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
        ("ntypes", ctypes.c_int),
    )


class Gufunc(NamedTuple):
    """`symbol(pointers, sizes, strides, null)`. The sizes and strides of the stack come first, then those of `axes`."""

    symbol: str
    axes: list[list[str]]  # the names of each operand's and each result's own axes


def find(name: str, signature: str) -> Gufunc | None:
    """The float64 loop of this name, unless this NumPy lacks it or gives it another signature."""
    ufunc = getattr(getattr(np.linalg, "_umath_linalg", None), name, None)
    if type(ufunc) is not np.ufunc or (ufunc.signature or "").replace(" ", "") != signature:
        return None
    fields, types = _Ufunc.from_address(id(ufunc)), "d" * ufunc.nin + "->" + "d" * ufunc.nout
    if (fields.nargs, fields.ntypes) != (ufunc.nargs, ufunc.ntypes) or types not in ufunc.types or not fields.functions:
        return None
    address = fields.functions[ufunc.types.index(types)]
    axes = [re.findall(r"\w+", group) for group in re.findall(r"\(.*?\)", signature)]
    return Gufunc(linker.external(f"numpy_linalg_{name}", address), axes) if address else None

"""NumPy's own C functions that sort positions, from the table of functions that its C API has for each dtype."""

import ctypes
import functools

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from funcgrad.compiler.runtime import linker

# NumPy 2's ABI fixes both: the place of `PyDataType_GetArrFuncs` in the API, and of `argsort` in what that returns.
_GET_FUNCTIONS, _ARGSORT = 365, 36
_POINTERS = ctypes.POINTER(ctypes.c_void_p)


@functools.cache
def argsort(dtype: np.dtype, stable: bool) -> str | None:
    """The symbol of `int (entries, positions, count, unused)`, which permutes `positions`. It is < 0 on failure."""
    unwrap = ctypes.PYFUNCTYPE(_POINTERS, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    functions_of = ctypes.PYFUNCTYPE(_POINTERS, ctypes.py_object)(
        unwrap(_multiarray_umath._ARRAY_API, None)[_GET_FUNCTIONS]
    )
    address = functions_of(dtype)[_ARGSORT + 2 * stable]
    return address and linker.external(f"numpy_argsort_{dtype}_{'stable' if stable else 'quick'}", address)

"""What the approximations share: tables, double precision, and calls of SciPy's C functions."""

import ctypes
import functools
import re
from typing import Any, TypeAlias

import numpy as np

from funcgrad.core.lowering import Entry, EntryRule, Maths

Table: TypeAlias = tuple[float, float, tuple[float, ...]]

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def fitted(m: Maths, table: Table, x: Entry) -> Entry:
    low, high, coefficients = table
    return m.polynomial(m.fma(x, 2 / (high - low), (low + high) / (low - high)), coefficients)


def in_doubles(rule: EntryRule) -> EntryRule:
    """A rule that computes in float64. The emitter rounds its result."""

    @functools.wraps(rule)
    def widened(m: Maths, *entries: Entry, **params: Any) -> Entry:
        doubles = (x.cast(float) if x.constant is None else x.cast(float).like(x.constant) for x in entries)
        return rule(m, *doubles, **params)

    return widened


@functools.cache
def _address(name: str, kinds: str) -> int | None:
    """Of SciPy's function of floats and integers. Cython numbers the versions of one that has several types."""
    from scipy.special import cython_special

    parameters = "".join("double, " if kind == "f" else "Py_ssize_t, " for kind in kinds)
    signature = f"double ({parameters}int __pyx_skip_dispatch)".encode()
    for key, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key) and _name_of(capsule) == signature:
            return _pointer_in(capsule, signature)
    return None


def by_scipy(m: Maths, name: str, *entries: Entry) -> Entry:
    """The function of `scipy.special`, called once for each entry."""
    kinds, skip_dispatch = "".join(x.dtype.kind for x in entries), entries[0].cast(np.int32).like(0)
    symbol = m.external(f"scipy_special_{name}_{kinds}", _address(name, kinds))
    wide = [x.cast(float if kind == "f" else np.intp) for x, kind in zip(entries, kinds, strict=True)]
    return m.call(symbol, *wide, skip_dispatch).cast(entries[-1].dtype)


def or_scipy(m: Maths, usual: Entry, value: Entry, name: str, *entries: Entry) -> Entry:
    """`value` where `usual` holds, and elsewhere SciPy's."""
    return m.patched(value, ~usual, lambda: by_scipy(m, name, *entries))

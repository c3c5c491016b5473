"""`scipy.linalg`. The `overwrite_*` arguments only permit a write, so none is made."""

import scipy.linalg

from funcgrad.scipy.linalg import (  # noqa: F401
    banded,
    eigenproblems,
    equations,
    factorisations,
    fortran,
    matrix_functions,
    singular_values,
    structured,
)
from funcgrad.scipy.replacements import rest_of

__getattr__, __dir__ = rest_of(scipy.linalg)

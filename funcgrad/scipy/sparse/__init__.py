"""`scipy.sparse`, for matrices with traced entries and a constant structure.

SciPy's `A @ x` hands `x` straight to compiled code, so no protocol sees it. `fg.adapt` does, and so do the matrices
that this module makes within a transform. `matmul` serves for any other.
"""

from typing import Any

import scipy.sparse

from funcgrad.scipy.replacements import holds_traced, rest_of
from funcgrad.scipy.sparse import constants, construction, linalg  # noqa: F401  # they register their stand-ins
from funcgrad.scipy.sparse.entries import entries_of
from funcgrad.scipy.sparse.matrices import TracedSparse
from funcgrad.scipy.sparse.receptive import members_of

__getattr__, __dir__ = rest_of(scipy.sparse)
globals().update(members_of(scipy.sparse))


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, where either may be a sparse matrix or array, and either may be traced."""
    if holds_traced(a, b):
        a, b = (TracedSparse(entries_of(x)) if scipy.sparse.issparse(x) else x for x in (a, b))
    return a @ b

"""NumPy's functions and array methods for traced values, composed from primitives.

Plain `import numpy as np` code reaches all of it through NumPy's protocols. `take` is here for the
one call that they cannot see: a plain table with a traced index.
"""

from funcgrad.numpy import (  # noqa: F401
    creation,
    diagonals,
    discrete,
    einsum,
    linalg,
    methods,
    products,
    rearranging,
    reductions,
    sequences,
    ufuncs,
)
from funcgrad.numpy.indexing import take

__all__ = ["take"]

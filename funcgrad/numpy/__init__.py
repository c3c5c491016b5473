"""NumPy's functions and array methods for traced values, composed from primitives.

Plain `import numpy as np` code reaches all of it through NumPy's protocols. `take` is here for the
one call that they cannot see: a plain table with a traced index.
"""

from funcgrad.numpy import creation, discrete, methods, products, rearranging, reductions, ufuncs  # noqa: F401
from funcgrad.numpy.indexing import take

__all__ = ["take"]

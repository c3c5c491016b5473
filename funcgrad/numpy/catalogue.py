"""Imports every module that registers implementations of NumPy's functions and methods."""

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

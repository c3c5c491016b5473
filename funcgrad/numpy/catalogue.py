"""Imports every module that registers implementations of NumPy's functions."""

from funcgrad.numpy.routines import fourier, indexing_routines, logic_functions, polynomials, set_routines, sorting  # noqa: F401
from funcgrad.numpy.routines.creation import building_matrices, from_shape, numerical_ranges  # noqa: F401
from funcgrad.numpy.routines.linear_algebra import eigenvalues, einsum, equations_and_norms, products  # noqa: F401
from funcgrad.numpy.routines.manipulation import assembling, padding, rearranging  # noqa: F401
from funcgrad.numpy.routines.mathematical import calculus, cumulative, miscellaneous, reductions, ufuncs  # noqa: F401
from funcgrad.numpy.routines.statistics import averages, histograms, nan_functions, order_statistics  # noqa: F401

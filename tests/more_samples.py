"""Samples of the primitives behind decompositions, Fourier transforms and SciPy."""

from functools import partial

import numpy as np
import scipy.linalg
import scipy.special as sp
from hypothesis import strategies as st

import funcgrad.scipy.special
from funcgrad.ops.special import BY_UFUNC, count
from funcgrad.scipy import linalg
from funcgrad.testing import arrays
from tests.samples import floats, sample, shaped

SPREAD = np.array([[5, 1, 2], [1, -3, 1], [-1, 1, 1]])  # its eigenvalues, singular values and pivots are well apart
TURNING = np.array([[1, -4], [2, 1]])  # its eigenvalues are complex


def near(matrix):
    return lambda dtype: st.tuples(arrays(matrix.shape, -0.1, 0.1, dtype).map(lambda x: x + matrix.astype(dtype)))


def by_itself(name, function, arguments, **options):
    """NumPy's protocols take the same function to the primitive."""
    return sample(name, function, arguments, call=function, **options)


def of_scipy(name, use, arguments):
    return sample(name, partial(use, scipy.linalg), arguments, call=partial(use, linalg))


def special(ufunc):
    """Orders and shape parameters have no derivative, so they are constants."""
    fixed = ufunc.nin - 1 if ufunc.__name__ in WITH_CONSTANTS else 0
    return by_itself(f"special_{ufunc.__name__}", partial(ufunc, *[2] * fixed), floats(ufunc.nin - fixed, 0.25, 0.75))


WITH_CONSTANTS = {"jv", "yv", "iv", "kv", "ive", "kve", "gammainc", "gammaincc", "betainc"}

SAMPLES = [
    by_itself("eigh", np.linalg.eigh, near(SPREAD), takes_complex=True),
    by_itself("eig", np.linalg.eigvals, near(TURNING)),
    by_itself("svd", partial(np.linalg.svd, full_matrices=False), near(SPREAD[:, :2]), takes_complex=True),
    by_itself("qr", np.linalg.qr, near(SPREAD[:, :2]), takes_complex=True),
    by_itself("pinv", np.linalg.pinv, near(SPREAD[:2]), takes_complex=True),
    by_itself("fft", np.fft.fft, shaped((2, 3)), takes_complex=True),
    by_itself("fft", np.fft.rfft, shaped((4,))),
    by_itself("fft", np.fft.irfft, shaped((3,)), takes_complex=True),
    of_scipy("expm", lambda s, a: s.expm(a / 4), near(TURNING)),
    of_scipy("solve_triangular", lambda s, a: s.solve_triangular(a, a.T), near(SPREAD)),
    of_scipy("lu_factor", lambda s, a: s.lu_factor(a)[0], near(TURNING)),
    of_scipy("row_order", lambda s, a: s.lu_solve(s.lu_factor(a), a.T), near(TURNING)),
    *map(special, BY_UFUNC),
    sample("special_zeta", partial(sp.zeta, 3), floats(1, 0.5, 2), call=partial(funcgrad.scipy.special.zeta, 3)),
    sample("special_count", np.multiply, shaped((2,), arrays((2,), 0, 5, np.int64)), call=lambda x, k: x * count(k)),
]

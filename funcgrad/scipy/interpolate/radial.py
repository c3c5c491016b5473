"""`RBFInterpolator`. From SciPy 1.17 its compiled kernels have twins in Python, which are followed in their place."""

from contextlib import suppress

from funcgrad.scipy.replacements import followed, replaces

with suppress(ImportError, AttributeError):
    from scipy.interpolate import _rbfinterp_np, _rbfinterp_xp

    for _name in "_build_and_solve_system", "compute_interpolation":
        replaces(getattr(_rbfinterp_np, _name))(followed(getattr(_rbfinterp_xp, _name)))

"""`scipy.interpolate`. The objects stay SciPy's, and their methods have stand-ins that read the same attributes."""

import scipy.interpolate as _scipy

from funcgrad.scipy.classes import with_mirrors
from funcgrad.scipy.interpolate import bsplines, cubics, fitpack, fitting, grids, polynomials, radial, tables  # noqa: F401

__getattr__, __dir__ = with_mirrors(
    _scipy,
    *(_scipy.PPoly, _scipy.CubicHermiteSpline, _scipy.CubicSpline, _scipy.PchipInterpolator),
    *(_scipy.Akima1DInterpolator, _scipy.BSpline, _scipy.NdBSpline, _scipy.interp1d, _scipy.RegularGridInterpolator),
    *(_scipy.UnivariateSpline, _scipy.InterpolatedUnivariateSpline, _scipy.LSQUnivariateSpline),
    *(_scipy.RectBivariateSpline, _scipy.RBFInterpolator, _scipy.BarycentricInterpolator, _scipy.KroghInterpolator),
)

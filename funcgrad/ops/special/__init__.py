"""SciPy's special functions, with their slopes. Only `funcgrad.scipy` imports this, so SciPy stays optional."""

from funcgrad.ops.special import distributions, elliptic, error_functions, hypergeometric  # noqa: F401
from funcgrad.ops.special.bessel_functions import spherical, spherical_slope
from funcgrad.ops.special.elementary import lambertw
from funcgrad.ops.special.gamma_and_beta import count, riemann_zeta, zeta
from funcgrad.ops.special.rules import BY_UFUNC, IN_PARTS

__all__ = ["BY_UFUNC", "IN_PARTS", "count", "lambertw", "riemann_zeta", "spherical", "spherical_slope", "zeta"]

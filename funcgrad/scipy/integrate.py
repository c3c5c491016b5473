"""`scipy.integrate`."""

import scipy.integrate

from funcgrad.scipy.odes import odeint, solve_ivp  # noqa: F401
from funcgrad.scipy.quad import *  # noqa: F403
from funcgrad.scipy.replacements import rest_of

__getattr__, __dir__ = rest_of(scipy.integrate)

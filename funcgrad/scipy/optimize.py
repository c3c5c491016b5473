"""`scipy.optimize`."""

import scipy.optimize

from funcgrad.scipy.replacements import rest_of

__getattr__, __dir__ = rest_of(scipy.optimize)

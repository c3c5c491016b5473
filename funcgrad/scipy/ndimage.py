"""`scipy.ndimage`."""

import scipy.ndimage

from funcgrad.scipy.replacements import rest_of

__getattr__, __dir__ = rest_of(scipy.ndimage)

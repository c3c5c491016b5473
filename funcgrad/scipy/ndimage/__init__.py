"""`scipy.ndimage`: filters, and resampling by splines."""

import scipy.ndimage

from funcgrad.scipy.ndimage import filters, ranks, resampling  # noqa: F401
from funcgrad.scipy.replacements import rest_of

__getattr__, __dir__ = rest_of(scipy.ndimage)

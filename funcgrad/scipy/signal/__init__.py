"""`scipy.signal`: convolutions and recursive filters. Much of the rest is array code on top of these and the FFT."""

import scipy.signal

from funcgrad.scipy import fft, ndimage, updates  # noqa: F401
from funcgrad.scipy.replacements import rest_of
from funcgrad.scipy.signal import convolution, filtering  # noqa: F401

__getattr__, __dir__ = rest_of(scipy.signal)

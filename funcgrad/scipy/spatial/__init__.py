"""`scipy.spatial`: distances, neighbours and rotations."""

import scipy.spatial

from funcgrad.scipy.replacements import rest_of
from funcgrad.scipy.spatial import distance, transform, trees  # noqa: F401

__getattr__, __dir__ = rest_of(scipy.spatial)

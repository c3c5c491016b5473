"""`scipy.spatial.transform`. Before SciPy 1.17 a `Rotation` is a compiled object, which cannot hold traced values."""

import inspect

from scipy.spatial import transform as _scipy

from funcgrad.scipy.classes import with_mirrors

if _in_python := inspect.isfunction(_scipy.Rotation.apply):
    from funcgrad.scipy.spatial import rotations  # noqa: F401

__getattr__, __dir__ = with_mirrors(_scipy, *[_scipy.Rotation, _scipy.Slerp] * _in_python)

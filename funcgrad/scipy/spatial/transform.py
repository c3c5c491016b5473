"""`scipy.spatial.transform`. Rotations run SciPy's backend for the array API, which is Python, from SciPy 1.17 on.

Where that backend branches at a special value, its slope there is not that of the function. Those few are ours.
"""

import importlib.util
from typing import Any

import numpy as np
from scipy.spatial import transform

from funcgrad.adaptation import hooks
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import stop_gradient
from funcgrad.scipy import updates  # noqa: F401
from funcgrad.scipy.classes import with_mirrors
from funcgrad.scipy.replacements import followed, replacements, replaces
from funcgrad.scipy.samples import check

_SMALL = 1e-3  # of a squared length, below which a series is exact to rounding


def _from_rotvec(rotvec: Array, degrees: bool = False) -> Array:
    if rotvec.shape[-1:] != (3,):
        raise ValueError(f"Expected `rotvec` to have shape (..., 3), got {rotvec.shape}.")
    half = np.radians(rotvec) / 2 if degrees else rotvec / 2
    square = np.sum(half * half, -1, keepdims=True)
    angle = np.sqrt(np.where(small := square < _SMALL, 1, square))
    sinc = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
    cos = 1 - square / 2 * (1 - square / 12 * (1 - square / 30))
    return np.concatenate([half * np.where(small, sinc, np.sin(angle) / angle), np.where(small, cos, np.cos(angle))], -1)


def _as_rotvec(quat: Array, degrees: bool = False) -> Array:
    quat = hooks.recompiled(_python.as_quat)(quat, canonical=True)
    vector, w = quat[..., :3], quat[..., 3:]
    square = np.sum(vector * vector, -1, keepdims=True)
    length = np.sqrt(np.where(small := square < _SMALL, 1, square))
    series = 1 + square * (1 / 6 + square * (3 / 40 + square * (5 / 112 + square * 35 / 1152)))  # of arcsin(s) / s
    rotvec = 2 * vector * np.where(small, series, np.arctan2(length, w) / length)
    return np.degrees(rotvec) if degrees else rotvec


def _from_matrix(matrix: Array, assume_valid: bool = False) -> Array:
    """The nearest rotation. SciPy skips that projection for an orthogonal matrix, and an SVD has no slope at one."""
    convert = hooks.recompiled(_python.from_matrix)
    if assume_valid:
        return convert(matrix, assume_valid=True)
    held = stop_gradient(matrix)
    check(~(np.linalg.det(held) <= 0), "A rotation matrix must have a positive determinant.")
    u, _, vh = np.linalg.svd(held)
    orthogonal = np.all(np.isclose(held @ held.mT, np.eye(3), atol=1e-12), (-2, -1), keepdims=True)
    quat = found = convert(np.where(orthogonal, held, u @ vh), assume_valid=True)
    for _ in range(2):  # from the answer, two of Newton's steps give its first three derivatives
        rest = hooks.recompiled(_python.as_matrix)(quat).mT @ matrix
        curvature = np.linalg.trace(rest)[..., None, None] * np.eye(3) - (rest + rest.mT) / 2
        turn = np.linalg.solve(curvature, (rest - rest.mT)[..., [2, 0, 1], [1, 2, 0], None])[..., 0]
        quat = hooks.recompiled(_python.compose_quat)(quat, _from_rotvec(turn))
    return found + (quat - stop_gradient(quat))


def _pow(quat: Array, n: Any) -> Array:
    n = array(n).reshape(())
    out = _from_rotvec(n * _as_rotvec(quat))
    return np.where((abs(n) == 1) & (quat[..., 3:] < 0), -out, out)  # there SciPy keeps the quaternion's sign


_classes = []
if importlib.util.find_spec("scipy.spatial.transform._rotation_xp"):
    from scipy.spatial.transform import _rotation_cy as _compiled
    from scipy.spatial.transform import _rotation_xp as _python

    for _ours in (_from_rotvec, _as_rotvec, _from_matrix, _pow):
        for _backend in (_compiled, _python):
            replaces(getattr(_backend, _ours.__name__[1:]))(_ours)
    for _name, _kernel in vars(_compiled).items():
        if type(_kernel) is type(_compiled.apply) and hasattr(_python, _name):
            replacements.setdefault(id(_kernel), followed(getattr(_python, _name)))
    _classes = [transform.Rotation, transform.Slerp]

__getattr__, __dir__ = with_mirrors(transform, *_classes)

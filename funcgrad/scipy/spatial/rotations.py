"""The stand-ins for `Rotation`'s common methods. The others run SciPy's backend for the array API, which is Python.

That backend takes ten times as long to follow, and where it branches at a special value, it has another slope.
"""

from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation, _rotation_cy, _rotation_xp

from funcgrad.core.types import Array
from funcgrad.scipy import updates  # noqa: F401
from funcgrad.scipy.classes import method, mirrors
from funcgrad.scipy.replacements import followed, replacements, replaces
from funcgrad.scipy.samples import doubles
from funcgrad.scipy.spatial import quaternions

_BLANK = vars(Rotation.identity())

for _name, _kernel in vars(_rotation_cy).items():
    if type(_kernel) is type(_rotation_cy.apply) and hasattr(_rotation_xp, _name):
        replacements[id(_kernel)] = followed(getattr(_rotation_xp, _name))


def _quat(self: Any) -> Array:
    return self._quat[0] if self._single else self._quat


def _holding(quat: Array, self: Any = None) -> Any:
    self = object.__new__(mirrors[Rotation]) if self is None else self
    vars(self).update(_BLANK, _quat=np.atleast_2d(quat), _single=quat.ndim == 1, _backend=_rotation_xp)
    return self


def _shaped(x: Any, name: str, *shape: int) -> Array:
    if (x := doubles(x)).shape[-len(shape) :] != shape:
        raise ValueError(f"Expected `{name}` to have shape (..., {', '.join(map(str, shape))}), got {x.shape}.")
    return x


@method(Rotation, "__init__")
def _init(self: Any, quat: Any, normalize: bool = True, copy: bool = True, scalar_first: bool = False) -> None:
    quat = np.roll(_shaped(quat, "quat", 4), -1 if scalar_first else 0, -1)
    _holding(quaternions.normalised(quat) if normalize else quat, self)


@replaces(Rotation.from_quat)
def _from_quat(quat: Any, *, scalar_first: bool = False) -> Any:
    return mirrors[Rotation](quat, scalar_first=scalar_first)


@replaces(Rotation.from_matrix)
def _from_matrix(matrix: Any, *, assume_valid: bool = False) -> Any:
    convert = quaternions.from_orthogonal if assume_valid else quaternions.from_matrix
    return _holding(convert(_shaped(matrix, "matrix", 3, 3)))


@replaces(Rotation.from_rotvec)
def _from_rotvec(rotvec: Any, degrees: bool = False) -> Any:
    rotvec = _shaped(rotvec, "rotvec", 3)
    return _holding(quaternions.from_rotvec(np.radians(rotvec) if degrees else rotvec))


@replaces(Rotation.from_euler)
def _from_euler(seq: str, angles: Any, degrees: bool = False) -> Any:
    angles = np.atleast_1d(doubles(angles))
    return _holding(quaternions.from_euler(seq, np.radians(angles) if degrees else angles))


@method(Rotation, "as_quat")
def _as_quat(self: Any, canonical: bool = False, *, scalar_first: bool = False) -> Array:
    return np.roll(quaternions.canonical(_quat(self)) if canonical else _quat(self), int(scalar_first), -1)


@method(Rotation, "as_rotvec")
def _as_rotvec(self: Any, degrees: bool = False) -> Array:
    rotvec = quaternions.as_rotvec(_quat(self))
    return np.degrees(rotvec) if degrees else rotvec


@method(Rotation, "as_euler")
def _as_euler(self: Any, seq: str, degrees: bool = False, *, suppress_warnings: bool = False) -> Array:
    angles = quaternions.as_euler(_quat(self), seq, warn=not suppress_warnings)
    return np.degrees(angles) if degrees else angles


@method(Rotation, "apply")
def _apply(self: Any, vectors: Any, inverse: bool = False) -> Array:
    matrix, vectors = quaternions.as_matrix(_quat(self)), _shaped(vectors, "vectors", 3)
    transposed = matrix if inverse else matrix.mT
    return vectors @ transposed if matrix.ndim == 2 else np.sum(vectors[..., None] * transposed, -2)


@method(Rotation, "__mul__")
def _compose(self: Any, other: Any) -> Any:
    if not isinstance(other, Rotation):
        return NotImplemented
    return _holding(quaternions.normalised(quaternions.product(_quat(self), _quat(other))))


@method(Rotation, "__pow__")
def _power(self: Any, n: Any, modulus: None = None) -> Any:
    if modulus is not None:
        raise NotImplementedError("modulus not supported")
    quat, n = _quat(self), doubles(n).reshape(())
    out = quaternions.from_rotvec(n * quaternions.as_rotvec(quat))
    return _holding(np.where((abs(n) == 1) & (quat[..., 3:] < 0), -out, out))  # there SciPy keeps the sign


@method(Rotation, "magnitude")
def _magnitude(self: Any) -> Array:
    return np.linalg.norm(quaternions.as_rotvec(_quat(self)), axis=-1)  # whose square is known to be smooth at 0


method(Rotation, "as_matrix")(lambda self: quaternions.as_matrix(_quat(self)))
method(Rotation, "inv")(lambda self: _holding(quaternions.inverse(_quat(self))))

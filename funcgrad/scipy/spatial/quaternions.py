"""Unit quaternions `(x, y, z, w)` along the last axis, and their other forms. All are smooth at the identity."""

import functools
import re
import warnings

import numpy as np

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import is_abstract, plain
from funcgrad.ops.casts import stop_gradient
from funcgrad.scipy.samples import check

_SMALL = 1e-3  # of a squared length, below which a series is exact to rounding
_LOCKED = 1e-7  # how near the middle Euler angle must be to its end for the outer two to merge
_CYCLES = [0, 1, 2], [1, 2, 0], [2, 0, 1]


def _parts(quat: Array) -> list[Array]:
    return [quat[..., i] for i in range(4)]


def normalised(quat: Array) -> Array:
    square = np.sum(quat * quat, -1, keepdims=True)
    check(square != 0, "Found zero norm quaternions in `quat`.")
    return quat / np.sqrt(square)


def canonical(quat: Array) -> Array:
    """Of `quat` and `-quat`, the one in which the first of w, x, y and z that is not 0 is positive."""
    negative = np.sum(np.sign(stop_gradient(quat)) * [4, 2, 1, 8], -1, keepdims=True) < 0
    return np.where(negative, -quat, quat)


def inverse(quat: Array) -> Array:
    return quat * np.array([-1.0, -1.0, -1.0, 1.0])


def product(first: Array, second: Array) -> Array:
    p, q = _parts(first), _parts(second)
    vector = [p[3] * q[i] + q[3] * p[i] + (p[j] * q[k] - p[k] * q[j]) for i, j, k in _CYCLES]
    return np.stack([*vector, p[3] * q[3] - p[0] * q[0] - p[1] * q[1] - p[2] * q[2]], -1)


def as_matrix(quat: Array) -> Array:
    q, entries = _parts(quat), {}
    squares = [part * part for part in q]
    for i, j, k in _CYCLES:
        even, odd = q[i] * q[j], q[k] * q[3]
        entries[i, i] = squares[3] + squares[i] - squares[j] - squares[k]
        entries[i, j], entries[j, i] = 2 * (even - odd), 2 * (even + odd)
    return np.stack([entries[place] for place in np.ndindex(3, 3)], -1).reshape(*quat.shape[:-1], 3, 3)


def _skew_part(matrix: Array) -> Array:
    return (matrix - matrix.mT)[..., _CYCLES[2], _CYCLES[1]]


def from_orthogonal(matrix: Array) -> Array:
    """The entries give `4 * outer(quat, quat)`, whose row with the largest diagonal entry has the least rounding."""
    trace, skew = np.linalg.trace(matrix)[..., None], _skew_part(matrix)
    upper = np.concatenate([matrix + matrix.mT + (1 - trace[..., None]) * np.eye(3), skew[..., None]], -1)
    outer = np.concatenate([upper, np.concatenate([skew, 1 + trace], -1)[..., None, :]], -2)
    best = np.argmax(np.concatenate([np.linalg.diagonal(matrix), trace], -1), -1, keepdims=True)
    return normalised(np.take_along_axis(outer, best[..., None], -2)[..., 0, :])


def from_matrix(matrix: Array) -> Array:
    """The nearest rotation. An SVD finds it, but has no slope at an orthogonal matrix."""
    held = stop_gradient(matrix)
    check(~(np.linalg.det(held) <= 0), "A rotation matrix must have a positive determinant.")
    u, _, vh = np.linalg.svd(held)
    orthogonal = np.all(np.isclose(held @ held.mT, np.eye(3), atol=1e-12), (-2, -1), keepdims=True)
    quat = found = from_orthogonal(np.where(orthogonal, held, u @ vh))
    for _ in range(2):  # from the answer, two of Newton's steps give its first three derivatives
        rest = as_matrix(quat).mT @ matrix
        curvature = np.linalg.trace(rest)[..., None, None] * np.eye(3) - (rest + rest.mT) / 2
        quat = product(quat, from_rotvec(np.linalg.solve(curvature, _skew_part(rest)[..., None])[..., 0]))
    return found + (quat - stop_gradient(quat))


def from_rotvec(rotvec: Array) -> Array:
    half = rotvec / 2
    square = np.sum(half * half, -1, keepdims=True)
    angle = np.sqrt(np.where(small := square < _SMALL, 1, square))
    sinc = np.where(small, 1 - square / 6 * (1 - square / 20 * (1 - square / 42)), np.sin(angle) / angle)
    cos = np.where(small, 1 - square / 2 * (1 - square / 12 * (1 - square / 30)), np.cos(angle))
    return np.concatenate([half * sinc, cos], -1)


def as_rotvec(quat: Array) -> Array:
    quat = canonical(quat)
    vector, w = quat[..., :3], quat[..., 3:]
    square = np.sum(vector * vector, -1, keepdims=True)
    length = np.sqrt(np.where(small := square < _SMALL, 1, square))
    series = 1 + square * (1 / 6 + square * (3 / 40 + square * (5 / 112 + square * 35 / 1152)))  # of arcsin(s) / s
    return 2 * vector * np.where(small, series, np.arctan2(length, w) / length)


def _axes(seq: str) -> list[int]:
    if not re.fullmatch("[xyz]{1,3}|[XYZ]{1,3}", seq) or re.search(r"(.)\1", seq):
        raise ValueError(f"Expected up to 3 axes from 'xyz' or from 'XYZ', with no two in a row alike, got {seq!r}.")
    return ["xyz".index(name) for name in seq.lower()]


def from_euler(seq: str, angles: Array) -> Array:
    axes, unit = _axes(seq), np.eye(4)
    if angles.shape[-1] != len(axes):
        raise ValueError(f"Expected the last axis of `angles` to have {len(axes)} entries, got shape {angles.shape}.")
    turns = np.sin(angles / 2)[..., None] * unit[axes] + np.cos(angles / 2)[..., None] * unit[3]
    return functools.reduce(product, [*np.moveaxis(turns, -2, 0)][:: 1 if seq.isupper() else -1])


def as_euler(quat: Array, seq: str, warn: bool) -> Array:
    """The quaternion of a sequence such as xyx is two plane vectors, at half the sum and the difference of the outer
    angles. A quarter turn brings a sequence such as xyz to that form."""
    if len(axes := _axes(seq)) != 3:
        raise ValueError(f"Expected 3 axes, got {seq!r}.")
    order = -1 if seq.isupper() else 1  # an intrinsic sequence is the extrinsic one backward
    i, j, last = axes[::order]
    q, parity = _parts(quat), 1 if (j - i) % 3 == 1 else -1
    a, b, c, d = q[3], q[i], q[j], parity * q[3 - i - j]
    if last != i:
        a, b, c, d = a - c, b + d, c + a, d - b
    middle, mean, gap = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b)), np.arctan2(b, a), np.arctan2(d, c)
    # In a lock only one of the two is defined. The other is chosen so that the caller's third angle is 0.
    folded, straight = middle <= _LOCKED, middle >= np.pi - _LOCKED
    mean, gap = np.where(straight, -order * gap, mean), np.where(folded, -order * mean, gap)
    if warn and not is_abstract(folded) and np.any(plain(folded | straight)):
        warnings.warn("Gimbal lock detected, so the third angle is set to zero.", stacklevel=2)
    angles = [mean - gap, middle, mean + gap] if last == i else [mean - gap, middle - np.pi / 2, parity * (mean + gap)]
    out = np.stack(angles[::order], -1)
    return np.where(out > np.pi, out - 2 * np.pi, np.where(out < -np.pi, out + 2 * np.pi, out))

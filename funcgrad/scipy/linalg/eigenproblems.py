"""Eigenvalues and eigenvectors, in the order and with the signs that SciPy's algorithms give."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import scipy.linalg

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array, ArrayType
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import concrete, stretched
from funcgrad.numpy.routines.linear_algebra import eigenvalues
from funcgrad.ops import linalg
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.ops.linalg import adjoint, conjugate, hermitian
from funcgrad.scipy.linalg.arguments import by_scipy, inexact, require_regular, square
from funcgrad.scipy.linalg.banded import hermitian_band
from funcgrad.scipy.linalg.factorisations import substituted
from funcgrad.scipy.replacements import replaces

_STANDARD_DRIVERS = {"gv": "ev", "gvd": "evd", "gvx": "evx"}  # what each runs on the reduced problem
_SELECTIONS = {"a": "a", "all": "a", 0: "a", "v": "v", "value": "v", 1: "v", "i": "i", "index": "i", 2: "i"}


@dataclasses.dataclass(frozen=True)
class _Subset:
    """Which eigenvalues are wanted: all ("a"), those in a range of indices ("i"), or those in an interval ("v")."""

    kind: str = "a"
    bounds: Any = None

    @classmethod
    def of(cls, select: Any, bounds: Any, size: int) -> "_Subset":
        kind = _SELECTIONS.get(select.lower() if isinstance(select, str) else select)
        if kind == "a":
            return cls()
        if kind is None:
            raise ValueError(f"Unknown select {select!r}.")
        low, high = (concrete(x, "a range of eigenvalues", "Pass constants.") for x in bounds)
        if not (0 <= low <= high < size if kind == "i" else low < high):
            raise ValueError(f"{(low, high)} is no range of eigenvalues for a matrix of {size} rows.")
        return cls(kind, (int(low), int(high)) if kind == "i" else (float(low), float(high)))

    def places(self, values: Array) -> slice:
        if self.kind != "v":
            return slice(self.bounds[0], self.bounds[1] + 1) if self.bounds else slice(None)
        if values.ndim > 1:
            dispatch.refuse("an interval of eigenvalues for a stack of matrices", "Choose them by index.")
        counts = (np.sum(values <= bound) for bound in self.bounds)
        return slice(*(int(concrete(n, "an interval of eigenvalues", "Choose them by index.")) for n in counts))


def _dense(a: np.ndarray, lower: bool, subset: _Subset, driver: Any) -> Any:
    index, value = (subset.bounds if subset.kind == kind else None for kind in "iv")
    return scipy.linalg.eigh(
        a, lower=lower, check_finite=False, subset_by_index=index, subset_by_value=value, driver=driver
    )


def _tridiagonal(a: np.ndarray, lower: bool, subset: _Subset, driver: Any) -> Any:
    return scipy.linalg.eigh_tridiagonal(
        np.diag(a), np.diag(a, -1), False, subset.kind, subset.bounds, False, 0, driver
    )


def _banded(a: np.ndarray, lower: bool, subset: _Subset, width: int) -> Any:
    rows = [np.pad(np.diag(a, -k), (0, k)) if lower else np.pad(np.diag(a, k), (k, 0)) for k in range(width)]
    return scipy.linalg.eig_banded(rows if lower else rows[::-1], lower, select=subset.kind, select_range=subset.bounds)


@dataclasses.dataclass(frozen=True)
class _Routine:
    """A whole decomposition, as slopes need, in which the wanted vectors are SciPy's own."""

    solve: Callable[..., Any]
    subset: _Subset
    option: Any

    def __call__(self, a: np.ndarray, triangle: Literal["L", "U"]) -> list[np.ndarray]:
        values, vectors = np.empty(a.shape[:-1], a.real.dtype), np.empty(a.shape, a.dtype)
        for which in np.ndindex(a.shape[:-2]):
            w, v = self.solve(a[which], triangle == "L", self.subset, self.option)
            if len(w) == a.shape[-1]:
                values[which], vectors[which] = w, v
                continue
            values[which], vectors[which] = np.linalg.eigh(a[which], triangle)
            wanted = vectors[which][:, self.subset.places(values[which])]
            if wanted.shape == v.shape:  # or rounding has taken a value across the end of the interval
                wanted[...] = v
        return [values, vectors]


def _symmetric(routine: _Routine, a: Array, lower: bool, values_only: bool) -> Any:
    triangle = "L" if lower else "U"
    if values_only:
        values = eigenvalues.eigvalsh(a, triangle)
        return values[..., routine.subset.places(values)]
    native = routine.solve is _dense and routine.option == "evd"  # the algorithm of NumPy's
    values, vectors = eigenvalues.eigh_by(np.linalg.eigh if native else routine, a, triangle)
    if routine.subset.kind == "a":
        return values, vectors
    places = routine.subset.places(values)
    return values[..., places], vectors[..., places]


@replaces(scipy.linalg.eigh)
def eigh(
    a: Any, b: Any = None, *, lower: bool = True, eigvals_only: bool = False, overwrite_a: bool = False,
    overwrite_b: bool = False, type: int = 1, check_finite: bool = True, subset_by_index: Any = None,
    subset_by_value: Any = None, driver: str | None = None,
) -> Any:  # fmt: skip
    a = square(a, check_finite)
    ranges = {kind: x for kind, x in (("i", subset_by_index), ("v", subset_by_value)) if x is not None}
    subset = _Subset.of(kind := next(iter(ranges), "a"), ranges.get(kind), a.shape[-1])
    # SciPy checks the options, on a matrix of one entry.
    trial = {"subset_by_index": (0, 0)} if "i" in ranges else {}
    scipy.linalg.eigh(
        [[1]], b if b is None else [[1]], type=type, driver=driver, subset_by_value=subset_by_value, **trial
    )
    if b is None:
        return _symmetric(_Routine(_dense, subset, driver), a, lower, eigvals_only)
    a, low = hermitian(a, lower), np.linalg.cholesky(hermitian(square(b, check_finite), lower))
    reduced = substituted(low, adjoint(substituted(low, a, True)), True) if type == 1 else adjoint(low) @ a @ low
    routine = _Routine(_dense, subset, _STANDARD_DRIVERS[driver or ("gvx" if ranges else "gvd")])
    out = _symmetric(routine, reduced, lower, eigvals_only)
    return out if eigvals_only else (out[0], low @ out[1] if type == 3 else substituted(low, out[1], True, "C"))


@replaces(scipy.linalg.eigvalsh)
def eigvalsh(a: Any, b: Any = None, **options: Any) -> Array:
    return eigh(a, b, eigvals_only=True, **options)


@replaces(scipy.linalg.eigh_tridiagonal)
def eigh_tridiagonal(
    d: Any, e: Any, eigvals_only: bool = False, select: Any = "a", select_range: Any = None, check_finite: bool = True,
    tol: float = 0.0, lapack_driver: str = "auto",
) -> Any:  # fmt: skip
    """The values are as accurate as can be, which meets any `tol`."""
    d, e = inexact(d, e, check_finite=check_finite)
    if d.dtype.kind == "c" or not d.ndim or e.shape[-1:] != (d.shape[-1] - 1,):
        raise ShapeError(f"eigh_tridiagonal needs real d and e, with e one shorter. It got {d.shape} and {e.shape}.")
    size, below = d.shape[-1], np.pad(e, [(0, 0)] * (e.ndim - 1) + [(0, 1)])
    a = np.where(
        np.eye(size, dtype=bool), d[..., None, :], np.where(np.eye(size, k=-1, dtype=bool), below[..., None, :], 0)
    )
    return _symmetric(
        _Routine(_tridiagonal, _Subset.of(select, select_range, size), lapack_driver), a, True, eigvals_only
    )


@replaces(scipy.linalg.eig_banded)
def eig_banded(
    a_band: Any, lower: bool = False, eigvals_only: bool = False, overwrite_a_band: bool = False, select: Any = "a",
    select_range: Any = None, max_ev: int = 0, check_finite: bool = True,
) -> Any:  # fmt: skip
    (band,) = inexact(a_band, check_finite=check_finite)
    if band.dtype.kind == "c" and not eigvals_only:
        dispatch.refuse("the vectors of eig_banded for a complex matrix", "Use eigh of the whole matrix.")
    whole, (width, size) = hermitian_band(band, lower), band.shape[-2:]
    rows = np.arange(size)[:, None] - np.arange(size) + width - 1
    a = np.where((rows >= 0) & (rows < 2 * width - 1), whole[..., rows % (2 * width - 1), np.arange(size)], 0)
    routine = _Routine(_banded, _Subset.of(select, select_range, size), min(width, size))
    return _symmetric(routine, a, lower, eigvals_only)


def _signed_like(reference: Array, vectors: Array) -> Array:
    return np.where(np.real(np.sum(conjugate(reference) * vectors, -2, keepdims=True)) < 0, -vectors, vectors)


def _order_like(reference: Array, values: Array) -> Array:
    """The permutation of `values` that gives `reference`. Both are sorted along a direction that separates pairs."""
    ours, theirs = (np.argsort(np.real(x) + 0.618 * np.imag(x), -1) for x in (values, reference))
    return np.take_along_axis(ours, np.argsort(theirs, -1), -1)


def _generalised(a: Array, b: Array, right: bool) -> tuple[Array, Array]:
    stack, wide = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), np.promote_types(a.dtype, np.complex64)
    a, b = (stretched(x, stack + a.shape[-2:]) for x in (a, b))
    quotient = linalg.solve(b, a, on_failure="nan")
    message = "eig: b is singular, so some eigenvalues are infinite. Swap a and b, and take reciprocals."
    values, vectors = eigenvalues.eig(require_regular(quotient, np.isfinite(quotient), message))
    types = [ArrayType(a.shape[-1:], wide), *[ArrayType(a.shape[-2:], wide)] * right]
    theirs = by_scipy(scipy.linalg.eig, types, {"a": a, "b": b}, right=right)
    order = _order_like(theirs[0], stop_gradient(values))
    values, vectors = np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)
    if not right:
        return values, vectors
    # No rule fixes the phase that the QZ algorithm gives a complex vector, so its slope is unknown.
    phase = np.sign(np.sum(stop_gradient(conjugate(vectors)) * theirs[1], -2, keepdims=True))
    known = (np.imag(stop_gradient(values))[..., None, :] == 0) & (a.dtype.kind != "c")
    vectors = cast(vectors * np.where(phase == 0, 1, phase), vectors.dtype)
    with np.errstate(all="ignore"):  # the root is 0, with an infinite slope
        return values, np.where(known, vectors, vectors + np.sqrt(vectors - stop_gradient(vectors)))


@replaces(scipy.linalg.eig)
def eig(
    a: Any, b: Any = None, left: bool = False, right: bool = True, overwrite_a: bool = False, overwrite_b: bool = False,
    check_finite: bool = True, homogeneous_eigvals: bool = False,
) -> Any:  # fmt: skip
    if b is not None and (left or homogeneous_eigvals):
        dispatch.refuse("scipy.linalg.eig with b and left or homogeneous_eigvals", "Use eig(solve(b, a), ...).")
    a, *other = (square(x, False) for x in inexact(a, *[b] * (b is not None), check_finite=check_finite))
    wide = np.promote_types(a.dtype, np.complex64)
    values, vectors = _generalised(a, other[0], right) if other else eigenvalues.eig(a)
    values, outs = cast(values, wide), []
    if a.dtype.kind == "f" and eigenvalues.known_real(values):
        vectors = cast(vectors, a.dtype)
    if left:
        (theirs,) = by_scipy(scipy.linalg.eig, [ArrayType(a.shape[-2:], wide)], {"a": a}, left=True, right=False)
        outs.append(_left_vectors(vectors, theirs))
    if homogeneous_eigvals:
        values = np.stack([values, np.ones_like(values)], -2)
    return (values, *outs, *[vectors] * bool(right)) if left or right else values


def _left_vectors(right: Array, theirs: Array) -> Array:
    """Each has unit length, and LAPACK makes its largest entry real."""
    vectors = adjoint(linalg.inv(right))
    largest = np.take_along_axis(vectors, np.argmax(abs(theirs), -2, keepdims=True), -2)
    return _signed_like(theirs, vectors / (np.sign(largest) * np.linalg.norm(vectors, axis=-2, keepdims=True)))


@replaces(scipy.linalg.eigvals)
def eigvals(
    a: Any, b: Any = None, overwrite_a: bool = False, check_finite: bool = True, homogeneous_eigvals: bool = False
) -> Array:
    return eig(a, b, right=False, check_finite=check_finite, homogeneous_eigvals=homogeneous_eigvals)

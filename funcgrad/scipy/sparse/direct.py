"""`spsolve`, `splu` and their kin. One factorisation serves a solve, its derivatives and any later solves."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
import scipy.sparse
from scipy.sparse import issparse, linalg

from funcgrad.core import tree
from funcgrad.core.constants import fingerprint
from funcgrad.core.errors import ConvergenceError, ShapeError, user_source
from funcgrad.core.graph import hashable
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import cast
from funcgrad.ops.checks import require
from funcgrad.scipy.replacements import Function, for_methods, holds_traced, replaces, stand_in
from funcgrad.scipy.sparse import algebra
from funcgrad.scipy.sparse.dense import as_array
from funcgrad.scipy.sparse.entries import Entries, Outline, entries_of, take
from funcgrad.scipy.sparse.linear_maps import Constant, Stored
from funcgrad.scipy.sparse.matrices import TracedSparse
from funcgrad.scipy.sparse.solving import Role, Solver, solve
from funcgrad.transforms.residuals import MAX_KEPT, Shelf

_MAX_KEPT_ENTRIES = 2**25  # of the factors that one solve in a loop or a batch keeps for the backward pass
_NARROW, _FULL = 8, 100  # a bandwidth, and a number of entries in a row
_SINGULAR = "Check for empty rows, for NaN, and for a missing boundary condition."


def _largest(x: np.ndarray) -> np.ndarray:
    return np.max(abs(x), 0, initial=0)


def _tuned(matrix: Any) -> dict[str, Any]:
    """SuperLU's options for a CSC matrix, where others than the defaults are sure to be quicker."""
    counts, small_panels = np.diff(matrix.indptr), {"panel_size": 2, "relax": 2}
    if not 0 < counts.min() <= counts.max() <= _FULL:
        return {}
    if np.max(abs(matrix.indices - np.repeat(np.arange(len(counts)), counts))) <= _NARROW:
        return {"permc_spec": "NATURAL", **small_panels}
    # A diagonal that dominates each column holds every pivot, so an ordering for `A + A.T` leaves the least fill.
    dominant = np.all(2.001 * abs(matrix.diagonal()) >= np.add.reduceat(abs(matrix.data), matrix.indptr[:-1]))
    if not dominant or np.bincount(matrix.indices).max() > _FULL:
        return {}
    return {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.5, "options": {"SymmetricMode": True}, **small_panels}


class _Inexact(Stored):
    def tangent(self, *args: Any) -> NoReturn:
        dispatch.refuse("spilu, except as a solver's preconditioner,", "Its factors are not exact. Use splu.")

    cotangents = tangent  # type: ignore[assignment]


class Direct(Solver):
    """SuperLU. Its operand is the matrix's values, by which it finds their factorisation again."""

    def __init__(self, name: str, entries: Entries, **options: Any) -> None:
        self.name, self.linear, self.source = (
            name,
            (_Inexact if name == "spilu" else Stored)(Outline(entries)),
            user_source(),
        )
        self.options = {key: x for key, x in options.items() if x is not None}
        self.key = name, self.linear, hashable(self.options), self.source
        self.by_rows = entries.format == "csr"  # its transpose is then factorised, as in `spsolve`
        self.shelf, self.room = Shelf(), 1  # for the factors of a whole batch, if they are not too large

    def factorise(self, values: np.ndarray) -> Any:
        matrix = self.linear.for_scipy([values], self.by_rows).copy()
        try:
            if self.name == "spilu":
                return linalg.spilu(matrix, **self.options)
            return linalg.splu(matrix, **(self.options or _tuned(matrix)))
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            raise ConvergenceError(f"{self.name}: the matrix is singular. {_SINGULAR}", self.source) from None

    def run(self, columns: np.ndarray, operands: Sequence[np.ndarray], role: Role, examples: int) -> np.ndarray:
        values, transposed = np.ascontiguousarray(operands[0]), Role.TRANSPOSED in role
        key, make = fingerprint(values), lambda: self.factorise(values)
        lu = self.shelf.get(key, make, take=Role.LAST in role, room=self.room)
        x = lu.solve(columns, trans := "NT"[transposed != self.by_rows])
        # Rounding can hide a zero pivot. The solution is then huge, and a step of refinement changes it utterly.
        huge = np.finfo(x.dtype).eps * _largest(values) * _largest(x) > 1e-6 * _largest(columns)
        if huge.any() and self.name != "spilu":
            step = lu.solve(columns - self.linear.for_scipy(operands, transposed) @ x, trans)
            if np.any(huge & (_largest(step) > 0.02 * _largest(x))):
                message = f"{self.name}: the matrix is singular to the precision of {x.dtype}. {_SINGULAR}"
                raise ConvergenceError(message, self.source)
        limit = min(MAX_KEPT, 1 + _MAX_KEPT_ENTRIES // lu.nnz)
        self.room = min(max(self.room, examples), limit)
        if Role.FOLLOWED in role:
            self.shelf.put(key, lu, limit)
        return x


class Factored(Solver):
    """A factorisation that SciPy has made of a constant matrix. It has no operands."""

    name, linear = "SuperLU.solve", Constant()

    def __init__(self, lu: Any) -> None:
        self.key = self.lu = lu

    def run(self, columns: np.ndarray, operands: Sequence[np.ndarray], role: Role, examples: int) -> np.ndarray:
        return self.lu.solve(columns, "NT"[Role.TRANSPOSED in role])


def float_dtype(*dtypes: Any) -> np.dtype:
    return np.result_type(*dtypes, np.float32)


def _square(name: str, A: Any) -> Entries:
    entries = entries_of(as_array(A))
    if len(entries.shape) != 2 or entries.shape[0] != entries.shape[1]:
        raise ShapeError(f"{name} needs a square matrix, but this one has shape {entries.shape}.")
    entries = entries.asformat("csr" if entries.format == "csr" else "csc").summed()
    return entries.astype(float_dtype(entries.values.dtype))


def _right_side(name: str, b: Any, size: int) -> Array:
    b = array(b.toarray() if issparse(b) else as_array(b))
    if b.ndim not in (1, 2) or len(b) != size:
        raise ShapeError(f"{name}: a right side of shape {b.shape} does not fit a matrix of shape {(size, size)}.")
    return b


def _solved(name: str, entries: Entries, b: Array, **options: Any) -> Array:
    dtype = float_dtype(entries.values.dtype, b.dtype)
    return solve(Direct(name, entries, **options), cast(b, dtype), [cast(entries.values, dtype)])


@replaces(linalg.spsolve)
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    entries = _square("spsolve", A)
    x = _solved("spsolve", entries, _right_side("spsolve", b, entries.shape[0]), permc_spec=permc_spec)
    if x.shape[1:] in ((), (1,)):
        return x.reshape(-1)
    return TracedSparse.of(entries_of(x).styled(entries.old_style).asformat(entries.format)) if issparse(b) else x


@replaces(linalg.inv)
def inv(A: Any) -> Any:
    entries = _square("inv", A)
    x = _solved("inv", entries, np.eye(entries.shape[0], dtype=entries.values.dtype))
    return TracedSparse.of(entries_of(x).styled(entries.old_style).asformat(entries.format))


@replaces(linalg.spsolve_triangular)
def spsolve_triangular(
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    entries = _square(name := "spsolve_triangular", A)
    offsets = np.subtract(*entries.coords) * (1 if lower else -1)
    b = _right_side(name, b, entries.shape[0])
    if np.any(offsets < 0):  # SciPy's result would be meaningless
        message = f"{name}: the matrix is not {'lower' if lower else 'upper'} triangular. Apply tril or triu first."
        triangular = np.all(take(entries.values, np.flatnonzero(offsets < 0)) == 0)
        b = require(b, triangular, error=ShapeError, message=message, source=user_source())
    entries = entries.where(offsets >= bool(unit_diagonal))
    if unit_diagonal:
        identity = scipy.sparse.eye_array(entries.shape[0], dtype=entries.values.dtype)
        entries = algebra.on_union(np.add, entries, entries_of(identity))
    return _solved(name, entries, b, permc_spec="NATURAL", diag_pivot_thresh=0)


def _with_factors(solver: Solver, operands: Sequence[Array], dtype: np.dtype, b: Array, trans: str) -> Array:
    if trans not in ("N", "T", "H"):
        raise ValueError(f"{solver.name}: trans must be 'N', 'T' or 'H', but it is {trans!r}.")
    if not np.can_cast(b.dtype, dtype):
        raise TypeError(f"{solver.name}: the factors of a {dtype} matrix cannot take a right side of {b.dtype}.")
    flip = np.conjugate if trans == "H" else lambda x: x
    return flip(solve(solver, flip(cast(b, dtype)), operands, Role.VALUE if trans == "N" else Role.TRANSPOSED))


class Factors:
    """Stands for a `SuperLU`. A traced matrix is factorised when its values are known, at the first solve."""

    __class__ = property(lambda self: linalg.SuperLU)

    def __init__(self, name: str, A: Any, **options: Any) -> None:
        entries = _square(name, A).asformat("csc").copy()
        self._solver, self._values, self._lu, self.shape = (
            Direct(name, entries, **options),
            entries.values,
            None,
            entries.shape,
        )
        if not is_traced(self._values):
            self._lu = getattr(linalg, name)(A, **options)
            self._solver.shelf.get(fingerprint(self._values), lambda: self._lu)

    def solve(self, rhs: Any, trans: str = "N") -> Array:
        if self._lu and not holds_traced(rhs, self._values):
            return self._lu.solve(rhs, trans)
        b = _right_side(self._solver.name, rhs, self.shape[0])
        return _with_factors(self._solver, [self._values], self._values.dtype, b, trans)

    def _to_leaves(self) -> tuple[list[Array], Hashable]:
        return [self._values], (self._solver, self._lu, self.shape)

    @classmethod
    def _from_leaves(cls, static: Any, leaves: Sequence[Array]) -> "Factors":
        factors = object.__new__(cls)
        (factors._values,), (factors._solver, factors._lu, factors.shape) = leaves, static
        return factors

    def __funcgrad_reaches__(self) -> tuple[Any, ...]:
        return (self._values,)

    def __getattr__(self, name: str) -> Any:
        if name not in ("L", "U", "perm_r", "perm_c", "nnz"):
            raise AttributeError(f"'SuperLU' object has no attribute '{name}'")
        if self._lu is None:
            repair = "Use .solve, and for a determinant np.linalg.slogdet(A.toarray())."
            dispatch.refuse(f"the .{name} of {self._solver.name}", repair)
        return getattr(self._lu, name)


tree.register(Factors, Factors._to_leaves, Factors._from_leaves)  # so that it can be a residual


def _factorising(name: str) -> Function:
    """Within a transform even a constant matrix gets `Factors`, since a right side may be traced."""
    original = getattr(linalg, name)

    def factorise(*args: Any, **kwargs: Any) -> Factors:
        return Factors(name, **inspect.signature(original).bind(*args, **kwargs).arguments)

    return replaces(original, solver=True)(factorise)


_factorising("splu")
_factorising("spilu")
replaces(linalg.factorized, solver=True)(lambda A: Factors("splu", A).solve)


def _for_method(method: Any) -> Function | None:
    if type(lu := method.__self__) is not linalg.SuperLU:
        return None

    def traceable(rhs: Any, trans: str = "N") -> Array:
        dtype = lu.solve(np.zeros((lu.shape[0], 0), bool)).dtype
        return _with_factors(Factored(lu), [], dtype, _right_side(Factored.name, rhs, lu.shape[0]), trans)

    return stand_in(method, traceable)


for_methods.append(_for_method)

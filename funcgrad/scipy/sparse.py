"""`scipy.sparse`: a constant sparse matrix times a traced array.

SciPy's `A @ x` hands `x` straight to compiled code, so no protocol sees it: `fg.adapt` or `matmul` must.
"""

import functools
import operator
from types import MethodType
from typing import Any

import numpy as np
import scipy.sparse

from funcgrad.core.errors import ShapeError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import dispatch
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.ops.indexing import add_at, getitem
from funcgrad.scipy.replacements import Function, for_methods, rest_of, stand_in

__getattr__, __dir__ = rest_of(scipy.sparse)


def _times(matrix: Any, x: Any) -> Array:
    """Each stored entry scales a row of `x` and adds it to a row of the result."""
    entries, x = matrix.tocoo(), array(x)
    if matrix.ndim != 2 or x.ndim not in (1, 2):
        dispatch.refuse(f"a sparse array of shape {matrix.shape} times one of shape {x.shape}")
    if len(x) != matrix.shape[1]:
        raise ShapeError(f"matmul: a sparse matrix of shape {matrix.shape} does not fit an array of shape {x.shape}.")
    weights, x = promoted((entries.data if x.ndim == 1 else entries.data[:, None], x))
    terms = weights * getitem(x, entries.col.astype(np.intp), index=())
    return add_at(np.zeros((matrix.shape[0], *x.shape[1:]), x.dtype), terms, entries.row.astype(np.intp), index=())


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, where one may be a sparse matrix or array and the other traced."""
    if scipy.sparse.issparse(a) and first_traced([b]) is not None:
        return _times(a, b)
    if scipy.sparse.issparse(b) and first_traced([a]) is not None:
        return _times(b.T, array(a).T).T
    return operator.matmul(a, b)


def _for_method(method: MethodType) -> Function | None:
    matrix, name = method.__self__, getattr(method, "__name__", "")
    if not scipy.sparse.issparse(matrix):
        return None
    if not isinstance(matrix, scipy.sparse.sparray):  # an old-style matrix, whose `*` is the matrix product
        name = name.replace("mul__", "matmul__") if name in ("__mul__", "__rmul__") else name
    if name in ("dot", "__matmul__"):
        return stand_in(method, functools.partial(_times, matrix))
    return stand_in(method, lambda x: matmul(array(x), matrix)) if name == "__rmatmul__" else None


for_methods.append(_for_method)

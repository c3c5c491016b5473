"""`xpx.at(x)[index].set(y)` and its kin, by which SciPy's code for the array API updates an array."""

import contextlib
from typing import Any

from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import array
from funcgrad.numpy.arrays.untraced import first_traced
from funcgrad.numpy.arrays.views import as_array
from funcgrad.ops.casts import attach
from funcgrad.scipy.classes import method


def _updated(self: Any, kind: Any, in_place: Any, out_of_place: Any, y: Any, /, copy: Any, xp: Any) -> Array:
    """Callers use the result unless they forbid a copy, so a plain array can give way to a traced one."""
    x, index = self._x, self._idx
    if copy is not False:
        x = as_array(attach(array(x), first_traced([x, y, index])))
    x[index] = out_of_place(x[index], y) if out_of_place else y
    return x


with contextlib.suppress(ImportError, AttributeError):
    from scipy._lib.array_api_extra import at

    method(at, "_op")(_updated)

"""Complex arrays at the borders of real code: as arguments, results and the operands of calls to Python."""

from typing import Any, NamedTuple

import numpy as np

from funcgrad.compiler.complexes.splitting import PART_DTYPES
from funcgrad.compiler.ir.arrays import Lazy, View, c_strides
from funcgrad.compiler.lowering.stacks import Stacks
from funcgrad.core.types import ArrayType, Shape


class Pair(NamedTuple):
    """A complex array as two real ones."""

    real: Any
    imag: Any

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self.real.dtype, np.complex64)


def _interleaved(of: Any) -> ArrayType:
    return ArrayType((*of.shape, 2), PART_DTYPES[of.dtype])


def _parts(x: View) -> Pair:
    return Pair(*(View(x.buffer, x.shape[:-1], x.strides[:-1], x.offset + i) for i in range(2)))


def whole(x: View | Pair) -> View:
    """The memory of an array from `empty` or `argument`. A complex one has its parts along a last axis."""
    return View(x.real.buffer, shape := (*x.shape, 2), c_strides(shape)) if isinstance(x, Pair) else x


def joined(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Such memory as NumPy should see it."""
    return x.view(dtype)[..., 0] if dtype.kind == "c" else x


class Pairs(Stacks):
    """Complex memory is laid out as NumPy's is, and each part is a strided view of it."""

    def argument(self, of: ArrayType) -> Any:
        return _parts(super().argument(_interleaved(of))) if of.dtype.kind == "c" else super().argument(of)

    def empty(self, of: Any) -> Any:
        return _parts(super().empty(_interleaved(of))) if of.dtype.kind == "c" else super().empty(of)

    def store_result(self, dest: Any, value: Any) -> None:
        for part_dest, part in zip(dest, value, strict=True) if type(dest) is Pair else [(dest, value)]:
            super().store_result(part_dest, part)

    def laid_out(self, x: Lazy | Pair) -> View:
        """Memory that holds `x`, for NumPy to read."""
        if not isinstance(x, Pair):
            return self.materialise(x)
        out = self.empty(x)
        self.store(out.real, x.real)
        self.store(out.imag, x.imag)
        return whole(out)

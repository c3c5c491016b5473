"""Fourier transforms as real matrix products, by the four-step method.

A transform of length `r * m` is `m` of length `r`, a product with twiddle factors, a transpose, and `r` of length `m`.
The transformed axis comes first, so that each stage is one wide product.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from funcgrad.compiler.complexes.elementary import Complex, multiply
from funcgrad.control.scan import scan_p
from funcgrad.core.types import Array, type_of
from funcgrad.transforms.staging import derive

LONGEST = 1 << 13  # past this length NumPy's own work hides the cost of calling it
_MAX_RADIX, _MAX_PRIME = 16, 127
_BLOCK = 1 << 11  # the entries that go through all the stages together, which then stay in cache


def _roots(steps: np.ndarray, n: int, dtype: np.dtype) -> Complex:
    """`exp(2πi steps / n)`. The angle is reduced in integers, so quarter turns are exact."""
    quarters = (8 * steps + n) // (2 * n)
    roots = np.exp(0.5j * np.pi * ((4 * steps - quarters * n) / n)) * np.array([1, 1j, -1, -1j])[quarters % 4]
    return Complex(roots.real.astype(dtype), roots.imag.astype(dtype))


@functools.lru_cache(maxsize=64)
def _table(rows: int, columns: int, n: int, sign: int, dtype: np.dtype) -> Complex:
    return _roots(sign * np.outer(np.arange(rows), np.arange(columns)), n, dtype)


def _radix(n: int) -> int:
    """A divisor of `n` that leads to few stages of like size."""
    stages = math.ceil(math.log2(n) / math.log2(_MAX_RADIX)) or 1
    return min((r for r in range(1 + (n > 1), n + 1) if n % r == 0), key=lambda r: abs(math.log(r**stages / n)))


def _padded(x: Array, rows: int) -> Array:
    return x if len(x) == rows else np.concatenate([x, np.zeros((rows - len(x), x.shape[1]), x.dtype)])


def _product(parts: Sequence[Array], r: int, sign: int, wanted: int, real: bool) -> list[Array]:
    c, s = _table(wanted, len(parts[0]), r, sign, parts[0].dtype)
    matrix = np.block([row[: len(parts)] for row in ([c, -s], [s, c])[: 2 - real]])
    return np.split(matrix @ np.concatenate(parts), 2 - real)


def _chirped(parts: Sequence[Array], n: int, sign: int, wanted: int) -> Complex:
    """Bluestein's method for a large prime: a convolution, done at a length that factors."""
    size, given, dtype = 1 << (2 * n - 2).bit_length(), len(parts[0]), parts[0].dtype
    chirp = _roots(sign * np.arange(n)[:, None] ** 2, 2 * n, np.dtype(float))
    kernel = np.zeros((size, 1), complex)
    kernel[:n] = kernel[-np.arange(n)] = chirp.real - 1j * chirp.imag
    spectrum = np.fft.fft(kernel, axis=0) / size

    def times(parts: Sequence[Array], factor: Sequence[np.ndarray], rows: int) -> Complex:
        z = Complex(parts[0], parts[1] if len(parts) > 1 else dtype.type(0))
        return multiply(z, Complex(*(x[:rows].astype(dtype) for x in factor)))

    z = times(_columns(times(parts, chirp, given), size, -1, size), (spectrum.real, spectrum.imag), size)
    return times(_columns(z, size, 1, wanted), chirp, wanted)


def _columns(parts: Sequence[Array], n: int, sign: int, wanted: int, real: bool = False) -> Sequence[Array]:
    """The first `wanted` bins of each column's transform, or with `real` their real parts alone.

    Rows that `parts` lack are zeros, as is a missing imaginary part.
    """
    r, (given, width) = _radix(n), parts[0].shape
    if r == n > _MAX_PRIME:
        return _chirped(parts, n, sign, wanted)[: 2 - real]
    if r == n:
        return _product(parts, n, sign, wanted, real)
    m = n // r
    rows = -(-given // m)
    first = _columns([_padded(x, rows * m).reshape(rows, m * width) for x in parts], r, sign, r)
    twiddles = Complex(*(x[..., None] for x in _table(r, m, n, sign, parts[0].dtype)))
    turned = multiply(Complex(*(x.reshape(r, m, width) for x in first)), twiddles)
    second = _columns([x.transpose(1, 0, 2).reshape(m, r * width) for x in turned], m, sign, -(-wanted // r), real)
    return [x.reshape(-1, width)[:wanted] for x in second]


def _whole(*parts: Array, kind: str, n: int, axis: int, norm: str) -> list[Array]:
    others = np.moveaxis(parts[0], axis, 0).shape[1:]
    columns, inverse = [np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in parts], kind.startswith("i")
    paired = 2 * np.arange(n)[:, None] % n > 0  # a real signal's bins, but for the first and Nyquist's, which are real
    if kind == "irfft":  # each stands for its mirror image too
        columns = [
            np.where(paired[: len(x)], x + x, unpaired) for x, unpaired in zip(columns, (columns[0], 0), strict=False)
        ]
    results = _columns(columns, n, 1 if inverse else -1, n // 2 + 1 if kind == "rfft" else n, kind == "irfft")
    if len(parts) == 1 and kind != "irfft":  # a rounding error there would put the angle on either side of its cut
        results = results[0], np.where(paired[: len(results[1])], results[1], 0)
    divisor = math.sqrt(n) if norm == "ortho" else n if inverse == (norm == "backward") else 1
    return [np.moveaxis((x if divisor == 1 else x * (1 / divisor)).reshape(len(x), *others), 0, axis) for x in results]


def transform(parts: Sequence[Array], *, axis: int, **params: Any) -> list[Array]:
    """The parts of the `fft` primitive's result, from those of its operand. A large batch is a scan over blocks."""
    shape = parts[0].shape
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    group = max(k for k in range(1, max(_BLOCK // (params["n"] * after), 1) + 1) if before % k == 0)
    if before <= 2 * group:
        return _whole(*parts, axis=axis, **params)
    blocks = [x.reshape(-1, group, shape[axis], after) for x in parts]
    body = derive(functools.partial(_whole, axis=1, **params), [type_of(x).unstacked() for x in blocks])
    results = scan_p(*blocks, body=body, consts=0, carries=0, sums=0, length=len(blocks[0]), reverse=False)
    return [x.reshape(*shape[:axis], -1, *shape[axis + 1 :]) for x in results]

"""Convolution and pooling, with the channels last: windows, and a product or a reduction."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import attrs
import numpy as np

from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.tracer import is_traced
from funcgrad.core.tree import static
from funcgrad.core.types import Array, Shape
from funcgrad.nn.inputs import floats, one_array
from funcgrad.nn.layer import Layer, uniform, weight
from funcgrad.nn.torch_weights import torch_kernel
from funcgrad.numpy.arrays.operands import array, promoted
from funcgrad.ops.matmul import matmul
from funcgrad.ops.windows import Window, windows
from funcgrad.transforms.public import public

Sizes: TypeAlias = int | Sequence[int]  # one for all the spatial axes, or one for each
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


def _sizes(given: Any, count: int, what: str, least: int = 1) -> Shape:
    sizes = tuple(given) if not is_traced(given) and np.iterable(given) else (given,) * count
    if any(type(n) is bool or not isinstance(n, int | np.integer) for n in sizes):
        raise ArgumentError(f"{what} must be made of plain integers, but is {given!r}. Under jit, make it static.")
    if len(sizes) != count or any(n < least for n in sizes):
        several = f", or {count} of them" * (count > 1)
        raise ShapeError(f"{what} must be an integer of at least {least}{several}, but is {given!r}.")
    return tuple(map(int, sizes))


def _padding(padding: Any, count: int, name: str) -> str | tuple[Shape, ...]:
    """A mode, or the entries to add before and after each spatial axis."""
    if isinstance(padding, str) and padding.lower() in ("same", "valid"):
        return padding.lower()
    each: Any = padding if not is_traced(padding) and np.iterable(padding) else [padding] * count
    if isinstance(padding, str) or len(each) != count:
        raise ShapeError(
            f"{name}: padding must be 'same', 'valid', an integer, or an integer or a pair (before, after) for each of "
            f"the {count} spatial axes, but is {padding!r}."
        )
    return tuple(_sizes(sides, 2, f"{name}: the padding of an axis", least=0) for sides in each)


def _windows(
    name: str, x: Array, kernel: Shape, stride: Any, dilation: Any, padding: Any, channels: Shape, fill: float = 0
) -> Array:
    """The windows of a padded `x[..., *spatial, channels]`, as `[..., *positions, *channels, *kernel]`."""
    count = len(kernel)
    if x.ndim <= count:
        raise ShapeError(
            f"{name}: a window of {kernel} needs {count} spatial axes and the channels, but x has shape {x.shape}. "
            "For one channel, pass x[..., None]."
        )
    steps = _sizes(stride, count, f"{name}: stride"), _sizes(dilation, count, f"{name}: dilation")
    along = tuple(map(Window, range(x.ndim - 1 - count, x.ndim - 1), kernel, *steps))
    mode = _padding(padding, count, name)
    widths: list[Shape] = [(0, 0)] * x.ndim
    for i, w in enumerate(along):
        length = x.shape[w.axis]
        total = max((-(-length // w.stride) - 1) * w.stride + w.extent - length, 0) if mode == "same" else 0
        before, after = widths[w.axis] = (total // 2, total - total // 2) if isinstance(mode, str) else mode[i]
        if before + length + after < w.extent:
            raise ShapeError(
                f"{name}: a window that spans {w.extent} entries does not fit axis {w.axis} of shape {x.shape}, padded "
                f"by {before} and {after}. Put the channels last, pad more, or use a smaller window."
            )
        if fill and max(before, after) >= w.size:
            raise ShapeError(f"{name}: a window of {w.size} could hold only padding. Pad by less than that.")
    x = np.pad(x, widths, constant_values=fill) if any(map(any, widths)) else x
    return windows(x.reshape(*x.shape[:-1], *channels), along=along)


def _check_kernel(name: str, shape: Shape, groups: Any) -> None:
    if len(shape) < 3 or 0 in shape[:-2]:
        raise ShapeError(f"{name} needs w of shape (*kernel, in // groups, out), but it has shape {shape}.")
    if shape[-1] % _sizes(groups, 1, f"{name}: groups")[0]:
        raise ShapeError(f"{name}: groups={groups} must divide the {shape[-1]} output channels of w, of shape {shape}.")


@public
def conv(x: Any, w: Any, stride: Sizes = 1, padding: Padding = "same", dilation: Sizes = 1, groups: int = 1) -> Array:
    """The convolution of neural networks, which does not flip its kernel.

    Args:
        x: of shape `(batch, *spatial, in)`, or without the batch.
        w: of shape `(*kernel, in // groups, out)`, with a kernel axis for each spatial one.
        stride: the step between windows.
        padding: zeros around `x`. "same" gives `ceil(length / stride)` results and "valid" adds none. Otherwise it is a
            number, or for each axis a number or a pair `(before, after)`.
        dilation: the step between the entries of a window.
        groups: the number of blocks of input channels, each of which feeds its own block of output channels.
    """
    x, w = promoted((one_array(x, "conv"), array(w)))
    _check_kernel("conv", w.shape, groups)
    kernel, (inputs, outputs), count = w.shape[:-2], w.shape[-2:], w.ndim - 2
    if x.ndim - count not in (1, 2) or x.shape[-1] != inputs * groups:
        raise ShapeError(
            f"conv: w of shape {w.shape} with groups={groups} takes x of shape (batch, {'length, ' * count}"
            f"{inputs * groups}), or without the batch, but x has shape {x.shape}. Put the channels last, and give w "
            "the shape (*kernel, in // groups, out)."
        )
    patches = _windows("conv", x, kernel, stride, dilation, padding, channels=(groups, inputs))
    lead = x.ndim - 1
    positions, terms, share = patches.shape[:lead], math.prod(kernel) * inputs, outputs // groups
    patches = patches.transpose(lead, *range(lead), *range(lead + 2, patches.ndim), lead + 1)
    weights = w.reshape(terms, groups, share).transpose(1, 0, 2)
    out = matmul(patches.reshape(groups, math.prod(positions), terms), weights)
    return out.transpose(1, 0, 2).reshape(*positions, outputs)


def _pooled(name: str, x: Any, window: Sizes, stride: Sizes | None, padding: Padding, fill: float) -> tuple[Array, Any]:
    """The windows to pool, and the axes of their taps."""
    x = floats(x, name)
    kernel = _sizes(window, len(window) if isinstance(window, Sequence) else max(x.ndim - 2, 1), f"{name}: window")
    patches = _windows(name, x, kernel, kernel if stride is None else stride, 1, padding, x.shape[-1:], fill)
    return patches, tuple(range(x.ndim, patches.ndim))


@public
def max_pool(x: Any, window: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> Array:
    """The largest entry in each window of `x[batch, *spatial, channels]`. Equal ones share the slope.

    One number as `window` serves every axis between the first and the last, so an image without a batch needs a pair.
    `stride` is the window by default. `padding` is as in `conv`, with `-inf` for zeros.
    """
    return np.max(*_pooled("max_pool", x, window, stride, padding, -np.inf))


@public
def avg_pool(x: Any, window: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> Array:
    """The mean of each window, with the arguments of `max_pool`. Padding counts as zeros, as in PyTorch and Flax."""
    return np.mean(*_pooled("avg_pool", x, window, stride, padding, 0))


def _hashable(x: Any) -> Any:
    return tuple(map(_hashable, x)) if np.iterable(x) and not isinstance(x, str) else x


@attrs.frozen(repr=False, eq=False)
class Conv(Layer):
    """`conv(x, w, ...) + b`, with `w` of shape `(*kernel, in // groups, out)` and `b` of shape `(out,)` or None."""

    w: Array = weight()
    b: Array = weight(optional=True)
    stride: Sizes = static(default=1, converter=_hashable)  # noqa: RUF009
    padding: Padding = static(default="same", converter=_hashable)  # noqa: RUF009
    dilation: Sizes = static(default=1, converter=_hashable)  # noqa: RUF009
    groups: int = static(default=1)

    @classmethod
    def init(
        cls,
        rng: "np.random.Generator",
        in_size: int,
        out_size: int,
        kernel_size: Sizes,
        dtype: Any = np.float32,
        *,
        stride: Sizes = 1,
        padding: Padding = "same",
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> Self:
        """A layer with PyTorch's default initialisation. `kernel_size` is a number for sequences, a pair for images."""
        cls._check_init(rng, dtype, in_size=in_size, out_size=out_size)
        kernel = _sizes(kernel_size, len(kernel_size) if isinstance(kernel_size, Sequence) else 1, "Conv: kernel_size")
        if in_size % _sizes(groups, 1, "Conv: groups")[0]:
            raise ShapeError(f"Conv.init: groups={groups} must divide the {in_size} input channels.")
        fan = math.prod(kernel) * in_size // groups
        w = uniform(rng, (*kernel, in_size // groups, out_size), fan, dtype)
        return cls(w, uniform(rng, (out_size,), fan, dtype) if bias else None, stride, padding, dilation, groups)

    @classmethod
    def from_torch(
        cls,
        arrays: Mapping[str, Any],
        prefix: str = "",
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Self:
        """The `Conv1d` or `Conv2d` at `prefix` in a `state_dict`. Give the options that it was made with."""
        return cls(*torch_kernel(arrays, prefix), stride, padding, dilation, groups)

    def _weights(self) -> tuple[Array, Array]:
        w, b = array(self.w), None if self.b is None else array(self.b)
        _check_kernel("Conv", w.shape, self.groups)
        _sizes(self.stride, w.ndim - 2, "Conv: stride")
        _sizes(self.dilation, w.ndim - 2, "Conv: dilation")
        _padding(self.padding, w.ndim - 2, "Conv")
        if b is not None and b.shape != w.shape[-1:]:
            raise ShapeError(f"Conv needs b of shape (out,) or None, but w has shape {w.shape} and b {b.shape}.")
        return w, b

    @public
    def __call__(self, x: Array) -> Array:
        """Convolve `x` of shape `(batch, *spatial, in)`, or without the batch."""
        w, b = self._weights()
        y = conv(x, w, self.stride, self.padding, self.dilation, self.groups)
        return y if b is None else y + b

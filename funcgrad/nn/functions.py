"""Activations, normalisations and losses. Each keeps a float's dtype and is stable at large arguments."""

import math
from typing import Any, Literal

import numpy as np

from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.types import Array, shape_of
from funcgrad.nn.inputs import floats, integers_between
from funcgrad.numpy.arrays.indexing import take_along_axis
from funcgrad.numpy.arrays.operands import array, operand
from funcgrad.ops import transcendental
from funcgrad.ops.casts import cast, stop_gradient
from funcgrad.transforms.public import public

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_SATURATION = 30.0  # beyond it the gate is exactly 0 or 1, in float64 too


@public
def sigmoid(x: Any) -> Array:
    """The logistic function `1 / (1 + exp(-x))`, without overflow."""
    return transcendental.sigmoid(floats(x, "sigmoid"))


@public
def relu(x: Any) -> Array:
    """`max(x, 0)`, with a slope of 0 at 0. A NaN stays one."""
    x = floats(x, "relu")
    y = np.where(x <= 0, 0, x)
    return y if y.shape else y[()]


@public
def softplus(x: Any) -> Array:
    """A smooth `relu`: `log(1 + exp(x))`, without overflow."""
    return np.logaddexp(floats(x, "softplus"), 0)


@public
def gelu(x: Any) -> Array:
    """The tanh form of GELU, `x/2 * (1 + tanh(√(2/π) * (x + 0.044715 * x**3)))`."""
    x = np.clip(floats(x, "gelu"), -_GELU_SATURATION, np.inf)
    bounded = np.clip(x, -np.inf, _GELU_SATURATION)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits in the left tail.
    return x * transcendental.sigmoid(bounded * (_GELU_SLOPE + _GELU_SLOPE * 0.044715 * np.square(bounded)))


def _largest(x: Array, axis: Any) -> Array:
    return stop_gradient((np.max if x.size else np.sum)(x, axis, keepdims=True))


def _finite(peak: Array) -> Array:
    return np.where(np.isfinite(peak), peak, 0)


def _peak(x: Array, axis: Any) -> Array:
    """The largest entries along `axis`, or 0 where none is finite. Callers' results do not depend on this shift."""
    return _finite(_largest(x, axis))


def _total(weights: Array, axis: Any, keepdims: bool) -> Array:
    """Their sum, in float32 for float16, which cannot count a large vocabulary."""
    return np.sum(weights, axis, np.float32 if weights.dtype == np.float16 else None, keepdims=keepdims)


def _log_total(shifted: Array, axis: Any, keepdims: bool) -> Array:
    with np.errstate(divide="ignore", over="ignore"):  # only where the right result is infinite
        return cast(np.log(_total(np.exp(shifted), axis, keepdims)), shifted.dtype)


@public
def softmax(x: Any, axis: Any = -1) -> Array:
    """Probabilities from scores: `exp(x) / sum(exp(x))` along `axis`, without overflow."""
    x = floats(x, "softmax")
    weights = np.exp(x - _peak(x, axis))
    with np.errstate(divide="ignore"):  # an empty axis; a product's derivative takes fewer passes than a quotient's
        return weights * cast(1 / _total(weights, axis, keepdims=True), x.dtype)


@public
def log_softmax(x: Any, axis: Any = -1) -> Array:
    """Log-probabilities from scores: `x - logsumexp(x)` along `axis`."""
    x = floats(x, "log_softmax")
    shifted = x - _peak(x, axis)
    return shifted - _log_total(shifted, axis, keepdims=True)


@public
def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` along `axis`, or over all of `x`. Entries of `-inf` have slope 0, even if all are."""
    x = floats(x, "logsumexp")
    largest = _largest(x, axis)
    with np.errstate(divide="ignore", over="ignore"):  # only where the right result is infinite
        total = _total(np.exp(x - _finite(largest)), axis, keepdims)
        largest = largest.reshape(total.shape)
        # An impossible row gets its -inf from the second term, so that no slope divides by its total of 0.
        return cast(np.log(total + (largest == -np.inf)), x.dtype) + largest


@public
def cross_entropy(
    logits: Any, labels: Any, *, reduction: Literal["mean", "sum", "none"] = "mean", ignore_index: int | None = None
) -> Array:
    """`-log(softmax(logits)[label])` in nats, averaged over all positions.

    Args:
        logits: scores with the classes on the last axis. A score of `-inf` rules its class out.
        labels: one integer class per position, so of shape `logits.shape[:-1]`.
        reduction: "sum" adds the positions up, and "none" returns each one's loss.
        ignore_index: a label whose positions have no loss, whatever their logits, and do not count towards the mean.
            The mean of no positions is then 0.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"cross_entropy: reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    logits, labels = floats(logits, "cross_entropy"), array(labels)
    if not logits.shape or labels.shape != logits.shape[:-1]:
        raise ShapeError(
            f"cross_entropy: logits of shape {logits.shape} do not fit labels of shape {labels.shape}. Put the classes "
            "on the last axis, and give one integer per position (np.argmax turns one-hot labels into those)."
        )
    if ignore_index is not None:
        if shape_of(ignore_index) or array(ignore_index).dtype.kind not in "iu":
            raise ArgumentError(f"cross_entropy: ignore_index must be an integer or None, not {ignore_index!r}.")
        counts = labels != ignore_index
        logits, labels = np.where(counts[..., None], logits, 0), labels * counts
        losses = np.where(counts, cross_entropy(logits, labels, reduction="none"), 0)
        if reduction != "mean":
            return losses[()] if reduction == "none" else np.sum(losses)
        return cast(_total(losses, None, keepdims=False) / np.maximum(np.sum(counts), 1), losses.dtype)
    repair = "To skip the positions that have some label, pass it as ignore_index."
    labels = integers_between(labels, 0, logits.shape[-1] - 1, "cross_entropy: labels", repair)
    shifted = logits - _peak(logits, -1)
    # Picked first, its sparse cotangent arrives last and is added into the dense one.
    picked = take_along_axis(shifted, labels.reshape(*labels.shape, 1)).reshape(labels.shape)
    losses = _log_total(shifted, -1, keepdims=False) - picked
    return losses if reduction == "none" else np.mean(losses) if reduction == "mean" else np.sum(losses)


@public
def layer_norm(x: Any, scale: Any = None, bias: Any = None, *, axis: Any = -1, eps: float = 1e-5) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * scale + bias` along `axis`. `scale` and `bias` broadcast against `x`."""
    x = floats(x, "layer_norm")
    if x.size:
        # Moved into [-1, 0], a large offset costs no digits and no square overflows.
        peak = _peak(x, axis)
        unit = np.maximum(peak - stop_gradient(np.min(x, axis, keepdims=True)), 1)
        x = (x - peak) / unit
        x = x - np.mean(x, axis, keepdims=True)
        x = x * (1 / np.sqrt(np.mean(np.square(x), axis, keepdims=True) + cast(eps, x.dtype) / unit / unit))
    x = x if scale is None else x * operand(scale)
    return x if bias is None else x + operand(bias)

"""`scipy.spatial.distance`. A metric takes the coordinates on axis 0, and broadcasts over pairs along the others."""

import functools
import math
from typing import Any

import numpy as np
import scipy.spatial
import scipy.special
from scipy.spatial import distance

from funcgrad.adaptation import hooks
from funcgrad.core.errors import TracingError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.indexing import take
from funcgrad.numpy.arrays.operands import array
from funcgrad.ops.casts import stop_gradient
from funcgrad.ops.norms import root
from funcgrad.scipy.replacements import Function, replaces, rest_of
from funcgrad.scipy.samples import check, doubles, leading

__getattr__, __dir__ = rest_of(distance)


def _times(w: Any, terms: Array) -> Array:
    if w is None:
        return terms
    if (w := doubles(w)).shape != terms.shape[:1]:
        raise ValueError(f"Weights of shape {w.shape} do not fit points with {len(terms)} coordinates.")
    check(~(w < 0), "Input weights should be all non-negative")
    return leading(w, terms.ndim) * terms


def _squares(x: Array) -> Array:
    return np.real(x * np.conjugate(x)) if x.dtype.kind == "c" else np.square(x)


def _sqeuclidean(u: Array, v: Array, w: Any = None) -> Array:
    return np.sum(_times(w, np.square(u - v)), 0)


def _euclidean(u: Array, v: Array, w: Any = None) -> Array:
    return root(np.sum(_times(w, _squares(u - v)), 0))


def _cityblock(u: Array, v: Array, w: Any = None) -> Array:
    return np.sum(_times(w, abs(u - v)), 0)


def _chebyshev(u: Array, v: Array, w: Any = None) -> Array:
    return np.max(_times(w if w is None else np.sign(array(w)), abs(u - v)), 0)


def _minkowski(u: Array, v: Array, p: Any = 2, w: Any = None) -> Array:
    check(np.greater(p, 0), "p must be greater than 0")
    if not is_traced(p) and p in (1, 2, np.inf):
        return {1: _cityblock, 2: _euclidean, np.inf: _chebyshev}[p](u, v, w)
    total = np.sum(_times(w, abs(u - v) ** p), 0)
    return np.where(total == 0, 0, np.where(total == 0, 1, total) ** (1 / p))[()]


def _cosine(u: Array, v: Array, w: Any = None) -> Array:
    uu, vv, uv = (np.sum(_times(w, a * b), 0) for a, b in ((u, u), (v, v), (u, v)))
    gap = 1 - uv / (np.sqrt(uu) * np.sqrt(vv))
    return gap + stop_gradient(np.clip(gap, 0, 2) - gap)  # only rounding is clipped, so the curvature stays


def _correlation(u: Array, v: Array, w: Any = None, centered: bool = True) -> Array:
    total = len(u) if w is None else np.sum(array(w))
    u, v = (x - np.sum(_times(w, x), 0) / total if centered else x for x in (u, v))
    return _cosine(u, v, w)


def _braycurtis(u: Array, v: Array, w: Any = None) -> Array:
    return _cityblock(u, v, w) / _cityblock(u, -v, w)


def _canberra(u: Array, v: Array, w: Any = None) -> Array:
    size = abs(u) + abs(v)
    return np.sum(_times(w, abs(u - v) / np.where(size == 0, 1, size)), 0)


def _seuclidean(u: Array, v: Array, V: Any) -> Array:
    return _euclidean(u, v, 1 / doubles(V))


def _mahalanobis(u: Array, v: Array, VI: Any) -> Array:
    gap = u - v
    return root(np.sum(gap * np.tensordot(np.atleast_2d(doubles(VI)), gap, 1), 0))


def _jensenshannon(u: Array, v: Array) -> Array:
    u, v = u / np.sum(u, 0), v / np.sum(v, 0)
    return root(np.sum(scipy.special.rel_entr(u, (u + v) / 2) + scipy.special.rel_entr(v, (u + v) / 2), 0) / 2)


_METRICS: dict[str, Any] = {
    name: metric
    for metric, names in {
        _braycurtis: "braycurtis", _canberra: "canberra", _chebyshev: "chebyshev chebychev cheby cheb ch",
        _cityblock: "cityblock cblock cb c", _correlation: "correlation co", _cosine: "cosine cos",
        _euclidean: "euclidean euclid eu e", _jensenshannon: "jensenshannon js", _mahalanobis: "mahalanobis mahal mah",
        _minkowski: "minkowski mi m pnorm", _seuclidean: "seuclidean se s", _sqeuclidean: "sqeuclidean sqe sqeuclid",
    }.items()
    for name in names.split()
}  # fmt: skip


def _of_vectors(metric: Function, u: Any, v: Any, *args: Any, **kwargs: Any) -> Array:
    u, v = array(u), array(v)
    if u.ndim != 1 or v.ndim != 1:
        raise ValueError("Input vector should be 1-D.")
    return metric(u, v, *args, **kwargs)


for _metric in {*_METRICS.values()} - {_jensenshannon}:  # its own function has other arguments, and is array code
    replaces(getattr(distance, _metric.__name__[1:]))(functools.partial(_of_vectors, _metric))


def _points(*sets: Any) -> list[Array]:
    points = [*map(doubles, sets)]
    if any(x.ndim != 2 or x.shape[1] != points[0].shape[1] or x.dtype.kind == "c" for x in points):
        raise ValueError(f"Points must be real matrices of one width, but have shapes {[x.shape for x in points]}.")
    return points


def _between(u: Array, v: Array, metric: Any, points: list[Array], out: Any, options: dict[str, Any]) -> Array:
    """The distances of pairs. Some metrics take their default scale from all the `points`."""
    if out is not None:
        raise TracingError("funcgrad cannot write distances into out=. Use the result instead.")
    name = getattr(metric, "__name__", None) if callable(metric) else str(metric).lower()
    if callable(metric) and (name not in _METRICS or getattr(distance, name, None) is not metric):
        u, v = np.broadcast_arrays(u, v)
        pairs = zip(u.reshape(len(u), -1).T, v.reshape(len(v), -1).T, strict=True)
        return doubles([hooks.resolve(metric)(a, b, **options) for a, b in pairs]).reshape(u.shape[1:])
    if name not in _METRICS:
        distance.pdist(np.zeros((2, 1)), metric)  # SciPy's error for an unknown one
        raise TracingError(f"The metric {metric!r} counts entries, so it has no derivative. Give it plain values.")
    if _METRICS[name] is _seuclidean and options.get("V") is None:
        options["V"] = np.var(np.concatenate(points), 0, ddof=1)
    if _METRICS[name] is _mahalanobis and options.get("VI") is None:
        if sum(map(len, points)) <= len(u):
            raise ValueError("There are too few observations for a covariance matrix that is not singular.")
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(points).T)))
    return _METRICS[name](u, v, **options)


@replaces(distance.cdist)
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **options: Any) -> Array:
    a, b = _points(XA, XB)
    u = a.T.copy()
    v = u if XA is XB else b.T.copy()  # one array lets the transforms see that the diagonal is constant
    return _between(u[:, :, None], v[:, None, :], metric, [a, b], out, options)


@replaces(distance.pdist)
def pdist(X: Any, metric: Any = "euclidean", *, out: Any = None, **options: Any) -> Array:
    (x,) = _points(X)
    rows, columns = np.triu_indices(len(x), 1)
    return _between(take(x.T, rows, 1), take(x.T, columns, 1), metric, [x], out, options)


@replaces(distance.squareform)
def squareform(X: Any, force: str = "no", checks: bool = True) -> Array:
    x = array(X)
    size = math.isqrt(2 * x.size) + 1 if x.ndim == 1 else math.isqrt(x.size)
    shapes = {"tomatrix": (size * (size - 1) // 2,), "tovector": (size, size)}
    if x.shape not in shapes.values() or x.shape != shapes.get(force.lower(), x.shape):
        raise ValueError(f"An array of shape {x.shape} is no distance matrix in the form that force={force!r} takes.")
    upper = np.triu_indices(size, 1)
    if x.ndim == 2:
        if checks:
            check((x == x.T) & (np.diagonal(x) == 0), "A distance matrix must be symmetric, with a diagonal of zeros.")
        return x[upper]
    places = np.zeros((size, size), np.intp)
    places[upper] = np.arange(1, x.size + 1)
    return take(np.pad(x, (1, 0)), places + places.T)


@replaces(scipy.spatial.distance_matrix)
def _distance_matrix(x: Any, y: Any, p: Any = 2, threshold: int = 1000000) -> Array:
    return cdist(x, y, "minkowski", p=p)

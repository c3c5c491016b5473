"""FITPACK's interfaces to B-splines: the functions of a tuple `tck`, `UnivariateSpline` and `RectBivariateSpline`."""

from typing import Any

import numpy as np
import scipy.interpolate as si

from funcgrad.core.errors import TracingError
from funcgrad.core.types import Array
from funcgrad.numpy.arrays.operands import concrete
from funcgrad.numpy.arrays.views import as_array
from funcgrad.scipy.classes import method, mirrors, store
from funcgrad.scipy.interpolate import bsplines
from funcgrad.scipy.interpolate.bsplines import differentiated, evaluated, integrated, tensor_product
from funcgrad.scipy.interpolate.fitting import interpolating, least_squares, not_a_knot, with_ends
from funcgrad.scipy.interpolate.pieces import implicit, replaced_outside
from funcgrad.scipy.replacements import holds_traced, replaces
from funcgrad.scipy.samples import check, clamped, doubles

_OUTSIDE = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}
_UNBOUNDED = None, None


def _refuse_smoothing(name: str, s: Any) -> None:
    if s is None or holds_traced(s) or s != 0:
        raise TracingError(
            f"funcgrad cannot follow {name} with smoothing, whose search for knots has no derivative. Pass s=0 to "
            "interpolate, or give the knots to make_lsq_spline."
        )


def _fitted(
    x: Any, y: Any, k: int, bounds: Any = _UNBOUNDED, inner: Any = None, w: Any = None, per: Any = 0
) -> tuple[Array, Array]:
    """The knots and coefficients that interpolate along axis 0, or that fit best on given `inner` knots."""
    x, y = doubles(x), doubles(y)
    if not 1 <= k <= 5 or len(x) <= k:
        raise ValueError(f"The degree must be from 1 to 5 and below the number of points, but it is {k} for {len(x)}.")
    if per:
        if inner is not None or k % 2 == 0:
            raise TracingError("funcgrad follows per= only for interpolation of odd degree. Use make_interp_spline.")
        t, c = interpolating(x, np.concatenate([y[:-1], y[:1]]), k, None, "periodic")
        return (np.concatenate([x[-2:-1] - x[-1] + x[0], x, x[1:2] + x[-1] - x[0]]) if k == 1 else t), c
    first, last = (end if given is None else given for given, end in zip(bounds, (x[0], x[-1]), strict=True))
    t = with_ends(not_a_knot(x, k) if inner is None else doubles(inner), first, last, k)
    return interpolating(x, y, k, t) if inner is None else (t, least_squares(x, y, t, k, w))


def _residual(x: Any, y: Any, w: Any, tck: tuple[Array, Array, int]) -> Array:
    return np.sum(np.square((1 if w is None else doubles(w)) * (evaluated(*tck, doubles(x)) - doubles(y))))


def _parts(tck: Any) -> tuple[Array, Array, int]:
    t, c, k = tck.tck if isinstance(tck, si.BSpline) else tck
    return doubles(t), doubles(c), k


@replaces(si.splrep)
def _splrep(
    x: Any, y: Any, w: Any = None, xb: Any = None, xe: Any = None, k: int = 3, task: int = 0, s: Any = None,
    t: Any = None, *, per: Any = 0, quiet: Any = 1,
) -> Any:  # fmt: skip
    if t is None:
        _refuse_smoothing("splrep", 0 if s is None and w is None and not task else s)
    return differentiated(*_fitted(x, y, k, (xb, xe), t, w, per), k, 0)


@replaces(si.splprep)
def _splprep(
    x: Any, w: Any = None, u: Any = None, ub: Any = None, ue: Any = None, k: int = 3, *, s: Any = None, per: Any = 0,
    quiet: Any = 1,
) -> Any:  # fmt: skip
    _refuse_smoothing("splprep", s)
    points = doubles(x).T
    points = np.concatenate([points[:-1], points[:1]]) if per else points
    if u is None:  # the share of the polygon's length
        lengths = np.pad(np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1)), (1, 0))
        u, ub, ue = lengths / lengths[-1], None, None
    t, c = _fitted(u, points, k, (ub, ue), per=per)
    return [t, [*c.T], k], u


@replaces(si.splev)
def _splev(x: Any, tck: Any, der: int = 0, ext: int = 0) -> Any:
    x, (t, c, k) = doubles(x), _parts(tck)
    if isinstance(tck, si.BSpline):
        if ext or c.ndim > 1:
            raise ValueError("splev takes a BSpline only with ext=0 and one curve. Call the BSpline instead.")
        return as_array(evaluated(t, c, k, x, der))
    if c.ndim > 1:
        return [_splev(x, (t, curve, k), der, ext) for curve in c]
    if not 0 <= der <= k or ext not in _OUTSIDE.values():
        raise ValueError(f"der={der} must be from 0 to k={k}, and ext={ext} from 0 to 3.")
    low, high = t[k], t[-k - 1]
    if ext == 2:
        check(~((x < low) | (x > high)), "Found x value not in the domain")
    out = evaluated(t, c, k, clamped(x, low, high) if ext == 3 and not der else x, der)
    return as_array(replaced_outside(out, x, low, high, 0) if ext == 1 else out)


@replaces(si.splint)
def _splint(a: Any, b: Any, tck: Any) -> Any:
    t, c, k = _parts(tck)
    return integrated(t, c, k, a, b, False)[()] if c.ndim == 1 else [_splint(a, b, (t, curve, k)) for curve in c]


@replaces(si.splder)
def _splder(tck: Any, n: int = 1) -> Any:
    return bsplines.derivative(tck, n) if isinstance(tck, si.BSpline) else differentiated(*_parts(tck), n)


@replaces(si.splantider)
def _splantider(tck: Any, n: int = 1) -> Any:
    return bsplines.antiderivative(tck, n) if isinstance(tck, si.BSpline) else differentiated(*_parts(tck), -n)


def _roots(tck: Any, **options: Any) -> Array:
    t, c, k = _parts(tck)
    knots, coefficients = (concrete(v, "A spline's roots", "Bracket one for brentq.") for v in (t, c))
    return implicit(lambda x: evaluated(t, c, k, x), si.sproot((knots, coefficients, k), **options))


replaces(si.sproot)(lambda tck, mest=10: _roots(tck, mest=mest))


def _set_up(self: Any, tck: Any, ext: Any, residual: Any = None) -> Any:
    if (ext := _OUTSIDE.get(ext, ext)) not in _OUTSIDE.values():
        raise ValueError(f"Unknown extrapolation mode {ext}.")
    blank = si.UnivariateSpline._from_tck(tck, ext)
    return store(self, **{**vars(blank), "_data": (*blank._data[:10], residual, *blank._data[11:])})


@method(si.LSQUnivariateSpline, "__init__")
def _on_knots(
    self: Any, x: Any, y: Any, t: Any, w: Any = None, bbox: Any = _UNBOUNDED, k: int = 3, ext: Any = 0,
    check_finite: bool = False,
) -> None:  # fmt: skip
    if check_finite:
        check(np.isfinite(doubles([x, y, x if w is None else w])), "x, y and w must not contain NaNs or infs.")
    tck = differentiated(*_fitted(x, doubles(y).reshape(-1), k, bbox, t, w), k, 0)
    _set_up(self, tck, ext, 0.0 if t is None else _residual(x, y, w, tck))


@method(si.InterpolatedUnivariateSpline, "__init__")
def _interpolated(self: Any, x: Any, y: Any, *args: Any, **kwargs: Any) -> None:
    _on_knots(self, x, y, None, *args, **kwargs)


@method(si.UnivariateSpline, "__init__")
def _univariate(
    self: Any, x: Any, y: Any, w: Any = None, bbox: Any = _UNBOUNDED, k: int = 3, s: Any = None, ext: Any = 0,
    check_finite: bool = False,
) -> None:  # fmt: skip
    _refuse_smoothing("UnivariateSpline", s)
    _on_knots(self, x, y, None, w, bbox, k, ext, check_finite)


@method(si.UnivariateSpline, "__call__")
def _call(self: Any, x: Any, nu: int = 0, ext: Any = None) -> Array:
    return _splev(x, self._eval_args, nu, self.ext if ext is None else _OUTSIDE.get(ext, ext))


def _derived(self: Any, n: int, ext: int) -> Any:
    return _set_up(object.__new__(mirrors[si.UnivariateSpline]), _splder(self._eval_args, n), ext)


method(si.UnivariateSpline, "derivative")(lambda self, n=1: _derived(self, n, 1 if self.ext == 3 else self.ext))
method(si.UnivariateSpline, "antiderivative")(lambda self, n=1: _derived(self, -n, self.ext))
method(si.UnivariateSpline, "integral")(lambda self, a, b: _splint(a, b, self._eval_args))
method(si.UnivariateSpline, "roots")(lambda self: _roots(self._eval_args, mest=3 * len(self._eval_args[0])))


@method(si.UnivariateSpline, "derivatives")
def _derivatives(self: Any, x: Any) -> Array:
    return np.stack([_splev(x, self._eval_args, nu, 2) for nu in range(self._eval_args[2] + 1)], -1)


@method(si.RectBivariateSpline, "__init__")
def _on_rectangle(
    self: Any, x: Any, y: Any, z: Any, bbox: Any = _UNBOUNDED * 2, kx: int = 3, ky: int = 3, s: Any = 0, maxit: int = 20
) -> None:
    _refuse_smoothing("RectBivariateSpline", s)
    ty, c = _fitted(np.ravel(doubles(y)), doubles(z).T, ky, bbox[2:])
    tx, c = _fitted(np.ravel(doubles(x)), c.T, kx, bbox[:2])
    store(self, fp=0.0, tck=(tx, ty, c.reshape(-1)), degrees=(kx, ky))


def _surface(self: Any, dx: int = 0, dy: int = 0) -> tuple[list[Array], Array, Any]:
    """The knots, coefficients and degrees, of a surface that must have a derivative of these orders."""
    (*t, c), k = self.tck[:3], self.degrees
    if not (0 <= dx < k[0] and 0 <= dy < k[1]):
        raise ValueError(f"The orders of derivatives ({dx}, {dy}) must be below the degrees {k}.")
    return t, c.reshape(len(t[0]) - k[0] - 1, -1), k


@method(si.BivariateSpline, "__call__")
def _call_surface(self: Any, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True) -> Array:
    x, y, (t, c, k) = doubles(x), doubles(y), _surface(self, dx, dy)
    if grid:
        x, y = x.reshape(-1, 1), y.reshape(1, -1)
        check(np.all(x[1:] >= x[:-1]) & np.all(y[:, 1:] >= y[:, :-1]), "x and y must be increasing when `grid` is True")
    places = (x, y) if grid else np.broadcast_arrays(x, y)
    inside = [clamped(at, knots[degree], knots[-degree - 1]) for at, knots, degree in zip(places, t, k, strict=True)]
    return as_array(tensor_product(t, c, k, inside, (dx, dy)))


@method(si.BivariateSpline, "integral")
def _volume(self: Any, xa: Any, xb: Any, ya: Any, yb: Any) -> Array:
    (tx, ty), c, (kx, ky) = _surface(self)
    return integrated(ty, integrated(tx, c, kx, xa, xb, False), ky, ya, yb, False)[()]


@method(si.BivariateSpline, "partial_derivative")
def _partial_derivative(self: Any, dx: int, dy: int) -> Any:
    (tx, ty), c, (kx, ky) = _surface(self, dx, dy)
    tx, c, kx = differentiated(tx, c, kx, dx)
    ty, c, ky = differentiated(ty, c[: -kx - 1].T, ky, dy)
    return store(object.__new__(type(self)), tck=(tx, ty, c[: -ky - 1].T.reshape(-1)), degrees=(kx, ky))

"""The breadth of NumPy's main namespace: values, dtypes, shapes, errors and derivatives, by table."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import funcgrad as fg
from funcgrad.testing import check_grads
from tests.numpy_code.harness import (
    assert_same,
    cases,
    check,
    check_gradient,
    check_raises,
    check_values,
    normal,
    positive,
    under_jvp,
    under_scan,
    under_vjp,
    under_vmap,
)

V, W, M, T = normal(5), normal(5, seed=1), normal(3, 4), normal(2, 3, 4)
P, Z, ZM = positive(5), normal(5, dtype=complex), normal(3, 4, dtype=complex)
KNOTS, KEEP = np.cumsum(P) - 3, normal(3, 4, seed=3) > -0.7
INTEGERS = np.array([4, -7, 1, 12, 3])


def holed(x):
    return np.where(KEEP, x, np.nan)


def after(write, x, *args, **kwargs):
    """An array once `write` has changed it, and a view that was taken before."""
    x = x.copy()
    view = x[::-1]
    write(x, *args, **kwargs)
    return x, view


def into(function, shape, x, *args, **kwargs):
    out = np.ones_like(x, shape=shape)
    assert function(x, *args, out=out, **kwargs) is out
    return out


# fmt: off
ELEMENTWISE = [
    (lambda x: (np.deg2rad(x), np.radians(x), np.rad2deg(x), np.degrees(x), np.fix(x), np.sinc(x), np.i0(3 * x)), V),
    (lambda x, y: (np.fmax(x, y), np.fmin(x, y), np.fmod(x, y), np.copysign(x, y), np.logaddexp2(x, y)), V, W),
    (lambda x, y: (np.float_power(x, y), np.heaviside(y, x), np.heaviside([0, 1, 0, -1, 0], x)), P, W),
    (lambda x: (np.modf(3 * x), np.frexp(3 * x), np.ldexp(x, INTEGERS), np.nextafter(x, 9), np.signbit(x)), V),
    (lambda x: (np.fmax(holed(x), x[0]), np.fmin(x[0], holed(x)), np.nan_to_num(holed(x), nan=2.0)), M),
    (lambda x, y: W.clip(x, y + 3), V, P),
    (lambda x: after(np.nan_to_num, holed(x), copy=False), M),
    (lambda z: (z.imag, np.imag(z[0]), np.angle(z), np.angle(z, deg=True), np.sinc(z), np.nan_to_num(z)), Z),
    (lambda x: (x.imag, np.imag(x[0]), np.angle(x), np.isreal(x), np.iscomplex(x), x.view(), x.to_device("cpu")), V),
    (lambda x, y: (np.multiply(x, y, dtype=complex), np.add(x, 1, casting="same_kind", order="F")), V, W),
    (lambda x: (into(np.exp, (2, 5), x, where=V > 0), into(np.sum, (), x), into(np.cumsum, 5, x)), V),
    (lambda x: np.modf(x, out=(np.zeros_like(x), np.zeros_like(x))), V),
]
REDUCTIONS = [
    (lambda x: (np.prod(x), x.prod(1), np.prod(x, (0, 2), keepdims=True), np.prod(x[:0], 0), np.ptp(x, 1)), T),
    (lambda x: (np.cumprod(x), x.cumprod(0), np.cumulative_prod(x, axis=1, include_initial=True)), M),
    (lambda z: (np.prod(z, 0), np.cumprod(z, 1), np.cumulative_sum(z[0], include_initial=True), np.var(z)), ZM),
    (lambda x: (np.sum(x, 1, where=KEEP, initial=2), np.prod(x, 0, where=KEEP, initial=2), x.mean(where=KEEP)), M),
    (lambda x: (np.max(x, 1, where=KEEP, initial=0.1), x.min(initial=-9), np.max(x[:0], 0, initial=1)), M),
    (lambda x: (np.var(x, 1, where=KEEP), np.std(x, correction=1), np.std(x, 0, mean=x[:1] / 2)), M),
    (lambda x: (np.sum(x, 0, None, None, True), x.std(0, None, None, 1), np.any(x > 0, 1, where=KEEP)), M),
    (lambda x: [f(holed(x), 1) for f in (np.nansum, np.nanprod, np.nanmean, np.nancumsum, np.nancumprod)], M),
    (lambda x: [f(holed(x), 1) for f in (np.nanvar, np.nanstd, np.nanmax, np.nanmin, np.nanargmax, np.nanargmin)], M),
    (lambda x: (np.nanmedian(holed(x), 1), np.nanquantile(holed(x), [0.3, 0.8], 1), np.nanpercentile(holed(x), 35)), M),
    (lambda x: (np.median(x), np.median(x, 1), np.median(x, (0, 2), keepdims=True), np.percentile(x, [10, 85], -1)), T),
    (lambda x, q: np.quantile(x, q / 3, axis=0, keepdims=True), M, P[:2]),
    (lambda x, w: (np.average(x, 1, w[:4], returned=True), np.average(x, 0, returned=True)), M, P),
    (lambda x: np.average(x, (2, 0), positive(4, 2), keepdims=True), T),
    (lambda x, y: (np.cov(x), np.cov(x, y[:4], bias=True), np.cov(x, rowvar=False, ddof=2), np.cov(y)), M, V),
    (lambda x, w: np.cov(x, fweights=[1, 2, 1, 3], aweights=w[:4]), M, P),
    (lambda x, z: (np.corrcoef(x), np.corrcoef(x[0], x[1]), np.corrcoef(z, rowvar=False)), M, ZM),
]
UFUNC_METHODS = [
    (lambda x: [f.reduce(x, 1) for f in (np.add, np.multiply, np.maximum, np.logaddexp, np.subtract, np.divide)], M),
    (lambda x: (np.hypot.reduce(x, None, keepdims=True), np.hypot.reduce(x[:1]), np.fmin.reduce(x, initial=0.2)), M),
    (lambda x: (np.logaddexp.reduce(x, 1, where=KEEP), np.logical_or.reduce(x > 1), into(np.add.reduce, 4, x)), M),
    (lambda x: [f.accumulate(x) for f in (np.add, np.multiply, np.minimum, np.logaddexp, np.subtract)], V),
    (lambda x: (np.add.reduceat(x, [0, 3, 1], 1), np.maximum.reduceat(x, [0, 2]), np.subtract.outer(x, x[0])), M),
    (lambda x, y: [after(f.at, x, [0, 2, 0, -5], y[:4]) for f in (np.multiply, np.maximum, np.subtract)], V, W),
    (lambda x: after(np.sin.at, x, ([0, 0], slice(2))), M),
]
ORDERING = [
    (lambda x: (np.sort(x), np.sort(x, 0), np.sort(x, None, stable=True), x.argsort(0), np.lexsort(x > 0)), M),
    (lambda x: (np.partition(x, 2), np.partition(x, (1, 7), None), x.argpartition(1, 0), np.sort_complex(x)), M),
    (lambda x: (after(lambda y: y.sort(0), x), after(lambda y: y[1].partition(2), x)), M),
    (lambda z: np.sort(z), Z),
    (lambda x, y: (np.searchsorted(KNOTS, x), np.sort(y).searchsorted(x[0], "right"), np.digitize(x, -KNOTS)), M, V),
    (lambda x: (np.isclose(x, x[0]), np.isin(x, x[0]), np.count_nonzero(x > 0, 1), np.isposinf(x)), M),
    (lambda x: (np.unravel_index(x.argmax(), x.shape), x[np.triu_indices_from(x)]), M),
    (lambda w: (np.bincount([0, 3, 3, 1, 0], w), np.bincount((w > 0) * 2, w, minlength=4)), V),
    (lambda x, w: (np.histogram(x, 3, weights=w), np.histogram(x, KNOTS, density=True, weights=w)), V, P),
    (lambda x, w: (np.histogram2d(x, w, (2, 3), weights=w), np.histogram_bin_edges(x, 2, (-1, 1))), V, P),
    (lambda x: np.histogramdd(x.T, 2, density=True), M),
]
CURVES = [
    (lambda x, xp, fp: (np.interp(3 * x, xp, fp), np.interp(x[0, 0], xp, fp, left=1, right=2)), M, KNOTS, V),
    (lambda x, fp: (np.interp(x, KNOTS, fp, period=2.5), np.interp(x, [0.0], fp[:1])), V, Z),
    (lambda y, x: (np.trapezoid(y), np.trapezoid(y, x[:3], axis=0), np.trapezoid(y, y * y, axis=0)), M, KNOTS),
    (lambda y, x: (np.gradient(y), np.gradient(y, x[0], axis=1, edge_order=2), np.trapezoid(y, dx=x[0])), M, KNOTS),
    (lambda y, x: (np.gradient(y, x[:3], x[1:], edge_order=2), np.gradient(y, x[:3], axis=0)), M, KNOTS),
    (lambda a, v: [np.convolve(a, v[:4], mode) for mode in ("full", "same", "valid")], V, W),
    (lambda a, v: [np.correlate(a[:2], v, mode) for mode in ("full", "same", "valid")], V, Z),
    (lambda a, v: (np.correlate(a, v[:2], "same"), np.correlate(a[:4], v[:4], "same"), np.convolve(a, 2)), V, Z),
    (lambda x: (np.unwrap(5 * x), np.unwrap(x, axis=0, period=1), np.unwrap(9 * x, 7), np.ediff1d(x, x[0], 1)), M),
    (lambda a, b: (np.linspace(a, b[0], 4, axis=1), np.linspace(a[0], 2, 3, False, True), np.linspace(a, b, 1)), V, W),
    (lambda a, b: (np.logspace(a, 1, 3, base=b), np.geomspace(-b, -2, 4), np.geomspace(b[0], 9, 3, False)), V, P),
    (lambda x, y: (np.meshgrid(x, y[:2]), np.meshgrid(x, V, y, indexing="ij", sparse=True), np.ix_(x, y)), V, W),
]
PRODUCTS = [
    (lambda a, b: (np.kron(a, b[:2]), np.kron(b[0], a), np.vdot(b, b), np.einsum("ij->j", a, dtype=complex)), M, Z),
    (lambda a, b: (np.vecdot(b, a), np.vecdot(a, b, axis=0, keepdims=True), np.vecdot(a[0], a[1])), M, ZM),
    (lambda a, b: (np.matvec(a, b[0]), np.vecmat(b[:, 0], a)), T, ZM),
    (lambda a, b: (np.cross(a, b[:3], axisa=0, axisc=0), np.cross(a, a**2, axis=0)), M, V),
]
ASSEMBLY = [
    (lambda x: (np.flipud(x), np.fliplr(x), [np.rot90(x, k, (2, 0)) for k in range(4)], np.rollaxis(x, 2, 1)), T),
    (lambda x: (np.hsplit(x, 3), np.vsplit(x, 2), np.dsplit(x, [1]), np.unstack(x, axis=1)), T),
    (lambda x: (np.atleast_3d(x, x[0], x[0, 0]), np.dstack([x, M]), np.diagflat(x[:2], 1), np.resize(x, (5, 3))), M),
    (lambda x: (np.block([[x, x[:, :1]], [V]]), np.block([x[0], 1, x[0, 0]]), np.broadcast_arrays(x, x[0], 1)), M),
    (lambda x: (np.delete(x, 1, 0), np.delete(x, slice(1, 9, 2)), np.delete(x, [0, -1], 1)), M),
    (lambda x, y: (np.insert(x, 1, y[:3], 1), np.insert(x, [3, 0], y[0]), np.insert(x, [1], 7, 0)), M, V),
    (lambda x: (sliding_window_view(x, (2, 2)), sliding_window_view(x, 3, 1), x.reshape(-1, copy=True)), M),
    (lambda x: (np.apply_along_axis(lambda r: np.outer(r, r), 0, x), np.apply_along_axis(np.dot, 1, x, x[0])), M),
    (lambda x: (np.pad(array=x, pad_width=1), np.broadcast_to(array=x, shape=(2, 5), subok=False)), V),
    (lambda x: (np.copy(x, subok=True), np.sum(x, keepdims=np._NoValue), np.add.reduceat(x, INTEGERS[:0], 1)), M),
    (lambda x: np.apply_over_axes(np.sum, x, [0, 2]), T),
    (lambda x: (np.select([x > 1, x > 0], [x, x * x], x[0]), np.choose((x > 0) * 1, [x, 2.0])), M),
    (lambda x: (np.choose([0, 5, -1, 1], x, mode="wrap"), np.piecewise(x, [x > 0], [x[0, 0], 2])), M),
    (lambda x: (np.compress([True, False, True], x, 0), x.compress([0, 1]), np.extract(KEEP, x)), M),
    (lambda x, y: (after(np.put, x, [1, 20, 1], y[:2], mode="wrap"), after(np.putmask, x, x > 0, y)), M, V),
    (lambda x, y: (after(np.place, x, x > 0, y[:2]), after(np.fill_diagonal, x, y[:2])), M, V),
    (lambda x, y: after(np.put_along_axis, x, x.argmax(1, keepdims=True), y[:3, None], 1), M, V),
    (lambda x: (np.pad(x, (1, 2), "linear_ramp", end_values=(1, 2)), np.pad(x, 1, "mean", stat_length=2)), M),
    (lambda x: [np.pad(x, (2, 1), mode) for mode in ("maximum", "minimum", "median")], M),
    (lambda x: [np.pad(x, (11, 7), mode, reflect_type="odd") for mode in ("reflect", "symmetric")], V),
]
# fmt: on


@cases(*ELEMENTWISE, *REDUCTIONS, *UFUNC_METHODS, *ORDERING, *CURVES, *PRODUCTS, *ASSEMBLY)
def test_values_and_derivatives(f, args):
    check(f, *args, order=1)


@cases(*(row for row in (*REDUCTIONS, *CURVES, *PRODUCTS) if len(row) > 2))
def test_with_only_one_argument_traced(f, args):
    for i, arg in enumerate(args):
        check(lambda x, i=i: f(*args[:i], x, *args[i + 1 :]), arg, order=1)


@cases(*ELEMENTWISE, *REDUCTIONS, *UFUNC_METHODS, *ORDERING, *CURVES, *PRODUCTS, *ASSEMBLY)
def test_dtypes_in_single_precision(f, args):
    singles = [x.astype(np.complex64 if x.dtype == complex else np.float32) for x in args]

    def types(*xs):
        return [np.zeros(np.shape(y), y.dtype) for y in fg.tree.leaves(f(*xs))]

    assert_same(under_vjp(types, *singles), types(*singles))


@cases(
    (lambda x: (np.unique(x), np.unique(x[[0, 2, 0]], True, True, True, axis=0), np.unique_all(x)), M),
    (lambda x: (np.unique_counts(x), np.unique_inverse(x), np.sort(np.unique_values(x))), V),
    (lambda x, y: (np.union1d(x, y), np.setxor1d(x[:3], x[1:])), V, W),
    (lambda x: (np.intersect1d(x[:4], x[1:], return_indices=True), np.trim_zeros(np.pad(x, 2), "f")), V),
    (lambda x: (np.piecewise(x, [x > 0], [np.sqrt, np.cumsum]), np.extract(x > 0, x), np.ravel(x.T, "K")), M),
    (lambda x: (np.emath.sqrt(x), np.emath.log(x * x), np.emath.arcsin(x / 9), np.emath.power(x, 0.3)), V),
    (lambda x: (np.real_if_close(x + 0j), np.histogram(x, "sturges"), np.emath.logn(2, x)), V),
    (lambda x: np.zeros_like(x.T).ravel("K") + np.ones_like(x, order="F").ravel("A") * x.T.ravel("K"), M),
)
def test_results_whose_shape_or_dtype_depends_on_the_data(f, args):
    check_values(f, *args, transforms=(under_vjp, under_jvp))
    check_grads(lambda *xs: [y for y in fg.tree.leaves(f(*xs)) if y.dtype.kind in "fc"], args)


@cases(
    (lambda a: (np.prod(a), np.median(a), np.sinc(a), np.cumprod(a), np.nanmax(a), np.average(a), np.i0(a)), 1.5),
    (lambda a: (np.linspace(0, a, 3), np.interp(a, KNOTS, V), np.quantile(V, a / 2), np.gradient(M, a, 2 * a)), 1.3),
    (lambda x: (np.prod(x), np.cumprod(x), np.sort(x), np.maximum.accumulate(x), np.interp(x, KNOTS, V)), V[:0]),
    (lambda x: (np.cumprod(x), np.prod(x), np.subtract.accumulate(x), np.unwrap(x), np.median(x)), V[:1]),
    (lambda x: np.partition(x, [3, 20], 0), normal(200, 2)),
)
def test_scalars_and_extreme_sizes(f, args):
    check(f, *args, order=1)


@pytest.mark.parametrize(
    "f",
    [
        *(np.nan_to_num, np.fliplr, np.rot90, np.block, np.atleast_3d, lambda x: x.view(), lambda x: np.prod(x, ())),
        *(lambda x: np.median(x, ()), lambda x: np.delete(x, [], 0), lambda x: np.resize(x, x.shape)),
        *(lambda x: np.maximum.accumulate(x[:1]), lambda x: np.fmax.reduce(x[:1]), lambda x: np.unstack(x)[0]),
        *(lambda x: np.meshgrid(x[0])[0], lambda x: np.meshgrid(x[0], copy=False)[0], lambda x: np.kron(x, 1)),
    ],
)
def test_a_result_is_a_view_exactly_where_numpys_is(f):
    check_values(lambda x: after(lambda y: f(y).fill(7), x), M)


@pytest.mark.parametrize(
    "method",
    [
        "linear",
        "lower",
        "higher",
        "nearest",
        "midpoint",
        "hazen",
        "weibull",
        "median_unbiased",
        "normal_unbiased",
        "inverted_cdf",
        "averaged_inverted_cdf",
        "interpolated_inverted_cdf",
        "closest_observation",
    ],
)
def test_quantile_methods(method):
    levels = np.linspace(0, 1, 17)
    check_values(lambda x: (np.quantile(x, levels, 1, method=method), np.quantile(x, 0.3, method=method)), M)
    check_values(lambda x: np.nanpercentile(holed(x), 100 * levels, 1, method=method), M)


@pytest.mark.parametrize(("level", "slope"), [(0, 2), (1, 6)])
def test_the_slope_in_a_level_at_either_end(level, slope):
    check_gradient(lambda q: np.quantile([5.0, 1, 2], q), np.float64(level), slope)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@cases(
    (lambda n: (np.gcd(n, 6), np.lcm(n, 4), n << 2, n >> 1, np.bitwise_count(n), np.prod(n), np.median(n)), INTEGERS),
    (lambda n: (np.gradient(n), np.unwrap(n, period=4), np.average(n), np.pad(n, 2, "mean"), np.sinc(n)), INTEGERS),
    (lambda n: (np.quantile(n, 0.3), np.convolve(n, n), np.nanmax(n), np.linspace(n, 9, 4, dtype=int)), INTEGERS),
    (lambda x: (np.median(holed(x), 0), np.quantile(holed(x), 0.2, 0), np.sort(holed(x)), np.spacing(x)), M),
    (lambda x: [f(x * np.nan, 0) for f in (np.nanmax, np.nanmean, np.nanmedian, np.nanvar, np.nansum)], M),
    (lambda x: (np.modf(x), np.frexp(x), np.nan_to_num(x), np.heaviside(x, 2)), np.array([np.inf, -np.inf, np.nan, 0])),
    (lambda x: np.interp(x, [0, 1, 1, 2, 2], [1, 2, 3, np.inf, 5]), np.array([0, 1, 1.5, 2, np.inf, np.nan, -1])),
)
def test_integers_and_special_values(f, args):
    check_values(f, *args, transforms=(under_vmap, under_scan))


@pytest.mark.parametrize(
    ("error", "f"),
    [
        (ValueError, lambda x: np.quantile(x, 1 + abs(x[0, 0]))),
        (ValueError, lambda x: np.quantile(x, 0.5, method="best")),
        (ValueError, lambda x: np.max(x, where=KEEP)),
        (ValueError, lambda x: np.subtract.reduce(x, None)),
        (ValueError, lambda x: np.nanargmax(x * np.nan)),
        (ValueError, lambda x: np.choose((x > 0) * 2, [x, x])),
        (ValueError, lambda x: np.bincount(-1 * (x[0] < 9), x[0], 3)),
        (ValueError, lambda x: np.convolve(x, x)),
        (ValueError, lambda x: np.interp(0.5, x[0], x[:, 0])),
        (ValueError, lambda x: np.sum(x, 0, out=np.zeros_like(x))),
        (ValueError, lambda x: sliding_window_view(x, 2, 0).fill(0)),
        (ValueError, lambda x: x.imag.fill(0)),
        (ValueError, lambda x: x.T.reshape(-1, copy=False)),
        (ValueError, lambda x: np.pad(x, 1, "edge", stat_length=1)),
        ((ValueError, IndexError), lambda x: np.matvec(x[0], x[0])),
        (IndexError, lambda x: np.add.reduceat(x, [0, 3])),
        (IndexError, lambda x: after(np.put, x, 12, 1.0)),
        (TypeError, lambda x: np.add(x, x, dtype=int)),
        (TypeError, lambda x: np.average(x, weights=x[0])),
    ],
)
def test_numpys_errors(error, f):
    check_raises(error, f, M)

"""SciPy's functions of arrays, against SciPy's values and its finite differences.

A case is `f(s, x)`, where `s` is `scipy` under `adapt`, or `funcgrad.scipy` without it. Staging is slow, so only a
quarter of the cases run under `jit` and `vmap`, interpreted. With `FUNCGRAD_SWEEP` set all do, in native code.
"""

import contextlib
import functools
import itertools
import os
import pickle

import numpy as np
import pytest
import scipy
import scipy.fftpack
import scipy.integrate
import scipy.interpolate
import scipy.ndimage
import scipy.signal
import scipy.spatial
from numpy.testing import assert_allclose

import funcgrad as fg
import funcgrad.scipy as fs
from funcgrad.control import backend
from funcgrad.errors import TracingError

SWEEP = bool(os.environ.get("FUNCGRAD_SWEEP"))
rng = np.random.default_rng(0)
V, LONG, IMAGE, CUBE = (rng.normal(size=shape) for shape in (7, 140, (5, 6), (3, 4, 5)))
KERNEL, CLOUD, OTHERS = (rng.normal(size=shape) for shape in ((2, 3), (5, 3), (4, 3)))
X = np.array([0.0, 0.4, 1.1, 1.5, 2.3, 2.8, 3.6])
INSIDE, AROUND = np.array([0.13, 0.93, 1.72, 3.31]), np.array([[-0.3, 0.67], [2.45, 3.9]])
PLACES = rng.uniform(-9, 14, (2, 40))
MODES = "reflect", "constant", "nearest", "mirror", "wrap", "grid-constant", "grid-wrap", "grid-mirror"
B, A = scipy.signal.butter(3, 0.3)
SOS = scipy.signal.butter(3, 0.3, output="sos")
TCK = scipy.interpolate.splrep(X, V)
GRID = X[:5], X[:6]
ON_GRID = np.array([[0.2, 2.5], [1.3, 0.1], [2.0, 1.2]])
has_rotations = pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="they are compiled")


def flat(f, s, x):
    parts = [np.ravel(part) for part in fg.tree.leaves(f(s, x))]
    return np.concatenate([half for part in parts for half in (np.real(part), np.imag(part))])


def assert_close(found, expected, tolerance):
    assert_allclose(found, expected, rtol=0, atol=tolerance * (1e-3 + np.max(abs(np.nan_to_num(expected)), initial=0)))


def assert_values(f, x, tolerance=1e-10):
    found, expected = fg.jvp(fg.adapt(functools.partial(f, scipy)), (x,), (x,))[0], f(scipy, x)
    for a, b in zip(fg.tree.leaves(found), fg.tree.leaves(expected), strict=True):
        assert (np.shape(a), np.asarray(a).dtype) == (np.shape(b), np.asarray(b).dtype)
        assert_close(a, b, tolerance)


def assert_follows(f, x, batches=True, tolerance=1e-10):
    """Values, both modes, second order, `vmap` and `jit`."""
    x = np.asarray(x, float)
    assert_values(f, x, tolerance)
    plain, ours = functools.partial(flat, f, scipy), functools.partial(flat, f, fs)
    rng, step = np.random.default_rng(1), 1e-6
    dx, kept = rng.normal(size=x.shape), np.isfinite(plain(x))
    weights = rng.normal(size=kept.shape)
    slope = (plain(x + step * dx) - plain(x - step * dx)) / (2 * step)
    assert_close(fg.jvp(ours, (x,), (dx,))[1][kept], slope[kept], 1e-5)

    def loss(f, x):
        return np.sum(weights * np.sin(np.where(kept, f(x), 0)))

    gradient = fg.grad(functools.partial(loss, ours))
    expected = gradient(x)
    assert_close(np.sum(expected * dx), np.sum((weights * np.cos(plain(x)) * slope)[kept]), 1e-4)
    pair = np.stack([x + step * dx, x - step * dx])
    ahead, behind = map(gradient, pair)
    assert_close(fg.grad(lambda x: np.sum(gradient(x) * dx))(x), (ahead - behind) / (2 * step), 1e-5)
    if SWEEP or f.__code__.co_firstlineno % 4 == 0:
        with contextlib.nullcontext() if SWEEP else backend.interpreting():
            assert_close(fg.jit(fg.grad(fg.adapt(lambda x: loss(plain, x))))(x), expected, 1e-8)
            if batches:
                assert_close(fg.vmap(gradient)(pair), np.stack([ahead, behind]), 1e-8)


def cases(*rows):
    return pytest.mark.parametrize("case", rows, ids=[f"line{row[0].__code__.co_firstlineno}" for row in rows])


@pytest.mark.parametrize("mode", MODES)
def test_boundary_modes_of_filters(mode):
    assert_values(lambda s, x: s.ndimage.gaussian_filter(x, (0.7, 5), order=(1, 2), mode=mode, cval=2), IMAGE)
    assert_values(lambda s, x: s.ndimage.convolve(x, KERNEL, mode=mode, cval=2, origin=(-1, 1)), IMAGE)
    assert_values(lambda s, x: s.ndimage.correlate1d(x, V[:4], 0, mode=mode, cval=2, origin=1), IMAGE)
    assert_values(lambda s, x: s.ndimage.sobel(x, 1, mode=mode, cval=2), CUBE)


@pytest.mark.parametrize(("mode", "order"), [*itertools.product(MODES, range(6))])
def test_boundary_modes_of_resampling(mode, order):
    options = {"order": order, "mode": mode, "cval": 2.0}
    assert_values(lambda s, x: s.ndimage.map_coordinates(x, PLACES, **options), IMAGE)
    assert_values(lambda s, x: s.ndimage.map_coordinates(x, [np.arange(-20, 300, 0.5)], **options), LONG)
    assert_values(lambda s, x: s.ndimage.shift(x, (0.3, -2), prefilter=False, **options), IMAGE[:1])


@cases(
    (lambda s, x: s.ndimage.gaussian_filter(x, 1.0), IMAGE),
    (lambda s, x: s.ndimage.gaussian_filter(IMAGE, x, order=(0, 3), radius=3), [0.8, 1.3]),
    (lambda s, x: s.ndimage.gaussian_filter1d(LONG, x), 4.3, False),
    (lambda s, x: s.ndimage.gaussian_filter(x, (0, 1), axes=(2, 0), mode=("wrap", "nearest")), CUBE),
    (lambda s, x: s.ndimage.gaussian_laplace(x, 0.6, truncate=3), IMAGE),
    (lambda s, x: s.ndimage.gaussian_gradient_magnitude(x, 0.6), IMAGE),
    (lambda s, x: s.ndimage.convolve(CUBE, x, axes=(0, 2), mode="constant", cval=1.0), KERNEL),
    (lambda s, x: s.ndimage.correlate(x, np.outer(V, V) + 1j), IMAGE),
    (lambda s, x: s.ndimage.convolve1d(x, x[:4]), V),
    (lambda s, x: (s.ndimage.uniform_filter(x, (2, 3)), s.ndimage.uniform_filter1d(x, 4, origin=-1)), IMAGE),
    (lambda s, x: (s.ndimage.laplace(x), s.ndimage.prewitt(x)), IMAGE),
    (lambda s, x: (s.ndimage.median_filter(x, (2, 3)), s.ndimage.maximum_filter(x, footprint=KERNEL > 0)), IMAGE),
    (lambda s, x: (s.ndimage.minimum_filter(x, 2, mode="wrap", origin=-1), s.signal.medfilt(x, 3)), V),
    (lambda s, x: s.ndimage.map_coordinates(x, PLACES / 3), IMAGE),
    (lambda s, x: s.ndimage.map_coordinates(IMAGE, [x[0], x[1]], order=1, mode="nearest"), PLACES / 3),
    (lambda s, x: s.ndimage.map_coordinates(IMAGE, x, order=4, mode="reflect"), PLACES),
    (lambda s, x: s.ndimage.shift(IMAGE, x, mode="wrap"), [0.3, -1.2]),
    (lambda s, x: (s.ndimage.zoom(x, 1.5), s.ndimage.zoom(x, (2, 0.5), mode="reflect", grid_mode=True)), IMAGE),
    (lambda s, x: s.ndimage.rotate(CUBE, x, (2, 1), reshape=False, mode="nearest"), 25.0),
    (lambda s, x: (s.ndimage.rotate(x, 90), s.ndimage.rotate(x, 30, order=1)), IMAGE),
    (lambda s, x: s.ndimage.affine_transform(IMAGE, x, output_shape=(3, 4), mode="mirror"), KERNEL),
    (lambda s, x: s.ndimage.affine_transform(x, [0.7, 1.1], 0.2, order=2), IMAGE),
)
def test_ndimage(case):
    assert_follows(*case)


@pytest.mark.parametrize(("name", "kind"), [*itertools.product(("dct", "idct", "dst", "idst"), (1, 2, 3, 4))])
def test_cosine_and_sine_transforms(name, kind):
    for norm, orthogonalize in ((None, None), ("ortho", None), ("forward", True), ("ortho", False)):
        options = {"norm": norm, "orthogonalize": orthogonalize}
        assert_values(lambda s, x, o=options: getattr(s.fft, name)(x, kind, **o), LONG)
        assert_values(lambda s, x, o=options: getattr(s.fft, f"{name}n")(x, kind, (7, 4), **o), IMAGE)
    for norm in (None, "ortho"):
        assert_values(lambda s, x, norm=norm: getattr(s.fft, name)(x * (1 + 2j), kind, norm=norm), LONG)
        assert_values(lambda s, x, norm=norm: getattr(s.fftpack, name)(x, kind, axis=0, norm=norm), IMAGE)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_fourier_transforms(name):
    assert_follows(lambda s, x: getattr(s.fft, name)(x, 8, 0, "ortho", workers=2), IMAGE)
    assert_values(lambda s, x: getattr(s.fft, f"{name}2")(x), CUBE.astype(np.float32), 1e-5)
    assert_values(lambda s, x: getattr(s.fft, f"{name}n")(x, s=(3, 7), norm="forward"), CUBE)


@cases(
    (lambda s, x: s.fft.dct(x, norm="ortho"), LONG),
    (lambda s, x: s.fft.ifftshift(s.fft.fftshift(x) * IMAGE, axes=0), IMAGE),
    (lambda s, x: s.fft.rfftfreq(6, x), 0.1),
    (lambda s, x: s.integrate.trapezoid(x**2, X + x / 50), V),
    (lambda s, x: s.integrate.cumulative_trapezoid(x, dx=x[0, 0], axis=0, initial=0), IMAGE),
    (lambda s, x: (s.integrate.simpson(x, X + x / 50), s.integrate.simpson(x[1:], x=X[1:] + x[1:] / 50)), V),
    (lambda s, x: (s.integrate.simpson(x, dx=x[0, 0]), s.integrate.simpson(x, x=X[:5], axis=0)), IMAGE),
    (lambda s, x: s.integrate.cumulative_simpson(x, x=X + x / 50, initial=0), V),
    (lambda s, x: s.integrate.cumulative_simpson(x, dx=0.3), IMAGE),
    (lambda s, x: s.integrate.romb(x, 0.1, axis=0), IMAGE),
)
def test_transforms_and_rules_on_samples(case):
    assert_follows(*case)


def test_convolutions_in_every_mode():
    for name, mode in itertools.product(("convolve2d", "correlate2d"), ("full", "same", "valid")):
        for boundary in ("fill", "wrap", "symm"):
            f = lambda s, x: getattr(s.signal, name)(x, KERNEL * (1 + 2j), mode, boundary, 2)  # noqa: B023, E731
            assert_values(f, IMAGE)
        assert_values(lambda s, x: getattr(s.signal, name)(x * (1 + 2j), IMAGE + 1j, mode), KERNEL)  # noqa: B023
        assert_values(lambda s, x: s.signal.oaconvolve(x, V[None, :3], mode, axes=1), IMAGE)  # noqa: B023
        assert_values(lambda s, x: s.signal.fftconvolve(x, IMAGE[:, :2], mode, axes=[-1]), IMAGE[:1])  # noqa: B023


@cases(
    (lambda s, x: s.signal.convolve2d(x, x[:2, :3], "same"), IMAGE),
    (lambda s, x: s.signal.lfilter(B, A, x), LONG),
    (lambda s, x: s.signal.lfilter([x[0]], [1, -x[1]], IMAGE, axis=0), [0.3, 0.7]),
    (lambda s, x: s.signal.lfilter(x[:4], x[4:] + 3 * np.eye(3)[0], x[0] * IMAGE, zi=x[None, :3]), V),
    (lambda s, x: s.signal.lfilter(B, A, x[:2], zi=x[2:5]), V),
    (lambda s, x: s.signal.lfilter(x[:3], 2.0, LONG * x[3], zi=x[5:]), V),
    (lambda s, x: s.signal.lfilter([1.0], [1, 0.5j * x[0]], x), V),
    (lambda s, x: (s.signal.lfilter_zi(B, x), s.signal.lfiltic(B, x, V[:2], V)), A),
    (lambda s, x: s.signal.sosfilt(SOS, x, axis=0, zi=x[:4].reshape(2, 2, 6)), IMAGE),
    (lambda s, x: s.signal.sosfilt(np.insert(x, 3, 1, 1), LONG), np.delete(SOS, 3, 1)),
    (lambda s, x: s.signal.filtfilt(B, A, x), LONG),
    (lambda s, x: s.signal.filtfilt(B, x, IMAGE, 0, "even", 3), A),
    (lambda s, x: s.signal.filtfilt(np.ones(3) / 3, 1, x, padtype=None), V),
    (lambda s, x: s.signal.filtfilt(B, A, x, method="gust"), LONG),
    (lambda s, x: s.signal.sosfiltfilt(SOS, x), LONG),
    (lambda s, x: s.signal.savgol_filter(x, 7, 2, deriv=1), LONG),
    (lambda s, x: s.signal.hilbert(x), IMAGE),
    (lambda s, x: s.signal.detrend(x), IMAGE),
    (lambda s, x: s.signal.welch(x, 10.0, nperseg=32)[1], LONG),
    (lambda s, x: s.signal.stft(x, nperseg=32)[2], LONG),
    (lambda s, x: s.signal.freqz(x[:4], x[4:], 8)[1], V),
    (lambda s, x: s.signal.butter(3, x), 0.3, False),
    (lambda s, x: s.signal.butter(2, x, "band", fs=10), [1.0, 3.0], False),
    (lambda s, x: s.signal.sosfilt(s.signal.butter(3, x, output="sos"), V), 0.3, False),
    (lambda s, x: (s.signal.resample(x, 50), s.signal.decimate(x, 3)), LONG),
    (lambda s, x: s.signal.resample_poly(x, 2, 3), LONG),
    (lambda s, x: s.signal.upfirdn(x[0], x, 4, 3, 0, "reflect"), IMAGE),
)
def test_signal(case):
    assert_follows(*case)


def periodic(y):
    return np.append(y[:-1], y[0])


BUILDERS = cases(
    (lambda i, x, y: i.CubicSpline(x, y),),
    (lambda i, x, y: i.CubicSpline(x, y, bc_type=("natural", (1, y[0])), extrapolate=False),),
    (lambda i, x, y: i.CubicSpline(x, np.stack([y, y**2]), 1, ((2, y[:2]), "not-a-knot")),),
    (lambda i, x, y: i.CubicSpline(x, periodic(y), bc_type="periodic"),),
    (lambda i, x, y: i.PchipInterpolator(x, y),),
    (lambda i, x, y: i.Akima1DInterpolator(x, y, method="makima"),),
    (lambda i, x, y: i.CubicHermiteSpline(x, y, y[::-1]),),
    (lambda i, x, y: i.PPoly(np.outer([1, 2, 3], y[1:]), x[::-1]),),
    (lambda i, x, y: i.BSpline(np.hstack([-2, -1, x, 4]), y, 2, extrapolate=False),),
    (lambda i, x, y: i.make_interp_spline(x, y, k=4),),
    (lambda i, x, y: i.make_interp_spline(x, np.stack([y, y**2]), bc_type="clamped", axis=1),),
    (lambda i, x, y: i.make_interp_spline(x, periodic(y), k=2, bc_type="periodic"),),
    (lambda i, x, y: i.make_lsq_spline(x, y, [-1, -1, -1, x[3], 4, 4, 4], 2, w=1 + X),),
)


@BUILDERS
def test_splines_in_their_knots_values_and_points(case):
    def f(s, p):
        spline, at = case[0](s.interpolate, X + p[0] / 50, p[1]), AROUND + p[2, 0] / 50
        slopes = spline(at, 1), spline.derivative(2)(at), spline.antiderivative()(at[0, 1])
        return spline(at), *slopes, spline.integrate(at[1, 0], 0.2), spline.integrate(-5, at[1, 1])

    assert_follows(f, [V[::-1], V, V])


@BUILDERS
def test_splines_that_were_built_outside(case):
    built = {s: case[0](s.interpolate, X, V) for s in (scipy, fs)}
    assert_follows(lambda s, x: (built[s](x), built[s].derivative()(x[0, 1])), AROUND)
    assert isinstance(built[fs], type(built[scipy]))
    assert isinstance(built[scipy], type(built[fs]))


@pytest.mark.parametrize(("count", "ends"), [*itertools.product((2, 3, 4), ("not-a-knot", "natural", "periodic"))])
def test_cubics_through_few_points(count, ends):
    assert_values(lambda s, y: s.interpolate.CubicSpline(X[:count], periodic(y), bc_type=ends)(AROUND), V[:count])
    assert_values(lambda s, y: s.interpolate.PchipInterpolator(X[:count], y)(AROUND), V[:count])
    assert_values(lambda s, y: s.interpolate.Akima1DInterpolator(X[:count], y)(X[:count] / 2), V[:count])


@pytest.mark.parametrize(
    "kind", ["linear", "nearest", "nearest-up", "previous", "next", "zero", "slinear", "quadratic", "cubic", 5]
)
def test_interp1d(kind):
    def f(s, p):
        table = s.interpolate.interp1d(X[::-1] + p / 50, p, kind, bounds_error=False, fill_value=(p[0], 3))
        return table(AROUND + p[0] / 50)

    assert_follows(f, V)
    at = np.r_[X, -1, 0.2, 5]
    for fill in ("extrapolate", np.nan, V[:5]):
        options = {"kind": kind, "bounds_error": False, "fill_value": fill}
        table = scipy.interpolate.interp1d(X[:6], IMAGE, **options)
        assert_values(lambda s, y, options=options: s.interpolate.interp1d(X[:6], y, **options)(at), IMAGE)
        assert_values(lambda s, x, table=table: table(x), at)


@pytest.mark.parametrize("method", ["linear", "nearest", "slinear", "cubic", "pchip"])
def test_regular_grids(method):
    def f(s, p):
        grid, options = (X[:5] + p[:, 0] / 50, X[5::-1]), {"bounds_error": False, "fill_value": None}
        options |= {"solver": scipy.sparse.linalg.spsolve} if method in ("slinear", "cubic") else {}
        table = s.interpolate.RegularGridInterpolator(grid, p, method, **options)
        return table(ON_GRID + p[0, 0] / 50), table((AROUND, p[1, 1]))

    assert_follows(f, IMAGE)
    table = scipy.interpolate.RegularGridInterpolator(GRID, IMAGE[..., None] * V, method, False, 7.0)
    assert_values(lambda s, x: table(x), ON_GRID * 1.2)
    assert_values(lambda s, x: s.interpolate.interpn(GRID, x, [0.3, 0.6], method), IMAGE, 1e-4)


@cases(
    (lambda s, x: [s.interpolate.splev(x, TCK, der, ext) for der in (0, 2) for ext in (0, 1, 3)], AROUND),
    (lambda s, y: s.interpolate.splev(INSIDE, s.interpolate.splrep(X + y / 50, y, k=2)), V),
    (lambda s, y: s.interpolate.splev(INSIDE, s.interpolate.splrep(X, y, t=[1.3], w=1 + X)), V),
    (lambda s, y: s.interpolate.splev(INSIDE, s.interpolate.splrep(X, periodic(y), per=True)), V),
    (lambda s, y: s.interpolate.splev(INSIDE / 4, s.interpolate.splprep([y, X], s=0)[0]), V),
    (lambda s, y: s.interpolate.splint(-1, y[0], s.interpolate.splder(s.interpolate.splrep(X, y))), V),
    (lambda s, y: s.interpolate.PPoly.from_spline(s.interpolate.splrep(X, y))(INSIDE), V),
    (lambda s, y: s.interpolate.UnivariateSpline(X, y, s=0, ext="const").antiderivative()(AROUND), V),
    (lambda s, y: s.interpolate.InterpolatedUnivariateSpline(X, y, k=1).integral(y[0], 3), V),
    (lambda s, x: s.interpolate.UnivariateSpline(X, V, s=1).derivative()(x), AROUND),
    (lambda s, y: s.interpolate.LSQUnivariateSpline(X, y, [1.3]).get_residual(), V),
    (lambda s, y: s.interpolate.InterpolatedUnivariateSpline(X, y).derivatives(0.7), V),
    (lambda s, y: s.interpolate.InterpolatedUnivariateSpline(X, y).roots(), V, False),
    (lambda s, y: s.interpolate.CubicSpline(X, y).derivative().roots(), V, False),
    (lambda s, y: s.interpolate.pchip_interpolate(X, y, INSIDE, der=1), V),
    (lambda s, z: s.interpolate.RectBivariateSpline(*GRID, z, ky=2)(INSIDE, INSIDE[:3], dx=1), IMAGE),
    (lambda s, z: s.interpolate.RectBivariateSpline(*GRID, z).integral(0.1, 5, z[0, 0], 1), IMAGE),
    (lambda s, x: s.interpolate.RectBivariateSpline(*GRID, IMAGE).ev(x, x[0]), AROUND),
    (lambda s, z: s.interpolate.RectBivariateSpline(*GRID, z).partial_derivative(1, 2)(0.3, INSIDE), IMAGE),
    (lambda s, z: s.interpolate.interpn(GRID, z, ON_GRID, "splinef2d"), IMAGE),
    (lambda s, c: s.interpolate.NdBSpline((X, X[:6]), c, 1)(ON_GRID + c[0, 0], nu=(0, 1)), IMAGE[:, :4]),
)
def test_fitpack(case):
    assert_follows(*case)


WEIGHTED = "euclidean sqeuclidean cityblock chebyshev minkowski cosine correlation braycurtis canberra"


@pytest.mark.parametrize("metric", [*WEIGHTED.split(), "seuclidean", "mahalanobis", "jensenshannon"])
def test_metrics(metric):
    def f(s, x):
        d, options = s.spatial.distance, {"w": x[0] ** 2} if metric in WEIGHTED.split() else {}
        options |= {"p": 3.5} if metric == "minkowski" else {}
        x, others = (x**2, OTHERS**2) if metric == "jensenshannon" else (x, OTHERS)
        single = getattr(d, metric)(x[1], others[0], **options) if options else 0.0
        return d.cdist(x, others, metric, **options), d.squareform(d.pdist(x, metric)), single

    assert_follows(f, CLOUD)


@cases(
    (lambda s, x: s.spatial.distance.cdist(x, x), CLOUD),
    (lambda s, x: s.spatial.distance.cdist(x, x, "minkowski", p=3), CLOUD),
    (lambda s, x: np.exp(-(s.spatial.distance.cdist(CLOUD / x, CLOUD / x) ** 2)), V[:3]),
    (lambda s, x: s.spatial.distance.squareform(s.spatial.distance_matrix(x, x)), CLOUD),
    (lambda s, x: s.spatial.distance.pdist(x, lambda u, v: np.sum(u * v)), CLOUD),
    (lambda s, x: s.spatial.distance.jensenshannon(x**2, X), V),
)
def test_distances(case):
    assert_follows(*case)


def test_a_zero_distance_has_a_slope_of_zero():
    gradient = fg.grad(lambda x: fs.spatial.distance.cdist(x, CLOUD).sum())(CLOUD)
    assert_allclose(2 * gradient, fg.grad(lambda x: 2 * fs.spatial.distance.pdist(x).sum())(CLOUD))


def rotation(s):
    return s.spatial.transform.Rotation


@has_rotations
@cases(
    (lambda s, v: rotation(s).from_rotvec(v).apply(CLOUD), V[:3]),
    (lambda s, v: rotation(s).from_rotvec(v).as_matrix(), np.zeros(3)),
    (lambda s, v: (rotation(s).from_rotvec(v) * rotation(s).identity()).as_rotvec(), np.zeros(3)),
    (lambda s, v: rotation(s).from_euler("z", 30, degrees=True).apply(v, inverse=True), CLOUD),
    (lambda s, v: rotation(s).from_euler("xyz", v).inv().as_quat(canonical=True), CLOUD),
    (lambda s, v: rotation(s).from_euler("z", v).as_mrp(), 0.3),
    (lambda s, q: rotation(s).from_quat(q, scalar_first=True).as_euler("ZYX", degrees=True), V[:4]),
    (lambda s, m: rotation(s).from_matrix(m).as_rotvec(), np.eye(3)[[1, 2, 0]]),
    (lambda s, n: (rotation(s).from_mrp(CLOUD)[1:] ** n).as_matrix(), 1.0),
    (lambda s, v: rotation(s).from_rotvec(v).magnitude() ** 2, np.zeros(3)),
    (lambda s, v: rotation(s).from_rotvec(v).mean().magnitude(), CLOUD),
    (lambda s, v: [r.apply([1, 0, 0]) for r in rotation(s).from_rotvec(v)], CLOUD[:2]),
    (lambda s, v: rotation(s).align_vectors(v, CLOUD[:4])[0].as_rotvec(), OTHERS),
    (lambda s, t: s.spatial.transform.Slerp(X[:5], rotation(s).from_rotvec(CLOUD))(t).as_matrix(), INSIDE[:3]),
)
def test_rotations(case):
    assert_follows(*case)


@has_rotations
@pytest.mark.parametrize("seq", ["xyz", "xzy", "zxz", "zyz", "XYZ", "ZYX", "YXY", "YZY"])
def test_euler_angles_in_and_out_of_gimbal_lock(seq):
    middles = [0.4, 0, np.pi] if seq[0] == seq[2] else [0.4, np.pi / 2, -np.pi / 2]
    angles = np.column_stack([[2.9, 0.3, -2.5], middles, [-2.0, 0.5, 1.7]])
    with pytest.warns(UserWarning, match="Gimbal lock"):
        assert_values(lambda s, x: rotation(s).from_euler(seq, x).as_euler(seq), angles)
    matrices = rotation(scipy).from_euler(seq, angles).as_matrix()
    assert_values(lambda s, x: rotation(s).from_matrix(x).as_quat(), np.concatenate([matrices, matrices + 0.1]))


@cases(
    (lambda s, x: s.ndimage.gaussian_filter(x, 1.0), IMAGE),
    (lambda s, x: s.ndimage.map_coordinates(x, x[:2] + 2, order=1), IMAGE),
    (lambda s, x: s.signal.lfilter(x[:2], np.float32([1, 0.5]) + x[2:4] / 9, x), LONG),
    (lambda s, x: s.interpolate.CubicSpline(X, x)(INSIDE + x[0] / 9), V),
    (lambda s, x: s.spatial.distance.cdist(x, x), CLOUD),
    (lambda s, x: s.fft.dct(x), V),
)
def test_native_code_and_single_precision(case):
    f, x = case
    gradient = fg.grad(lambda x: np.sum(np.sin(f(fs, x))))
    assert not fg.explain(gradient)(x).callbacks
    assert_close(fg.jit(gradient)(x), gradient(x), 1e-10)
    assert_values(f, x.astype(np.float32), 1e-5)
    assert_close(gradient(x.astype(np.float32)), gradient(x), 1e-4)


def test_a_users_subclass_is_followed():
    class Curve(scipy.interpolate.CubicSpline):
        def __init__(self, y):
            super().__init__(X, y, bc_type="natural")

    assert_values(lambda s, y: Curve(y)(INSIDE), V)


def test_a_mirror_pickles():
    spline = pickle.loads(pickle.dumps(fs.interpolate.CubicSpline(X, V)))
    assert_allclose(fg.grad(spline)(0.3), spline(0.3, 1))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: fs.interpolate.interp1d(X, V)(x + 9), ValueError, "above the interpolation range"),
        (lambda x: fs.interpolate.CubicSpline(x, V)(1.0), ValueError, "strictly increasing"),
        (lambda x: fs.interpolate.CubicSpline(X, x[1:])(1.0), ValueError, "as long as"),
        (lambda x: fs.interpolate.CubicSpline(X, x, bc_type="periodic")(1.0), ValueError, "must be equal"),
        (lambda x: fs.interpolate.interpn(GRID, IMAGE, x[:2] + 9), ValueError, "out of bounds"),
        (lambda x: fs.interpolate.UnivariateSpline(X, x)(1.0), TracingError, "Pass s=0"),
        (lambda x: fs.interpolate.splrep(X, x, full_output=1), TracingError, "full_output"),
        (lambda x: fs.ndimage.gaussian_filter(np.arange(5), x[0]), TracingError, "Convert the input to floats"),
        (lambda x: fs.ndimage.laplace(x, np.zeros(7)), TracingError, "Use the result"),
        (lambda x: fs.ndimage.laplace(x, mode="edge"), RuntimeError, "boundary mode"),
        (lambda x: fs.signal.lfilter(B, [0, 1], x), ValueError, "must not be 0"),
        (lambda x: fs.signal.filtfilt(B, A, x), ValueError, "padlen"),
        (lambda x: fs.signal.sosfilt(x[:6], V), ValueError, "all ones"),
        (lambda x: fs.spatial.distance.pdist(x[:, None], "hamming"), TracingError, "no derivative"),
        (lambda x: fs.spatial.distance.squareform(x), ValueError, "no distance matrix"),
    ],
)
def test_bad_input(f, error, message):
    for transform in (fg.jacfwd, fg.jit):
        with pytest.raises(error, match=message), backend.interpreting():
            transform(f)(V)

"""Complex arithmetic and Fourier transforms in native code, against NumPy and the interpreter."""

import itertools

import numpy as np
import pytest
from native import assert_same, fenced

import funcgrad as fg
from funcgrad.compiler.complexes.fourier import LONGEST
from funcgrad.control import backend

DTYPES = np.complex64, np.complex128


def normal(*shape, dtype=complex):
    rng = np.random.default_rng(shape)
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)


def grid(parts, dtype):
    parts = [*parts, *(-x for x in parts)]
    return np.array([complex(x, y) for x, y in itertools.product(parts, parts)], dtype)


def native(f, *args):
    compiled = fg.jit(f)
    assert not fg.explain(compiled)(*args).callbacks
    return fg.tree.leaves(compiled(*args))


def assert_close(name, got, want, *args):
    """To a few roundings of the length, with the same infinities and NaNs, and on the same side of each axis."""
    assert got.dtype == want.dtype
    if want.dtype.kind == "b":
        return np.testing.assert_array_equal(got, want, name)
    info = np.finfo(want.dtype)
    size = np.fmax(*(abs(np.nan_to_num(x, posinf=0, neginf=0)) for x in (want.real, want.imag)))
    for a, b in (got.real, want.real), (got.imag, want.imag):
        same = (a == b) | (abs(a - b) <= 16 * (info.eps * size + info.smallest_subnormal))
        # C leaves some signs open where an argument is not finite.
        defined = np.all([np.isfinite(x) for x in args], 0)
        same = np.where(defined, same & (np.signbit(a) == np.signbit(b)), same | (abs(a) == abs(b)) & np.isnan(want))
        bad = ~(same | np.isnan(a) & np.isnan(b))
        assert not bad.any(), (name, bad.sum(), [x[bad][:4] for x in (*args, got, want)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "names",
    [
        "abs sqrt log log2 log10 reciprocal conjugate negative rint real imag angle isnan isinf isfinite",
        "exp sin cos tan sinh cosh tanh",
        "arcsin arccos arctan arcsinh arccosh arctanh",
    ],
    ids=lambda names: names.split()[0],
)
def test_functions_at_cuts_and_extremes(names, dtype):
    info, functions = np.finfo(dtype), [getattr(np, name) for name in names.split()]
    overflow = float(np.log(info.max)) + 0.3  # where exp overflows, but its product with a cosine may not
    parts = [0.0, info.smallest_normal * 8, 1e-9, 0.3, 0.99, 1.0, 1.5, 7.0, 50.0, overflow, 1e20, info.max / 4]
    z = grid([*map(float, parts), np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        for f, got in zip(functions, native(lambda z: [g(z) for g in functions], z), strict=True):
            assert_close(f.__name__, got, f(z), z)


@pytest.mark.parametrize("dtype", DTYPES)
def test_pairs_of_special_values(dtype):
    functions = [np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.logical_xor]
    functions += [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal]
    z, w = (x.ravel() for x in np.meshgrid(*[grid([0.0, 1.0, 3.0, np.inf, np.nan], dtype)] * 2))
    with np.errstate(all="ignore"):
        for f, got in zip(functions, native(lambda z, w: [g(z, w) for g in functions], z, w), strict=True):
            assert_close(f.__name__, got, f(z, w), z, w)


@pytest.mark.parametrize("dtype", DTYPES)
def test_quotients_do_not_overflow_early(dtype):
    z = normal(20, dtype=dtype)
    for scale in np.finfo(dtype).max / 16, np.finfo(dtype).smallest_normal * 16:
        assert_same(native(lambda z, w: z / w, z * scale, z[::-1] * scale), [z / z[::-1]])


def test_powers():
    z, exponents = grid([0.0, 1.0, 2.0], complex), np.array([0, 1, 2, 3, 4, -1, -2, 7, 20, 0.5, -0.5, 1j, 2 + 1j])
    with np.errstate(all="ignore"):
        got, want = native(np.power, z[:, None], exponents)[0], np.power(z[:, None], exponents)
    np.testing.assert_array_equal(got[:, :9], want[:, :9])  # whole powers are multiplied out
    assert_same([got], [want])

    def others(z):
        return [z**2, z**-3, z**0, z**0.5, z**1.7, 2**z, np.exp2(z), np.expm1(z), np.log1p(z), np.prod(z), z.cumprod()]

    assert_same(native(others, z := normal(9)), others(z))


def test_casts_and_python_numbers():
    def f(z, x, k):
        narrow = z.astype(np.complex64)
        return [narrow * k, narrow * x, x.astype(complex), z.astype(bool), np.where(z, x, 2j), k * k, z[0], z[:0] * k]

    args = np.array([0, 1j, 2 - 1j]), np.arange(3.0), 0.3 - 2j
    assert_same(native(f, *args), f(*args), digits=6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_and_small_systems(dtype):
    def f(a, b):
        small = a[:, :2, :2] + 4 * np.eye(2, dtype=dtype)
        return [a @ b, a.real @ b, a @ b.imag, np.vdot(b, b), np.linalg.solve(small, b[:2]), np.linalg.inv(small)]

    args = fenced(normal(3, 9, 20, dtype=dtype), True), fenced(normal(20, 11, dtype=dtype), False)
    assert_same(native(f, *args), f(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [1, 2, 15, 64, 67, 131, 262, 1000])
def test_transforms_are_as_accurate_as_numpys(n, dtype):
    z, norm = normal(2, n, 3, dtype=dtype), ["backward", "ortho", "forward"][n % 3]

    def f(z):
        both = [np.fft.fft(z, n, 1, norm), np.fft.ifft(z[0, :, 0], norm=norm)]
        return [*both, np.fft.rfft(z.real, n, 1, norm), np.fft.irfft(z, n, 1, norm)]

    for got, usual, exact in zip(native(f, z), f(z), f(z.astype(np.clongdouble)), strict=True):
        assert (got.shape, got.dtype) == (usual.shape, usual.dtype)
        assert np.linalg.norm(got - exact) <= 3 * np.finfo(dtype).eps * np.linalg.norm(exact)


def test_transforms_of_integers_and_of_two_axes():
    def f(x):
        return [np.fft.fft2(x), np.fft.irfft2(np.fft.rfft2(x) * 1j), np.fft.irfft(x), np.fft.fft(x > 3)]

    assert_same(native(f, x := np.arange(60).reshape(6, 10) % 7), f(x))


@pytest.mark.parametrize("n", [4, 18])
def test_the_real_bins_of_a_real_signal_have_numpys_angles(n):
    def f(x):
        return [np.angle(np.fft.rfft(x))]

    assert_same(native(f, x := normal(20, n).real - 1), f(x))


def test_a_large_batch_of_transforms():
    def f(x):
        return [np.fft.rfft(x, axis=1), np.fft.ifft(x * 1j)]

    assert_same(native(f, x := normal(14, 32, 18).real), f(x))


def test_an_operation_without_a_rule_calls_back_alone():
    def f(a):
        def step(a, _):
            return np.exp(1j * a.real) + np.linalg.pinv(a), np.max(a)

        return *fg.scan(step, a, length=3), np.fft.fft(a[0], 2 * LONGEST), np.sort(a[:0])

    a = normal(3, 3)
    names = {remark.text.split(",")[0] for remark in fg.explain(f)(a).callbacks}
    assert {"pinv", "max", "fft"} <= names <= {"pinv", "max", "fft", "argsort"}
    with backend.interpreting():
        want = f(a)
    assert_same(fg.jit(f)(a), want)


def scanned(z, w):
    last, ys = fg.scan(lambda c, x: (np.fft.ifft(np.fft.fft(c) * w) + x, c * x), z, z[:3, None] * w, checkpoint=True)
    return last + ys.sum(0)


def until_small(z, w):
    def step(c):
        return fg.cond(c[0].real > 0, lambda: c * np.exp(1j * w.real) / 2, lambda: np.conj(c) * (0.3 - 0.2j))

    return fg.while_loop(lambda c: abs(c).max() > 0.1, step, z)


@fg.adapt
def in_place(z, w):
    out = z.copy()
    for i in range(1, len(z)):
        for j in range(i):
            if out[j].imag > 0:
                out[i] += out[j] * w[i - j] / 20
    return out


@fg.custom_vjp
def rotated(z):
    return z * 1j


rotated.defvjp(lambda z: (rotated(z), None), lambda _, g: (g * 1j,))


def called(z, w):
    return fg.checkpoint(lambda z: np.sin(rotated(z) * w))(fg.jit(np.sqrt)(z))


@pytest.mark.parametrize("f", [scanned, until_small, in_place, called])
def test_control_flow_and_its_gradient(f):
    both = fg.value_and_grad(lambda z, w: np.sum(abs(f(z, w) - 1j) ** 2), (0, 1))
    z, w = normal(2, 20)
    with backend.interpreting():
        want = fg.tree.leaves(both(z, w))
    assert_same(native(both, z, w), want)
    assert_same(fg.tree.leaves(both(z, w)), want)  # each loop as a program of its own


def test_a_scan_takes_its_length_as_an_argument():
    for length in 0, 1, 5:
        xs = normal(length, 3)
        last, ys = fg.scan(lambda c, x: (c + x, c + x), np.zeros(3, complex), fenced(xs, True))
        assert_same([last, ys], [xs.sum(0), xs.cumsum(0)])


def test_an_error_shows_a_complex_value():
    @fg.adapt
    def orbit(c):
        z = 0j
        for _ in range(50):
            z = z * z + c
            if abs(z) > 2:
                raise ValueError(f"escaped at {z}")
        return z

    assert native(orbit, 1j) == [-1 + 1j]
    with pytest.raises(ValueError, match=r"escaped at \(1\+3j\)"):
        fg.jit(orbit)(1 + 1j)

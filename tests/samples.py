"""Valid calls of every built-in primitive, each with a reference in plain NumPy.

`sample.function(*args)` applies the primitive, `sample.reference(*args)` gives what it must return,
and `sample.arguments(dtype)` is a strategy for `args`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mpmath
import numpy as np
import scipy.linalg
import scipy.signal
import scipy.special as sp
import scipy.stats
from hypothesis import strategies as st

import funcgrad as fg
import funcgrad.scipy.signal
import funcgrad.scipy.special
import funcgrad.scipy.stats
from funcgrad.control.draws import Request, draw
from funcgrad.core.types import ArrayType
from funcgrad.ops.families import types_of
from funcgrad.ops.hankel import hankel_expansion
from funcgrad.ops.random import gaussian, rejection, threefry
from funcgrad.ops.special import BY_UFUNC, IN_PARTS, count
from funcgrad.ops.windows import Window
from funcgrad.scipy import linalg
from funcgrad.testing import arrays, broadcastable, positive_definite
from funcgrad.transforms.staging import derive

Draw = Callable[[Any], st.SearchStrategy]  # from a float dtype to a strategy


class Sample(NamedTuple):
    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: Draw
    takes_complex: bool


def sample(name, reference, arguments, *, call=None, takes_complex=False, **params):
    """`call` stands in for a primitive that is made by a public function, or that takes a special operand."""
    return Sample(name, call or partial(fg.registry[name], **params), reference, arguments, takes_complex)


def generator_at(words):
    a, b, c, d, has_spare, spare = words.tolist()
    bits, state = np.random.PCG64(0), {"state": a + (b << 64), "inc": c + (d << 64)}
    bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": has_spare, "uinteger": spare}
    return np.random.Generator(bits)


def uniform_draw(words):
    return draw(words.astype(np.uint64), request=Request("PCG64", "random", (), (), ArrayType((), np.dtype(float))))[1]


def of_bits(name, draw, expected):
    """A function of uint64 zeros whose result is known, times floats. `test_random.py` has the distributions."""
    return sample(
        f"random.{name}",
        lambda x, zeros: x * expected,
        shaped((2,), arrays((2,), 0, 0, np.int64)),
        call=lambda x, zeros: x * draw(zeros.astype(np.uint64)).astype(x.dtype),
    )


def ufuncs(names, arguments, **options):
    return [sample(name, getattr(np, name), arguments, **options) for name in names.split()]


def floats(n, low=-3, high=3):
    """`n` arrays that broadcast together."""
    return lambda dtype: broadcastable(n, low, high, dtype)


def shaped(*specs):
    """An argument per spec: a shape of floats, or a strategy for something else."""
    return lambda dtype: st.tuples(*(arrays(s, dtype=dtype) if isinstance(s, tuple) else s for s in specs))


def integers(n, of=np.int64):
    return lambda dtype: broadcastable(n, -9, 9, of)


def indices(shape, size):
    return arrays(shape, -size, size - 1, np.int64)


def flags(shape):
    return arrays(shape, dtype=bool)


def specials(dtype):
    entries = st.lists(st.sampled_from([1.5, 0.0, np.inf, -np.inf, np.nan]), min_size=1, max_size=4)
    return st.tuples(entries.map(lambda x: np.array(x, dtype)))


def invertible(stack, *others):
    """A stack of 2 by 2 matrices with a dominant diagonal, and then arrays of other shapes."""
    return lambda dtype: st.tuples(
        arrays((*stack, 2, 2), -1, 1, dtype).map(lambda x: x + np.diag([4, -4]).astype(dtype)),
        *(arrays(shape, dtype=dtype) for shape in others),
    )


def cell(gates, biases, states, *live):
    """Weights, state and 3 steps of a batch of 2, for 1 input feature and 2 hidden ones."""
    shapes = [(1, 2 * gates), (2, 2 * gates), *[(2 * gates,)] * biases, *[(2, 2)] * states, (3, 2, 1)]
    return lambda dtype: st.tuples(*(arrays(shape, -1, 1, dtype) for shape in shapes), *live)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def assigned(x, part, *index):
    x = x.copy()
    x[index] = part
    return x


def added_at(x, part, *index):
    x = x.copy()
    np.add.at(x, index, part)
    return x


def applied_at(ufunc, x, values, positions):
    ufunc.at(x := x.copy(), positions, values)
    return x


def cofactors(x):
    def minor(i, j):
        return np.linalg.det(np.delete(np.delete(x, i, 0), j, 1))

    return np.array([[(-1) ** (i + j) * minor(i, j) for j in range(len(x))] for i in range(len(x))], x.dtype)


def looped(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, np.stack(ys)


def rnn(w_ih, w_hh, bias, h, xs, live):
    """Backward in time, passing over the steps that are not live."""
    ys = np.zeros((len(xs), *h.shape), h.dtype)
    for t in reversed(range(len(xs))):
        h = np.where(live[t], np.tanh(xs[t] @ w_ih + h @ w_hh + bias), h)
        ys[t] = live[t] * h
    return h, ys


def lstm(w_ih, w_hh, bias, h, c, xs):
    ys = []
    for x in xs:
        i, f, g, o = np.hsplit(x @ w_ih + h @ w_hh + bias, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        ys.append(h := sigmoid(o) * np.tanh(c))
    return h, c, np.stack(ys)


def gru(w_ih, w_hh, bias_ih, bias_hh, h, xs):
    ys = []
    for x in xs:
        a, p = np.hsplit(x @ w_ih + bias_ih, 3), np.hsplit(h @ w_hh + bias_hh, 3)
        r, z = sigmoid(a[0] + p[0]), sigmoid(a[1] + p[1])
        ys.append(h := (1 - z) * np.tanh(a[2] + r * p[2]) + z * h)
    return h, np.stack(ys)


def swing(w):
    return lambda carry, x: (np.sin(w * carry + x), carry * x)


def wave(x, y):
    return np.sin(x * y)


def countdown(loop):
    return lambda n, x, w: loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, wave(s[1], w)), (n[()], x))[1]


def slope_of_a_loop(x, w):
    def total(x):
        step = lambda s: (s[0] + 1, s[1] + (x * x * w / 2 - np.cos(x)) / 2)  # noqa: E731
        return np.sum(fg.while_loop(lambda s: s[0] < 2, step, (0, 0 * x * w))[1])

    return fg.grad(total)(x)


def python_while(test, body, state):
    while test(state):
        state = body(state)
    return state


def jitted_wave(*args):
    """`fg.jit` itself leaves no primitive in a staged program, since it inlines its graph there."""
    return fg.registry["jit"](*args, body=derive(lambda *xs: [wave(*xs)], types_of(args)))[0]


custom_wave = fg.custom_vjp(wave)
custom_wave.defvjp(lambda x, y: (wave(x, y), (x, y, np.cos(x * y))), lambda s, g: (g * s[1] * s[2], g * s[0] * s[2]))

BASIC = (None, 1, slice(None, None, -2))
REQUIREMENT = {"error": fg.errors.ShapeError, "message": "never raised", "source": None}
C = {"takes_complex": True}

SPREAD = np.array([[5, 1, 2], [1, -3, 1], [-1, 1, 1]])  # its eigenvalues, singular values and pivots are well apart
TURNING = np.array([[1, -4], [2, 1]])  # its eigenvalues are complex


def trusted_eigenvalues(a):
    w, v = np.linalg.eig(a)
    return fg.registry["eig_trusted"](w, v, np.linalg.inv(v), a)


def weighted_factors(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return u * np.exp(s) @ vh


def near(matrix):
    return lambda dtype: st.tuples(arrays(matrix.shape, -0.1, 0.1, dtype).map(lambda x: x + matrix.astype(dtype)))


def by_itself(name, function, arguments, **options):
    """NumPy's protocols take the same function to the primitive."""
    return sample(name, function, arguments, call=function, **options)


def of_scipy(name, use, arguments):
    return sample(name, partial(use, scipy.linalg), arguments, call=partial(use, linalg))


def filtered_rows(b, a, x, state):
    return scipy.signal.lfilter(b, np.insert(a, 0, 1), x, zi=state)[0]


def of_doubles(name, reference, arguments, **params):
    def call(*args):
        return fg.registry[f"special_{name}"](*(x.astype(float) for x in args), **params)

    return sample(f"special_{name}", lambda *args: reference(*(x.astype(float) for x in args)), arguments, call=call)


def in_first(integral):
    """The slope in its first shape of one of mpmath's integrals from 0."""
    return np.vectorize(lambda a, *rest: mpmath.diff(lambda a: integral(a, *rest[:-1], 0, rest[-1]), a), [float])


def special(ufunc):
    """Orders have no derivative, so they are constants."""
    fixed = ufunc.nin - 1 if ufunc.__name__.startswith(WITH_CONSTANTS) else 0
    domain = (-0.75, -0.25) if ufunc is sp.ndtri_exp else (0.25, 0.75)
    return by_itself(f"special_{ufunc.__name__}", partial(ufunc, *[2] * fixed), floats(ufunc.nin - fixed, *domain))


WITH_CONSTANTS = "jv", "yv", "iv", "kv", "yn", "kn", "hankel", "hyp", "eval_", "lpmv", "expn"

# fmt: off
SAMPLES = [
    *ufuncs("negative square conjugate absolute exp exp2 expm1 sin cos sinh cosh", floats(1), **C),
    *ufuncs("fabs cbrt tanh arctan arcsinh", floats(1)),
    *ufuncs("sqrt log log2 log10 log1p reciprocal", floats(1, 0.1), **C),
    *ufuncs("tan arcsin arccos arctanh", floats(1, -0.9, 0.9), **C),
    *ufuncs("arccosh", floats(1, 1.1), **C),
    *ufuncs("add subtract multiply", floats(2), **C),
    *ufuncs("divide power", floats(2, 0.1), **C),
    *ufuncs("maximum minimum logaddexp hypot arctan2", floats(2)),
    *ufuncs("remainder floor_divide", floats(2, 0.1)),
    *ufuncs("sign floor ceil trunc rint", floats(1)),
    *ufuncs("equal not_equal less less_equal greater greater_equal", floats(2)),
    *ufuncs("isnan isinf isfinite", specials),
    *ufuncs("logical_and logical_or logical_xor", integers(2, bool)),
    *ufuncs("logical_not", integers(1, bool)),
    *ufuncs("bitwise_and bitwise_or bitwise_xor", integers(2)),
    *ufuncs("invert", integers(1)),
    *ufuncs("clip", floats(3)),
    *ufuncs("copysign logaddexp2 nextafter", floats(2)),
    *ufuncs("fmod", floats(2, 0.1)),
    *ufuncs("signbit", floats(1)),
    *ufuncs("spacing", floats(1, 1.1, 1.9)),
    *ufuncs("ldexp", shaped((2,), indices((3, 1), 4))),
    *ufuncs("gcd lcm left_shift right_shift", lambda dtype: broadcastable(2, 0, 9, np.int64)),
    *ufuncs("bitwise_count", integers(1)),
    sample("imag", lambda x: (x * (1 + 2j)).imag, floats(1), call=lambda x: np.imag(x * np.complex64(1 + 2j)), **C),
    sample("exponent", lambda x: np.frexp(x)[1], floats(1)),
    sample("sinc_derivative", np.sinc, floats(1), order=0, **C),
    sample("sinc_derivative", lambda x: (np.cos(np.pi * x) - np.sinc(x)) / x, floats(1, 0.3), order=1),
    sample("modified_bessel", np.i0, floats(1), order=0),
    *ufuncs("where", shaped(flags((2, 3)), (3,), (2, 1)), **C),
    sample("power", lambda x: x**3, floats(1), call=lambda x: fg.registry["power"](x, 3)),
    sample("sigmoid", sigmoid, floats(1, -20, 20)),
    sample("sech_squared", lambda x: np.cosh(x) ** -2, floats(1)),
    sample("sigmoid_slope", lambda x: sigmoid(x) * sigmoid(-x), floats(1, -20, 20)),
    sample("per_length", np.divide, floats(2, 0.1)),
    sample("slope.ratio", np.divide, floats(2, 0.1)),
    sample("slope.cosine", lambda x, y: x / np.hypot(x, y), floats(2, 0.1),
           call=lambda x, y: fg.registry["slope.cosine"](x, y, np.hypot(x, y))),
    sample("slope.lorentzian", lambda x: np.cos(np.arctan(x)) ** 2, floats(1), **C),
    sample("slope.gaussian", lambda x: np.exp(-(x**2)), floats(1, -1, 1), **C),
    sample("slope.one_minus_square", lambda x: 1 - x**2, floats(1), **C),
    sample("stays_at", np.equal, integers(2)),
    sample("student_spread", lambda x, y: (y + 1) * np.log(1 + x / y), floats(2, 0.1)),
    sample("root", np.sqrt, floats(1, 0.1)),

    sample("astype", lambda x: x.astype(complex), floats(1), dtype=np.dtype(complex), **C),
    sample("astype", lambda x: x.real.astype(np.float32), floats(1), dtype=np.dtype(np.float32), **C),
    sample("weaken", lambda x, y: float(x) * y, shaped((), (2,)), call=lambda x, y: fg.registry["weaken"](x) * y),
    sample("stop_gradient", np.floor, floats(1), call=lambda x: fg.stop_gradient(np.floor(x))),
    sample("attach", lambda x, anchor: x, shaped((2,), (3,))),
    sample("require", lambda x, ok: x, shaped((2,), st.just(np.ones(3, bool))), **REQUIREMENT),

    sample("reshape", lambda x: x.reshape(3, 1, 2), shaped((2, 3)), shape=(3, 1, 2)),
    sample("transpose", lambda x: x.transpose(1, 2, 0), shaped((2, 2, 3)), axes=(1, 2, 0)),
    sample("broadcast", lambda x: np.broadcast_to(x, (2, 3, 2)), shaped((3, 1)), shape=(2, 3, 2)),
    sample("contiguous", np.copy, floats(1)),
    sample("concatenate", lambda *xs: np.hstack(xs), shaped((2, 1), (2, 0), (2, 2)), axis=1),
    sample("split", lambda x: np.hsplit(x, [1]), shaped((2, 3)), axis=1, sizes=(1, 2)),
    sample("sum", lambda x: x.sum((0, 2)), shaped((2, 3, 2)), axes=(0, 2), keepdims=False, **C),
    sample("sum", lambda x: x.sum(1, keepdims=True), shaped((2, 3)), axes=(1,), keepdims=True),
    sample("cumsum", lambda x: x.cumsum(1), shaped((2, 3)), axis=1, reverse=False, **C),
    sample("cumsum", lambda x: x[::-1].cumsum(0)[::-1], shaped((3, 2)), axis=0, reverse=True),
    sample("prod", lambda x: x.prod(-1), shaped((2, 3)), **C),
    sample("cumprod", lambda x: x.cumprod(-1), shaped((2, 3)), **C),
    sample("sliding_dot", lambda x, y: x[:, :-1] * y[0] + x[:, 1:] * y[1], shaped((2, 4), (2,)), **C),
    sample("sliding_dot", np.correlate, shaped((4,), (3,))),
    sample("windows.view", lambda x: x[:, [[0, 2], [2, 4]]], shaped((2, 6)), along=(Window(1, 2, 2, 2),), **C),
    sample("windows.add", lambda x: np.r_[x[0], 0] + np.r_[0, x[1]], shaped((2, 3)), along=(Window(0, 3),), shape=(4,)),
    sample("argsort", partial(np.argsort, stable=True), shaped((2, 3)), kind="stable"),
    sample("mask.positions", np.flatnonzero, shaped(st.just(np.array([True, False, True]))), count=2),
    sample("argpartition", partial(np.argpartition, kth=1), shaped((2, 3)), kth=(1,)),
    sample("partition_sources", partial(np.argsort, stable=True), shaped((2, 3)), kth=(1,)),
    sample("searchsorted", np.searchsorted, shaped(st.just(np.arange(3)), (4,)), side="left"),
    sample("max", lambda x: x.max((0, 2)), shaped((2, 3, 2)), axes=(0, 2), keepdims=False),
    sample("min", lambda x: x.min(1, keepdims=True), shaped((2, 3)), axes=(1,), keepdims=True),

    sample("pick", lambda x: x[[2, 0, 2]], shaped((3,)), call=lambda x: fg.registry["pick"](x, np.int32([2, 0, 2]))),
    sample("getitem", lambda x: x[BASIC], shaped((2, 3)), index=BASIC),
    sample("getitem", lambda x, i, j: x[i, j], shaped((2, 2, 2), indices((2, 1), 2), indices(3, 2)), index=()),
    sample("setitem", lambda x, part: assigned(x, part, *BASIC), shaped((2, 3), (1, 2)), index=BASIC),
    sample("setitem", assigned, shaped((3, 2), (4, 2), indices(4, 3)), index=()),
    sample("add_at", lambda x, part: assigned(x, x[BASIC] + part, *BASIC), shaped((2, 3), (1, 2)), index=BASIC),
    sample("add_at", added_at, shaped((3, 2), (4, 2), indices(4, 3)), index=()),
    *(sample(f"{f.__name__}.at", partial(applied_at, f), shaped((3,), (4,), arrays((4,), 0, 2, np.int64)))
      for f in (np.maximum, np.minimum)),

    sample("matmul", np.matmul, shaped((2, 2, 3), (3, 2)), **C),
    sample("matmul", np.matmul, shaped((2, 1, 2, 1), (3, 1, 2))),
    sample("solve", np.linalg.solve, invertible((), (2, 2, 1)), **C),
    sample("solve", np.linalg.solve, invertible((2,), (2, 3))),
    sample(
        "linalg.substitute",
        lambda a, b: np.linalg.solve(np.tril(a), b),
        lambda dtype: st.tuples(positive_definite(3, dtype), positive_definite(3, dtype)),
        call=lambda a, b: fg.registry["linalg.substitute"](np.tril(a), b, lower=True),
        **C,
    ),
    sample("inv", np.linalg.inv, invertible((2,)), **C),
    sample("slogdet", np.linalg.slogdet, invertible((2,)), **C),
    sample("det", np.linalg.det, shaped((2, 2, 2)), **C),
    sample("cofactor", cofactors, shaped((3, 3)), **C),
    sample("cholesky", np.linalg.cholesky, lambda dtype: st.tuples(positive_definite(3, dtype)), **C),

    by_itself("eigh", np.linalg.eigh, near(SPREAD), takes_complex=True),
    by_itself("eig", np.linalg.eigvals, near(TURNING)),
    sample("eig_trusted", lambda a: np.ones(3, bool), near(SPREAD), call=trusted_eigenvalues),
    by_itself("svd", partial(np.linalg.svd, full_matrices=False), near(SPREAD[:, :2]), takes_complex=True),
    by_itself("recomposed", weighted_factors, near(np.eye(3, 2) * [2, 1]), takes_complex=True),
    by_itself("qr", np.linalg.qr, near(SPREAD[:, :2]), takes_complex=True),
    by_itself("pinv", np.linalg.pinv, near(SPREAD[:2]), takes_complex=True),
    by_itself("fft", np.fft.fft, shaped((2, 3)), takes_complex=True),
    by_itself("fft", np.fft.rfft, shaped((4,))),
    by_itself("fft", np.fft.irfft, shaped((3,)), takes_complex=True),
    of_scipy("expm", lambda s, a: s.expm(a / 4), near(TURNING)),
    of_scipy("solve_triangular", lambda s, a: s.solve_triangular(a, a.T), near(SPREAD)),
    of_scipy("lu_factor", lambda s, a: s.lu_factor(a)[0], near(TURNING)),
    of_scipy("row_order", lambda s, a: s.lu_solve(s.lu_factor(a), a.T), near(TURNING)),
    of_scipy("solve_banded", lambda s, a: s.solve_banded((1, 1), a, a.T), near(np.outer([1, 4, 2], [1, -1, 1]))),
    of_scipy("solve_toeplitz", lambda s, a: s.solve_toeplitz((a[0] + [4, 0, 0], a[1]), a), near(np.ones((3, 3)))),
    of_scipy("solve_sylvester", lambda s, a: s.solve_sylvester(a, a.T, a), near(np.eye(2))),
    of_scipy("sqrtm", lambda s, a: s.sqrtm(a), near(np.eye(2))),
    of_scipy("logm", lambda s, a: s.logm(a.astype(float)), near(np.eye(2))),
    sample("recursive_filter", filtered_rows, shaped((3,), (2,), (2, 4), (2, 2)), takes_complex=True),
    *map(special, BY_UFUNC | IN_PARTS),
    sample("special_lambertw", sp.lambertw, floats(1, 0.25), call=funcgrad.scipy.special.lambertw),
    sample("special_spherical", partial(sp.spherical_jn, 2), floats(1),
           call=partial(funcgrad.scipy.special.spherical_jn, 2)),
    of_doubles("carlson", lambda *xs: sp.elliprj(*xs) / 1.5, floats(4, 0.5), powers=(0.5, 0.5, 0.5, 1)),
    sample("special_zeta", partial(sp.zeta, 3), floats(1, 0.5, 2), call=partial(funcgrad.scipy.special.zeta, 3)),
    of_doubles("polygamma", partial(sp.polygamma, 1), floats(1, 0.5), order=1),
    of_doubles("psi_difference", lambda x, y: sp.psi(x + y) - sp.psi(x), floats(2, 0.5), order=0),
    of_doubles("gamma_density", lambda a, x: scipy.stats.gamma.pdf(x, a), floats(2, 0.5)),
    of_doubles("beta_density", lambda a, b, x: scipy.stats.beta.pdf(x, a, b), floats(3, 0.25, 0.75)),
    of_doubles("gamma_in_shape", in_first(partial(mpmath.gammainc, regularized=True)), floats(2, 0.5), order=1),
    of_doubles("beta_in_shapes", in_first(partial(mpmath.betainc, regularized=True)), floats(3, 0.25, 0.75),
               orders=(1, 0)),
    sample("special_hankel_expansion", lambda x: sp.i0e(x.astype(float) + 600), floats(1),
           call=lambda x: hankel_expansion(0.0, x.astype(float) + 600, order=0, first_kind=True)),
    sample("special_riemann_zeta", lambda x, s: x * sp.zeta(s), shaped((2,), arrays((2,), 2, 5, np.int64)),
           call=lambda x, s: x * funcgrad.scipy.special.zeta(s)),
    sample("special_count", np.multiply, shaped((2,), arrays((2,), 0, 5, np.int64)), call=lambda x, k: x * count(k)),

    sample("rnn", rnn, cell(1, 1, 1, flags((3, 2, 1))), reverse=True),
    sample("lstm", lstm, cell(4, 1, 2), reverse=False),
    sample("gru", gru, cell(3, 2, 1), reverse=False),
    sample("scan", lambda w, c, xs: looped(swing(w), c, xs), shaped((), (2,), (3, 2)),
           call=lambda w, c, xs: fg.scan(swing(w), c, xs)),
    sample("cond", lambda p, x, y: wave(x, y) if p else x * y, shaped(flags(()), (2,), ()),
           call=lambda p, x, y: fg.cond(p, wave, np.multiply, x, y)),
    sample("while", countdown(python_while), shaped(arrays((), 1, 3, np.int64), (2,), ()),
           call=countdown(partial(fg.while_loop, max_steps=3))),
    sample("random.draw", lambda x, words: x * generator_at(words).random(), shaped((2,), arrays((6,), 0, 1, np.int64)),
           call=lambda x, words: x * uniform_draw(words).astype(x.dtype)),
    of_bits("threefry", lambda zero: threefry.threefry(zero, zero, zero) == np.uint64(0x6B200159_99BA4EFE), 1),
    of_bits("first_word", lambda zero: threefry.first_word(zero + 5 * 2**32 + 7), 5),
    of_bits("fraction", lambda zero: threefry.fraction(zero + 2**62), 0.25),
    of_bits("below", lambda zero: rejection.below(zero + 10, zero + 127), 7),
    of_bits("poisson", lambda zero: rejection.poisson(3.0, zero + 2**62), float(scipy.stats.poisson.ppf(0.25, 3))),
    # Its slope is its quantile's, which differences of one draw do not follow.
    of_bits("log_gamma", lambda zero: rejection.log_gamma(1e40, zero), 40 * float(np.log(10))),
    sample("random.half_width", lambda x: 2**0.5 * sp.erfinv(x), floats(1, -0.875, 0.875), call=gaussian.half_width),
    sample("random.log_tail", lambda x: sp.log_ndtr(-x.astype(float)), floats(1), call=gaussian.log_tail),
    sample("random.tail_start", lambda x: -sp.ndtri_exp(x.astype(float)), floats(1, -9, -1), call=gaussian.tail_start),
    sample("while.adjoint", lambda x, w: x * w + np.sin(x), shaped((2,), (2,)), call=slope_of_a_loop),
    sample("checkpoint", wave, shaped((2,), ()), call=fg.checkpoint(wave)),
    sample("jit", wave, shaped((2,), ()), call=jitted_wave),
    sample("custom_call", wave, shaped((2,), (2,)), call=custom_wave),
]
# fmt: on

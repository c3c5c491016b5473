"""`jit` as a user meets it: arguments, results, other transforms and errors."""

import copy
import dataclasses
import pickle
import traceback

import numpy as np
import pytest
from native import assert_same

import funcgrad as fg
from funcgrad import nn, optim
from funcgrad.compiler import program
from funcgrad.control import backend
from tests.transforms.random_programs import Plain

X = np.random.default_rng(0).normal(size=(5, 7))
V = np.array([0.3, -0.8, 0.5])


def wave(x):
    return np.sum(np.sin(x) * x[::-1])


TRANSFORMS = {
    "grad": fg.grad,
    "vjp": lambda f: lambda x: fg.vjp(f, x)[1](2.0)[0],
    "jvp": lambda f: lambda x: fg.jvp(f, (x,), (V,))[1],
    "hvp": lambda f: lambda x: fg.hvp(f, (x,), (V,))[0],
    "jacfwd": fg.jacfwd,
    "hessian": fg.hessian,
    "vmap": lambda f: lambda x: fg.vmap(f)(np.stack([x, 2 * x])),
    "checkpoint": lambda f: fg.grad(fg.checkpoint(f)),
    "scan": lambda f: fg.grad(lambda x: fg.scan(lambda c, t: (c + f(x * t), None), 0.0, V)[0]),
    "cond": lambda f: fg.grad(lambda x: fg.cond(x[0] > 0, f, np.sum, x)),
    "while_loop": lambda f: fg.grad(lambda x: fg.while_loop(lambda c: c < 2, lambda c: c + 1 + f(x) ** 2, 0.0, 4)),
    "fixed_point": lambda f: fg.grad(lambda x: fg.fixed_point(lambda c: 0.1 * f(x + c), 0.0, tol=1e-14)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_inside_and_outside_a_transform(name):
    transform = TRANSFORMS[name]
    with backend.interpreting():
        want = transform(wave)(V)
    inner = transform(fg.jit(wave))
    assert_same([fg.jit(transform(wave))(V), inner(V), fg.jit(inner)(V)], [want] * 3)


def test_training_step():
    rng, optimiser, traces = np.random.default_rng(0), optim.adam(0.01), []
    model = nn.Embedding.init(rng, 11, 5), nn.LSTM.init(rng, 5, 6), nn.Linear.init(rng, 6, 11)

    def loss(model, text):
        embed, cell, head = model
        return np.mean(nn.cross_entropy(head(cell(embed(text[:-1]))[0]), text[1:]))

    def step(model, state, text):
        traces.append(None)
        value, grads = fg.value_and_grad(loss)(model, text)
        updates, state = optimiser.update(grads, state, model)
        return optim.apply_updates(model, updates), state, value

    compiled, texts = fg.jit(step), rng.integers(11, size=(3, 8, 4))
    got = want = model, optimiser.init(model)
    for text in texts:
        got = compiled(*got[:2], text)
    assert len(traces) == 1
    with backend.interpreting():
        for text in texts:
            want = step(*want[:2], text)
    assert_same(fg.tree.leaves(got), fg.tree.leaves(want))


def test_method_keywords_and_trees():
    @dataclasses.dataclass
    class Model:
        w: np.ndarray
        mode: str

        @fg.jit
        def apply(self, inputs, *, shift=0.0, negate=False):
            y = self.w * inputs["x"] + shift
            return {"y": -y if negate else y, "mode": self.mode, "nothing": None}

    out = Model(V, "fast").apply({"x": V}, shift=2, negate=True)
    assert_same([out.pop("y"), Model(V, "slow").apply({"x": 3})["y"]], [-V * V - 2, 3 * V])
    assert out == {"mode": "fast", "nothing": None}


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": ["n"]}])
def test_static_arguments(options):
    traces = []
    f = fg.jit(lambda x, n, scale=1.0: (traces.append(n), x[:n] * scale)[1], **options)
    got = [f(V, 2, 1.0), f(V, 2, 3.0), f(V, 1, 1.0), f(V, n=2), f(V, 2), f(V, 1, scale=2.0)]
    assert_same(got, [V[:2], 3 * V[:2], V[:1], V[:2], V[:2], 2 * V[:1]])
    assert traces == [2, 1, 2, 2, 1]


def test_negative_static_position_counts_from_the_last_argument():
    assert_same([fg.jit(lambda *args: args[0][: args[-1]], static_argnums=-1)(V, 1.0, 2)], [V[:2]])


def test_static_arguments_that_are_equal_but_not_alike():
    f = fg.jit(lambda x, s: x * s, static_argnums=1)
    assert [f(np.True_, s).dtype for s in (1, 1.0, True)] == [np.int64, np.float64, np.bool]


def test_bad_static_arguments():
    with pytest.raises(fg.errors.ArgumentError, match="hashable"):
        fg.jit(lambda x, s: x, static_argnums=1)(V, {1})
    with pytest.raises(fg.errors.ArgumentError, match="cannot be static"):
        fg.jit(lambda x: x, static_argnames="y")
    with pytest.raises(fg.errors.ArgumentError, match="is traced"):
        fg.grad(fg.jit(lambda x: x, static_argnums=0))(1.0)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8, np.bool])
def test_python_scalars_are_weak_and_traced(dtype):
    x, traces = np.arange(3).astype(dtype), []
    f = fg.jit(lambda x, s: (traces.append(None), x * s + (s + 1))[1])
    for s in (2, 3, 0.5, 0.1):
        assert_same([f(x, s)], [x * s + (s + 1)])
    assert len(traces) == 2


@pytest.mark.parametrize(
    "wrap",
    [
        fg.jit,
        lambda f: (
            lambda x, n: fg.vmap(lambda x, n: fg.fori_loop(n, n + 1, lambda i, x: f(x, i), x))(x, np.array([1, n]))
        ),
    ],
)
@pytest.mark.parametrize("n", [300, -1])
def test_python_int_that_does_not_fit(wrap, n):
    for machine in (backend.overriding(None), backend.interpreting()):
        with machine, pytest.raises(OverflowError):
            wrap(lambda x, n: x + n)(np.ones(2, np.uint8), n)


def test_python_int_that_does_not_fit_is_still_compared():
    x = np.array([0, 44, 255], np.uint8)
    assert_same(fg.jit(lambda x, n: [x == n, x < n, x > -n, x / n])(x, 300), [x == 300, x < 300, x > -300, x / 300])


def comparisons(x, y):
    return [x == y, x != y, x < y, x <= y, x > y, x >= y, np.less(y, x), np.equal(y, x)]


@pytest.mark.parametrize("signed", [np.int8, np.int64])
def test_uint64_is_compared_with_a_signed_integer_by_value(signed):
    x = np.array([0, 127, 2**63 - 2, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)[:, None]
    y = np.array([np.iinfo(signed).min, -1, 0, np.iinfo(signed).max], signed)
    assert_same(fg.jit(comparisons)(x, y), comparisons(x, y))
    assert_same(fg.jit(comparisons)(x, -1), comparisons(x, -1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.uint64])
@pytest.mark.parametrize("n", [-(2**70), -(2**63), -1, 2**63, 2**64 - 1, 2**64])
def test_a_literal_of_any_size_is_compared_by_value(dtype, n):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max // 2, np.iinfo(dtype).max], dtype)
    assert_same(fg.jit(lambda x: comparisons(x, n))(x), comparisons(x, n))


def test_a_literal_past_63_bits_takes_the_arrays_dtype():
    def mixed(h, x):
        h = (h * 0x9E3779B97F4A7C15 + 2**63) & (2**64 - 2)
        h[0] = 2**64 - 1
        return [h, np.where(x > 1, h, 2**64 - 3), np.minimum(h, 2**63 + 1), x * 10**30, h / 2**64]

    h, x = np.arange(3, dtype=np.uint64), np.arange(3, dtype=np.float32)
    assert_same(fg.jit(mixed)(h, x), mixed(h, x))
    assert_same([ys[0] for ys in fg.scan(lambda _, a: (None, mixed(*a)), None, (h[None], x[None]))[1]], mixed(h, x))
    with pytest.raises(OverflowError):
        fg.jit(lambda i: i + 2**63)(np.arange(3))


@pytest.mark.parametrize(
    ("f", "fits", "too_large"),
    [
        (lambda n: n * n, 2**31, 2**32),
        (lambda n: 10**n, 18, 19),
        (lambda n: n**2, 2**31, 2**32),
        (lambda n: 1 << n, 62, 63),
        (lambda n: n + 1, 2**63 - 2, 2**63 - 1),
        (lambda n: -2 - n, 2**63 - 2, 2**63 - 1),
        (lambda n: -n, 1 - 2**63, -(2**63)),
        (abs, 1 - 2**63, -(2**63)),
    ],
)
def test_python_ints_do_not_wrap_around(f, fits, too_large):
    assert fg.jit(f)(fits) == f(fits)
    with pytest.raises(OverflowError, match="64 bits"):
        fg.jit(f)(too_large)


def test_python_ints_do_not_wrap_around_in_a_loop():
    fibonacci = fg.jit(lambda n: fg.fori_loop(0, n, lambda i, pair: (pair[1], pair[0] + pair[1]), (0, 1))[1])
    assert fibonacci(91) == 7540113804746346429
    with pytest.raises(OverflowError, match="64 bits"):
        fibonacci(92)


@fg.jit
def doubled(x):
    return 2 * x


def head(x, n):
    return x[:n]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_copying_and_pickling(duplicate):
    f = fg.jit(head, static_argnames="n")
    f(V, 1), doubled(V)
    assert duplicate(doubled) is doubled
    assert_same([duplicate(f)(V, 2)], [V[:2]])


def unaligned(x):
    out = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    out[...] = x
    return out


@pytest.mark.parametrize(
    "x",
    [
        *(X[::-1, ::2], np.asfortranarray(X), np.broadcast_to(X[0], X.shape), unaligned(X), X.astype(">f8")),
        *(np.frombuffer(X.tobytes()).reshape(X.shape), X + 1j * X[::-1], X.astype(np.float16), X[:0], X[:1, :1]),
    ],
)
def test_layouts_and_dtypes(x):
    def f(x):
        return [x.T @ x, np.sum(x * x, 0), x[:, ::-1] + 1]

    compiled = fg.jit(f)
    for _ in range(2):
        assert_same(compiled(x), f(x))


@pytest.mark.parametrize("x", [X, X + 1j, np.ones(50_000)])
def test_results_are_fresh_and_arguments_unchanged(x):
    constant, original = np.ones_like(x), x.copy()

    @fg.jit
    def f(x, y):
        y[0] = 7
        z = x * 2
        return x, x[1:], y, z, z, z.T, constant, np.zeros(3), np.broadcast_to(x, (2, *x.shape))

    arrays = [*f(x, x), *f(x, x), x, constant]
    assert all(a.flags.writeable for a in arrays)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    np.testing.assert_array_equal(x, original)


def test_pullback_outlives_what_the_function_closed_over():
    table = np.ones(50_000)
    pullback = fg.vjp(fg.jit(lambda x: np.sum(x * table)), 1.0)[1]
    table[:] = 2
    assert pullback(1.0) == (50_000,)


@pytest.mark.parametrize("wrap", [lambda f: fg.jit(fg.grad(f)), lambda f: fg.grad(fg.jit(f))])
def test_discarded_nans(wrap):
    def f(x):
        return np.sum(np.where(x > 0, np.sqrt(x), 0)) + np.log(x)[2]

    assert wrap(f)(np.array([-1.0, 0.0, 4.0])).tolist() == [0, 0, 0.5]


@fg.primitive
def scribbling_square(x):
    if x[0] > 100:
        raise ValueError("too large")
    x *= x
    return x


scribbling_square.defvjp(lambda g, out, x: 2 * g * x)


def test_callbacks():
    def f(x):
        return np.sum(fg.scan(lambda c, t: (scribbling_square(c) + np.cumsum(x) * t, None), x, V)[0])

    x = V.copy()
    with backend.interpreting():
        want = fg.value_and_grad(f)(x)
    compiled = fg.jit(fg.value_and_grad(f))
    assert_same([*compiled(x), x], [*want, V])
    with pytest.raises(ValueError, match="too large"):
        compiled(x + 200)
    assert_same(compiled(x), want)


def test_traceback_keeps_the_memory_that_it_shows(monkeypatch):
    monkeypatch.setenv("FUNCGRAD_FULL_TRACEBACKS", "1")
    f = fg.jit(lambda x: scribbling_square(x + 1).sum())
    f(np.zeros(50_000))
    with pytest.raises(ValueError, match="too large") as caught:
        f(np.full(50_000, 200.0))
    f(np.zeros(50_000))
    shown = [x for frame, _ in traceback.walk_tb(caught.tb) for x in frame.f_locals.get("args", ())]
    assert {x[0] for x in shown if isinstance(x, np.ndarray)} == {200, 201}


def branching(x):
    return x if x[0] > 0 else -x


def masking(x):
    return x[x > 0]


def counting(x):
    return np.zeros(np.argmax(x))


def ranging(x):
    return sum(x[i] for i in range(np.argmax(x)))


def slicing(x):
    return x[: np.argmax(x)]


@pytest.mark.parametrize("f", [branching, masking, counting, ranging, slicing])
def test_what_depends_on_data_is_guarded_or_raises_with_the_line(f):
    np.testing.assert_array_equal(fg.jit(f)(V), f(V))
    with pytest.raises(fg.errors.TracingError, match=f"test_jit.py:{f.__code__.co_firstlineno + 1}"):
        fg.jit(lambda rows: fg.scan(lambda _, row: (None, f(row)), None, rows))(V[None])


def written(x, i):
    x[i] = 1.0
    return x


def added(x, i):
    np.add.at(x, np.stack([i * 0, i]), 1.0)
    return x


@pytest.mark.parametrize("step", [lambda x, i: x + x[i], written, added])
def test_index_out_of_range_in_a_loop(step):
    f, x = fg.jit(lambda x, order: fg.scan(lambda x, i: (step(x, i), None), x, order)[0]), np.zeros(40)
    for bad in (40, -41, 2**62, -(2**63)):
        with pytest.raises(IndexError, match=r"test_jit\.py"):
            f(x, np.array([0, bad]))
    assert_same([f(x, np.array([39, -40]))], [step(step(x.copy(), np.int64(39)), np.int64(-40))])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint64])
def test_index_of_any_integer_dtype(dtype):
    x, i = np.arange(300.0), np.array([0, 127, 5], dtype)
    assert_same([fg.jit(lambda x, i: x[i])(x, i)], [x[i]])


@pytest.mark.parametrize("n", [2**20, 2**25, 2**29])
def test_size_too_large_for_memory(n):
    with pytest.raises(MemoryError):
        fg.jit(lambda x: np.broadcast_to(x, (n, n)) + 1)(np.ones(1))
    with pytest.raises(MemoryError):
        fg.jit(lambda x: fg.scan(lambda c, _: (c + 1, c), x, length=n * n)[1].sum())(np.ones(100))


def test_new_length_or_closure_costs_no_compile():
    def f(rate, xs):
        return fg.scan(lambda c, x: (c * rate + x, None), 0.0, xs)[0]

    def scaled(table):
        return fg.jit(lambda x: x * table)(V)

    f(0.3, V), scaled(V)
    compiles = program.cache.cache_info().misses
    assert_same([f(0.7, X[0]), scaled(V + 1)], [np.polyval(X[0], 0.7), V * (V + 1)])
    assert program.cache.cache_info().misses == compiles


def test_long_program_meets_no_recursion_limit():
    def f(x):
        for _ in range(1200):
            x = x * 1.001
        return np.sum(x * x)

    assert_same([fg.jit(fg.grad(f))(V)], [2 * V * 1.001**2400])


def test_long_program_with_loops_and_checks():
    def f(x, i, lib=fg):
        total = x[0]
        for k in range(90):
            total = np.tanh(total + x[i + k % 3])
            if k % 20 == 0:
                total = lib.fori_loop(0, 3, lambda _, t: t * 0.9 + x[1], total)
        return total + x[2 * i]

    compiled = fg.jit(f)
    assert_same([compiled(X[0], 2)], [f(X[0], 2, Plain)])
    with pytest.raises(IndexError):
        compiled(X[0], 4)


def test_an_argument_with_no_axes_can_be_written():
    def f(x):
        alias = x
        x[...] = x * 2
        x += 1
        return alias

    x = np.array(3.0)
    assert (fg.jit(f)(x), x) == (7, 3)

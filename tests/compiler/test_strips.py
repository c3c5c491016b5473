"""Scans that run in strips, one for each thread, against the interpreter.

For a long run, set FUNCGRAD_TEST_PROGRAMS. FUNCGRAD_SEED picks other programs.
"""

import tracemalloc

import numpy as np
import pytest
from native import assert_same, fenced, natively
from test_array_programs import COUNT, FIRST, operate

import funcgrad as fg
from funcgrad.compiler.cpu import driver
from funcgrad.compiler.ir import host
from funcgrad.compiler.lowering import strip_mining
from funcgrad.control import backend
from funcgrad.scipy import special

TARGETS = [host.Target(16, 16, 2), host.Target(32, 16, 3), host.Target(64, 32, 5)]


@pytest.fixture
def cuts(monkeypatch):
    """The number of strips of each scan that was cut."""
    found, write = [], driver.Driver._strips
    monkeypatch.setattr(
        driver.Driver, "_strips", lambda self, strips: (found.append(strips.tasks), write(self, strips))
    )
    return found


@pytest.fixture
def always(monkeypatch):
    """Cut every scan that can be, however small, and let its strips meet every few steps."""
    limits = {"_WORTH_STRIPS": 0, "_MIN_WIDTH": 1, "_MIN_ENTRIES": 1, "_CHUNK_WORK": 1 << 17, "_MIN_CHUNK_STEPS": 1}
    for name, value in limits.items():
        monkeypatch.setattr(strip_mining, name, value)


def check(loss, *args, target=TARGETS[1], at_end=True):
    def both(*args):
        return fg.tree.leaves(fg.value_and_grad(loss, range(len(args)), has_aux=True)(*args))

    with backend.interpreting():
        want = both(*args)
    assert_same(natively(both, *(fenced(x, at_end) for x in args), target=target), want)


def scanning(step, reverse=False):
    def loss(w, h, xs):
        last, ys = fg.scan(lambda h, x: step(w, h, x), h, xs, reverse=reverse)
        return sum(np.sum(np.sin(y)) for y in fg.tree.leaves((last, ys))), (last, ys)

    return loss


def arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) / 2 for shape in shapes]


def written(w, h, x):
    out = np.zeros_like(h)
    out[:, :3], out[:, 3:] = np.tanh(h[:, 4:] * w[0, 0]), x[:, 3:] * h[:, :4]
    return out, h[:, 0]


def normalised(w, h, x):
    z = h @ w + x
    z = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1)
    return z - z.max(1, keepdims=True), z


# The batch and the features have one size, so that only the operations tell the axes apart.
SEPARABLE = {
    "rows": lambda w, h, x: (np.tanh(h @ w + x + w[0]), h),
    "columns": lambda w, h, x: (np.tanh(w @ h + x), h.T),
    "a parameter for each example": lambda w, h, x: (np.sin(h * w + x), h * x),
    "reshaped": lambda w, h, x: (np.tanh((h[:, None] * x[..., None]).reshape(7, 49)[:, ::7] @ w), None),
    "a stack of products": lambda w, h, x: (np.tanh(((w + x[:, None]) @ h[..., None])[..., 0]), None),
    "written": written,
    "normalised": normalised,
}
COUPLED = {
    "both sides": lambda w, h, x: (np.tanh(w @ h @ w + x), h),
    "transposed": lambda w, h, x: (np.tanh(h.T * w + x), h),
    "pairs": lambda w, h, x: (np.tanh(h @ h.T @ w + x), h),
    "batch mean": lambda w, h, x: (np.tanh(h @ w + x - h.mean(0)), h),
    "batch maximum": lambda w, h, x: (np.tanh(h @ w + x - h.max(0)), h),
    "a sum and a constant": lambda w, h, x: (np.tanh(h @ w + x + (h.sum(0) + 1)), h),
    "shifted": lambda w, h, x: (np.tanh(np.roll(h, 1, 0) @ w + x), h),
    "reversed": lambda w, h, x: (np.tanh(h[::-1] @ w + x), h),
    "first row": lambda w, h, x: (np.tanh(h @ w + x * h[0]), h),
    "some rows discarded": lambda w, h, x: (np.tanh(h @ w + x), np.sqrt(h * h + w[0] ** 2)[::2]),
    "flattened": lambda w, h, x: (np.tanh(h.ravel()[::-1].reshape(7, 7) @ w + x), h),
    "cumulative": lambda w, h, x: (np.tanh(np.cumsum(h, 0) @ w + x), h),
    "sorted": lambda w, h, x: (np.tanh(np.sort(h, 1) @ w + x), h),
    "calls Python": lambda w, h, x: (np.tanh(h @ w + x + special.zeta(3 + (h > 0))), h),
}


@pytest.mark.parametrize("name", [*SEPARABLE, *COUPLED])
def test_only_entries_that_never_meet_are_parted(name, always, cuts):
    check(scanning((SEPARABLE | COUPLED)[name], reverse=len(name) % 2), *arrays((7, 7), (7, 7), (61, 7, 7)))
    assert cuts == ([3, 3] if name in SEPARABLE else [])


@pytest.mark.parametrize("steps", [0, 1, 40])
def test_carries_and_results_that_lack_the_axis(steps, always, cuts):
    def loss(w, h, xs):
        def clocked(carry, x):
            return (np.tanh(carry[0] @ w + x + carry[1]), carry[1] + 0.25), None

        def counting(carry, x):
            return (h := np.tanh(carry[0] @ w + x), carry[1] + np.sum(h)), np.sum(h * x)

        results = fg.tree.leaves([fg.scan(step, (h, 0.5), xs) for step in (clocked, counting)])
        return sum(np.sum(np.sin(y)) for y in results), results

    w, h, xs = arrays((5, 5), (9, 5), (steps, 9, 5))
    check(loss, w, h, xs)
    cuts.clear()
    assert_same(natively(lambda *args: loss(*args)[1], w, h, xs, target=TARGETS[0]), loss(w, h, xs)[1])
    assert cuts[:1] == [2]


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_cells_of_an_ordinary_size(kind, cuts):
    cell = getattr(fg.nn, kind).init(np.random.default_rng(0), 19, 75, np.float64)
    gradient = fg.grad(lambda cell, xs: np.sum(cell(xs, lengths=np.arange(21) % (len(xs) + 1))[0] ** 2), (0, 1))
    for steps in 30, 1, 0:  # of one program
        (xs,) = arrays((steps, 21, 19))
        with backend.interpreting():
            want = gradient(cell, xs)
        with host.targeting(threads=2):
            assert_same(fg.tree.leaves(gradient(cell, xs)), fg.tree.leaves(want))
    assert cuts == [2, 2]


def test_a_sum_of_booleans_is_finished_before_it_becomes_a_number(always):
    shift = fg.custom_vjp(lambda b, h: h + b)
    shift.defvjp(lambda b, h: (h + b, None), lambda _, g: (g.sum(0) + np.any(g > 0, axis=0), g))
    check(scanning(lambda b, h, x: (np.tanh(shift(b, h) + x), None)), *arrays((5,), (9, 5), (4, 9, 5)))


def test_a_short_scan_gathers_no_more_rows_than_it_has(cuts):
    f = fg.vmap(fg.grad(scanning(lambda w, h, x: (np.tanh(h @ w + x), None)), has_aux=True))
    args = arrays((2048, 16, 16), (2048, 16), (2048, 3, 16))
    with host.targeting(threads=2):
        f = fg.jit(f)
        tracemalloc.start()
        f(*args)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert cuts
    assert peak < 5 * args[0].nbytes


def test_inside_a_loop_and_with_a_long_body(always, cuts, monkeypatch):
    def step(w, h, x):
        for _ in range(150):
            h = np.sin(h @ w) + x
        return h, None

    def repeated(w, h, xs):
        return [fg.fori_loop(0, 3, lambda i, h: scanning(step)(w, h, xs)[1][0], h)]

    args = arrays((9, 9), (2, 9), (3, 2, 9))
    args[0] /= 4
    with backend.interpreting():
        want = repeated(*args)
    monkeypatch.setattr(strip_mining, "_CHUNK_WORK", 1 << 30)
    assert_same(natively(repeated, *args, target=TARGETS[0]), want)
    assert cuts == [2]


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 2))
def test_random_bodies(seed, always):
    """Most are mapped over a batch, and the others have no axis to cut along but by chance."""
    rng = np.random.default_rng([seed, 2])
    size, shape = int(rng.choice([2, 3, 5, 8, 17])), tuple(rng.choice([1, 2, 3, 5, 8, 17], rng.integers(1, 3)).tolist())
    axes = [(None, 0)[rng.integers(2)], int(rng.integers(len(shape) + 1)), (None, 0, -1)[rng.integers(3)]]

    def step(w, h, x):
        rng, values = np.random.default_rng(seed), [w, x, h]
        for _ in range(rng.integers(1, 6)):
            values.append(operate(rng, values[-1 - (rng.random() < 0.3)], values[rng.integers(len(values))]))
        mixed = values[-1] if values[-1].shape == h.shape else np.sum(values[-1]) / (1 + values[-1].size)
        return np.tanh(h * w + x + mixed), values[-2] if seed % 2 else None

    def full(axis):
        return shape if axis is None or seed % 4 == 0 else tuple(np.insert(shape, axis % (len(shape) + 1), size))

    mapped = step if seed % 4 == 0 else fg.vmap(step, tuple(axes), (axes[1], 0))
    args = arrays(full(axes[0]), full(axes[1]), (1 + seed % 9, *full(axes[2])), seed=seed)
    check(scanning(mapped, seed % 5 < 2), *args, target=TARGETS[seed % 3], at_end=seed % 7 > 1)

"""Writes into large arrays happen in place. That must cost only what is written, and change no result."""

import numpy as np
import pytest

import funcgrad as fg
from funcgrad.ops import reuse
from funcgrad.transforms import cotangents
from funcgrad.transforms.tape import Tape

SIZE, STEPS = 3 * reuse.SMALL, 30
X = np.array([0.5, 0.3])


def entries(x):
    h = np.zeros_like(x, shape=SIZE)
    for t in range(1, STEPS):
        h[t] = h[t - 1] * x[0] + x[1]
    return np.sum(h * h)


def rows_through_views(x):
    h = np.zeros_like(x, shape=(SIZE, 2))
    first = h[0]
    for t in range(1, STEPS):
        previous = h[t - 1]
        h[t] = np.sin(previous * x) + 1
        h[t][0] *= x[1]
        first += 0.01 * previous
    return np.sum(h * h) + first @ x


def sums_and_overlaps(x):
    h = np.ones_like(x, shape=SIZE)
    for t in range(1, STEPS):
        h[[t, t + 1, t]] += x[0] * h[t - 1]
        np.add.at(h, [t, t], x * h[t])
        h[t : t + 3] = 0.3 * h[t - 1 : t + 2] + x[1]
        h[t + 1 : t + 4] = h[t : t + 3]
    return np.sum(h * h)


def with_earlier_values_still_needed(x):
    h, total = np.exp(np.full(SIZE, 0.1) * x[0]), 0.0
    for t in range(STEPS):
        before = h.copy()
        total = total + np.sum(h * h) / SIZE
        h[t] = h[t] * x[1]
        h[t + 1] += before[t]
        total = total + before[t] * h[t]
    return total


def slopes(f, x):
    return np.array([(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))])


STACKS = {
    "grad": fg.grad,
    "jacfwd": fg.jacfwd,
    "vmap of grad": lambda f: lambda x: fg.vmap(fg.grad(f))(np.stack([x, 2 * x]))[0],
    "grad of vmap": lambda f: fg.grad(lambda x: fg.vmap(f)(np.stack([x, 2 * x]))[0]),
    "hessian": fg.hessian,
    "reverse twice": lambda f: fg.jacrev(fg.grad(f)),
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("f", [entries, rows_through_views, sums_and_overlaps, with_earlier_values_still_needed])
def test_derivatives(f, stack):
    got = STACKS[stack](f)(X)
    np.testing.assert_allclose(got, slopes(f if got.ndim == 1 else fg.grad(f), X), rtol=1e-5)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("f", [entries, rows_through_views, sums_and_overlaps])
def test_the_array_is_not_copied_at_each_step(f, stack, monkeypatch):
    copies, writable = [], reuse.reused_or_copied

    def counting(x):
        out = writable(x)
        copies.append(out is not x and x.size >= SIZE)
        return out

    # The quick path's writes, in both passes, ask for no copy where they need none.
    for owner, name in ((Tape, "record_write"), (cotangents, "taken_as_total")):
        write = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, write=write: copies.append(False) or write(*args))
    monkeypatch.setattr(reuse, "reused_or_copied", counting)
    STACKS[stack](f)(X)
    assert len(copies) >= STEPS
    assert sum(copies) < STEPS / 2


def test_the_callers_arrays_and_a_pullback_survive():
    def f(x):
        for t in range(1, 5):
            x[t] *= x[t - 1]
        return x

    x, g = np.full(SIZE, 2.0), np.ones(SIZE)
    out, pullback = fg.vjp(f, x)
    np.testing.assert_array_equal(out, f(x.copy()))
    for _ in range(2):
        np.testing.assert_array_equal(pullback(g)[0][:6], [31, 30, 28, 24, 16, 1])
    np.testing.assert_array_equal(fg.jvp(f, (x,), (g,))[1][:6], [1, 4, 12, 32, 80, 1])
    np.testing.assert_array_equal(fg.vmap(f)(x[None])[0], out)
    assert (x == 2).all() and (g == 1).all()


def test_an_array_that_takes_the_address_of_a_dropped_one_is_not_overwritten():
    box = reuse.Box(np.zeros(SIZE))

    def write():
        box.value = None
        other = np.zeros(SIZE)
        return reuse.reused_or_copied(other) is other

    assert not reuse.giving_up(box, (SIZE,), write)

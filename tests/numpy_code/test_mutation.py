"""Writes, aliases and views behave as NumPy's do."""

import copy

import numpy as np
import pytest

import funcgrad as fg
from tests.numpy_code.harness import check, check_raises, check_values, normal, under_jvp, under_vjp

M = normal(3, 3)
DERIVED = {
    "alias": lambda x: x,
    "row": lambda x: x[1],
    "reversed": lambda x: x[::-1, ::2],
    "transpose": lambda x: x.T,
    "reshape": lambda x: x.reshape(-1),
    "reshaped transpose": lambda x: x.T.reshape(-1),
    "reshaped column": lambda x: x[:, 1].reshape(3, 1),
    "ravel": lambda x: x.ravel(),
    "ravelled column": lambda x: x[:, 1].ravel(),
    "flatten": lambda x: x.flatten(),
    "0-d view": lambda x: x[0, 0, ...],
    "squeeze": lambda x: np.expand_dims(x, 1).squeeze(),
    "atleast_2d": lambda x: np.atleast_2d(x[0]),
    "split": lambda x: np.split(x, 3, 1)[1],
    "flip": lambda x: np.flip(x, 0),
    "iterated": lambda x: next(iter(x)),
    "real": lambda x: x.real,
    "conj": lambda x: x.conj(),
    "conjugate": lambda x: np.conjugate(x),
    "einsum diagonal": lambda x: np.einsum("ii->i", x),
    "einsum transpose": lambda x: np.einsum("ij->ji", x),
    "gather": lambda x: x[[0, 1]],
    "take": lambda x: np.take(x, 1, 0),
    "copy": lambda x: x.copy(),
    "copy.copy": copy.copy,
    "deepcopy": lambda x: copy.deepcopy([x])[0],
    "astype": lambda x: x.astype(float),
    "astype without a copy": lambda x: x.astype(float, copy=False),
    "positive": lambda x: +x,
    "tile": lambda x: np.tile(x, 1),
    "repeat": lambda x: np.repeat(x, 1, 0),
    "roll": lambda x: np.roll(x, 0),
    "pad": lambda x: np.pad(x, 0),
    "concatenate": lambda x: np.concatenate([x]),
    "sum of nothing": lambda x: x.sum(()),
    "clip": lambda x: np.clip(x, None, None),
}


@pytest.mark.parametrize("name", DERIVED)
def test_writes_cross_views_and_not_copies(name):
    def program(x):
        derived = DERIVED[name](x)
        derived *= np.sin(derived)
        x[1:] += x[:-1] ** 2
        return x, derived

    check(program, M, order=1)


def write_through_ravel(y):
    y.ravel()[1] = 7.0
    y.T.reshape(-1)[2] = 9.0
    return y


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[:, ::2].astype(float),
        lambda x: copy.copy(x[:, ::2]),
        lambda x: np.copy(x[::-1, ::2]),
        lambda x: np.copy(x.T),
        lambda x: x.T.copy(),
        lambda x: x.copy("F"),
        lambda x: np.take(x, [0, 2], 1),
        lambda x: np.tile(x.T, 1),
        lambda x: np.repeat(x[:, :1], 2, 1),
        lambda x: np.repeat(x.T, 1, 1),
        lambda x: np.zeros_like(x),
        lambda x: np.add(x.T, x.T, out=x.copy()),
        lambda x: np.add(x, x, out=x.T).T,
    ],
)
def test_layout_decides_what_is_a_view(make):
    check_values(lambda x: write_through_ravel(make(x)), M)


def test_layout_of_a_computed_array():
    check_values(lambda x: write_through_ravel(2 * x.T), M, transforms=(under_vjp, under_jvp))


def in_place_operators(x):
    y = same = x * x + 1
    y += x
    y -= 0.5
    y *= x[0]
    y /= 3 + x * x
    y **= 2
    y @= x
    y %= 10
    return same


def scalars_have_no_aliases(x):
    total = first = x[0, 0]
    total += 1
    x[0, 0] = 5
    return total, first, x


def zero_dimensional_arrays_have_aliases(x):
    total = same = np.zeros_like(x, shape=())
    total += x[0, 0]
    total[...] *= x[1, 1]
    total[()] += 1
    return same


def swap_of_rows_copies_one(x):
    x[0], x[1] = x[1], x[0]
    return x


def overlapping_shift(x):
    x[1:] = x[:-1]
    x += x.T
    return x


def recurrence(x):
    h = np.empty_like(x)
    h[0] = x[0]
    for t in range(1, len(x)):
        h[t] = np.tanh(h[t - 1]) * x[t]
    return h


def repeated_indices(x):
    a, b, c = x.copy(), x.copy(), x.copy()
    a[[0, 0, -1]] = x**2
    b[[0, 0, -1]] += x**2
    np.add.at(c, (slice(None), [0, 0, -1]), x**2)
    return a, b, c


def masked_assignment(x):
    y = x * x
    y[x < 0] = x[0, 0]
    y[x[0] > 0] = x[1]
    return y


def flat_assignment(x):
    y = x.copy()
    y.T.flat[1] = x[2, 2]
    y.flat[::4] = x[0, :2] ** 2
    return y


def outputs(x):
    y = np.exp(x)
    np.multiply(y, x, out=y)
    np.sin(x[0], out=y, where=M > 0)
    np.clip(y, -1, 1, out=y)
    np.copyto(y[0], x[None, 1])
    np.add(M[0], 1, out=y[1])
    y[2, :1].fill(x[0, 0])
    return y


def read_only_views_see_writes(x):
    views = np.diag(x), x.diagonal(1), np.broadcast_to(x[0], (2, 3))
    x *= x
    return views


def constants_overwritten_after_use(x):
    scale, rows, keep = np.ones(3), np.array([0, 2]), np.array([True, False, True])
    out = x * scale, x[rows], np.where(keep, x, 0), scale @ x
    y = x.copy()
    y[rows] = scale
    scale[:], rows[:], keep[:] = 5, 1, False
    return out, y


def condition_overwritten_after_use(x):
    keep = x > 0
    out = np.where(keep, x, 0)
    keep[...] = False
    return out


def real_part_sees_writes(x):
    z = x * (1 + 2j)
    real = z.real
    z *= z
    return real


@pytest.mark.parametrize(
    "program",
    [
        *(in_place_operators, scalars_have_no_aliases, zero_dimensional_arrays_have_aliases, swap_of_rows_copies_one),
        *(overlapping_shift, recurrence, repeated_indices, masked_assignment, flat_assignment, outputs),
        *(read_only_views_see_writes, constants_overwritten_after_use, condition_overwritten_after_use),
        real_part_sees_writes,
    ],
)
def test_programs(program):
    check(program, M)


def test_a_write_keeps_the_targets_dtype():
    def program(x, y):
        x += y
        x[0] = y[1]
        counts = np.zeros_like(x, "u1")
        np.copyto(counts, 3)
        counts[0] += abs(y[0]).astype("u1")
        return x, counts

    check_values(program, M.astype("f4"), 3 * M)


@pytest.mark.parametrize(
    ("error", "f"),
    [
        (ValueError, lambda x: np.broadcast_to(x, (2, 3, 3)).fill(0)),
        (ValueError, lambda x: np.diag(x)[1:].fill(0)),
        (ValueError, lambda x: x[0].__iadd__(x)),
        (ValueError, lambda x: x.__setitem__(0, x)),
        (TypeError, lambda x: x.__iadd__(1j)),
        (TypeError, lambda x: x.__setitem__(0, 1j)),
        (TypeError, lambda x: np.copyto(x, x * 1j)),
    ],
)
def test_errors_are_numpys(error, f):
    check_raises(error, f, M)


def test_a_write_into_a_real_part_raises():
    with pytest.raises(fg.errors.TracingError, match="real part"):
        under_vjp(lambda z: z.real.fill(0), M * 1j)

"""Patterns cover the dense derivative wherever it is evaluated, and have no more entries than the code needs."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import solve_banded, sqrtm
from scipy.signal import lfilter

import funcgrad as fg
from funcgrad.control import backend
from funcgrad.sparsity.sets import Sets
from tests.existing_code.random_source import load, random_arguments, random_source
from tests.existing_code.test_random_source import ERRORS, SEEDS
from tests.samples import SAMPLES
from tests.transforms import random_programs

N = 12
RNG = np.random.default_rng(0)
POINTS = RNG.uniform(-1, 1, (40, N))
INDICES = RNG.integers(N, size=(2, 15))
BAND = np.eye(N, k=1) - 2 * np.eye(N)


@pytest.fixture(autouse=True)
def interpreted():
    with backend.interpreting():
        yield


def raveled(f):
    return lambda x: fg.tree.ravel(f(x))[0]


def check(f, points, hessian=False):
    """The entries agree with the dense derivative's. Returns the pattern, and where that was other than 0."""
    sparse, dense = (fg.sparse_hessian(f), fg.hessian(f)) if hessian else (fg.sparse_jacobian(f), fg.jacfwd(raveled(f)))
    pattern, seen = sparse.pattern(points[0]).toarray(), False
    for x in points:
        expected = dense(x).reshape(pattern.shape)
        assert_allclose(sparse(x).toarray(), expected, rtol=1e-9, atol=1e-11 * max(abs(expected).max(initial=0), 1))
        seen = seen | (expected != 0)
    assert not (seen & ~pattern).any()
    return pattern, seen


def written(x):
    out = np.zeros_like(x)
    out[1:-1] = x[2:] * x[:-2]
    out[[0, 3, 0]] = x[5:8] ** 2
    out[::4] += np.sin(x[:3])
    np.add.at(out, INDICES[0], x[INDICES[1]] ** 2)
    return out


def recurrence(x):
    step = lambda carry, row: (np.sin(row[0] * row[1]), carry * row[1] ** 2)  # noqa: E731
    return fg.scan(step, 1.0, x.reshape(-1, 2), reverse=True)[1]


def newton(x):
    step = lambda y: (y + (2 + np.sin(x + x[::-1])) / y) / 2  # noqa: E731
    return fg.while_loop(lambda y: np.max(abs(step(y) - y)) > 1e-14, step, np.ones(N))


@fg.adapt
def python_loops(x):
    out, total = np.zeros(N), 0.0
    for i in range(1, N - 1):
        if x[i] > 0:
            out[i] = x[i - 1] ** 3
        else:
            out[i] += np.sin(x[i + 1])
        if i % 3 == 0:
            total += x[i] ** 2
        for j in range(i, min(i + 3, N)):
            out[i - 1] += BAND[i, j] * x[j] ** 2
    out[-1] = total
    return out


@fg.adapt
def inner_iteration(x):
    out = np.zeros(N)
    for i in range(1, N):
        angle = 1.0
        while abs(angle - x[i] - 0.3 * x[i - 1] * np.sin(angle)) > 1e-14:
            angle = x[i] + 0.3 * x[i - 1] * np.sin(angle)
        out[i] = angle
    return out


@fg.adapt
def until_large(x):
    out = np.zeros(N)
    for i in range(1, N - 1):
        if x[i] > 0.9:
            break
        out[i] = np.sin(x[i] * x[i - 1])
    return out


@fg.adapt
def iteration_in_place(x):
    out = np.ones(N)
    for i in range(N):
        while abs(out[i] ** 2 - 2 - x[i]) > 1e-14:
            out[i] = (out[i] + (2 + x[i]) / out[i]) / 2
    return out


@fg.custom_jvp
def rounded(x):
    return np.round(x)


rounded.defjvp(lambda xs, ts: (rounded(*xs), np.cos(xs[0]) * ts[0][::-1]))

EXACT = {
    "slices": lambda x: x[2:] * np.sin(x[:-2]) - np.roll(x, 3)[1:-1] ** 2,
    "gathers": lambda x: np.bincount(INDICES[0], np.sin(x[INDICES[0]] + 2 * x[INDICES[1]]), N),
    "padded gather": lambda x: np.exp(np.concatenate([x, [0.5]])[INDICES + 1].sum(0)) * x[0],
    "writes": written,
    "matrix with zeros": lambda x: np.sin(BAND @ x) + (x @ BAND) ** 2,
    "matrices": lambda x: np.sin(BAND[:3, :3] @ x.reshape(3, 4) @ BAND[:4, :4]),
    "stacked products": lambda x: x[:8].reshape(2, 2, 2) @ x[8:].reshape(2, 2, 1),
    "sparse matrix": fg.adapt(lambda x: np.sin(scipy.sparse.csr_array(BAND) @ x)),
    "known mask": lambda x: np.where(np.arange(N) < 4, np.sin(x), x[::-1] ** 2) + np.arange(N) % 2 * np.roll(x, 1) ** 2,
    "branches": lambda x: np.where(x > 0, np.roll(x, 1) ** 2, np.maximum(np.roll(x, 2), np.roll(x, 3)) ** 2),
    "reductions": lambda x: (x.reshape(3, 4).sum(0) ** 2, x.reshape(4, 3).max(1) ** 2, x.reshape(6, 2).prod(1)),
    "running totals": lambda x: (np.cumsum(x.reshape(2, 6), 1) ** 2, np.cumprod(x.reshape(4, 3)[::-1], 0)),
    "convolutions": lambda x: np.convolve(x, [1.0, 0, -2]) ** 2,
    "unknown kernel": lambda x: np.convolve(x[2:], x[:2], "valid"),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 3).prod(1),
    "sorted rows": lambda x: np.sort(x.reshape(4, 3)) ** 2,
    "table": lambda x: np.interp(x, [-2, 0, 2], [1, 0, 3]) ** 2,
    "small systems": lambda x: np.linalg.inv(x.reshape(3, 2, 2) + 3 * np.eye(2)),
    "cond": lambda x: fg.cond(x[0] > 0, lambda: x**2, lambda: np.sin(x[::-1])),
    "scan": recurrence,
    "time steps": lambda x: fg.fori_loop(0, 3, lambda _, u: u + np.sin(np.roll(u, 1)), x),
    "many time steps": lambda x: fg.fori_loop(0, 99, lambda _, u: u + 0.01 * np.sin(u[::-1]), x),
    "while": newton,
    "python loops": python_loops,
    "inner iteration": inner_iteration,
    "break": until_large,
    "iteration in place": iteration_in_place,
    "many right-hand sides": lambda x: np.linalg.solve(BAND[:3, :3] + 0.5, x.reshape(3, 4)) ** 2,
    "banded": fg.adapt(lambda x: solve_banded((1, 1), np.outer([1, 4, 1.0], np.ones(3)), x.reshape(3, 4)) ** 2),
    "square roots": fg.adapt(lambda x: sqrtm(x.reshape(3, 2, 2) + 9 * np.diag([1, 2]))),
    "dense row and column": lambda x: np.append(x[0] * np.sin(x), x @ x),
    "stop_gradient": lambda x: x**2 * fg.stop_gradient(x[::-1]),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_jacobians_pattern_is_exact(name):
    assert_array_equal(*check(EXACT[name], POINTS[: 40 if name in ("branches", "reductions", "sorted rows") else 12]))


@pytest.mark.parametrize("name", EXACT)
def test_a_hessian_is_right_and_sparse(name):
    f = raveled(EXACT[name])
    pattern, seen = check(lambda x: np.sum(f(x) * np.cos(np.arange(f(x).size))), POINTS[:8], hessian=True)
    assert pattern.sum() <= max(2 * seen.sum(), 3 * N)


def spectral(x):
    matrices = x.reshape(3, 2, 2)
    values, vectors = np.linalg.eigh(matrices + matrices.mT)
    return vectors * np.exp(values)[:, None] @ vectors.mT


@pytest.mark.parametrize("f", [spectral, fg.adapt(lambda x: lfilter([1.0], [1, 0.5], x.reshape(3, 4)))])
def test_the_members_of_a_stack_stay_apart(f):
    assert_array_equal(check(f, POINTS[:2])[0], np.kron(np.eye(3), np.ones((4, 4))))


def test_a_recurrent_layer_is_followed_step_by_step():
    layer = fg.nn.GRU.init(np.random.default_rng(0), 2, 2)
    assert_array_equal(*check(lambda x: layer(x.reshape(2, 3, 2)), POINTS[:2]))


@fg.adapt
def shifted_in_a_branch(x):
    out = x**2
    if x[0] > -2:
        count = x[1]
        while count < 9:
            out[0], out[1], out[2], out[3] = out[1], out[2], out[3], out[4]
            count += 1
    return out


@fg.adapt
def never_past_the_end(x):
    out = x * 1
    for i in range(N):
        if x[i] > -2:
            out[i] = x[i - 1] ** 2
            left = abs(x[i]) * (N - 1 - i)
            while left > 3:
                left -= 3
                out[i] += x[i + 1]
    return out


@pytest.mark.parametrize("f", [shifted_in_a_branch, never_past_the_end])
def test_a_loop_of_unknown_length_in_a_branch_is_covered(f):
    assert check(f, POINTS[:3])[0].sum() <= 3 * N


def test_a_loop_that_keeps_spreading_is_dense_in_its_hessian_too():
    def f(x):
        step = lambda state: (state[0] + 1, np.sin(np.roll(state[1], 1)) + state[1] / 2)  # noqa: E731
        return fg.while_loop(lambda state: state[0] < x[0], step, (0.0, x))[1].sum()

    with pytest.warns(fg.errors.FuncgradWarning, match="dense"):
        assert fg.sparse_hessian(f).pattern(np.ones(140)).toarray().all()


@fg.custom_jvp
def scaled(x, scale):
    return x * scale


scaled.defjvp(lambda xs, ts: (scaled(*xs), ts[0] * xs[1]))


def test_a_slope_may_read_what_its_rule_does_not_differentiate():
    def f(x):
        return fg.while_loop(lambda s: s[0] < x[0] + 3, lambda s: (s[0] + 1, s[1] + scaled(x[1], x[2])), (0.0, 0.0))[1]

    assert fg.sparse_hessian(f).pattern(POINTS[0])[1, 2]


@pytest.mark.parametrize("f", [python_loops, until_large, inner_iteration, iteration_in_place])
def test_a_step_costs_no_more_in_a_longer_loop(f, monkeypatch):
    """The work is counted as the sets that are made, and the times that all of them are gone through."""
    work, listed = [], Sets.listed
    monkeypatch.setattr(Sets, "listed", lambda sets, *args: work.append(len(sets)) or listed(sets, *args))
    monkeypatch.setitem(globals(), "N", 300)
    monkeypatch.setitem(globals(), "BAND", np.eye(300))
    fg.sparse_jacobian(f).pattern(np.zeros(300))
    assert sum(work) < 30 * 300


def test_a_custom_rule_decides_the_pattern():
    assert_array_equal(check(rounded, POINTS[:2])[0], np.eye(N)[::-1])


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_each_primitives_rule_covers_its_derivative(sample):
    @settings(max_examples=2)
    @given(sample.arguments(np.float64))
    def covers(args):
        floats = {i: x for i, x in enumerate(args) if np.asarray(x).dtype.kind == "f"}
        x, unravel = fg.tree.ravel(floats)

        def f(x):
            outs = fg.tree.leaves(sample.function(*(dict(enumerate(args)) | unravel(x)).values()))
            return fg.tree.ravel([[y.real, y.imag] for y in outs if y.dtype.kind in "fc"])[0]

        dense = fg.jacfwd(f)(x)
        assert not (dense != 0)[~fg.sparse_jacobian(f).pattern(x).toarray()].any()

    covers()


@pytest.mark.slow
@settings(max_examples=len(SEEDS))
@given(random_programs.programs())
def test_random_programs(program):
    def f(x):
        return [random_programs.run(program, fg, (x[i : i + 3], x[i + 3 : i + 6])) for i in (0, 3)]

    check(f, POINTS[:3, :9])


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_python_source(seed):
    f, rng = fg.adapt(load(random_source(seed))), np.random.default_rng(seed)
    x, *rest = random_arguments(rng)
    try:
        found, expected = fg.sparse_hessian(f)(x, *rest), fg.jit(fg.hessian(f))(x, *rest)
    except (*ERRORS, fg.errors.TracingError):
        return
    if np.isfinite(expected).all():
        assert_allclose(found.toarray(), expected, rtol=1e-7, atol=1e-9 * abs(expected).max())

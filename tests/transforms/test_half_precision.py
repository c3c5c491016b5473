"""Derivatives of float16 values, whose sums would stop at 2048 if they were taken in float16."""

import numpy as np
import pytest

import funcgrad as fg

N = 2500
ROWS = np.zeros((N, 2), np.float16)
FIRST = np.zeros(N, int)


def wide_sum(x):
    return np.sum(x, dtype=np.float32)


def scattered(b):
    out = np.zeros_like(b, shape=(1, 2))
    np.add.at(out, FIRST, ROWS + b)
    return wide_sum(out)


def summing_scan(step, init):
    return wide_sum(fg.scan(step, init, ROWS)[1])


IN_ONE_OPERATION = {
    "broadcast": lambda b: wide_sum(ROWS + b),
    "broadcast_to": lambda b: wide_sum(np.broadcast_to(b, (N, 2))),
    "where": lambda b: wide_sum(np.where(np.arange(N + 1)[:, None] > 0, b, np.float16(0))),
    "sum": lambda b: wide_sum(np.sum(ROWS + b, 0)),
    "cumsum": lambda b: wide_sum(np.cumsum(ROWS + b, 0)[-1]),
    "cumsum of the first": lambda b: wide_sum(np.cumsum(np.vstack([b, ROWS[1:]]), 0)),
    "gather": lambda b: wide_sum(b[None][FIRST]),
    "scatter": scattered,
    "stack of products": lambda b: wide_sum(np.ones((N, 1, 2), np.float16) @ b.reshape(1, 2, 1)),
    "vmap": lambda b: wide_sum(fg.vmap(lambda row: row + b)(ROWS)),
}
OVER_STEPS = {
    "constant": lambda b: summing_scan(lambda c, row: (c, row + b), 0.0),
    "carry": lambda b: summing_scan(lambda c, row: (c, row + c), b),
    "running total": lambda b: summing_scan(lambda c, row: (c + row, c), b),
}


def assert_all_terms(gradient):
    np.testing.assert_array_equal(gradient(np.zeros(2, np.float16)), [N, N])


@pytest.mark.parametrize("name", IN_ONE_OPERATION)
def test_sums_within_an_operation(name):
    f = IN_ONE_OPERATION[name]
    for gradient in (fg.grad(f), fg.jacfwd(f), fg.jacrev(f), fg.jit(fg.grad(f)), fg.jit(fg.jacfwd(f))):
        assert_all_terms(gradient)
    assert fg.grad(f)(ROWS[0]).dtype == np.float16


@pytest.mark.parametrize("name", OVER_STEPS)
def test_sums_over_a_scans_steps(name):
    f = OVER_STEPS[name]
    for gradient in (fg.grad(f), fg.jacfwd(f), fg.jit(fg.grad(f))):
        assert_all_terms(gradient)
    assert fg.grad(f)(ROWS[0]).dtype == np.float16


def read_between_writes(b):
    a, total = np.concatenate([b, b]), np.float32(0)
    for _ in range(N):
        a[3] = 0
        total = total + a[:2]
    return wide_sum(total)


@pytest.mark.parametrize(
    "f",
    [
        lambda b: wide_sum(sum(row + b for row in ROWS)),
        lambda b: sum(wide_sum(b[:]) for _ in ROWS),
        read_between_writes,
    ],
)
def test_many_uses_of_a_value(f):
    assert_all_terms(fg.grad(f))
    assert_all_terms(fg.jacrev(f))


def test_second_derivatives_and_debugging():
    def f(b):
        return summing_scan(lambda c, row: (c, (row + b) ** 2 / 2), 0.0)

    for hessian in (fg.hessian(f), fg.jacrev(fg.grad(f))):
        assert_all_terms(lambda b, hessian=hessian: np.diag(hessian(b)))
    with fg.debug_nans():
        assert_all_terms(fg.grad(lambda b: wide_sum(np.stack([b] * N)) / 2 + sum(wide_sum(b) for _ in ROWS) / 2))


def test_a_sum_beyond_the_range_of_float16_may_be_scaled_back():
    rows = np.zeros((2**17, 2), np.float16)
    np.testing.assert_array_equal(fg.grad(lambda b: wide_sum(rows + b / 64))(ROWS[0]), [2048, 2048])


def test_the_value_of_a_sum_stays_numpys():
    np.testing.assert_array_equal(fg.jvp(lambda x: x.sum(0), (ROWS + 1,), (ROWS,))[0], (ROWS + 1).sum(0), strict=True)

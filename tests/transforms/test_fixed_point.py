"""`fixed_point` where the entries differ in scale, against linear solves and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import funcgrad as fg
from funcgrad.errors import ConvergenceError

pytestmark = pytest.mark.filterwarnings("error")


def solution(matrix, b, init=None, **options):
    return fg.fixed_point(lambda x: matrix @ x + b, np.zeros_like(b) if init is None else init, **options)


@pytest.mark.parametrize(("dtype", "ratio", "rtol"), [(float, 1e11, 1e-8), (float, 1e100, 1e-8), ("f4", 1e15, 1e-4)])
def test_a_small_slow_entry_beside_a_large_quick_one(dtype, ratio, rtol):
    rates, ones = np.diag([0, 0.9]).astype(dtype), np.ones(2, dtype)
    for scales in (np.array([ratio, 1], dtype), np.array([1, 1 / ratio], dtype)):
        for f in (lambda b: solution(rates, b), fg.jit(lambda b: solution(rates, b))):
            expected = scales * [1, 10]
            assert_allclose(f(scales), expected, rtol)
            assert_allclose(fg.jvp(f, (ones,), (scales,))[1], expected, rtol)
            assert_allclose(fg.vjp(f, ones)[1](scales)[0], expected, rtol)


def test_second_derivatives_of_a_lightly_weighted_leaf():
    def loss(a):
        x = fg.fixed_point(lambda x: (a[0] ** 2, a[1] * x[1] + 1), (0.0, 0.0))
        return 1e15 * x[0] + x[1]

    for hessian in (fg.hessian(loss), fg.jacrev(fg.grad(loss)), fg.jacfwd(fg.jacfwd(loss))):
        assert_allclose(hessian(np.array([1.0, 0.9])), np.diag([2e15, 2 / 0.1**3]), 1e-7)


def test_coupled_entries_in_units_of_their_own():
    rng = np.random.default_rng(0)
    for _ in range(20):
        matrix = np.triu(rng.uniform(0, 0.2, (5, 5)), 1) + np.diag(rng.uniform(0, 0.95, 5))
        units, b = 10.0 ** rng.uniform(-15, 15, 5), rng.uniform(1, 2, 5)
        inverse, scaled = np.linalg.inv(np.eye(5) - matrix), units[:, None] * matrix / units
        x, pullback = fg.vjp(lambda b, scaled=scaled: solution(scaled, b), units * b)
        assert_allclose(x, units * (inverse @ b), 1e-7)
        assert_allclose(pullback(b / units)[0], b @ inverse / units, 1e-7)


def test_steps_that_grow_at_first_are_not_rounding():
    matrix = np.array([[0, 0, 0], [0, 0.95, 0], [0, 1e3, 0.95]])
    assert_allclose(solution(matrix, np.array([1e20, 1, 0])), [1e20, 20, 4e5], 1e-7)


def test_a_tiny_root():
    x, slope = fg.value_and_grad(lambda a: fg.fixed_point(lambda x: (x + a / x) / 2, 1.0))(1e-30)
    assert_allclose([x, slope], [1e-15, 0.5e15], 1e-9)


def test_a_derivative_that_is_too_slow_in_one_entry_raises():
    with pytest.raises(ConvergenceError, match="derivative of fixed_point"):
        fg.vjp(lambda b: solution(np.diag([0, 0.9999]), b), np.array([1.0, 0]))[1](np.array([1e11, 1]))


def test_entries_that_tend_to_zero():
    matrix, b = np.array([[0.5, 0], [-0.25, 0.5]]), np.array([1.0, 0.5])
    x, tangent = fg.jvp(lambda b: solution(matrix, b, np.ones(2), max_steps=45), (b,), (b,))
    assert_allclose([x, tangent], [[2, 0], [2, 0]], atol=1e-9)


def test_a_derivative_that_spreads_further_than_the_steps_reach():
    def first(b):
        return fg.fixed_point(lambda x: 0.5 * np.roll(x, -1) + b, np.zeros(500), max_steps=40)[0]

    assert_allclose(fg.grad(first)(np.ones(500)), 0.5 ** np.arange(500), atol=1e-20)


def test_a_start_at_a_repelling_solution_is_kept():
    assert_allclose(solution(np.diag([0.5, -30]), np.array([1.0, 0]), np.array([2, 1e-16])), [2, 0], atol=1e-10)


def test_rounding_noise_ends_the_iteration_long_before_max_steps():
    rng, calls = np.random.default_rng(1), []
    matrix = (-0.8 * np.eye(30) + 0.01 * rng.normal(size=(30, 30))).astype("f4")
    wanted = np.where(np.arange(30) % 3, rng.normal(size=30), 0).astype("f4")

    @fg.primitive
    def counted(x):
        calls.append(None)
        return x.copy()

    x = fg.fixed_point(lambda x: matrix @ counted(x) + (wanted - matrix @ wanted), np.zeros(30, "f4"), max_steps=10**4)
    assert_allclose(x, wanted, atol=1e-5)
    assert len(calls) < 300


@pytest.mark.parametrize(("dtype", "atol"), [(float, 1e-8), ("f4", 1e-4)])
def test_sinkhorns_potentials_which_are_fixed_only_up_to_a_shift(dtype, atol):
    def transport_cost(cost, solve=fg.fixed_point):
        def columns(rows):
            return -np.log(np.mean(np.exp(rows[:, None] - cost), 0))

        rows = solve(lambda rows: -np.log(np.mean(np.exp(columns(rows) - cost), 1)), np.zeros(len(cost), cost.dtype))
        return np.mean(np.exp(rows[:, None] + columns(rows) - cost) * cost)

    def unrolled(f, x):
        return x if abs(f(x) - x).max() < 1e-14 else unrolled(f, f(x))

    cost, direction = 5 * np.random.default_rng(2).random((2, 30, 20))
    ahead, behind = (transport_cost(cost + h * direction, unrolled) for h in (1e-5, -1e-5))
    cost, direction = cost.astype(dtype), direction.astype(dtype)
    slopes = np.sum(fg.grad(transport_cost)(cost) * direction), fg.jvp(transport_cost, (cost,), (direction,))[1]
    assert_allclose(slopes, (ahead - behind) / 2e-5, atol=atol)

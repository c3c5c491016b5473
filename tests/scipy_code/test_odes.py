"""`solve_ivp` and `odeint`, against closed forms, SciPy and finite differences."""

import math

import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import odeint, solve_ivp

import funcgrad as fg
from examples import epidemic
from funcgrad.errors import CompileWarning, ConvergenceError, TracingError
from funcgrad.scipy import integrate

TIGHT = {"rtol": 1e-10, "atol": 1e-12}
TIMES, P = np.linspace(0, 2, 5), np.array([1.1, 0.7])


def grad(f):
    return fg.grad(fg.adapt(f))


def predation(t, y, a, b):
    prey, predators = y
    return [a * prey - prey * predators, prey * predators - b * predators]


def oscillator(p, method="RK45"):
    return solve_ivp(lambda t, y: [y[1], -(p[0] ** 2) * y[0]], (0, 2), [p[1], 0], method, TIMES, **TIGHT).y[0].sum()


def exact_oscillator(p):
    return np.sum(p[1] * np.cos(p[0] * TIMES))


def check(f, exact, x, transform=fg.grad, tolerance=1e-7):
    expected = transform(exact)(x)
    assert_allclose(transform(fg.adapt(f))(x), expected, rtol=0, atol=tolerance * abs(expected).max())


def curvature(f):
    return lambda p: fg.jvp(fg.grad(f), (p,), (1 / P,))[1]


def differences(f, x, h=1e-4):
    return np.array([(f(x + step) - f(x - step)) / (2 * h) for step in h * np.eye(len(x))])


def stop_at(level, terminal=True, direction=0):
    def event(t, y):
        return y[0] - level

    event.terminal, event.direction = terminal, direction
    return event


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853", "Radau", "BDF", scipy.integrate.LSODA])
def test_every_method(method):
    check(lambda p: oscillator(p, method), exact_oscillator, P)


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853"])
def test_an_explicit_solve_takes_scipys_steps(method):
    def f(p):
        return solve_ivp(predation, (0, 2), [1, 0.5], method, TIMES, args=p, max_step=0.7, atol=[1e-6, 1e-4]).y

    assert_allclose(fg.jit(fg.adapt(f))(P), f(P), rtol=1e-10)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_a_mapped_gradient_is_native(method):
    f, ps = fg.vmap(grad(lambda p: oscillator(p, method))), np.array([P, 3 * P])
    assert not fg.explain(f)(ps).callbacks
    assert_allclose(fg.jit(f)(ps), fg.vmap(fg.grad(exact_oscillator))(ps), rtol=1e-7)


def test_second_order_in_the_parameters_the_start_and_the_times_backward():
    def f(x):
        rate, y0, t0, t1 = x
        solution = integrate.solve_ivp(lambda t, y: -rate * t * y, (t0, t1), [y0], **TIGHT)
        return solution.y[0, -1] * solution.t[-1]

    def exact(x):
        return x[1] * np.exp(-x[0] * (x[3] ** 2 - x[2] ** 2) / 2) * x[3]

    x = np.array([0.8, 2.0, 1.5, 0.4])
    assert_allclose(
        fg.jit(fg.grad(lambda x: fg.jvp(f, (x,), (x,))[1]))(x), fg.hessian(exact)(x) @ x + fg.grad(exact)(x)
    )


def test_float32_and_complex():
    def f(p):
        return abs(solve_ivp(lambda t, y: -1j * p[0] * y[::-1] * (p[1] + 0j), (0, 1), [1 + 0j, 0], **TIGHT).y[1, -1])

    gradient = grad(f)(P.astype(np.float32))
    assert gradient.dtype == np.float32
    assert_allclose(gradient, np.cos(P.prod()) * P[::-1], rtol=1e-6)


@pytest.mark.parametrize("count", [1, 200])
def test_the_error_control_covers_a_solution_at_rest(count):
    frequencies = np.linspace(30, 40, count)

    def f(p):
        return solve_ivp(lambda t, y: p @ np.cos(frequencies * t) - y, (0, 10), [0, 0], rtol=1e-7, atol=1e-9).y[0, -1]

    exact = ((np.exp(10j * frequencies) - np.exp(-10)) / (1 + 1j * frequencies)).real
    assert_allclose(grad(f)(np.zeros(count)), exact, atol=1e-6)


def test_a_square_root_may_start_at_zero():
    def f(p):
        return solve_ivp(lambda t, h: p[0] - p[1] * np.sqrt(h), (0, 2), [0], **TIGHT).y[0, -1]

    assert_allclose(grad(f)(P), differences(f, P), rtol=1e-5)


def test_odeint_turns_implicit_for_a_stiff_equation():
    def robertson(t, y, p):
        a, b, c = 0.04 * p[0] * y[0], 1e4 * p[1] * y[1] * y[2], 3e7 * y[1] ** 2
        return np.array([b - a, a - b - c, c])

    def f(p):
        options = {"full_output": True, "mxstep": 10**5, "tcrit": [2e5], **TIGHT}
        ys, report = odeint(robertson, (1, 0, 0), [0, 1, 1, 1e5], (p,), tfirst=True, **options)
        return ys[:, 0].sum(), report["nst"]

    gradient, steps = fg.grad(fg.adapt(f), has_aux=True)(P)
    assert_allclose(gradient, differences(lambda p: f(p)[0], P), rtol=1e-4)
    assert steps.shape == (3,) and steps[-1] < 5000


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_the_adjoint_of_a_long_solve_with_many_inputs(method):
    """RK45 takes several windows of steps, and Radau's matrices are too large to invert."""
    size, times = 70, np.array([0, 0.5, 1.0]) * (60 if method == "RK45" else 1)
    x = np.random.default_rng(0).uniform(1, 2, (2, size))

    def f(x):
        ys = solve_ivp(lambda t, y: x[0] * np.cos(t) * y, (0, times[-1]), x[1], method, times, **TIGHT).y
        return np.sum(ys**2)

    check(f, lambda x: np.sum((x[1] * np.exp(np.outer(np.sin(times), x[0]))) ** 2), x)


def test_second_order_through_an_adjoint_and_its_jumps():
    def f(x):
        return np.sum(solve_ivp(lambda t, y: np.where(t < x, y, -y), (0, 2), x, **TIGHT).y[:, -1] ** 2)

    x, direction = np.linspace(0.1, 1.9, 20), np.cos(np.arange(20))
    product = fg.grad(lambda x: fg.grad(lambda x: np.sum((x * np.exp(2 * x - 2)) ** 2))(x) @ direction)(x)
    assert_allclose(fg.jvp(grad(f), (x,), (direction,))[1], product, rtol=1e-5)
    assert_allclose(fg.grad(lambda x: grad(f)(x) @ direction)(x), product, rtol=1e-5)


def test_jumps_that_move_with_the_time_and_the_state():
    def f(p):
        def slope(t, y):
            if t < p[0]:
                return 0
            return math.exp(p[1]) if np.maximum(y[0] - 1, 0) == 0 else -2 * y[0] + 3

        return solve_ivp(slope, (0, 3), [0], **TIGHT).y[0, -1]

    def exact(p):
        return 1.5 - 0.5 * np.exp(-2 * (3 - p[0] - np.exp(-p[1])))

    check(f, exact, P, curvature, 1e-6)


def test_jumps_in_a_loop_and_in_a_remainder():
    def f(p):
        def slope(t, y):
            rate = 1.0 * (t % p[1] < 0.25)
            for dose in range(6):
                if t > dose * p[0]:
                    rate += 1
            return t * rate

        return solve_ivp(slope, (0, 3), [0], max_step=0.1, **TIGHT).y[0, -1]

    assert_allclose(grad(f)(P), [-5 * P[0], 6 * 0.25 - 16 * P[1]], rtol=1e-6)


def test_a_kink_has_a_second_derivative():
    def f(p):
        return solve_ivp(lambda t, y: [p[1], np.maximum(y[0] - p[0], 0)], (0, 3), [0, 0], **TIGHT).y[1, -1]

    check(f, lambda p: (3 * p[1] - p[0]) ** 2 / (2 * p[1]), P, curvature, 1e-6)


def flight(p):
    events = [stop_at(0, direction=-1), lambda t, y: y[1]]
    solution = solve_ivp(lambda t, y: [y[1], -p[0]], (0, 9), [0, p[1]], events=events, dense_output=True, **TIGHT)
    landing, apex = solution.t_events[0][0], solution.y_events[1][-1]
    return landing + apex[0] + solution.t[-1] * solution.y[1, -1] + solution.sol([landing / 4, 0.1])[0].sum()


def exact_flight(p):
    g, v = p
    return 2 * v / g + v**2 / g * (1 / 2 - 2 + 3 / 8) + 0.1 * v - 0.005 * g


def test_events_and_dense_output():
    check(flight, exact_flight, P, curvature)


def test_the_time_of_an_event_under_vmap():
    def f(rate):
        return solve_ivp(lambda t, y: -rate * y, (0, 9), [1], events=stop_at(0.5), **TIGHT).t_events[0][0]

    assert_allclose(fg.jit(fg.vmap(grad(f)))(P), -np.log(2) / P**2)


def test_events_give_scipys_result():
    def f(p):
        events = [stop_at(p[0], False), stop_at(1.5, 2, 1), stop_at(99)]
        s = solve_ivp(lambda t, y: predation(t, y, *p), (0, 20), [1, 0.5], t_eval=np.arange(20), events=events)
        return s.t, s.y, s.t_events, s.y_events[:2], s["status"], s.success

    for mine, theirs in zip(*map(fg.tree.leaves, (fg.jit(fg.adapt(f))(P), f(P))), strict=True):
        assert np.shape(mine) == np.shape(theirs)
        assert_allclose(mine, theirs, rtol=1e-3)


def test_more_events_than_slots():
    def f(w):
        return solve_ivp(lambda t, y: -y, (0, 1), [1], events=lambda t, y: np.cos(w * t), max_step=1e-3).t_events[0][-1]

    assert_allclose(grad(f)(1000.0), -317.5 * np.pi / 1e6)
    with pytest.raises(ConvergenceError, match="more than 256 times"):
        fg.jit(fg.adapt(f))(1000.0)


def test_without_t_eval_the_steps_are_scipys():
    def f(p):
        solution = solve_ivp(lambda t, y: -p[0] * y, (0, p[1]), [1, 2], max_step=0.01)
        first, _ = solution.y
        return np.trapezoid(first, solution.t), solution.t

    gradient, times = fg.grad(fg.adapt(f), has_aux=True)(P)
    assert_allclose(times, f(P)[1], rtol=1e-12)
    assert_allclose(gradient, fg.grad(lambda p: -np.expm1(-p[0] * p[1]) / p[0])(P), rtol=1e-4)
    with pytest.warns(CompileWarning, match="Pass t_eval"):
        assert_allclose(fg.jit(grad(lambda p: f(p)[0]))(P), gradient)
    with pytest.raises(TracingError, match="Pass t_eval"):
        fg.vmap(fg.adapt(f))(P[None])


def test_a_write_into_the_steps_is_seen():
    def f(p):
        solution = solve_ivp(lambda t, y: -p[0] * y, (0, 1), [1, 2], **TIGHT)
        solution.y[1] *= p[1]
        return solution.y[1, -1]

    check(f, lambda p: 2 * p[1] * np.exp(-p[0]), P)


def test_a_method_of_an_object_with_a_jacobian():
    class Model:
        def __init__(self, p):
            self.rates = {"decay": p[0], "input": p[1]}

        def slope(self, t, y):
            out = np.zeros(y.shape)
            out[0, :] = self.rates["input"] - self.rates["decay"] * y[0, :]
            return out

    def f(p):
        options = {"vectorized": True, "jac": lambda t, y: [[-p[0]]], "first_step": 0.01, **TIGHT}
        return solve_ivp(Model(p).slope, (0, 1), [0], "BDF", **options).y.T[-1][0]

    check(f, lambda p: -p[1] / p[0] * np.expm1(-p[0]), P)


@pytest.mark.parametrize("slope", [lambda t, y: -y, lambda t, y: [-float(f"{y[0]:.17g}")]])
def test_scipy_itself_runs_if_nothing_is_traced(slope):
    def f(x):
        return x * solve_ivp(slope, (0, 1), [1], "BDF").y[0]

    assert_array_equal(fg.jacfwd(fg.adapt(f))(2.0), f(1.0))


def test_a_callback_that_cannot_be_staged_raises_if_it_hides_a_traced_value():
    def f(x):
        return solve_ivp(lambda t, y: float(f"{y[0]:.17g}") * (t < x), (0, 1), [1]).y[0, -1]

    with pytest.raises(ValueError, match="could not convert"):
        grad(f)(0.5)


def solved(slope, span=(0, 2), y0=(1.0,), **options):
    return lambda x: solve_ivp(lambda t, y: slope(t, y, x), span, y0, **options)


def decay(t, y, x):
    return -x * y


@pytest.mark.parametrize(
    ("solve", "error", "message"),
    [
        (solved(lambda t, y, x: x * y**2), ConvergenceError, "solve_ivp: the step size"),
        (solved(lambda t, y, x: x / (1 - t)), ConvergenceError, "solve_ivp: the step size"),
        (solved(lambda t, y, x: np.log(x - t), method="Radau"), ConvergenceError, "solve_ivp: the step size"),
        (solved(lambda t, y, x: -x * np.sign(y)), ConvergenceError, "pushed back from both sides"),
        (solved(lambda t, y, x: 1.0 * (t < x) + (t < 1)), TracingError, "several tests change at once"),
        (solved(decay, t_eval=[0, 3]), ValueError, "within t_span"),
        (solved(decay, t_eval=[1, 0]), ValueError, "sorted"),
        (solved(decay, y0=[[1.0]]), ValueError, "y0"),
        (solved(decay, y0=[np.nan]), ValueError, "finite"),
        (solved(decay, atol=[1, 2]), ValueError, "tolerance"),
        (solved(decay, atol=-1), ValueError, "negative"),
        (solved(decay, first_step=3), ValueError, "first_step"),
        (solved(decay, method="Euler"), ValueError, "method"),
        (solved(decay, method=type("Own", (scipy.integrate.RK23,), {})), TracingError, "cannot follow the method"),
        (solved(lambda t, y, x: [x, x]), ValueError, "2 numbers for 1 states"),
    ],
)
def test_bad_input_raises(solve, error, message):
    with pytest.raises(error, match=message):
        grad(lambda x: solve(x).y[0, -1])(1.0)


def test_results_that_do_not_exist_raise():
    with pytest.raises(ValueError, match="only within the span"):
        grad(lambda x: solved(decay, dense_output=True)(x).sol(3)[0])(1.0)
    with pytest.raises(ConvergenceError, match="jumps over 0"):
        grad(lambda x: solved(decay, events=lambda t, y: 1 if y[0] > 0.5 else -1)(x).t_events[0][0])(1.0)
    with pytest.raises(ConvergenceError, match="out of bounds"):
        fg.jit(fg.adapt(lambda x: solved(decay, events=stop_at(5))(x).t_events[0][0]))(1.0)


@pytest.mark.slow
def test_the_epidemic_example_finds_the_truth_within_its_error_bars(capsys, tmp_path):
    epidemic.main(["--plot", str(tmp_path / "plot.png")])
    rows = [line.partition(": ")[2].split() for line in capsys.readouterr().out.splitlines()[1:5]]
    estimates, errors, truths = np.array(rows, float).T
    assert np.all(abs(estimates - truths) < 3 * errors) and np.all(errors < 0.2 * truths)
    assert (tmp_path / "plot.png").stat().st_size > 10_000

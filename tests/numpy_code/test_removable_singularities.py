"""Derivatives that exist although one step of the chain rule has none. Each is compared with a smooth twin."""

import numpy as np
import pytest
import scipy.special as sp
from numpy.linalg import norm

import funcgrad as fg
from funcgrad import nn
from funcgrad.control.backend import interpreting
from funcgrad.scipy import special
from tests.numpy_code.harness import cases, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INF = np.inf


def looped(f):
    return lambda x: fg.scan(lambda _, row: (None, f(row)), None, np.stack([x, x]))[1][0]


def mapped(f):
    return lambda x: fg.vmap(f)(np.stack([x, x]))[0]


def gradients(f):
    for mode in (fg.grad, fg.jacfwd):
        yield from (mode(f), mapped(mode(f)), mode(looped(f)))


def hessians(f):
    yield from (outer(inner(f)) for outer in (fg.jacfwd, fg.jacrev) for inner in (fg.grad, fg.jacfwd))
    yield fg.jacfwd(fg.jit(fg.grad(f)))


def differences(f, x, step=1e-3):
    """The Jacobian of plain NumPy code, to fourth order."""
    steps = step * np.eye(x.size).reshape(x.size, *x.shape)
    rows = [(8 * (f(x + e) - f(x - e)) - f(x + 2 * e) + f(x - 2 * e)) / (12 * step) for e in steps]
    return np.reshape(rows, x.shape + np.shape(rows[0]))


def check_forms(forms, x, expected):
    with interpreting():
        for i, form in enumerate(forms):
            np.testing.assert_allclose(form(x), expected, rtol=1e-6, atol=1e-7, err_msg=f"form {i}")


def check_to_second_order(f, x, twin=None):
    twin, x = twin or f, np.array(x, float)
    check_forms(gradients(f), x, differences(twin, x))
    check_forms(hessians(f), x, differences(lambda x: differences(twin, x), x))


def huber(errors):
    quadratic = np.minimum(abs(errors), 1.5)
    return np.sum(0.5 * quadratic**2 + 1.5 * (abs(errors) - quadratic))


def scaled_twice(r, scale):
    return np.sum(-0.5 * r * scale * r)


@cases(
    (lambda x: np.sum(abs(x - 1) ** 2), [1, 3]),
    (lambda x: np.sum(np.square(np.fabs(x)) + np.power(abs(x), 2) + abs(x) ** 2.0 + abs(x) * abs(x)), [0, 2]),
    (lambda x: np.sum(abs(x) ** np.array([2.0, 4]) + abs(x) ** np.float64(2)), [0, 0]),
    (lambda x: np.sum(abs((x[0] + 2j * x[1]) * np.array([1, 2 - 1j])) ** 2), [0, 0]),
    (lambda x: np.exp(-0.5 * (norm(x[:2]) / x[2]) ** 2), [0, 0, 1.5]),
    (lambda x: np.sum(np.exp(-((norm(x[:, None] - x, axis=-1)[..., None] / np.array([1, 2])) ** 2))), [[0, 1], [2, 1]]),
    (lambda x: norm(x, "fro") ** 2 + norm(x * 1j) ** 4 + np.linalg.vector_norm(x, axis=0)[1] ** 2, [[0, 0], [0, 0]]),
    (lambda x: np.hypot(np.hypot(x[0], 2 * x[1]), x[2]) ** 2 + np.std(x + x[0]) ** 2, [0, 0, 0]),
    (lambda x: scaled_twice(abs(x), x + 2) + scaled_twice(norm(x), x[0] + 1), [0, 0]),
    (lambda x: np.sum(abs(x - 1) * abs(x - 1) + 3 * abs(np.sin(x - 1)) * x * abs(np.sin(x - 1))), [1, 3]),
    (lambda x: abs(np.tri(2) @ x - 1) @ abs(np.tri(2) @ x - 1) + abs(x[0] - 1) * abs(x[0] - 1), [1, 3]),
    (lambda x: np.sum(abs(x * (1 + 2j) - 1 - 2j) * abs(x * (1 + 2j) - 1 - 2j)), [1, 3]),
    (huber, [0, 1, -2]),
    (lambda x: np.sum(np.clip(abs(x), 0, 1.5) ** 2 + np.where([True, False, True], abs(x), 3) ** 2), [0, 0, -2]),
    (lambda x: (r := abs(x)) @ r + np.vecdot(r * [1, 3], r) + np.einsum("i,i", r, r) + np.vdot(r, r), [0, -2]),
    (lambda x: np.sum(np.stack([norm(x[:2]), abs(x[0]), x[2], np.hypot(x[1], x[0])]) ** 2), [0, 0, -1]),
)
def test_the_square_of_a_magnitude_is_smooth(f, args):
    check_to_second_order(f, *args)


@pytest.mark.parametrize(("magnitude", "n"), [(abs, 2.5), (abs, 3), (abs, 4), (norm, 3), (norm, 4)])
def test_higher_powers_of_a_magnitude_are_flat_at_zero(magnitude, n):
    check_forms(hessians(lambda x: np.sum(magnitude(x) ** n)), np.zeros(2), np.zeros((2, 2)))


@pytest.mark.parametrize("magnitude", [abs, lambda x: norm(x[None])])
def test_the_fourth_derivative_of_a_fourth_power(magnitude):
    assert fg.grad(fg.grad(fg.jacfwd(fg.grad(lambda x: magnitude(x) ** 4))))(np.float64(0)) == 24


def test_different_magnitudes_make_no_square():
    check_forms(hessians(lambda x: abs(x[0]) * abs(x[1])), np.zeros(2), np.zeros((2, 2)))
    check_forms(hessians(lambda x: np.sum(abs(x * [1, 0]) * abs(x * [0, 1]))), np.zeros(2), np.zeros((2, 2)))
    check_to_second_order(lambda x: np.sum(abs(x - 1) * abs(x - 3)), [2, 5])
    check_to_second_order(lambda x: np.sum(abs(abs(x)) * abs(abs(-x))), [2, 5])
    check_to_second_order(lambda x: abs(x[0] + 1j) * abs(x[1] + 1j), [2, 2])


@pytest.mark.parametrize(
    "product",
    [
        lambda r: r[0] * (r * np.ones((3, 2)))[0],
        lambda r: r[:, None] * r,
        lambda r: r[:, None] @ r[None],
        lambda r: r[::-1] @ r,
        lambda r: (m := r * np.ones((2, 2))) * m.T,
    ],
)
def test_other_entries_of_one_magnitude_make_no_square(product):
    check_to_second_order(lambda x: np.sum(product(abs(x))), [1, -2])


def test_the_square_of_another_norm_has_no_curvature_at_zero():
    assert np.isnan(fg.hessian(lambda x: norm(x, 3) ** 2)(np.zeros(2))).all()


def test_a_magnitude_forgets_what_is_overwritten():
    def f(x):
        x, scale = x.copy(), np.full(2, 3.0)
        r, s = abs(x) * scale, abs(x)
        x[0], scale[0], s[0] = 5, 7, 2 * x[1]
        return np.sum(r**2 + s**2)

    check_to_second_order(f, [0, 1])


def test_the_square_of_a_norm_keeps_numpys_value():
    x = np.stack([np.zeros(3), *normal(20, 3)])
    values, _ = fg.jvp(lambda x: fg.vjp(lambda x: norm(x, axis=1) ** 2, x)[0], (x,), (x,))
    np.testing.assert_array_equal(values, norm(x, axis=1) ** 2)


DOSES = np.array([0.0, 1, 2.5])
POINTS = np.array([[0.0, 1], [2, 0.5]])


@cases(
    (lambda p: np.sum((DOSES / p[0]) ** 0.5 + np.sqrt(DOSES * p[1]) + np.cbrt(p[0] * DOSES * p[1])), [2, 3]),
    (lambda p: np.sum(p[0] / (1 + (DOSES / p[1]) ** p[2])), [2, 3, 0.7]),
    (lambda p: np.sum(p[0] / (1 + (DOSES / p[1]) ** p[2])), [2, 3, -1.5]),
    (lambda p: np.sum(p[0] / (1 + (p[1] / DOSES) ** p[2])), [2, 3, 1.5]),
    (lambda p: np.sum(np.sqrt(DOSES ** p[1] / (p[0] ** p[1] + DOSES ** p[1]))), [2, 0.5]),
    (lambda p: np.sum(sp.expit(p[1] * np.log(DOSES / p[0]))), [2, 0.5]),
    (lambda p: np.sum(np.sqrt(p[0] * (1 - np.exp(-p[1] * DOSES)))), [2, 0.5]),
    (lambda p: np.sum(sp.erfc(1 / np.sqrt(p[0] * DOSES + p[1] * DOSES**2))), [2, 0.5]),
    (lambda p: np.sum(sp.gammainc(p[1], DOSES / p[0]) + sp.betainc(p[1], 2, DOSES / 3 / p[0])), [2, 0.6]),
    (lambda p: np.sum(sp.entr(DOSES * p[0]) + sp.jv(0.5, DOSES * p[1]) + np.hypot(*np.outer(p, DOSES))), [2, 0.6]),
    (lambda p: np.sum((DOSES / p[0])[:, None] ** p[1:]), [2, 0.5, 1.5]),
    (lambda p: np.sum(np.exp(-np.sqrt(np.sum(((POINTS[:, None] - POINTS) / p) ** 2, -1)))), [2, 0.5]),
)
def test_a_zero_in_the_data_under_a_power(f, args):
    check_to_second_order(f, *args)


@pytest.mark.parametrize(
    "distances",
    [
        lambda x: np.sqrt(np.sum((x[:, None] - x) ** 2, -1)),
        lambda x: np.square(x.reshape(3, 1, 2) - x[None]).sum(-1) ** 0.5,
        lambda x: np.sqrt((x[:, :1] - x[:, :1].T) ** 2 + (x[:, 1, None] - x[:, 1]) ** 2),
        lambda x: np.sqrt(np.sum(((z := np.tri(3, 2) * x)[:, None] - z) ** 2, -1)),
        lambda x: np.sqrt(np.sum((x[1] - x) ** 2, -1)),
        lambda x: norm((z := x / x[0, 1])[:, None] - z, axis=-1),
    ],
)
def test_the_distance_from_a_point_to_itself_is_constant(distances):
    def f(x):
        return np.sum(np.exp(-distances(x)))

    x = np.array([[0.5, 1], [2, -0.5], [-1, 0.25]])
    check_forms([fg.grad(f), mapped(fg.grad(f)), fg.grad(looped(f))], x, differences(f, x))
    np.testing.assert_allclose(fg.jit(fg.grad(f))(x), differences(f, x), rtol=1e-6)
    check_forms([fg.hessian(f), fg.jit(fg.hessian(f))], x, differences(lambda x: differences(f, x), x))


def test_the_distance_between_two_points_that_meet_is_not_constant():
    slopes = fg.grad(lambda x: np.sum(np.sqrt((x[:, None] - x) ** 2)))(np.array([1.0, 1, 3]))
    np.testing.assert_array_equal(slopes, [np.nan, np.nan, 4])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("mode", [fg.grad, fg.jacfwd])
def test_data_that_is_an_argument_of_native_code(mode, dtype):
    def f(k, dose):
        return np.sqrt(dose / k) + 1 / (1 + (k / dose) ** 2)

    k, doses = np.dtype(dtype).type(2), DOSES.astype(dtype)
    expected = -0.5 * np.sqrt(doses) * k**-1.5 - 2 * k * doses**2 / (doses**2 + k**2) ** 2
    np.testing.assert_allclose(fg.jit(fg.vmap(mode(f), (None, 0)))(k, doses), expected, rtol=1e-5)
    summed = mode(lambda k: fg.scan(lambda total, dose: (total + f(k, dose), None), 0 * k, doses)[0])
    np.testing.assert_allclose(summed(k), expected.sum(), rtol=1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sqrt(x) ** 2,
        lambda x: np.cbrt(x * x * x),
        lambda x: np.sqrt(x * DOSES) ** 2,
        lambda x: np.sqrt(DOSES / (1 / x)) ** 2,
        lambda x: np.exp(nn.logsumexp(np.log(x + 0 * DOSES))),
        lambda x: np.exp(special.logsumexp(DOSES, b=x + 0 * DOSES)),
    ],
)
def test_a_zero_that_moves_gives_no_finite_slope(f):
    with interpreting():
        assert not any(np.isfinite(form(np.float64(0))) for form in gradients(lambda x: np.sum(f(x))))


@pytest.mark.parametrize("f", [lambda x: x / 0.0, lambda x: x * INF, lambda x: np.sum((x / DOSES) ** 2)])
def test_an_infinite_result_keeps_its_infinite_slope(f):
    check_forms(gradients(f), np.float64(2), INF)


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit])
@pytest.mark.parametrize("inner", [fg.grad, fg.jacfwd])
@pytest.mark.parametrize("outer", [fg.grad, fg.jacfwd])
def test_data_is_not_constant_to_a_derivative_in_it(outer, inner, wrap):
    def mixed(f):
        with interpreting():
            return outer(wrap(inner(f)), 1)(2.0, 0.0)

    assert mixed(lambda k, dose: np.sqrt(1 + k * dose)) == 0.5
    for f in (lambda k, dose: np.sqrt(k * dose) ** 2, lambda k, dose: np.sqrt(dose / k) ** 2):
        assert not np.isfinite(mixed(f))


ALLOWED = np.eye(4) + np.eye(4, k=1)
START = np.array([1.0, 0, 0, 0])


def in_probabilities(p):
    moves, alpha = ALLOWED * np.exp(p[0]), START
    for scores in p[1:]:
        alpha = alpha @ (moves / moves.sum(1, keepdims=True)) * np.exp(scores)
    return np.log(alpha.sum())


def normalised(moves):
    return np.log(moves / moves.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("logsumexp", "log_moves"),
    [
        (nn.logsumexp, lambda w: nn.log_softmax(w + np.log(ALLOWED))),
        (special.logsumexp, lambda w: normalised(ALLOWED * np.exp(w))),
        (np.logaddexp.reduce, lambda w: np.log(special.softmax(np.where(ALLOWED, w, -INF), 1))),
    ],
)
def test_a_left_to_right_hidden_markov_model(logsumexp, log_moves):
    def in_logs(p):
        moves = log_moves(p[0])
        alpha, _ = fg.scan(lambda a, scores: (logsumexp(a[:, None] + moves, 0) + scores, None), np.log(START), p[1:])
        return logsumexp(alpha, 0)

    check_to_second_order(in_logs, normal(3, 4), in_probabilities)


def test_impossible_states_with_the_moves_as_weights():
    def f(x):
        return special.logsumexp(special.logsumexp((x + np.log(START))[:, None], 0, ALLOWED) + x)

    check_to_second_order(f, normal(4))


@pytest.mark.parametrize("f", [nn.softmax, nn.log_softmax, special.softmax, special.log_softmax])
def test_an_impossible_row_that_is_discarded(f):
    check_to_second_order(lambda x: f(x + np.array([[-INF, -INF, -INF], [0, 0, -INF]]), 1)[1, 0], normal(3))

"""Adam, against Algorithm 1 of its paper in plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import funcgrad as fg
from funcgrad import nn, optim
from funcgrad.errors import ArgumentError, ShapeError

STEPS = 12
START = np.array([1.0, -2.0, 0.5, 0.0])  # the last entry's gradient is always 0


def loss(x):
    return np.sum(x**4) / 4


def paper(x, rate, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0):
    m = v = 0
    for t in range(1, STEPS + 1):
        g = x**3
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        alpha = rate(t - 1) if callable(rate) else rate
        x = x - alpha * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t) + eps_root) + eps)
    return x


def step(optimizer, params, state):
    updates, state = optimizer.update(fg.grad(loss)(params), state, params)
    return optim.apply_updates(params, updates), state


def looped(x, *args, **options):
    optimizer = optim.adam(*args, **options)
    state = optimizer.init(x)
    for _ in range(STEPS):
        x, state = step(optimizer, x, state)
    return x


def scanned(x, *args, **options):
    optimizer = optim.adam(*args, **options)
    return fg.scan(lambda carry, _: (step(optimizer, *carry), None), (x, optimizer.init(x)), length=STEPS)[0][0]


trainers = pytest.mark.parametrize("train", [looped, scanned])


@trainers
@pytest.mark.parametrize(
    "args",
    [(0.05,), (0.05, 0.5, 0.8, 0.1, 0.2), (0.05, 0, 0), (lambda count: 0.1 / (1 + count),)],
    ids=["defaults", "every argument", "no memory", "schedule"],
)
def test_adam_follows_the_paper(train, args):
    assert_allclose(train(START, *args), paper(START, *args), rtol=1e-11)


@trainers
def test_float32_stays_float32_with_a_float64_rate(train):
    result = train(np.float32(START), np.float64(0.05), np.float64(0.9))
    assert_allclose(result, np.float32(paper(START, 0.05)), rtol=1e-5, strict=True)


@trainers
def test_training_is_differentiable(train):
    def outcome(settings, train):
        scale, rate, b1, b2 = settings
        return loss(train(scale * START, rate, b1, b2, eps_root=1e-6))

    settings = np.array([1.0, 0.05, 0.8, 0.9])
    expected = [(outcome(settings + h, paper) - outcome(settings - h, paper)) / 2e-6 for h in 1e-6 * np.eye(4)]
    assert_allclose(fg.grad(outcome)(settings, train), expected, rtol=1e-6)
    assert_allclose(fg.jacfwd(outcome)(settings, train), expected, rtol=1e-6)


@trainers
def test_vmap_over_rates(train):
    rates = np.array([0.01, 0.1])
    assert_allclose(fg.vmap(lambda rate: train(START, rate))(rates), [paper(START, rate) for rate in rates])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64])
def test_the_first_step_is_the_rate_in_any_dtype(dtype):
    direction = np.array([0.6 + 0.8j if dtype is np.complex64 else 1, -1, 0], dtype)
    optimizer, params = optim.adam(0.5), np.zeros(3, dtype)
    updates, _ = optimizer.update(direction / 1000, optimizer.init(params))
    assert_allclose(updates, -0.5 * direction, rtol=1e-4, strict=True)
    assert optim.apply_updates(params, updates).dtype == dtype


def test_a_mixed_tree_changes_only_where_it_is_trainable():
    params = {"layer": nn.Bias([1.0]), "held": nn.freeze(nn.Bias([1.0])), "gain": 1.0, "size": 1, "name": "net"}
    optimizer, grads = optim.adam(0.25, eps=0), fg.tree.map(np.ones_like, params)
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    new = optim.apply_updates(params, updates)
    assert_allclose([new["layer"].b[0], new["gain"]], 0.75)
    assert (new["size"], new["name"], repr(new["held"].b)) == (1, "net", "Frozen(array([1.]))")


def test_a_step_changes_none_of_its_arguments():
    optimizer = optim.adam(0.1)
    params, state = step(optimizer, START, optimizer.init(START))
    grads = np.ones(4)
    before = fg.tree.map(np.copy, (params, grads, state))
    updates, _ = optimizer.update(grads, state, params)
    optim.apply_updates(params, updates)
    fg.tree.map(assert_array_equal, (params, grads, state), before)


ADAM = optim.adam(0.1)
STATE = ADAM.init({"w": START})
BAD_CALLS = {
    "structure": (lambda: ADAM.update([START], STATE), ShapeError, "must have the structure"),
    "shape": (lambda: ADAM.update({"w": START[:1]}, STATE), ShapeError, r"at w have shapes \(4,\) and \(1,\)"),
    "frozen since": (lambda: ADAM.update(nn.freeze({"w": START}), STATE), ShapeError, "start again from opt.init"),
    "thawed since": (lambda: ADAM.update(START, ADAM.init(nn.freeze(START))), ShapeError, "start again from opt.init"),
    "swapped": (lambda: ADAM.update(STATE, {"w": START}), ArgumentError, r"update\(grads, state\)"),
    "broadcast": (lambda: optim.apply_updates(START, START[:, None]), ShapeError, r"\(4,\) and \(4, 1\)"),
    "decay": (lambda: optim.adam(0.1, b2=1.0), ArgumentError, "b2 must be at least 0 and less than 1"),
    "rate": (lambda: looped(START, "1e-3"), ArgumentError, "learning rate must hold numbers"),
}


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_names_its_cause_and_line(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert caught.value.source.file == __file__

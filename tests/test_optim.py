"""The optimisers, against their papers' formulas in plain NumPy."""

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


def paper(x, rate, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, weight_decay=0.0):
    m = v = 0
    for t in range(1, STEPS + 1):
        g = x**3
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        alpha = rate(t - 1) if callable(rate) else rate
        x = x - alpha * weight_decay * x - alpha * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t) + eps_root) + eps)
    return x


def descent(x, rate, momentum=0.0, nesterov=False, max_norm=np.inf):
    """In Sutskever's form, whose Nesterov step takes the gradient at the point ahead. That point is what is trained."""
    v = 0
    for _ in range(STEPS):
        g = (x + nesterov * momentum * v) ** 3
        v = momentum * v - rate * g * min(1, max_norm / np.linalg.norm(g))
        x = x + v
    return x + nesterov * momentum * v


def step(optimizer, params, state):
    updates, state = optimizer.update(fg.grad(loss)(params), state, params)
    return optim.apply_updates(params, updates), state


def looped(x, *args, make=optim.adam, **options):
    optimizer = make(*args, **options)
    state = optimizer.init(x)
    for _ in range(STEPS):
        x, state = step(optimizer, x, state)
    return x


def scanned(x, *args, make=optim.adam, **options):
    optimizer = make(*args, **options)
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
@pytest.mark.parametrize("args", [(0.05,), (0.05, 0.8), (0.05, 0.8, True)], ids=["plain", "momentum", "Nesterov"])
def test_sgd_follows_the_paper(train, args):
    assert_allclose(train(START, *args, make=optim.sgd), descent(START, *args), rtol=1e-11)


@trainers
def test_adamw_with_a_schedule_follows_the_paper(train):
    def rate(t):
        return 0.1 * t / 3 if t < 3 else 0.01 + 0.09 * np.cos(np.pi / 2 * min(t - 3, 6) / 6) ** 2

    schedule = optim.warmup(optim.cosine_decay(0.1, 6, alpha=0.1), 3)
    result = train(START, schedule, make=optim.adamw, weight_decay=0.3)
    assert_allclose(result, paper(START, rate, weight_decay=0.3), rtol=1e-11)


def test_warmup_of_a_constant():
    assert [optim.warmup(2.0, 4)(count) for count in range(6)] == [0, 0.5, 1, 1.5, 2, 2]
    assert optim.warmup(2.0, 0)(0) == 2


def clipped_sgd(rate, momentum, max_norm):
    return optim.chain(optim.clip_by_global_norm(max_norm), optim.sgd(rate, momentum))


@trainers
def test_clipped_descent_and_its_derivatives(train):
    def expected(rate, momentum, max_norm):
        return loss(descent(START, rate, momentum, max_norm=max_norm))

    settings = np.array([0.1, 0.5, 2.0])  # the first steps are clipped, and the last are not
    value, slopes = fg.value_and_grad(lambda settings: loss(train(START, *settings, make=clipped_sgd)))(settings)
    assert_allclose(value, expected(*settings), rtol=1e-11)
    differences = [(expected(*settings + h) - expected(*settings - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_allclose(slopes, differences, rtol=1e-6)


@pytest.mark.parametrize("compiled", [lambda f: f, fg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("dtype", "size"), [("f2", 1e3), ("f4", 1e30), ("f8", 1e200), ("c8", 1j), ("f4", 0), ("f4", 0.1)]
)
def test_clipping_takes_one_norm_over_the_trained_leaves(compiled, dtype, size):
    grads = [np.array([3 * size], dtype), np.array([4 * size], dtype), np.ones(0), nn.freeze(np.array([99.0])), 99]
    (a, b, *_), _ = compiled(optim.clip_by_global_norm(1.0).update)(grads, ())
    unit = size / max(1, 5 * abs(size))
    assert_allclose(np.append(a, b), np.array([3 * unit, 4 * unit], dtype), rtol=2e-3, strict=True)


def test_clipping_has_a_slope_at_zero():
    assert_array_equal(fg.jacrev(lambda g: optim.clip_by_global_norm(1.0).update(g, ())[0])(np.zeros(2)), np.eye(2))


@pytest.mark.parametrize("optimizer", [optim.adamw(np.float64(0.1), weight_decay=0.5), clipped_sgd(0.1, 0.9, 1.0)])
def test_a_compiled_step_keeps_dtypes_and_frozen_layers(optimizer):
    @fg.jit
    def update(params, state):
        updates, state = optimizer.update(params, state, params)
        return optim.apply_updates(params, updates), state

    params = [np.ones(2, np.float16), np.ones(2, np.float32), nn.freeze(nn.Bias([1.0]))]
    (half, single, held), _ = update(*update(params, optimizer.init(params)))
    assert (half.dtype, single.dtype, repr(held.b)) == (np.float16, np.float32, "Frozen(array([1.]))")
    assert np.all(single < 0.9)
    assert_allclose(half, single, rtol=2e-3)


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
    "no params": (lambda: optim.adamw(0.1).update({"w": START}, STATE), ArgumentError, "needs the parameters"),
    "Nesterov": (lambda: optim.sgd(0.1, nesterov=True), ArgumentError, "needs a momentum"),
    "other state": (lambda: optim.chain(ADAM).update(START, STATE), ArgumentError, "has type AdamState"),
    "list": (lambda: optim.chain([ADAM]), ArgumentError, "chain takes optimisers"),
    "norm": (lambda: optim.clip_by_global_norm(-1), ArgumentError, "max_norm must be positive"),
    "steps": (lambda: optim.cosine_decay(0.1, 0), ArgumentError, "decay_steps must be positive"),
    "order": (lambda: optim.warmup(9, optim.cosine_decay(0.1, 9)), ArgumentError, "steps must be at least 0"),
    "rate": (lambda: looped(START, "1e-3"), ArgumentError, "learning rate must hold numbers"),
}


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_names_its_cause_and_line(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert caught.value.source.file == __file__


def test_weight_decay_may_follow_a_schedule():
    optimizer, params = optim.adamw(0.5, weight_decay=lambda count: 0.1 * count), np.float32([8])
    state, update = optimizer.init(params), fg.jit(optimizer.update)
    for expected in (8, 8 * 0.95, 8 * 0.95 * 0.9):
        updates, state = update(np.float32([0]), state, params)
        params = optim.apply_updates(params, updates)
        np.testing.assert_allclose(params, np.float32([expected]), rtol=1e-6, strict=True)

"""Transforms, layers and optimisers on device arrays: the host's results, with nothing copied to the host."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import funcgrad as fg
from funcgrad import nn, optim
from funcgrad.testing import check_grads
from tests.devices import strict


def loss(w, x):
    return np.mean(np.tanh(x @ w) ** 2)


def looped(w, x, **options):
    last, ys = fg.scan(lambda h, row: (np.tanh(w @ h + row), h.sum()), np.zeros_like(x[0]), x, **options)
    return last.sum() + ys @ ys


def settled(w, x):
    return fg.fixed_point(lambda h: np.tanh(w @ h / 8 + x[0]), x[0], tol=1e-14).sum()


def counted(w, x):
    h = fg.fori_loop(0, 3, lambda i, h: np.sin(w @ h) + fg.numpy.take(x, i, 0), x[0])
    h = fg.while_loop(lambda h: h @ h < 100, lambda h: 2 * h, h)
    return fg.cond(h.sum() > 0, np.sum, np.prod, np.sin(h / 8))


TRANSFORMS = {
    "grad": fg.value_and_grad(loss, (0, 1)),
    "an unused argument": fg.grad(lambda w, x: x.sum(), (0, 1)),
    "aux": fg.grad(lambda w, x: (loss(w, x), {"sign": w > 0, "w": w}), has_aux=True),
    "vjp with a number": lambda w, x: fg.vjp(loss, w, x)[1](2.0),
    "vmap": fg.vmap(fg.grad(loss), (None, 0)),
    "vmap of a constant": fg.vmap(lambda w, x: 1.0, (None, 0)),
    "jit": fg.jit(fg.grad(loss)),
    "grad of jit": fg.grad(fg.jit(loss)),
    "jit with a number": lambda w, x: fg.jit(lambda w, scale: w * scale)(w, 0.3),
    "checkpoint": fg.grad(fg.checkpoint(loss)),
    "hessian": fg.hessian(loss),
    "jacrev": fg.jacrev(lambda w, x: np.sin(x @ w)),
    "jacfwd": fg.jacfwd(lambda w, x: np.sin(x @ w)),
    "hvp": lambda w, x: fg.hvp(lambda w: loss(w, x), (w,), (w,)),
    "scan": fg.value_and_grad(looped, (0, 1)),
    "scan in reverse, checkpointed": fg.grad(lambda w, x: looped(w, x, reverse=True, checkpoint=True)),
    "scan of no steps": lambda w, x: fg.scan(lambda h, row: (h + row, row), w[0], x[:0]),
    "jvp of scan": lambda w, x: fg.jvp(looped, (w, x), (w, x)),
    "vmap of scan": lambda w, x: fg.vmap(looped, (0, None))(np.stack([w, -w]), x),
    "fixed_point": fg.grad(settled),
    "loops and branches": fg.value_and_grad(counted),
}


@pytest.mark.parametrize("transformed", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transform(device, draw, transformed):
    device.assert_same_as_host(transformed, draw(3, 3), draw(5, 3))


def test_gradient_matches_its_closed_form(device, draw):
    w, x = draw(3), draw(5, 3)
    expected = x.T @ (2 * np.tanh(x @ w) / np.cosh(x @ w) ** 2) / 5
    device.assert_matches(fg.grad(loss)(*device.put((w, x))), expected)


def model_loss(model, ids, labels, lengths):
    embedding, cell, head, bias = model
    ys, _ = cell(nn.layer_norm(embedding(ids)), lengths=lengths, reverse=True)
    return nn.cross_entropy(bias(head(nn.gelu(ys) + nn.relu(ys) + nn.softplus(ys) + nn.softmax(ys))), labels)


def problem(cell, dtype):
    rng = np.random.default_rng(0)
    layers = (nn.Embedding, 7, 3), (cell, 3, 4), (nn.Linear, 4, 7), (nn.Bias, 7)
    model = [layer.init(rng, *sizes, dtype) for layer, *sizes in layers]
    return model, rng.integers(7, size=(5, 2)), rng.integers(7, size=(5, 2)), np.array([5, 3])


OPTIMISERS = {
    nn.RNN: optim.sgd(0.1, momentum=0.9, nesterov=True),
    nn.LSTM: optim.chain(optim.clip_by_global_norm(0.1), optim.adam(optim.cosine_decay(0.1, 5), eps=1e-3)),
    nn.GRU: optim.adamw(optim.warmup(0.1, 1), eps=1e-3),
}


def trained(compile, model, *batch):
    opt = OPTIMISERS[type(model[1])]

    def step(model, state, *batch):
        updates, state = opt.update(fg.grad(model_loss)(model, *batch), state, model)
        return optim.apply_updates(model, updates), state

    model = [*model[:-1], nn.freeze(model[-1])]
    state, step = opt.init(model), compile(step)
    for _ in range(2):
        model, state = step(model, state, *batch)
    return model, state


@pytest.mark.parametrize("compile", [lambda f: f, fg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("cell", OPTIMISERS)
def test_training(device, draw, cell, compile):
    device.assert_same_as_host(lambda *args: trained(compile, *args), *problem(cell, draw().dtype))


@pytest.mark.parametrize("cell", OPTIMISERS)
def test_layers_outside_a_transform(device, draw, cell):
    def run(cell, xs):
        made = nn.Linear(cell.w_hh)
        return cell(xs), cell.step(cell.initial_state(2), xs[0]), made, nn.log_softmax(xs), nn.sigmoid(xs)

    device.assert_same_as_host(run, problem(cell, draw().dtype)[0][1], draw(5, 2, 3))


@pytest.mark.parametrize("compile", [lambda f: f, fg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("cell", OPTIMISERS)
def test_no_data_crosses_between_host_and_device(cell, compile):
    args = fg.tree.map(strict.asarray, problem(cell, np.float32))
    strict.traffic.clear()
    trained(compile, *args)
    crossed = {(direction, x.dtype.kind, x.size > 1) for direction, x in strict.traffic}
    # Flags say that indices are in range. The device gets single numbers, and the counts of steps and rows.
    assert {x for x in crossed if x[0] == "to host"} == {("to host", "b", False)}
    assert {kind for _, kind, several in crossed if several} <= {"i"}


def test_closed_over_arrays_work_on_either_side_of_an_operator(device, draw):
    def gradient(w, x):
        return fg.grad(lambda w: np.sum(x @ w + x * w[0] + np.where(x > 0, w[1], x) - (x < w[0]) * w[2]))(w)

    device.assert_same_as_host(gradient, draw(3, 3), draw(5, 3))
    device.assert_same_as_host(lambda x: fg.grad(lambda s: np.sum(x * s))(0.5), draw(4))


def test_closed_over_arrays_work_in_a_thread_and_in_a_later_pullback(device):
    values = np.array([2.0, 3.0])
    data = device.put(values)
    scaled = fg.custom_vjp(lambda x: data * x)
    scaled.defvjp(lambda x: (data * x, None), lambda _, g: (data * g,))
    device.assert_matches(fg.vjp(lambda x: scaled(x).sum(), data)[1](1.0), (values,))
    with ThreadPoolExecutor(1) as pool:
        device.assert_matches(fg.grad(lambda x: pool.submit(lambda: (data * x).sum()).result())(data), values)


def test_a_rule_may_call_public_functions_in_turn(device):
    data = device.put(np.array([2.0, 3.0]))
    doubled = fg.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, g: (fg.jit(lambda g: data * g)(nn.relu(g) + g),))
    device.assert_matches(fg.grad(lambda x: doubled(x).sum())(data), np.array([4.0, 6.0]))


def filled(x, zeros):
    out = zeros(3)
    out[1:] = x**2
    return np.sum(out * np.ones(3))


@pytest.mark.parametrize("compile", [lambda f: f, fg.jit], ids=["eager", "jit"])
def test_a_new_array_of_one_number_follows_the_data(device, compile):
    for f in (lambda x: filled(x, fg.numpy.zeros), fg.adapt(lambda x: filled(x, lambda n: np.zeros(n)))):
        device.assert_matches(compile(fg.grad(f))(device.put(np.array([1.0, 2.0]))), np.array([2.0, 4.0]))


def test_the_loss_of_a_frozen_model(device):
    layer, x = device.put((nn.Linear(np.eye(2)), np.array([1.0, 2.0])))
    value, gradient = fg.value_and_grad(lambda layer, x: layer(x).sum())(nn.freeze(layer), x)
    device.assert_matches((value, nn.unfreeze(gradient).w), (3.0, np.zeros((2, 2))))


def test_ravel(device):
    vector, unravel = fg.tree.ravel(device.put([np.eye(2), np.array(3.0)]))
    device.assert_matches((vector, unravel(2 * vector)), (np.array([1.0, 0, 0, 1, 3]), [2 * np.eye(2), 6.0]))


def test_traced_values_print(device, capsys):
    fg.grad(lambda x: print(x, f"{x.sum():.2f}") or x.sum())(device.put(np.array([1.0, 2.0])))
    assert capsys.readouterr().out == "[1. 2.] 3.00\n"


def test_what_needs_a_host_array_says_so(device, tmp_path):
    x = device.put(np.array([1.0, 2.0]))
    with pytest.raises(fg.errors.ConversionError, match=r"a device array cannot .*cupy\.asnumpy"):
        fg.save(tmp_path / "x.json", x)
    device.assert_matches(fg.grad(lambda y: x[fg.stop_gradient(y > 1)].sum() * y[0])(x), np.array([2.0, 0.0]))


@pytest.mark.parametrize("size", [3, 20_000])
def test_overwriting_a_constant_after_its_use_changes_nothing(device, size):
    data = device.put(np.ones(size))

    def f(x):
        nonlocal data
        total = np.sum(x * data) + np.sum(x * data)
        data += 1
        total += np.sum(x * data)
        data += 1
        return total

    device.assert_matches(fg.grad(f)(device.put(np.zeros(size))), np.full(size, 4.0))


def test_arguments_stay_as_they_are_and_results_are_fresh(device):
    def f(x, y):
        x[0] = 5
        y[0] = 7
        return x, x

    x, y = device.put((np.ones(2), np.ones(2)))
    (first, second), pullback = fg.vjp(lambda x: (np.exp(x),) * 2, x)
    first += 1
    fg.grad(lambda x, y: f(x, y)[0].sum())(x, y)
    fg.jit(f)(x, y)
    expected = np.ones(2), np.ones(2), np.full(2, np.e), (np.full(2, 2 * np.e),)
    device.assert_matches((x, y, second, pullback((x, x))), expected)


def test_jit_sees_a_change_in_a_closed_over_array(device):
    scale = device.put(np.ones(2))
    x, by_array, by_number = device.put(np.ones(2)), fg.jit(lambda x: x * scale), fg.jit(lambda x: x * float(scale[0]))
    for expected in (1.0, 2.0):
        device.assert_matches([by_array(x), by_number(x)], [np.full(2, expected)] * 2)
        scale += 1


def test_a_users_primitive_gets_the_devices_own_arrays(device, draw):
    @fg.primitive
    def device_square(x):
        assert type(x) is device.kind
        return x * x

    device_square.defvjp(lambda g, out, x: 2 * g * x)
    x = draw(3)
    gradient = fg.grad(lambda x: device_square(x).sum())
    for f in (gradient, fg.jit(gradient), fg.vmap(gradient)):
        device.assert_matches(f(device.put(x)), 2 * x)
    device.assert_matches(device_square(device.put(x)), x * x)


def test_debug_nans(device):
    with fg.debug_nans(), pytest.raises(fg.errors.NaNError, match="log made a NaN"):
        fg.grad(lambda x: np.log(x).sum())(device.put(-np.ones(2)))


MIXED = {
    "grad": fg.grad(lambda p, x: loss(p["w"], x)),
    "jit": fg.jit(lambda p, x: loss(p["w"], x)),
    "vmap": fg.vmap(lambda p, x: p["w"] * x),
    "never used together": fg.grad(lambda p, x: p["w"].sum()),
}


@pytest.mark.parametrize("f", MIXED.values(), ids=MIXED)
def test_mixing_host_and_device_arguments_names_them(device, f):
    host = np.ones((2, 2))
    with pytest.raises(fg.errors.ArgumentError, match=r"argument [x1] is a NumPy array .* argument [p0] at w is"):
        f(device.put({"w": host}), host)
    if f is not MIXED["never used together"]:
        with pytest.raises(fg.errors.ArgumentError, match=r"argument [p0] at w is a NumPy array .* argument [x1]"):
            f({"w": host}, device.put(host))


@pytest.mark.parametrize("transform", [fg.grad, fg.jit, fg.vmap])
def test_closing_over_host_data_names_the_line(device, transform):
    host = np.arange(2.0)
    with pytest.raises(fg.errors.ArgumentError, match=r"(?s)of shape \(2,\), is a NumPy array on the host.*x \* host"):
        transform(lambda x: np.sum(x * host))(device.put(np.ones((2, 2))))


@pytest.mark.parametrize("earlier", [fg.grad(np.sum), fg.make_graph(np.sum), lambda x: check_grads(np.sum, (x,))])
def test_host_calls_are_unchanged_by_an_earlier_device_call(device, earlier):
    with suppress(fg.errors.ConversionError):
        earlier(device.put(np.ones(2)))
    gradient = fg.jit(fg.grad(lambda x: np.sum(x * np.arange(2.0)) if isinstance(x, np.ndarray) else 0.0))(np.ones(2))
    np.testing.assert_array_equal(gradient, [0.0, 1.0], strict=True)


@pytest.mark.parametrize("name", ["grad", "jit", "vmap of a constant", "hessian", "scan", "loops and branches"])
def test_results_stay_on_a_gpu_that_is_not_the_current_one(name):
    args = np.eye(3), np.linspace(-1, 1, 15).reshape(5, 3)
    with strict.Device(1):
        sent = fg.tree.map(strict.asarray, args)
    for found, expected in zip(*(fg.tree.leaves(TRANSFORMS[name](*xs)) for xs in (sent, args)), strict=True):
        assert found.device.id == 1
        np.testing.assert_allclose(found.get(), expected, atol=1e-12)


def test_operands_on_two_gpus_meet_on_that_of_the_first():
    data = strict.asarray(np.arange(20_000.0))
    with strict.Device(1):
        x = strict.asarray(np.ones(20_000))
    value, gradient = fg.value_and_grad(lambda x: np.sum(x * data + x * data))(x)
    assert value.device.id == gradient.device.id == 1
    np.testing.assert_array_equal(gradient.get(), 2 * np.arange(20_000.0))

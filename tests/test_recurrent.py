"""The cells, against a plain NumPy loop over one sequence at a time, and its finite differences."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import funcgrad as fg
from funcgrad import nn
from funcgrad.errors import ArgumentError, ShapeError

STEPS, BATCH, INPUTS, HIDDEN = 5, 3, 2, 7
LENGTHS = np.array([3, 0, 5])
CLOSE = {"rtol": 1e-11, "atol": 1e-12}


@pytest.fixture(params=[nn.RNN, nn.LSTM, nn.GRU], ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


def logistic(x):
    return 1 / (1 + np.exp(-x))


def plain_step(cell, state, x):
    if isinstance(cell, nn.RNN):
        return [np.tanh(x @ cell.w_ih + state[0] @ cell.w_hh + cell.bias)]
    if isinstance(cell, nn.LSTM):
        i, f, g, o = (x @ cell.w_ih + state[0] @ cell.w_hh + cell.bias).reshape(4, -1)
        c = logistic(f) * state[1] + logistic(i) * np.tanh(g)
        return [logistic(o) * np.tanh(c), c]
    a, p = (x @ cell.w_ih + cell.bias_ih).reshape(3, -1), (state[0] @ cell.w_hh + cell.bias_hh).reshape(3, -1)
    r, z = logistic(a[:2] + p[:2])
    return [(1 - z) * np.tanh(a[2] + r * p[2]) + z * state[0]]


def plain_run(cell, xs, state, lengths=None, reverse=False):
    last = [part.copy() for part in (state if isinstance(state, tuple) else [state])]
    ys = np.zeros((*xs.shape[:-1], last[0].shape[-1]))
    for b in np.ndindex(xs.shape[1:-1]):
        current = [part[b] for part in last]
        steps = range(len(xs) if lengths is None else np.asarray(lengths)[b])
        for t in reversed(steps) if reverse else steps:
            current = plain_step(cell, current, xs[t][b])
            ys[t][b] = current[0]
        for part, value in zip(last, current, strict=True):
            part[b] = value
    return ys, tuple(last) if isinstance(state, tuple) else last[0]


def run(cell, xs, state, **options):
    return cell(xs, state, **options)


def problem(kind, batch=(BATCH,), lengths=None, steps=STEPS, seed=0):
    """A float64 cell, inputs with NaN for padding, and a first state."""
    rng = np.random.default_rng(seed)
    cell = kind.init(rng, INPUTS, HIDDEN, np.float64)
    xs = rng.normal(size=(steps, *batch, INPUTS))
    if lengths is not None:
        xs[np.greater_equal.outer(np.arange(steps), lengths)] = np.nan
    h, c = rng.normal(size=(2, *batch, HIDDEN))
    return cell, xs, (h, c) if kind is nn.LSTM else h


def loss_of(runner, **options):
    """A loss of `(cell, xs, state)` that weighs every entry of both results differently."""

    def loss(args):
        results = fg.tree.leaves(runner(*args, **options))
        return sum(np.sum(np.sin(y + np.arange(y.size, dtype=y.dtype).reshape(y.shape))) for y in results)

    return loss


def random_like(tree, seed=1):
    rng = np.random.default_rng(seed)
    return fg.tree.map(lambda x: rng.normal(size=x.shape), tree)


def inner(a, b):
    return sum(np.sum(x * y) for x, y in zip(fg.tree.leaves(a), fg.tree.leaves(b), strict=True))


def slope(f, at, along, step=1e-5):
    ahead, behind = (f(fg.tree.map(lambda x, v, h=h: x + h * v, at, along)) for h in (step, -step))
    return fg.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)


def curvature(f, at, u, v):
    return slope(lambda point: slope(f, point, u, 1e-4), at, v, 1e-4)


def one_leaf_at_a_time(tree):
    leaves, structure = fg.tree.flatten(tree)
    for i in range(len(leaves)):
        yield fg.tree.unflatten(structure, [x * (i == j) for j, x in enumerate(leaves)])


def stacked(trees):
    return fg.tree.map(lambda *leaves: np.stack(leaves), *trees)


def assert_trees_close(actual, expected, **tolerances):
    fg.tree.map(lambda a, b: assert_allclose(a, b, strict=True, **tolerances), actual, expected)


layouts = pytest.mark.parametrize(
    ("batch", "lengths"),
    [((), None), ((), 3), ((BATCH,), None), ((BATCH,), LENGTHS)],
    ids=["single", "single-padded", "batch", "batch-padded"],
)


@layouts
@pytest.mark.parametrize("reverse", [False, True])
def test_values_and_gradients(kind, batch, lengths, reverse):
    args, options = problem(kind, batch, lengths), {"lengths": lengths, "reverse": reverse}
    assert_trees_close(run(*args, **options), plain_run(*args, **options), **CLOSE)
    grads = fg.grad(loss_of(run, **options))(args)
    assert type(grads[0]) is kind
    for along in one_leaf_at_a_time(random_like(args)):
        assert_allclose(inner(grads, along), slope(loss_of(plain_run, **options), args, along), rtol=1e-6, atol=1e-8)
    assert_array_equal(grads[1][np.isnan(args[1])], 0)


@pytest.mark.parametrize("result", [0, 1], ids=["outputs", "last-state"])
def test_gradient_of_one_result_alone(kind, result):
    args = problem(kind)
    along = random_like(args)
    grads = fg.grad(loss_of(lambda *args: run(*args)[result]))(args)
    assert_allclose(inner(grads, along), slope(loss_of(lambda *args: plain_run(*args)[result]), args, along), rtol=1e-6)


def test_float32_stays_float32(kind):
    args = problem(kind, lengths=LENGTHS)
    narrow, along = fg.tree.map(np.float32, args), random_like(args)
    expected = fg.tree.map(np.float32, plain_run(*args, LENGTHS))
    assert_trees_close(run(*narrow, lengths=LENGTHS), expected, rtol=1e-5, atol=1e-6)
    grads = fg.grad(loss_of(run, lengths=LENGTHS))(narrow)
    assert {g.dtype.type for g in fg.tree.leaves(grads)} == {np.float32}
    assert_allclose(inner(grads, along), slope(loss_of(plain_run, lengths=LENGTHS), args, along), rtol=1e-3)


def test_dtypes_promote_as_in_numpy(kind):
    cell, xs, state = problem(kind)
    narrow, counts = fg.tree.map(np.float32, cell), np.rint(xs).astype(int)
    assert_trees_close(narrow(counts, state), plain_run(narrow, counts, state), **CLOSE)
    assert fg.grad(lambda cell: np.sum(cell(xs)[0]))(narrow).w_hh.dtype == np.float32


def test_the_first_state_is_zero_by_default(kind):
    cell, xs, state = problem(kind)
    zeros = fg.tree.map(np.zeros_like, state)
    assert_trees_close(cell.initial_state(BATCH), zeros)
    assert_trees_close(cell(xs), plain_run(cell, xs, zeros), **CLOSE)
    assert {part.shape for part in fg.tree.leaves(cell.initial_state())} == {(HIDDEN,)}


def test_any_memory_layout(kind):
    args = problem(kind)
    strided = fg.tree.map(lambda x: np.asfortranarray(np.repeat(x, 2, -1)[::-1])[::-1][..., ::2], args)
    assert_trees_close(run(*strided), plain_run(*args), **CLOSE)


def test_saturated_gates_stay_finite(kind):
    cell, xs, state = problem(kind)
    args = cell, 1e6 * xs, state
    with np.errstate(over="ignore"):
        expected = plain_run(*args)
    assert_trees_close(run(*args), expected, **CLOSE)
    assert all(np.isfinite(g).all() for g in fg.tree.leaves(fg.grad(loss_of(run))(args)))


def test_step_is_a_scan_body(kind):
    args = problem(kind)
    along = random_like(args)

    def scanned(cell, xs, state):
        return fg.scan(cell.step, state, xs)[::-1]

    assert_trees_close(scanned(*args), plain_run(*args), **CLOSE)
    assert_allclose(inner(fg.grad(loss_of(scanned))(args), along), slope(loss_of(plain_run), args, along), rtol=1e-6)


@pytest.mark.parametrize(("steps", "batch", "lengths"), [(0, 3, None), (0, 3, [0, 0, 0]), (5, 0, None), (5, 0, [])])
def test_empty_sequences_and_batches(kind, steps, batch, lengths):
    args = cell, xs, state = problem(kind, (batch,), steps=steps)
    assert_trees_close(run(*args, lengths=lengths), (np.zeros((steps, batch, HIDDEN)), state))
    grads = fg.grad(lambda args: sum(map(np.sum, fg.tree.leaves(run(*args, lengths=lengths)))))(args)
    assert_trees_close(grads, (*fg.tree.map(np.zeros_like, (cell, xs)), fg.tree.map(np.ones_like, state)))


@pytest.mark.parametrize("steps", [0, STEPS])
def test_arguments_are_unchanged_and_results_are_fresh(kind, steps):
    args = cell, _, state = problem(kind, steps=steps)
    before, gradient = fg.tree.map(np.copy, args), fg.grad(loss_of(run))
    step = cell.step(state, np.ones((BATCH, INPUTS)))
    results = fg.tree.leaves([run(*args), run(*args), gradient(args), gradient(args), step])
    for a, b in itertools.combinations(results, 2):
        assert not np.shares_memory(a, b)
    for result in results:
        result[...] = np.nan
    assert_trees_close(args, before, rtol=0)


def test_a_pullback_outlives_its_arguments(kind):
    args = problem(kind)
    along = random_like(args)
    expected = slope(loss_of(plain_run), args, along)
    _, pullback = fg.vjp(loss_of(run), args)
    for leaf in fg.tree.leaves(args):
        leaf[...] = np.nan
    for scale in (1.0, -2.0):
        assert_allclose(inner(pullback(scale), along), scale * expected, rtol=1e-6)


padded_or_not = pytest.mark.parametrize(
    "options", [{"lengths": None}, {"lengths": LENGTHS, "reverse": True}], ids=["full", "padded-reversed"]
)


@padded_or_not
def test_jvp(kind, options):
    args = problem(kind, lengths=options["lengths"])
    along = random_like(args)
    _, tangents = fg.jvp(lambda args: run(*args, **options), (args,), (along,))
    assert_trees_close(tangents, slope(lambda args: plain_run(*args, **options), args, along), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "in_axes",
    [(0, None, None, None), (None, 0, None, None), (None, None, 0, None), (None, None, None, 0), (0, 0, 0, 0)],
)
def test_vmap(kind, in_axes):
    own = [(*problem(kind, seed=seed), np.roll(LENGTHS, seed)) for seed in range(2)]
    calls = [tuple(own[0 if axis is None else n][i] for i, axis in enumerate(in_axes)) for n in range(2)]
    args = [own[0][i] if axis is None else stacked(call[i] for call in calls) for i, axis in enumerate(in_axes)]
    results = fg.vmap(lambda cell, xs, state, lengths: cell(xs, state, lengths=lengths), in_axes)(*args)
    assert_trees_close(results, stacked(plain_run(*call) for call in calls), **CLOSE)


def test_per_example_gradients(kind):
    cell, xs, state = problem(kind, lengths=LENGTHS)
    along = random_like(cell)

    def loss(cell, xs, state, length, runner=run):
        return loss_of(runner, lengths=length)((cell, xs, state))

    grads = fg.vmap(fg.grad(loss), (None, 1, 0, 0))(cell, xs, state, LENGTHS)
    for b, length in enumerate(LENGTHS):
        own_grads, own_state = fg.tree.map(lambda x, b=b: x[b], (grads, state))
        example = xs[:, b], own_state, length
        expected = slope(lambda cell, example=example: loss(cell, *example, plain_run), cell, along)
        assert_allclose(inner(own_grads, along), expected, rtol=1e-6, atol=1e-9)


@padded_or_not
def test_hvp(kind, options):
    args = problem(kind, lengths=options["lengths"])
    u, v = random_like(args, 1), random_like(args, 2)
    product = fg.hvp(loss_of(run, **options), (args,), (v,))
    assert_allclose(inner(product, u), curvature(loss_of(plain_run, **options), args, u, v), rtol=1e-4)


def test_hessian(kind):
    cell, xs, state = problem(kind, (), lengths=3)
    hessian = fg.hessian(lambda xs: loss_of(run, lengths=3)((cell, xs, state)))(xs)
    basis = np.eye(xs.size).reshape(-1, *xs.shape)
    expected = [
        curvature(lambda xs: loss_of(plain_run, lengths=3)((cell, xs, state)), xs, u, v) for u in basis for v in basis
    ]
    assert_allclose(hessian, np.reshape(expected, xs.shape * 2), atol=1e-6)


@padded_or_not
def test_gradient_penalty(kind, options):
    cell, xs, state = problem(kind, lengths=options["lengths"])
    along, basis = random_like(cell), np.eye(xs.size).reshape(-1, *xs.shape)

    def penalty(cell):
        return np.sum(fg.grad(lambda xs: loss_of(run, **options)((cell, xs, state)))(xs) ** 2)

    def plain_penalty(cell):
        return sum(slope(lambda xs: loss_of(plain_run, **options)((cell, xs, state)), xs, v) ** 2 for v in basis)

    assert_allclose(inner(fg.grad(penalty)(cell), along), slope(plain_penalty, cell, along, 1e-4), rtol=1e-4)


def test_a_frozen_cell_passes_gradients_to_its_input_and_state(kind):
    args = cell, xs, state = problem(kind)
    frozen = nn.freeze(cell)
    assert_trees_close(frozen(xs), plain_run(cell, xs, frozen.initial_state(BATCH)), **CLOSE)
    assert_trees_close(frozen.step(state, xs[0])[0], plain_run(cell, xs[:1], state)[1], **CLOSE)
    grads, along = nn.unfreeze(fg.grad(loss_of(run))((frozen, xs, state))), random_like(args)
    zeros = fg.tree.map(np.zeros_like, cell)
    assert_trees_close(grads[0], zeros)
    assert_allclose(inner(grads, along), slope(loss_of(plain_run), args, (zeros, *along[1:])), rtol=1e-6)


def test_init_and_repr():
    cell = nn.LSTM.init(np.random.default_rng(0), 3, 25)
    assert repr(cell) == "LSTM(w_ih=float32[3,100], w_hh=float32[25,100], bias=float32[100])"
    assert -0.2 <= cell.w_hh.min() < -0.19 and 0.19 < cell.w_hh.max() <= 0.2


XS = np.zeros((STEPS, BATCH, INPUTS))
BAD_CALLS = {
    "features": (lambda cell: cell(np.zeros((5, 3, 4))), ShapeError, r"2 input features.*\(5, 3, 4\)"),
    "no time axis": (lambda cell: cell(np.zeros(2)), ShapeError, r"\(steps, features\)"),
    "scalar": (lambda cell: cell(1.0), ShapeError, r"\(steps, features\)"),
    "too many axes": (lambda cell: cell(XS[None]), ShapeError, r"\(steps, batch, features\)"),
    "step of a sequence": (lambda cell: cell.step(None, XS), ShapeError, "one step lacks the first axis"),
    "text": (lambda cell: cell(np.full(XS.shape, "a")), ArgumentError, "must hold numbers"),
    "complex": (lambda cell: cell(XS + 1j), ArgumentError, "needs real numbers"),
    "state's batch": (lambda cell: cell(XS, cell.initial_state(4)), ShapeError, r"\(3, 7\).*\(4, 7\)"),
    "state's parts": (lambda cell: cell(XS, (np.zeros((3, 7)),) * 3), ShapeError, "initial_state"),
    "long": (lambda cell: cell(XS, lengths=[1, 6, 1]), ShapeError, "between 0 and 5, but one is 6"),
    "negative": (lambda cell: cell(XS, lengths=[1, -1, 1]), ShapeError, "between 0 and 5, but one is -1"),
    "traced": (
        lambda cell: fg.vmap(lambda n: cell(XS[:, 0], lengths=n)[0])(np.array([1, 6])),
        ShapeError,
        "between 0 and 5",
    ),
    "float lengths": (lambda cell: cell(XS, lengths=[1.0, 2.0, 3.0]), ArgumentError, "must be integers"),
    "lengths' shape": (lambda cell: cell(XS, lengths=[1, 2]), ShapeError, r"\(3,\).*\(2,\)"),
    "transposed weights": (lambda cell: type(cell)(*(w.T for w in fg.tree.leaves(cell))), ShapeError, "must have"),
    "rebuilt weights": (lambda cell: fg.tree.map(lambda w: w[1:], cell)(XS), ShapeError, "must have shapes"),
    "negative size": (lambda cell: cell.init(np.random.default_rng(), 2, -1), ShapeError, "hidden_size.*-1"),
    "array loss": (lambda cell: fg.grad(lambda cell: cell(XS)[0])(cell), ArgumentError, "scalar loss"),
    "integer argument": (
        lambda cell: fg.grad(lambda xs: np.sum(cell(xs)[0]))(XS.astype(int)),
        ArgumentError,
        "no derivative",
    ),
}


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_names_its_cause_and_line(kind, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(problem(kind)[0])
    assert caught.value.source.file == __file__


def test_the_primitive_checks_its_own_operands():
    cell, xs, h = problem(nn.RNN)
    weights = fg.tree.leaves(cell)
    with pytest.raises(ShapeError, match="the 5 steps of xs"):
        fg.registry["rnn"](*weights, h, xs, np.ones((2, BATCH, 1), bool), reverse=False)
    with pytest.raises(ShapeError, match=r"float64\[1,7\] into float64\[3,7\]"):
        fg.registry["rnn"](*weights, h[:1], xs, reverse=False)

"""Layers, freezing and functions, against plain NumPy, SciPy and closed forms."""

import copy
import pickle

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import funcgrad as fg
from funcgrad import nn
from funcgrad.errors import ArgumentError, ShapeError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("axis", [0, 1, 2, -1, -2, -3])
def test_linear_along_any_axis(rng, axis, bias):
    layer = nn.Linear.init(rng, 4, 5, np.float64, bias=bias)
    x, g = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 3, 5))
    y, pullback = fg.vjp(lambda layer, x: layer(x, axis), layer, np.moveaxis(x, -1, axis))
    d_layer, d_x = pullback(np.moveaxis(g, -1, axis))
    assert_allclose(np.moveaxis(y, axis, -1), np.einsum("oi,abi->abo", layer.w, x) + (layer.b if bias else 0))
    assert_allclose(np.moveaxis(d_x, axis, -1), g @ layer.w)
    assert_allclose(d_layer.w, np.einsum("abo,abi->oi", g, x))
    assert np.allclose(d_layer.b, g.sum((0, 1))) if bias else d_layer.b is None


def test_linear_takes_lists_and_single_vectors():
    assert_array_equal(nn.Linear([[1.0, 2.0]], [0.5])([3, 4]), [11.5])
    assert_array_equal(nn.Linear([[1.0, 2.0]])([3, 4]), [11])


@pytest.mark.parametrize("axis", [-1, -2])
def test_bias_passes_its_cotangent_on(rng, axis):
    b, x, g = rng.normal(size=3), rng.normal(size=(3, 3)), rng.normal(size=(3, 3))
    y, pullback = fg.vjp(lambda layer, x: layer(x, axis), nn.Bias(b), x)
    d_layer, d_x = pullback(g)
    assert_array_equal(y, x + (b if axis == -1 else b[:, None]))
    assert_array_equal(d_x, g)
    assert_allclose(d_layer.b, g.sum(-3 - axis))


IDS = np.array([[1, 4], [1, -1], [0, 1]])


@pytest.mark.parametrize(
    "look_up",
    [
        lambda layer: layer(IDS),
        lambda layer: fg.vmap(layer)(IDS),
        lambda layer: fg.vmap(fg.vmap(layer))(IDS),
        lambda layer: fg.scan(lambda _, ids: (None, layer(ids)), None, IDS)[1],
    ],
    ids=["plain", "vmap", "vmap twice", "scan"],
)
def test_embedding_adds_up_repeated_ids(rng, look_up):
    layer, g = nn.Embedding.init(rng, 5, 3, np.float64), rng.normal(size=(3, 2, 3))
    assert_array_equal(look_up(layer), layer.table[IDS])
    assert_array_equal(look_up(nn.freeze(layer)), layer.table[IDS])
    grads = fg.grad(lambda layer: np.sum(look_up(layer) * g))(layer)
    assert_allclose(grads.table, np.einsum("abn,abd->nd", np.eye(5)[IDS], g))
    with pytest.raises(IndexError, match=r"Embedding: ids must lie between -4 and 3.*has 4 rows"):
        look_up(nn.Embedding(layer.table[:4]))


@pytest.mark.parametrize("ids", [2, np.uint8(2), [], [2, 2], np.zeros((0, 4), int)])
def test_embedding_returns_a_copy_for_ids_of_any_shape(rng, ids):
    layer = nn.Embedding.init(rng, 300, 3)
    rows = layer(ids)
    assert_array_equal(rows, layer.table[ids], strict=True)
    assert not np.shares_memory(rows, layer.table)


def test_layers_print_their_shapes(rng):
    assert repr(nn.Linear.init(rng, 2, 3)) == "Linear(w=float32[3,2], b=float32[3])"
    assert repr(nn.freeze(nn.Linear.init(rng, 2, 3, bias=False))) == "Linear(w=frozen float32[3,2], b=None)"
    assert repr(nn.Embedding.init(rng, 9, 4, np.float64)) == "Embedding(table=float64[9,4])"
    assert repr(nn.Bias.init(rng, 3)) == "Bias(b=float32[3])"


def test_a_frozen_layer_passes_gradients_upstream(rng):
    first, second = nn.Linear.init(rng, 2, 3, np.float64), nn.Linear.init(rng, 3, 4, np.float64)
    x = rng.normal(size=2)
    d_first, d_second = fg.grad(lambda net: np.sum(net[1](net[0](x))))([first, nn.freeze(second)])
    assert_allclose(d_first.w, np.outer(second.w.sum(0), x))
    assert isinstance(d_second, nn.Linear) and isinstance(d_second.w, nn.Frozen)
    assert_array_equal(d_second.w, np.zeros((4, 3)))
    assert_array_equal(d_second.b, np.zeros(4))


def test_a_frozen_layers_gradient_is_not_computed(rng):
    def products(layer):
        return str(fg.make_graph(fg.grad(lambda layer, x: np.sum(layer(x) ** 2), (0, 1)))(layer, np.ones((5, 2))))

    layer = nn.Linear.init(rng, 2, 3, np.float64)
    assert (products(layer).count("matmul"), products(nn.freeze(layer)).count("matmul")) == (3, 2)


def test_a_penalty_on_all_leaves_skips_frozen_ones():
    def penalty(params):
        return sum(np.sum(x**2) for x in fg.tree.leaves(params))

    params = {"free": np.array([1.0, 2.0]), "held": nn.freeze(np.array([3.0]))}
    value, grads = fg.value_and_grad(penalty)(params)
    assert value == 14
    assert_array_equal(grads["free"], [2, 4])
    assert_array_equal(grads["held"], [0])
    assert fg.jvp(penalty, (params,), (fg.tree.map(np.ones_like, params),))[1] == 6


def test_freezing_inside_a_transform():
    assert fg.grad(lambda x: x * nn.freeze(x))(3.0) == 3


def test_frozen_containers_and_models_work_as_before(rng):
    @attrs.frozen
    class Model:
        layers: dict
        gain: np.ndarray
        repeats: int

        def __call__(self, x):
            for layer in self.layers["stack"] * self.repeats:
                x = np.tanh(layer(x)) * self.gain
            return x

    model = Model({"stack": [nn.Linear.init(rng, 2, 2), nn.Bias.init(rng, 2)]}, np.float32([2, 3]), 2)
    frozen, x = nn.freeze(model), np.float32([0.5, -1])
    assert_array_equal(frozen(x), model(x), strict=True)
    thawed = nn.unfreeze(nn.freeze(frozen))
    assert type(thawed.gain) is type(thawed.layers["stack"][0].w) is np.ndarray


def test_a_layer_keeps_a_frozen_weight_frozen():
    layer = attrs.evolve(nn.freeze(nn.Linear(np.ones((1, 2)), np.ones(1))), b=np.zeros(1))
    grads = fg.grad(lambda layer: layer(np.ones(2))[0])(layer)
    assert_array_equal(grads.w, [[0, 0]])
    assert_array_equal(grads.b, [1])


USES = {
    "left operator": lambda w, x: w @ x,
    "right operator": lambda w, x: x @ w,
    "alone": lambda w, x: (-(w**2) + np.exp(w)) * x,
    "ufunc": lambda w, x: np.multiply(w, x),
    "function": lambda w, x: np.concatenate([w, x[None]]),
    "keyword": lambda w, x: np.sum(a=w, axis=0) * x,
    "attributes": lambda w, x: w.T.reshape(w.shape) * x + w.sum() * len(w),
    "dot": lambda w, x: w.dot(x),
    "index": lambda w, x: w[0] * x + w[:, [1, 0]],
    "traced index": lambda w, x: fg.vmap(lambda i: w[i] * x)(np.array([1, 0])),
    "rows": lambda w, x: sum(row * x for row in w),
    "nn function": lambda w, x: nn.softmax(w) * x,
    "closed over": lambda w, x: fg.scan(lambda c, _: (w @ c, None), x, length=2)[0],
    "scanned": lambda w, x: fg.scan(lambda c, row: (row * c, None), x, w)[0],
    "mapped": lambda w, x: fg.vmap(lambda row: row * x)(w),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_frozen_array_reads_as_its_value(rng, use):
    w, x = rng.normal(size=(2, 2)), rng.normal(size=2)
    value, (d_w, d_x) = fg.value_and_grad(lambda w, x: np.sum(use(w, x)), (0, 1))(nn.freeze(w), x)
    expected, (_, expected_d_x) = fg.value_and_grad(lambda w, x: np.sum(use(w, x)), (0, 1))(w, x)
    assert_allclose([value, np.sum(use(nn.freeze(w), x))], expected)
    assert_allclose(d_x, expected_d_x)
    assert_array_equal(d_w, np.zeros((2, 2)))


def test_frozen_scalars_convert_and_frozen_arrays_copy():
    assert float(nn.freeze(2.5)) == 2.5 and not nn.freeze(0.0) and f"{nn.freeze(2.5):.2f}" == "2.50"
    frozen = nn.freeze(np.arange(3.0))
    for again in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert repr(again) == "Frozen(array([0., 1., 2.]))"


def plain_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def plain_layer_norm(x, axis=-1, eps=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def plain_cross_entropy(logits, labels):
    return -np.take_along_axis(special.log_softmax(logits, -1), labels[..., None], -1)[..., 0]


LABELS = np.array([[0, 3, 3], [2, 1, 0]])
FUNCTIONS = {
    "sigmoid": (nn.sigmoid, special.expit),
    "relu": (nn.relu, lambda x: np.maximum(x, 0)),
    "softplus": (nn.softplus, lambda x: np.log1p(np.exp(x))),
    "gelu": (nn.gelu, plain_gelu),
    "softmax": (nn.softmax, lambda x: special.softmax(x, -1)),
    "softmax on two axes": (lambda x: nn.softmax(x, (0, 2)), lambda x: special.softmax(x, (0, 2))),
    "log_softmax": (lambda x: nn.log_softmax(x, 1), lambda x: special.log_softmax(x, 1)),
    "logsumexp": (nn.logsumexp, special.logsumexp),
    "logsumexp on an axis": (lambda x: nn.logsumexp(x, -2), lambda x: special.logsumexp(x, -2)),
    "logsumexp kept": (lambda x: nn.logsumexp(x, 0, keepdims=True), lambda x: special.logsumexp(x, 0)[None]),
    "layer_norm": (nn.layer_norm, plain_layer_norm),
    "layer_norm in full": (
        lambda x: nn.layer_norm(x, 2.0, x[0], axis=(1, 2), eps=0.5),
        lambda x: plain_layer_norm(x, (1, 2), 0.5) * 2 + x[0],
    ),
    "cross_entropy": (lambda x: nn.cross_entropy(x, LABELS), lambda x: plain_cross_entropy(x, LABELS).mean()),
    "cross_entropy sum": (
        lambda x: nn.cross_entropy(x, LABELS, reduction="sum"),
        lambda x: plain_cross_entropy(x, LABELS).sum(),
    ),
    "cross_entropy none": (
        lambda x: nn.cross_entropy(x, LABELS, reduction="none"),
        lambda x: plain_cross_entropy(x, LABELS),
    ),
}
functions = pytest.mark.parametrize(("f", "plain"), FUNCTIONS.values(), ids=FUNCTIONS)


@functions
def test_function_values(rng, f, plain):
    x = 3 * rng.normal(size=(2, 3, 4))
    assert_allclose(f(x), plain(x), atol=1e-14, strict=True)
    assert_allclose(f(x.astype(np.float32)), np.float32(plain(x)), rtol=1e-5, atol=1e-6, strict=True)
    assert_allclose(f(x.astype(int)), plain(np.trunc(x)), atol=1e-14, strict=True)
    both, expected = np.stack([x, -x]), np.stack([plain(x), plain(-x)])
    assert_allclose(fg.vmap(f)(both), expected, atol=1e-14)
    assert_allclose(fg.scan(lambda _, x: (None, f(x)), None, both)[1], expected, atol=1e-14)


@functions
def test_function_derivatives(rng, f, plain):
    x, v = 2 * rng.normal(size=(2, 2, 3, 4))
    weights, h = rng.normal(size=np.shape(plain(x))), 1e-4
    behind, here, ahead = (np.sum(weights * plain(x + step * v)) for step in (-h, 0, h))

    def loss(x):
        return np.sum(weights * f(x))

    assert_allclose([np.sum(fg.grad(loss)(x) * v), fg.jvp(loss, (x,), (v,))[1]], (ahead - behind) / (2 * h), rtol=1e-5)
    assert_allclose(np.sum(fg.hvp(loss, (x,), (v,))[0] * v), (ahead - 2 * here + behind) / h**2, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("f", [nn.sigmoid, nn.relu, nn.softplus, nn.gelu])
def test_activations_at_large_arguments(f, dtype):
    large = np.array([1e3, np.finfo(dtype).max, np.inf], dtype)
    x, saturates = np.concatenate([-large, large]), f is nn.sigmoid
    y, pullback = fg.vjp(f, x)
    assert_array_equal(y, [0, 0, 0, *([1, 1, 1] if saturates else large)])
    assert_array_equal(pullback(np.ones_like(x))[0], [0, 0, 0, *[0 if saturates else 1] * 3])


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (nn.sigmoid, [0.5, 0.25, 0]),
        (nn.relu, [0, 0, 0]),
        (nn.softplus, [np.log(2), 0.5, 0.25]),
        (nn.gelu, [0, 0.5, np.sqrt(2 / np.pi)]),
    ],
)
def test_activations_at_zero_and_nan(f, expected):
    assert isinstance(f(0.0), float)
    assert_allclose([f(0.0), fg.grad(f)(0.0), fg.grad(fg.grad(f))(0.0)], expected)
    with np.errstate(invalid="ignore"):
        assert np.isnan(f(np.nan))


@pytest.mark.filterwarnings("error")
def test_large_and_infinite_logits():
    logits, half = np.float32([1e30, -np.inf, 1e30, -1e30]), np.log(np.float32(0.5))
    assert_array_equal(nn.softmax(logits), [0.5, 0, 0.5, 0])
    assert_allclose(nn.log_softmax(logits), [half, -np.inf, half, -2e30])
    assert_array_equal(fg.grad(nn.logsumexp)(logits), [0.5, 0, 0.5, 0])
    for label, expected in enumerate([-half, np.inf]):
        value, grads = fg.value_and_grad(nn.cross_entropy)(logits, label)
        assert_allclose(value, expected)
        assert_array_equal(grads, [0.5, 0, 0.5, 0] - np.eye(4)[label])
    assert_array_equal(nn.logsumexp([[-np.inf, -np.inf], [np.inf, 1e3], [1e3, -np.inf]], 1), [-np.inf, np.inf, 1e3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("x", [[1e30, -2e30, 4e30], [1e7, 1e7 + 1, 1e7 + 3], [10000.1] * 7, [1e-30, 0, 3e-30]])
def test_layer_norm_at_any_scale(x):
    x = np.float32(x)
    assert_allclose(nn.layer_norm(x), plain_layer_norm(np.float64(x)), rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_empty_arrays():
    for f in (nn.softmax, nn.log_softmax, nn.layer_norm):
        assert f(np.zeros((0, 3))).shape == f(np.zeros((3, 0))).T.shape == (0, 3)
    assert nn.logsumexp([]) == -np.inf
    value, grads = fg.value_and_grad(nn.cross_entropy)(np.zeros((0, 3)), [], reduction="sum")
    assert value == 0 and grads.shape == (0, 3)


def test_more_classes_than_float16_can_count():
    logits = np.zeros(2**17, np.float16)
    assert_array_equal(nn.softmax(logits)[0], np.float16(2**-17), strict=True)
    assert_array_equal(nn.cross_entropy(logits, 0), np.float16(17 * np.log(2)), strict=True)


def test_a_masked_position_may_hold_nan():
    logits, keep = np.array([[0.0, 0.0], [np.nan, 0.0]]), np.array([True, False])
    grads = fg.grad(lambda z: np.sum(np.where(keep, nn.cross_entropy(z, [0, 0], reduction="none"), 0)))(logits)
    assert_array_equal(grads, [[-0.5, 0.5], [0, 0]])


@pytest.mark.parametrize(
    "losses",
    [
        lambda logits, labels: nn.cross_entropy(logits, labels, reduction="none"),
        fg.vmap(nn.cross_entropy),
        lambda *args: fg.scan(lambda _, row: (None, nn.cross_entropy(*row)), None, args)[1],
    ],
    ids=["plain", "vmap", "scan"],
)
def test_labels_are_checked_when_traced_too(rng, losses):
    logits, labels = rng.normal(size=(2, 3)), np.array([2, 0])
    gradient = fg.grad(lambda logits, labels: np.sum(losses(logits, labels)))
    assert_allclose(gradient(logits, labels), special.softmax(logits, -1) - np.eye(3)[labels])
    for call in (losses, gradient):
        for label in (-1, 3):
            with pytest.raises(ShapeError, match="labels must lie between 0 and 2"):
                call(logits, np.array([0, label]))


ONES = np.ones((3, 2))
BAD_CALLS = {
    "features": (lambda rng: nn.Linear(ONES)(np.ones((2, 5))), ShapeError, r"2 features along axis -1.*\(2, 5\)"),
    "axis": (lambda rng: nn.Linear(ONES)(np.ones(2), axis=-2), ShapeError, r"axis -2.*\(2,\)"),
    "bias size": (lambda rng: nn.Linear(ONES, np.ones(2)), ShapeError, r"\(3, 2\).*\(2,\)"),
    "rebuilt": (lambda rng: fg.tree.map(np.ravel, nn.Linear(ONES))(ONES), ShapeError, r"w has shape \(6,\)"),
    "bias broadcast": (lambda rng: nn.Bias(np.ones(3))(np.ones((3, 1))), ShapeError, r"3 features.*\(3, 1\)"),
    "bias rank": (lambda rng: nn.Bias(ONES), ShapeError, r"\(features,\)"),
    "table rank": (lambda rng: nn.Embedding(np.ones(3)), ShapeError, r"\(count, size\)"),
    "id": (lambda rng: nn.Embedding(ONES)([0, -4]), ShapeError, "between -3 and 2, but one is -4"),
    "float ids": (lambda rng: nn.Embedding(ONES)([0.0]), ArgumentError, "must be integers"),
    "boolean ids": (lambda rng: nn.Embedding(ONES)([True]), ArgumentError, "must be integers"),
    "negative size": (lambda rng: nn.Embedding.init(rng, -1, 2), ShapeError, "count must be.*-1"),
    "float size": (lambda rng: nn.Linear.init(rng, 2, 2.5), ShapeError, "out_size must be an integer"),
    "seed": (lambda rng: nn.Linear.init(0, 2, 2), ArgumentError, "default_rng"),
    "integer weights": (lambda rng: nn.Bias.init(rng, 2, int), ArgumentError, "cannot be trained"),
    "one-hot": (lambda rng: nn.cross_entropy(ONES, ONES), ShapeError, "one integer per position"),
    "float labels": (lambda rng: nn.cross_entropy(ONES, np.ones(3)), ArgumentError, "must be integers"),
    "reduction": (lambda rng: nn.cross_entropy(ONES, [0] * 3, reduction=None), ArgumentError, "'none'"),
    "complex": (lambda rng: nn.sigmoid(1j), ArgumentError, "real numbers"),
    "frozen +=": (lambda rng: nn.freeze(ONES).__iadd__(1), ArgumentError, "unfreeze"),
    "frozen item": (lambda rng: nn.freeze(ONES).__setitem__(0, 1), ArgumentError, "unfreeze"),
    "frozen add.at": (lambda rng: np.add.at(nn.freeze(ONES), 0, 1), ArgumentError, "unfreeze"),
    "opaque object": (lambda rng: nn.freeze(object()), ArgumentError, "must hold numbers"),
}


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_names_its_cause_and_line(rng, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(rng)
    assert caught.value.source.file == __file__


def test_cross_entropy_ignores_a_label_whatever_its_logits():
    logits, labels = np.log(np.float32([[1, 3], [np.nan, np.inf], [1, 1]])), np.array([1, -100, 0])
    losses = np.float32([np.log(4 / 3), 0, np.log(2)])

    def loss(logits, labels, reduction="mean"):
        return nn.cross_entropy(logits, labels, reduction=reduction, ignore_index=-100)

    np.testing.assert_allclose(loss(logits, labels, "none"), losses, rtol=1e-6, strict=True)
    np.testing.assert_allclose(fg.vmap(loss)(logits, labels), losses, rtol=1e-6, strict=True)
    np.testing.assert_allclose(loss(logits, labels, "sum"), losses.sum(), rtol=1e-6, strict=True)
    for f in (fg.value_and_grad(loss), fg.jit(fg.value_and_grad(loss))):
        value, slope = f(logits, labels)
        np.testing.assert_allclose(value, losses.sum() / 2, rtol=1e-6, strict=True)
        np.testing.assert_allclose(slope, [[1 / 8, -1 / 8], [0, 0], [-1 / 4, 1 / 4]], rtol=1e-6)
    with pytest.raises(IndexError, match="ignore_index"):
        loss(logits, np.array([1, -1, 0]))

"""Convolution and pooling against loops over each window, and the compiled forms of each way to spell them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import funcgrad as fg
from funcgrad import nn
from funcgrad.compiler.ir import host
from funcgrad.errors import ArgumentError, ShapeError
from tests.transforms.checks import close, raises_here


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def looped(x, w, stride, widths, dilation, groups):
    x, kernel = np.pad(x, [(0, 0), *widths, (0, 0)]), np.array(w.shape[:-2])
    positions = (np.array(x.shape[1:-1]) - (kernel - 1) * dilation - 1) // stride + 1
    out = np.zeros((len(x), *positions, groups, w.shape[-1] // groups))
    for at in np.ndindex(*positions):
        for tap in np.ndindex(*kernel):
            entries = x[:, *(np.multiply(at, stride) + np.multiply(tap, dilation))].reshape(len(x), groups, -1)
            out[:, *at] += np.einsum("ngc,cgo->ngo", entries, w[tap].reshape(w.shape[-2], groups, -1))
    return out.reshape(*out.shape[:-2], -1)


def check_bilinear(f, reference, x, w, dtype=np.float64):
    """The value and both pullbacks, compiled and not. `<g, f(u, w)> = <pullback(g), u>` checks those."""
    expected, tolerance = reference(x, w), 1e-9 if dtype == np.float64 else 2e-3
    g, u, v = np.cos(expected), np.sin(7 * x), np.sin(5 * w)

    def both(x, w, g):
        out, pullback = fg.vjp(f, x, w)
        return out, *pullback(g)

    args = [a.astype(dtype) for a in (x, w, g)]
    for out, dx, dw in (both(*args), fg.jit(both)(*args)):
        assert out.dtype == dx.dtype == dw.dtype == dtype
        close(out, expected, tolerance)
        close((np.vdot(dx, u), np.vdot(dw, v)), (np.vdot(g, reference(u, w)), np.vdot(g, reference(x, v))), tolerance)
    return fg.explain(both)(*args)


@pytest.mark.parametrize(
    ("x", "w", "stride", "padding", "widths", "dilation", "groups", "dtype"),
    [
        ((3, 11, 10, 5), (3, 3, 5, 70), 1, "same", [(1, 1), (1, 1)], 1, 1, np.float32),
        ((2, 7, 8, 4), (2, 3, 2, 6), 2, "SAME", [(0, 1), (0, 1)], 1, 2, np.float64),
        ((2, 9, 8, 6), (3, 2, 3, 8), 1, (2, (0, 1)), [(2, 2), (0, 1)], (2, 3), 2, np.float64),
        ((2, 6, 7, 5), (3, 3, 1, 5), 1, 1, [(1, 1), (1, 1)], 1, 5, np.float32),
        ((1, 5, 6, 3), (1, 4, 3, 1), (3, 1), "valid", [(0, 0), (0, 0)], 1, 1, np.float64),
        ((2, 20, 40), (7, 40, 3), 1, [(6, 0)], [(6, 0)], 1, 1, np.float64),
        ((2, 130, 2), (60, 2, 4), 2, "valid", [(0, 0)], 2, 1, np.float64),
    ],
)
def test_conv_is_a_sum_over_each_window(x, w, stride, padding, widths, dilation, groups, dtype):
    report = check_bilinear(
        lambda x, w: nn.conv(x, w, stride, padding, dilation, groups),
        lambda x, w: looped(x, w, stride, widths, dilation, groups),
        normal(*x),
        normal(*w),
        dtype,
    )
    assert not report.callbacks


def windows(x):
    return sliding_window_view(x, (3, 2), (1, 2))


SPELLINGS = {
    "einsum": lambda x, w: np.einsum("nhwcij,ijco->nhwo", windows(x), w),
    "weights first": lambda x, w: np.einsum("ijco,nhwcij->nohw", w, windows(x)),
    "tensordot": lambda x, w: np.tensordot(windows(x), w, ([4, 5, 3], [0, 1, 2])),
    "matmul": lambda x, w: windows(x).reshape(len(x), 7, 7, 24) @ w.reshape(24, 5),
    "channels first": lambda x, w: np.einsum(
        "nchwij,ijco->nohw", sliding_window_view(x.transpose(0, 3, 1, 2), (3, 2), (2, 3)), w
    ),
    "strided": lambda x, w: np.einsum("nhwcij,ijco->nhwo", windows(x)[:, ::2, 1::3], w),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_reads_the_windows_in_place(name):
    report = check_bilinear(SPELLINGS[name], SPELLINGS[name], normal(2, 9, 8, 4), normal(3, 2, 4, 5))
    assert not report.callbacks
    assert report.plan.count("convolve") == 3 - (name == "strided")


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: sliding_window_view(x, (2, 3), (0, 0)).reshape(-1, 4) @ w[:4],  # a reshape that cuts an axis
        lambda x, w: sliding_window_view(x[::-1], 70, 0) @ w[:, 0],
        lambda x, w: np.einsum("ijkl,kl->ij", sliding_window_view(x, (3, 3)), w[:3]),
    ],
)
def test_other_products_of_windows(f):
    assert not check_bilinear(f, f, normal(75, 6), normal(70, 3)).callbacks


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_batches_of_inputs_or_weights_on_other_machines(axes):
    x, w = normal(3, 2, 40, 16), normal(3, 5, 16, 40)

    def reference(x, w):
        pairs = ([a if axis is None else a[i] for a, axis in zip((x, w), axes, strict=True)] for i in range(3))
        return np.stack([looped(*pair, 1, [(2, 2)], 1, 1) for pair in pairs])

    with host.targeting(vector_bytes=32, registers=16, threads=4):
        args = (a[0] if axis is None else a for a, axis in zip((x, w), axes, strict=True))
        check_bilinear(fg.vmap(nn.conv, axes), reference, *args)


def test_second_derivatives_also_in_a_compiled_loop():
    def f(x, w):
        return np.sum(nn.avg_pool(nn.max_pool(np.tanh(nn.conv(x, w)), 2, 1), 2, padding=1) ** 2)

    x, w = normal(1, 4, 4, 3), normal(2, 2, 3, 3) / 4
    fg.testing.check_grads(f, (x, w), order=2)
    products = fg.hvp(f, (x, w), (x, w))
    close(fg.jit(lambda x, w: fg.hvp(f, (x, w), (x, w)))(x, w), products)
    close(fg.grad(lambda w: fg.map(lambda x: f(x, w), np.stack([x, x])).sum())(w), 2 * fg.grad(f, 1)(x, w))


def test_integers_and_empty_batches():
    x, w = np.arange(5).reshape(5, 1), np.array([1, 10, 100]).repeat(3).reshape(3, 1, 3)
    for conv in (nn.conv, fg.jit(nn.conv)):
        assert conv(x, w)[:, 0].tolist() == [100, 210, 321, 432, 43]
        assert conv(np.ones((0, 5, 1)), w).shape == (0, 5, 3)


def test_pooling():
    x = -np.arange(15.0).reshape(1, 3, 5, 1)
    for transform in (lambda f: f, fg.jit):
        close(transform(lambda x: nn.max_pool(x, 2, padding="same"))(x).ravel(), -np.r_[0, 2, 4, 10, 12, 14])
        close(transform(lambda x: nn.avg_pool(x, (2, 3), (1, 2)))(x[0]).ravel(), -np.r_[3.5, 5.5, 8.5, 10.5])
        slope = transform(fg.grad(lambda x: nn.max_pool(x, 2, 1).sum()))(np.r_[1.0, 3, 2, 2][:, None])
        close(slope.ravel(), np.r_[0, 2, 0.5, 0.5])


def test_layers_from_torch_give_its_results():
    """The file holds the modules' `state_dict`, and the inputs and results that PyTorch computed with them."""
    arrays = fg.load(Path(__file__).parent / "files" / "pytorch_conv.safetensors")
    options = {"line": {"padding": "same"}, "image": {"stride": (2, 1), "padding": (1, 2), "dilation": 2, "groups": 2}}
    for name, given in options.items():
        y = nn.Conv.from_torch(arrays, name, **given)(np.moveaxis(arrays[f"x_{name}"], 1, -1))
        assert_allclose(np.moveaxis(y, -1, 1), arrays[f"y_{name}"], atol=1e-6, strict=True)
    for pool in (nn.max_pool, nn.avg_pool):
        assert_allclose(np.moveaxis(pool(y, 3, 2, 1), -1, 1), arrays[pool.__name__], atol=1e-6)
    with raises_here(ShapeError, "image.weight"):
        nn.Conv.from_torch(arrays, "picture")
    with raises_here(ShapeError, "remove_weight_norm"):
        nn.Conv.from_torch({"weight_g": np.ones((2, 1, 1)), "weight_v": np.ones((2, 2, 3))})


@pytest.mark.parametrize("suffix", ["safetensors", "json"])
def test_a_layer_is_a_tree_that_saves_and_pickles(tmp_path, suffix):
    layer, other = (nn.Conv.init(np.random.default_rng(i), 4, 6, (3, 2), stride=[2, 1], groups=2) for i in range(2))
    x = normal(2, 5, 5, 4).astype(np.float32)
    assert layer.w.shape == (3, 2, 2, 6) and 0.9 < abs(layer.w).max() * 12**0.5 <= 1
    expected = looped(x, layer.w, (2, 1), [(1, 1), (0, 1)], 1, 2) + layer.b
    fg.save(path := tmp_path / f"conv.{suffix}", layer)
    for copy in (fg.load(path, like=other), pickle.loads(pickle.dumps(layer)), nn.freeze(layer)):
        close(copy(x), expected, 1e-5)
    gradient = fg.jit(fg.grad(lambda layer: layer(x).sum()))(layer)
    assert gradient.stride == (2, 1) and gradient.b.tolist() == [30] * 6


X, W = np.ones((2, 5, 5, 4)), np.ones((3, 3, 4, 6))


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: nn.conv(X.transpose(0, 3, 1, 2), W), ShapeError, "channels last"),
        (lambda: nn.conv(X, W[0]), ShapeError, "takes x of shape"),
        (lambda: nn.conv(X, W[0, 0]), ShapeError, "needs w of shape"),
        (lambda: nn.conv(X, W[:0]), ShapeError, "needs w of shape"),
        (lambda: nn.conv(X, W[:, :, :1], groups=4), ShapeError, "must divide"),
        (lambda: nn.conv(X, W, groups=0), ShapeError, "groups"),
        (lambda: nn.conv(X, W, stride=0), ShapeError, "stride"),
        (lambda: nn.conv(X, W, stride=(1, 1, 1)), ShapeError, "stride"),
        (lambda: nn.conv(X, W, stride=1.5), ArgumentError, "plain integers"),
        (lambda: nn.conv(X, W, padding="full"), ShapeError, "padding"),
        (lambda: nn.conv(X, W, padding=-1), ShapeError, "padding"),
        (lambda: nn.conv(X, W, padding="valid", dilation=3), ShapeError, "spans 7"),
        (lambda: nn.max_pool(X, 6), ShapeError, "spans 6"),
        (lambda: nn.max_pool(X, 2, padding=2), ShapeError, "only padding"),
        (lambda: nn.avg_pool(X[0, 0], (2, 2)), ShapeError, "spatial axes"),
        (lambda: nn.Conv(W, np.ones(4)), ShapeError, "needs b"),
        (lambda: nn.Conv.init(np.random.default_rng(0), 3, 4, 3, groups=2), ShapeError, "must divide"),
    ],
)
def test_sizes_that_do_not_fit(call, error, match):
    with raises_here(error, match):
        call()

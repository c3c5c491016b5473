"""The time of an MLP's and an LSTM's gradient on a GPU, beside PyTorch's on the same weights and data."""

import importlib.util
import statistics
import time

import numpy as np

import funcgrad as fg


def median_seconds(run, wait, repeats=20):
    times = []
    for _ in range(3 + repeats):  # the first calls compile kernels
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def mlp(torch, width=1024, batch=512):
    layers = [torch.nn.Linear(width, width) for _ in range(4)]
    module = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))
    model = [fg.nn.Linear(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in layers]

    def forward(model, x):
        for layer in model:
            x = np.tanh(layer(x))
        return x

    return module, module, model, forward, torch.randn(batch, width), lambda model: model[0].w


def lstm(torch, steps=50, batch=64, inputs=256, hidden=512):
    module = torch.nn.LSTM(inputs, hidden)
    model = fg.nn.LSTM.from_torch({name: x.numpy() for name, x in module.state_dict().items()})
    xs = torch.randn(steps, batch, inputs)
    return module, lambda xs: module(xs)[0], model, lambda model, xs: model(xs)[0], xs, lambda model: model.w_ih.T


def compare(workload, torch, asarray, place, wait):
    module, their_forward, model, forward, x, first_weight = workload(torch)
    model, data = fg.tree.map(asarray, (model, x.numpy()))
    module, x = module.to(place), x.to(place)
    gradient = fg.grad(lambda model, x: np.sum(forward(model, x) ** 2))

    def theirs():
        return torch.autograd.grad(their_forward(x).square().sum(), [*module.parameters()])

    expected = theirs()[0].cpu().numpy()
    error = np.abs(first_weight(gradient(model, data)).get() - expected).max() / np.abs(expected).max()
    ours, peer = median_seconds(lambda: gradient(model, data), wait), median_seconds(theirs, wait)
    print(f"{workload.__name__}: {ours * 1e3:.2f} ms, PyTorch {peer * 1e3:.2f} ms; gradients differ by {error:.0e}")
    assert error < 1e-3


def main():
    if missing := [name for name in ("cupy", "torch") if not importlib.util.find_spec(name)]:
        return print(f"Timings skipped: {' and '.join(missing)} not installed.")
    import cupy
    import torch

    if not (cupy.is_available() and torch.cuda.is_available()):
        return print("Timings skipped: CuPy or PyTorch finds no GPU.")
    torch.backends.cudnn.allow_tf32 = False  # CuPy multiplies in full float32
    print(f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, PyTorch {torch.__version__}")
    for workload in (mlp, lstm):
        compare(workload, torch, cupy.asarray, "cuda", torch.cuda.synchronize)


if __name__ == "__main__":
    main()

"""Memory, start-up and the cost of one transform beside another. Each figure is a ratio from one run.

costs.py [NAME ...] [--jax-python PYTHON]
"""

import argparse
import functools
import os
import resource
import statistics
import subprocess
import sys
import time
import tracemalloc

import compare
import numpy as np
from workloads import WORKLOADS, mlp_arguments, mlp_loss, normal, rosenbrock_value

MEASURES = {}


def measure(f):
    MEASURES[f.__name__] = f
    return f


def seconds(call, budget=0.5):
    call()
    times, deadline = [], time.perf_counter() + budget
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def alternately(*calls, budget=2.0):
    """Each call's median time, taking turns so that a change in the machine's speed reaches all alike."""
    rounds = [[seconds(call, 0.02) for call in calls]]
    deadline = time.perf_counter() + budget
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([seconds(call, 0.02) for call in calls])
    return map(statistics.median, zip(*rounds, strict=True))


def report(what, ours, other, unit, scale=1.0):
    print(f"{what:44} {ours * scale:10.3f} against {other * scale:10.3f} {unit}   ratio {ours / other:.3f}")


def traced_peak(call):
    """Bytes that a call allocates at its peak, with no recycled memory at hand."""
    from funcgrad.compiler.runtime import recycling

    call()
    recycling._idle.clear()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@measure
def imports(options):
    commands = ([sys.executable, "-c", f"import {module}"] for module in ("funcgrad", "numpy"))
    calls = (functools.partial(subprocess.run, command, check=True) for command in commands)
    report("import funcgrad, against numpy", *alternately(*calls, budget=8), "ms", 1e3)


def print_growth(library, name):
    """How far the peak resident memory rises over three calls, after one small call has loaded the library."""

    def build(name):
        if name in WORKLOADS:
            return compare.workload_call(library, "jit", WORKLOADS[name])
        return compare.recurrent_call(library, name)

    build("small_call" if name in WORKLOADS else "RNN 2,1,2,2")()
    call = build(name)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(3):
        call()
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(after, after - before)


@measure
def memory(options):
    rows = [(f"{kind} {size}", "torch") for kind in compare.GATES for size in compare.SIZES[1:]]
    for name, peer in [*rows, *((name, "jax") for name in ("rosenbrock", "n_body", "heat"))]:
        figures = []
        for library in ("funcgrad", peer):
            python = options.jax_python if library == "jax" else sys.executable
            command = [python, "-c", f"import costs; costs.print_growth({library!r}, {name!r})"]
            figures.append(map(int, subprocess.check_output(command, cwd=os.path.dirname(__file__)).split()))
        for what, ours, theirs in zip(("peak", "rise"), *figures, strict=True):
            report(f"{name}: {what}, against {peer}", ours, max(theirs, 1), "MB", 1 / 1024)


@measure
def torch_agreement(options):
    """The largest difference from PyTorch in float64, over outputs, last states and every gradient."""
    import torch

    import funcgrad as fg

    for kind in compare.GATES:
        theirs, xs = getattr(torch.nn, kind)(13, 37).double(), torch.randn(29, 7, 13).double().requires_grad_()
        w_ih, w_hh, b_ih, b_hh = (p.detach().numpy().T for p in theirs.parameters())
        ours = getattr(fg.nn, kind)(w_ih, w_hh, *([b_ih, b_hh] if kind == "GRU" else [b_ih + b_hh]))
        results = fg.tree.leaves(theirs(xs))
        want = [*results, *torch.autograd.grad(sum(r.sin().sum() for r in results), [xs, *theirs.parameters()])]
        got, pullback = fg.vjp(lambda xs, cell: fg.tree.leaves(cell(xs)), xs.detach().numpy(), ours)
        d_xs, d_cell = pullback([np.cos(r) for r in got])
        got += [d_xs, *(d.T for d in fg.tree.leaves(d_cell))]
        print(kind, max(np.abs(a - b.detach().numpy()).max() for a, b in zip(got, want, strict=False)))


@measure
def checkpoint(options):
    import funcgrad as fg

    def loss(w, xs, checkpoint):
        return np.sum(fg.scan(lambda h, x: (np.tanh(h @ w + x), None), np.zeros(32), xs, checkpoint=checkpoint)[0])

    w, xs = normal(32, 32, scale=0.15), normal(100_000)
    calls = [functools.partial(fg.grad(loss), w, xs, flag) for flag in (True, False)]
    report("checkpointed scan: memory, against plain", *map(traced_peak, calls), "MB", 1e-6)
    report("checkpointed scan: time, against plain", *alternately(*calls), "ms", 1e3)


@measure
def hvp(options):
    import funcgrad as fg

    layers, x, onehot = mlp_arguments((784, 256, 256, 10), 128)
    cell, xs = fg.nn.LSTM.init(np.random.default_rng(0), 64, 128), normal(100, 32, 64, dtype="f4")
    for name, f, point in (
        ("rosenbrock", lambda x: rosenbrock_value(np, x), normal(1_000_000)),
        ("small_call", lambda x: rosenbrock_value(np, x), normal(10)),
        ("mlp", lambda layers: mlp_loss(np, layers, x, onehot), layers),
        ("LSTM", lambda cell: np.sum(cell(xs)[0] ** 2), cell),
    ):
        calls = functools.partial(fg.hvp, f, (point,), (point,)), functools.partial(fg.grad(f), point)
        report(f"hvp of {name}, against grad", *alternately(*calls), "ms", 1e3)


@measure
def per_example(options):
    import funcgrad as fg

    mapped, (layers, x, onehot) = WORKLOADS["per_example"](np, fg)
    one = fg.grad(lambda *args: mlp_loss(np, *args))
    looped = seconds(lambda: [one(layers, *pair) for pair in zip(x, onehot, strict=True)])
    report("a loop of grad, against vmap(grad)", looped, seconds(lambda: mapped(layers, x, onehot)), "ms", 1e3)


@measure
def own_cell(options):
    calls = (
        compare.workload_call("funcgrad", "jit", WORKLOADS["own_lstm"]),
        compare.recurrent_call("funcgrad", "LSTM 100,32,64,128"),
    )
    report("own_lstm, against the built-in LSTM", *alternately(*calls), "ms", 1e3)


@measure
def read_only(options):
    import funcgrad as fg

    gradient, (w, x, y) = WORKLOADS["logistic"](np, fg)
    locked = x.copy()
    locked.flags.writeable = False
    calls = (functools.partial(gradient, w, data, y) for data in (locked, x))
    report("logistic on read-only data, against writable", *alternately(*calls), "ms", 1e3)


@measure
def chunks(options):
    import funcgrad as fg

    def f(x):
        return np.sum(np.sin(x[:, None] * x), axis=1)

    for jacobian in (fg.jacfwd, fg.jacrev):
        calls = (functools.partial(jacobian(f, chunk_size=size), normal(200)) for size in (10, None))
        report(f"{jacobian.__name__}, 10 at a time against all 200", *map(traced_peak, calls), "MB", 1e-6)


@measure
def compile_time(options):
    import funcgrad as fg

    def first_call(count):
        def f(x):
            rng = np.random.default_rng(count)  # no two stretches are alike, so no kernel is shared
            y = x
            for kind in rng.integers(0, 5, count):
                x, y = [np.add, np.multiply, np.subtract, np.maximum, lambda x, y: np.tanh(x)][kind](x, y), x
            return x + y

        start = time.perf_counter()
        fg.jit(f)(normal(100))
        return time.perf_counter() - start

    first_call(10)
    report("first call, 10,000 operations against 1,000", first_call(10_000), first_call(1_000), "s")


@measure
def call_path(options):
    import funcgrad as fg

    x, double = normal(10), fg.jit(lambda x: x + x)
    many = [lambda f=f: [f(x) for _ in range(1000)] for f in (double, lambda x: x + x)]
    report("a compiled call, against NumPy's add", *alternately(*many), "µs", 1e3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    parser.add_argument("--jax-python", default=sys.executable, type=os.path.abspath)
    options = parser.parse_args()
    for name in options.names:
        MEASURES[name](options)

#!/usr/bin/env python3
"""Time funcgrad beside its peers in one run, after checking that their derivatives agree.

    compare.py recurrent|jit|eager [NAME ...] [--jax-python PYTHON] [--torch-compile]

Needs funcgrad, torch and autograd in this environment, and the newest JAX here or under
--jax-python (it needs Python 3.12, and is much faster than the last release for 3.11). Every
library runs in a process of its own, in alternating rounds, so that one's spinning threads do not
slow another. A time is the best round's median call, on the library's own array type. A ratio is
the fastest peer's time over funcgrad's. The last line is a JSON summary. It leads with the median
ratio, which one outlying row cannot lift as it does the geometric mean.
"""

import argparse
import json
import os
import pickle
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy

PEERS = {"recurrent": ["torch", "jax"], "jit": ["jax"], "eager": ["autograd"]}
GATES = {"RNN": 1, "LSTM": 4, "GRU": 3}
SIZES = ["200,1,16,32", "100,32,64,128", "50,64,256,512"]


def leaves(tree):
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def load_jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.jit(lambda x: x + 1)(1.0)
    return jax


def on_jax(jax, function, arguments):
    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*arguments))


def on_torch_compile(build):
    import torch
    from torch.utils._pytree import tree_leaves, tree_map

    np = SimpleNamespace(**vars(torch))
    np.max, np.logaddexp = torch.amax, lambda a, b: torch.logaddexp(torch.full_like(b, a), b)
    loss, arguments = build(np, SimpleNamespace(value_and_grad=torch.compile))
    arguments = tree_map(torch.tensor, arguments)
    parameters = [leaf.requires_grad_() for leaf in tree_leaves(arguments[0])]
    return lambda: torch.autograd.grad(loss(*arguments), parameters)


def workload_call(library, suite, build):
    if library == "torch":
        return on_torch_compile(build)
    if library == "jax":
        jax = load_jax()
        names = {name: getattr(jax, name) for name in ("grad", "value_and_grad", "vmap", "hessian", "random")}
        return on_jax(jax, *build(jax.numpy, SimpleNamespace(scan=jax.lax.scan, **names)))
    if library == "autograd":
        import autograd.numpy

        function, arguments = build(autograd.numpy, autograd)
        return lambda: function(*arguments)
    import funcgrad

    function, arguments = build(numpy, funcgrad)
    if suite == "jit":
        funcgrad.jit(lambda x: x + 1)(1.0)
        function = funcgrad.jit(function)
    return lambda: function(*arguments)


def recurrent_call(library, name):
    """The gradient of sum(outputs**2) in all the weights, of which w_ih and w_hh are compared."""
    kind, size = name.split()
    steps, batch, inputs, hidden = map(int, size.split(","))
    rng, width = numpy.random.default_rng(0), GATES[kind] * hidden
    shapes = [(inputs, width), (hidden, width), (width,), (width,)][: 4 if kind == "GRU" else 3]
    weights = [(rng.uniform(-1, 1, shape) * hidden**-0.5).astype("f4") for shape in shapes]
    xs = rng.normal(size=(steps, batch, inputs)).astype("f4")
    return {"torch": torch_cell, "jax": jax_cell, "funcgrad": funcgrad_cell}[library](kind, weights, xs)


def funcgrad_cell(kind, weights, xs):
    import funcgrad
    from funcgrad import nn

    cell = getattr(nn, kind)(*weights)
    gradient = funcgrad.grad(lambda cell: numpy.sum(cell(xs)[0] ** 2))
    if os.environ.get("JIT_CELLS"):  # compiled as a whole, as JAX's are
        compiled = funcgrad.jit(funcgrad.grad(lambda cell, xs: numpy.sum(cell(xs)[0] ** 2)))
        gradient = lambda cell: compiled(cell, xs)  # noqa: E731

    def call():
        result = gradient(cell)
        return result.w_ih, result.w_hh

    return call


def torch_cell(kind, weights, xs):
    import torch

    cell, xs = getattr(torch.nn, kind)(xs.shape[-1], len(weights[1])), torch.tensor(xs)
    for parameter, value in zip(cell.parameters(), [*weights, 0 * weights[2]], strict=False):
        parameter.data = torch.tensor(value.T.copy())
    parameters = list(cell.parameters())
    return lambda: [g.T for g in torch.autograd.grad((cell(xs)[0] ** 2).sum(), parameters)[:2]]


def jax_cell(kind, weights, xs):
    jax = load_jax()
    np, sigmoid = jax.numpy, jax.nn.sigmoid

    def loss(w, xs):
        def rnn(h, x):
            h = np.tanh(x + h @ w[1])
            return h, h

        def lstm(state, x):
            i, f, g, o = np.split(x + state[0] @ w[1], 4, -1)
            c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
            return (h, c), h

        def gru(h, x):
            (xr, xz, xn), (hr, hz, hn) = np.split(x, 3, -1), np.split(h @ w[1] + w[3], 3, -1)
            z = sigmoid(xz + hz)
            h = (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h
            return h, h

        zeros = np.zeros((xs.shape[1], len(w[1])), "f4")
        step, start = {"RNN": (rnn, zeros), "LSTM": (lstm, (zeros, zeros)), "GRU": (gru, zeros)}[kind]
        return np.sum(jax.lax.scan(step, start, xs @ w[0] + w[2])[1] ** 2)

    call = on_jax(jax, jax.grad(loss), (weights, xs))
    return lambda: call()[:2]


def measure(call, library):
    start = time.perf_counter()
    result = call()
    first, times = time.perf_counter() - start, []
    if library == "funcgrad" and not all(isinstance(x, numpy.ndarray | numpy.generic) for x in leaves(result)):
        raise TypeError("funcgrad must return finished NumPy values")
    result = [numpy.asarray(x).copy() for x in leaves(result)]
    deadline = time.perf_counter() + 0.3
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    check_agreement("a later call", [numpy.asarray(x) for x in leaves(call())], result)
    return {"first": first, "call": statistics.median(times), "result": result}


def run_worker(options, workloads):
    rows = {}
    for name in options.names:
        if options.suite == "recurrent":
            call = recurrent_call(options.worker, name)
        else:
            call = workload_call(options.worker, options.suite, workloads[name])
        rows[name] = measure(call, options.worker)
    Path(options.out).write_bytes(pickle.dumps(rows))


def run_round(options, library, names):
    # A pinned OpenBLAS kernel would slow NumPy.
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    environment["FUNCGRAD_CACHE_DIR"] = ""  # a first call includes compiling
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "rows")
        command = [options.jax_python if library == "jax" else sys.executable, __file__, options.suite, *names]
        command += ["--workloads", options.workloads, "--worker", library, "--out", out]
        subprocess.run(command, env=environment, check=True)
        return pickle.loads(out.read_bytes())


def check_agreement(name, ours, theirs):
    for mine, reference in zip(ours, theirs, strict=True):
        tolerance = (2e-3 if reference.dtype == "f4" else 1e-8) * numpy.abs(reference).max()
        numpy.testing.assert_allclose(mine, reference, rtol=0, atol=tolerance, err_msg=name, strict=True)


def default_names(options, module):
    if options.suite == "recurrent":
        return [f"{kind} {size}" for kind in GATES for size in options.sizes]
    return list(module["WORKLOADS" if options.suite == "jit" else "EAGER"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=PEERS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--workloads", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    parser.add_argument("--jax-python", default=sys.executable)
    parser.add_argument("--torch-compile", action="store_true", help="one more peer for jit, on the EAGER rows")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--out", help=argparse.SUPPRESS)
    options = parser.parse_args()
    module = runpy.run_path(options.workloads)
    options.names = options.names or default_names(options, module)
    if options.worker:
        return run_worker(options, module["WORKLOADS"])

    peers, speedups, first_speedups = PEERS[options.suite], [], []
    plan = dict.fromkeys(["funcgrad", *peers], options.names)
    if options.torch_compile and options.suite == "jit" and set(options.names) & set(module["EAGER"]):
        plan["torch"] = [name for name in options.names if name in module["EAGER"]]
    if "jax" in plan:
        subprocess.run([options.jax_python, "-c", "import jax; print('jax', jax.__version__)"], check=True)
    rounds = [{k: run_round(options, k, names) for k, names in plan.items()} for _ in range(options.rounds)]
    for name in options.names:
        check_agreement(name, rounds[0]["funcgrad"][name]["result"], rounds[0][peers[0]][name]["result"])
        libraries = [k for k in plan if name in plan[k]]
        call, first = ({k: min(r[k][name][key] for r in rounds) for k in libraries} for key in ("call", "first"))
        speedups.append(min(call[peer] for peer in libraries[1:]) / call["funcgrad"])
        first_speedups.append(first[peers[-1]] / first["funcgrad"])
        cells = "  ".join(f"{k} {call[k] * 1e3:8.3f} ms (first {first[k] * 1e3:5.0f})" for k in call)
        print(f"{name:20} x{speedups[-1]:<6.2f} {cells}")
    mean = statistics.geometric_mean
    summary = {
        "median": statistics.median(speedups),
        "geomean": mean(speedups),
        "worst": min(speedups),
        "first_call_geomean": mean(first_speedups),
    }
    print(json.dumps({key: round(value, 2) for key, value in summary.items()}))


if __name__ == "__main__":
    main()

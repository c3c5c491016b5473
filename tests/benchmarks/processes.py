"""What other processes do to a compiled function: an earlier one fills the disk cache, and a busy one takes a core.

processes.py [cache] [busy]
"""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import funcgrad as fg
from funcgrad.compiler.ir import host

WORKLOADS = {
    name: build
    for file in ("workloads.py", "research.py")
    for name, build in runpy.run_path(str(Path(__file__).with_name(file)))["WORKLOADS"].items()
}
CACHED = ["small_ops", "mlp", "kalman", "own_lstm", "transformer", "nuts", "neural_ode", "gp_batch", "fourier_net"]
THREADED = ["rosenbrock", "logistic", "mlp", "attention", "heat", "own_lstm", "sinkhorn", "neural_ode", "pinn"]


def print_first_call(name):
    function, arguments = WORKLOADS[name](np, fg)
    fg.jit(lambda x: x + 1)(1.0)
    start = time.perf_counter()
    fg.jit(function)(*arguments)
    print(time.perf_counter() - start)


def first_call(name, folder):
    command, environment = [sys.executable, __file__, "--worker", name], os.environ | {"FUNCGRAD_CACHE_DIR": folder}
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def mean_call(function, arguments, threads):
    """The mean, since a median would hide the calls that stall."""
    with host.targeting(threads=threads):
        function(*arguments)
        start, calls = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 0.15:
            function(*arguments)
            calls += 1
    return seconds / calls


def report(title, ours, other):
    ratios = {name: ours[name] / other[name] for name in ours}
    print(title)
    for name, ratio in ratios.items():
        print(f"  {name:14} {ours[name] * 1e3:8.2f} against {other[name] * 1e3:8.2f} ms   ratio {ratio:.2f}")
    print(f"  geometric mean {statistics.geometric_mean(ratios.values()):.2f}, worst {max(ratios.values()):.2f}")


def cache():
    cold, warm = {}, {}
    for name in CACHED:
        with tempfile.TemporaryDirectory() as folder:
            cold[name], warm[name] = first_call(name, folder), min(first_call(name, folder) for _ in range(2))
    report("a later process's first call, against the first's", warm, cold)


def busy():
    default, one = {}, {}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            for name in THREADED:
                function, arguments = WORKLOADS[name](np, fg)
                function = fg.jit(function)
                turns = [[mean_call(function, arguments, n) for n in (host.current().threads, 1)] for _ in range(7)]
                default[name], one[name] = np.mean(turns, 0)
        finally:
            rival.kill()
    report("beside a busy process: the default threads, against one", default, one)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        print_first_call(sys.argv[2])
    else:
        for measure in sys.argv[1:] or ["cache", "busy"]:
            {"cache": cache, "busy": busy}[measure]()

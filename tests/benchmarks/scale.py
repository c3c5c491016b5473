"""How time and memory grow when a problem is made ten times as large. Both should grow about tenfold.

    python tests/benchmarks/scale.py [--shrink 10] [case ...]

Each run has a process of its own, and includes tracing, compiling and freeing. Time is CPU time.
"""

import argparse
import functools
import gc
import os
import subprocess
import sys
import time

import numpy as np

import funcgrad as fg

X = np.linspace(0.1, 0.9, 32)


def deep(n):
    """A chain of `n` elementwise operations."""

    def f(x):
        for _ in range(n // 2):
            x = np.sin(x) + 0.5
        return np.sum(x)

    return f


def wide(n):
    """`n` operations, in terms that do not depend on each other."""
    return lambda x: sum(np.sum(np.sin(x * (i + 0.25))) for i in range(n // 4))


def fill(n):
    def f(x):
        out = np.zeros_like(x, shape=n)
        for i in range(1, n):
            out[i] = 0.5 * out[i - 1] + x
        return np.sum(out)

    return f


def leaves(n):
    return {f"layer{i}": {"w": np.full((2, 4), i / n), "b": np.ones(2)} for i in range(n // 2)}


def squares(tree):
    return sum(np.sum(x * x) for x in fg.tree.leaves(tree))


def adam_step(params):
    adam = fg.optim.adam(0.1)
    return fg.optim.apply_updates(params, adam.update(params, adam.init(params), params)[0])


def recurrence(n, **options):
    xs = np.linspace(0, 1, n)
    return lambda w: np.sum(fg.scan(lambda h, x: (np.tanh(w * h + x), h[0]), w, xs, **options)[1])


CASES = {
    "chain-grad": (200_000, lambda n: fg.grad(deep(n))(X)),
    "chain-jvp": (200_000, lambda n: fg.jvp(deep(n), (X,), (X,))),
    "chain-hvp": (200_000, lambda n: fg.hvp(deep(n), (X,), (X,))),
    "chain-vmap": (200_000, lambda n: fg.vmap(deep(n))(X)),
    "fill-grad": (200_000, lambda n: fg.grad(fill(n))(1.0)),
    "fill-jvp": (200_000, lambda n: fg.jvp(fill(n), (1.0,), (1.0,))),
    "fill-jit": (10_000, lambda n: fg.jit(fill(n))(1.0)),
    "fill-jit-grad": (10_000, lambda n: fg.jit(fg.grad(fill(n)))(1.0)),
    "tree-grad": (30_000, lambda n: fg.grad(squares)(leaves(n))),
    "tree-vmap": (30_000, lambda n: fg.vmap(squares)(leaves(n))),
    "tree-adam": (30_000, lambda n: adam_step(leaves(n))),
    "tree-jit": (30_000, lambda n: fg.jit(fg.grad(squares))(leaves(n))),
    "tree-jit-adam": (30_000, lambda n: fg.jit(adam_step)(leaves(n))),
    "scan-grad": (1_000_000, lambda n: fg.grad(recurrence(n))(X)),
    "scan-checkpoint": (1_000_000, lambda n: fg.grad(recurrence(n, checkpoint=True))(X)),
    "deep-print": (100_000, lambda n: (repr(graph := fg.make_graph(deep(n))(X)), graph.to_dot())),
    "deep-jit": (100_000, lambda n: fg.jit(deep(n))(X)),
    "deep-jit-grad": (100_000, lambda n: fg.jit(fg.grad(deep(n)))(X)),
    "scalar-jit": (100_000, lambda n: fg.jit(deep(n))(0.5)),
    "wide-print": (100_000, lambda n: (repr(graph := fg.make_graph(wide(n))(X)), graph.to_dot())),
    "wide-jit": (100_000, lambda n: fg.jit(wide(n))(X)),
    "wide-jit-grad": (100_000, lambda n: fg.jit(fg.grad(wide(n)))(X)),
    "body-scan": (10_000, lambda n: fg.scan(lambda c, x: (deep(n)(c + x), None), np.float64(0), X)),
}


def usage():
    """Seconds of CPU time, and the peak of memory in MB."""
    import resource  # which Windows lacks, where the tests still import the cases

    unit = 1 if sys.platform == "darwin" else 1024
    return np.array([time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6])


def measure(name, n):
    run = CASES[name][1]
    run(8)  # loads LLVM
    before = usage()
    run(n)
    gc.collect()
    print(*(usage() - before))


def in_own_process(name, n):
    code = f"import scale; scale.measure({name!r}, {n})"
    out = subprocess.check_output([sys.executable, "-c", code], cwd=os.path.dirname(os.path.abspath(__file__)))
    return map(float, out.split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="case", help=", ".join(CASES))
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    options = parser.parse_args()
    print("| case | size | seconds | against a tenth | MB | against a tenth |\n|---|--:|--:|--:|--:|--:|")
    for name in options.cases:
        n = CASES[name][0] // options.shrink
        small, large = map(functools.partial(in_own_process, name), (n // 10, n))
        cells = (f"{b:.1f} | {f'{b / a:.1f}' if a else '-'}" for a, b in zip(small, large, strict=True))
        print(f"| {name} | {n:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""How far each compiled benchmark row is from what the machine's arithmetic and memory allow.

A row's bound is the longer of two times: its arithmetic at the rate of NumPy's large matrix product, and its
arguments and results at the rate of a copy of their size on every core. A product counts two operations a term, and
any other operation one an entry, so the bound is far too hopeful for transcendental functions and for serial loops.
"""

import math
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from compare import GATES, SIZES
from workloads import WORKLOADS

import funcgrad as fg

ROUNDS = 4
SMALLEST_COPY, MAIN_MEMORY = 1 << 20, 256 << 20  # bytes


def seconds(call):
    call()
    times, deadline = [], time.perf_counter() + 0.3
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    time.sleep(0.2)  # the threads of one library spin for a while, and would slow the next
    return statistics.median(times)


def gemm_rate(dtype, n=1536):
    a, out = np.ones((n, n), dtype), np.empty((n, n), dtype)
    return 2 * n**3 / seconds(lambda: np.matmul(a, a, out=out))


def bandwidth(size):
    """In bytes read and written, of a copy that touches `size` of them, and so stays in the same level of cache."""
    cores, size = os.cpu_count(), max(size, SMALLEST_COPY)
    pairs, repeats = np.ones((cores, 2, size // cores // 2), np.uint8), MAIN_MEMORY // size + 1

    def copy(pair):
        for _ in range(repeats):
            np.copyto(*pair)

    with ThreadPoolExecutor(cores) as pool:
        return max(repeats * size / seconds(lambda: [*pool.map(copy, pairs)]) for _ in range(2))


def operations(graph):
    total = 0
    for node in graph.nodes:
        name, entries = node.primitive.name, math.prod(node.outputs[0].type.shape)
        if name == "matmul":
            total += 2 * entries * node.inputs[0].type.shape[-1]
        elif name in ("sum", "max", "min"):
            total += math.prod(node.inputs[0].type.shape)
        elif node.primitive.pointwise:
            total += entries
        total += node.params.get("length", 1) * sum(map(operations, node.subgraphs()))
    return total


def rows():
    for kind in GATES:
        for size in SIZES:
            steps, batch, inputs, hidden = map(int, size.split(","))
            rng = np.random.default_rng(0)
            cell, xs = getattr(fg.nn, kind).init(rng, inputs, hidden), rng.normal(size=(steps, batch, inputs))
            gradient = fg.grad(lambda cell, xs=xs.astype("f4"): np.sum(cell(xs)[0] ** 2))  # noqa: B008
            yield f"{kind} {size}", gradient, (cell,)
    for name, build in WORKLOADS.items():
        function, arguments = build(np, fg)
        yield name, fg.jit(function), arguments


def main(names):
    print(f"main memory {bandwidth(MAIN_MEMORY) / 1e9:.0f} GB/s")
    for name, function, arguments in rows():
        if names and name not in names:
            continue
        arrays = fg.tree.leaves([arguments, function(*arguments)])
        # Taking turns gives both the same share of a machine whose speed drifts.
        turns = [(gemm_rate(arrays[0].dtype), seconds(lambda: function(*arguments))) for _ in range(ROUNDS)]  # noqa: B023
        rate, taken = max(rate for rate, _ in turns), min(taken for _, taken in turns)
        arithmetic = operations(fg.make_graph(function)(*arguments)._graph) / rate
        size = sum(x.nbytes for x in arrays)
        bound, by = max((arithmetic, "arithmetic"), (size / bandwidth(size), "memory"))
        print(
            f"{name:20} {taken * 1e3:8.3f} ms, bound {bound * 1e3:8.3f} ms by {by:10} {bound / taken:4.0%}"
            f"  ({arrays[0].dtype} products at {rate / 1e9:.0f} GFLOP/s)"
        )


if __name__ == "__main__":
    main(sys.argv[1:])

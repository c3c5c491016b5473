"""The gradient through sparse assembly and `spsolve`, over the time of the plain function. It needs no other library.

Each call gets new parameters, so that none finds the last one's factorisation. `--cpu` counts CPU time, for a busy
machine.
"""

import argparse
import time

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

import funcgrad as fg


def finite_elements(corners, element, fixed, size):
    """The compliance of a mesh, as a function of each element's stiffness."""
    width = corners.shape[1]
    rows, columns = np.repeat(corners, width, 1).ravel(), np.tile(corners, width).ravel()
    free, load = np.setdiff1d(np.arange(size), fixed), np.ones(size)

    def compliance(stiffness):
        entries = (stiffness[:, None] * element.ravel()).ravel()
        matrix = sparse.coo_matrix((entries, (rows, columns)), shape=(size, size)).tocsc()
        return load[free] @ spsolve(matrix[free, :][:, free], load[free])

    return compliance, len(corners)


def heat(n=100):
    """Bilinear elements on a square, held along one side."""
    nodes = np.arange((n + 1) * n).reshape(n + 1, n)
    corners = np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], -1).reshape(-1, 4)
    element = np.array([[4, -1, -2, -1], [-1, 4, -1, -2], [-2, -1, 4, -1], [-1, -2, -1, 4]]) / 6
    return finite_elements(corners, element, nodes[0], nodes.size)


def network(n=100):
    """A square grid of resistors, which has the five-point stencil."""
    nodes = np.arange((n + 1) * n).reshape(n + 1, n)
    ends = [np.stack(pair, -1).reshape(-1, 2) for pair in ((nodes[:-1], nodes[1:]), (nodes[:, :-1], nodes[:, 1:]))]
    return finite_elements(np.concatenate(ends), np.array([[1.0, -1], [-1, 1]]), nodes[0], nodes.size)


def stencil(n=100):
    """A constant Laplacian, with a traced diagonal."""
    line = sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n))
    laplacian, source = sparse.kronsum(line, line, format="csc"), np.ones(n * n)
    return lambda decay: np.sum(spsolve(laplacian + sparse.diags(decay), source) ** 2), n * n


def rod(n=10_000):
    """A tridiagonal matrix, whose factorisation costs least beside the rest."""

    def total(k):
        return np.sum(spsolve(sparse.diags([k[:-1] + k[1:], -k[1:-1], -k[1:-1]], [0, 1, -1], format="csc"), np.ones(n)))

    return total, n + 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--repeats", type=int, default=15)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    clock = time.process_time if options.cpu else time.perf_counter
    print("| 10,000 unknowns | plain, ms | `grad` | `jit(grad)` |\n|---|--:|--:|--:|")
    for problem in (heat, network, stencil, rod):
        f, size = problem()
        runs = f, fg.grad(fg.adapt(f)), fg.jit(fg.grad(fg.adapt(f)))
        best = np.full(len(runs), np.inf)
        for _ in range(1 + options.repeats):
            for i, run in enumerate(runs):
                x = rng.uniform(1, 2, size)
                start = clock()
                run(x)
                best[i] = min(best[i], clock() - start)
        print(f"| {problem.__name__} | {1e3 * best[0]:.1f} | {best[1] / best[0]:.2f} | {best[2] / best[0]:.2f} |")


if __name__ == "__main__":
    main()

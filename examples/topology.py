"""Find the stiffest cantilever that a given amount of material makes. The model is ordinary SciPy code.

The gradient goes through a density filter, the assembly of the stiffness matrix and the sparse solve.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter
from scipy.optimize import brentq
from scipy.sparse import coo_matrix
from scipy.sparse.linalg import spsolve

import funcgrad as fg

FILL, POISSON, PENALTY, VOID, MOVE = 0.4, 0.3, 3, 1e-6, 0.15


def element_stiffness():
    """Of a unit square in plane stress, by Gauss's rule of two by two points."""
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    hooke = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]]) / (1 - POISSON**2)
    total = np.zeros((8, 8))
    for point in corners / np.sqrt(3):
        dx, dy = (corners * (1 + corners * point)[:, ::-1] / 2).T
        strain = np.zeros((3, 8))
        strain[0, ::2], strain[1, 1::2], strain[2, ::2], strain[2, 1::2] = dx, dy, dy, dx
        total += strain.T @ hooke @ strain / 4
    return total


class Cantilever:
    """A grid of squares that is clamped on the left, and pulled down in the middle of its right edge."""

    def __init__(self, height, width):
        nodes = np.arange((height + 1) * (width + 1)).reshape(height + 1, width + 1)
        corners = np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], -1)
        dofs = (2 * corners[..., None] + [0, 1]).reshape(-1, 8)
        self.rows, self.columns = np.repeat(dofs, 8, 1).ravel(), np.tile(dofs, 8).ravel()
        self.free = (2 * nodes[:, 1:, None] + [0, 1]).ravel()
        self.load = np.zeros(2 * nodes.size)
        self.load[2 * nodes[height // 2, -1] + 1] = -1
        self.element = element_stiffness()

    def density(self, design):
        return gaussian_filter(design, sigma=1.0)

    def compliance(self, design):
        modulus = VOID + self.density(design) ** PENALTY  # grey material is poor value, so the design turns crisp
        entries = np.outer(modulus, self.element).ravel()
        stiffness = coo_matrix((entries, (self.rows, self.columns))).tocsc()
        displacement = spsolve(stiffness[self.free, :][:, self.free], self.load[self.free])
        return self.load[self.free] @ displacement


def improved(design, slope):
    """The optimality criteria's step: material moves to where it stiffens most, at the price that keeps its amount."""

    def at(log_price):
        wanted = design * np.sqrt(np.maximum(-slope, 0) / np.exp(log_price))
        return np.clip(wanted, np.maximum(design - MOVE, 1e-3), np.minimum(design + MOVE, 1))

    return at(brentq(lambda log_price: at(log_price).mean() - FILL, -60, 60))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a coarse grid and few steps")
    parser.add_argument("--plot", default="topology.png", help="where to save the picture")
    options = parser.parse_args(argv)
    shape, steps = ((16, 32), 20) if options.quick else ((50, 100), 60)
    beam, design, history = Cantilever(*shape), np.full(shape, FILL), []

    objective = fg.jit(fg.value_and_grad(fg.adapt(beam.compliance)))
    for _ in range(steps):
        value, slope = objective(design)
        history.append(value)
        design = improved(design, slope)
    print(f"unknowns: {beam.free.size}")
    print(f"compliance, first and last: {history[0]:.1f} {beam.compliance(design):.1f}")
    print(f"share of material: {beam.density(design).mean():.3f}")

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    picture, curve = figure.subplots(1, 2, width_ratios=(2, 1))
    picture.imshow(beam.density(design), cmap="gray_r", vmin=0, vmax=1, origin="lower")
    picture.set(title="Clamped on the left, loaded on the right", xticks=[], yticks=[])
    curve.semilogy(history)
    curve.set(title="Compliance", xlabel="step")
    figure.savefig(options.plot, dpi=120)
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    main()

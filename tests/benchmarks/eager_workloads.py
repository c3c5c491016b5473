"""Programs outside the suite whose uncompiled gradients are held to autograd's, in the form of workloads.py."""

import numpy
from workloads import normal


def gather(np, tx):
    """Word embeddings, read with repeats."""

    def loss(table, words, contexts):
        return np.mean(np.tanh(np.sum(table[words][:, None, :] * table[contexts], axis=-1)))

    rng = numpy.random.default_rng(0)
    ids = rng.integers(0, 10_000, 2048), rng.integers(0, 10_000, (2048, 6))
    return tx.value_and_grad(loss), (normal(10_000, 48, scale=0.2), *ids)


def springs(np, tx):
    """A graph's energy, whose gradient scatters every edge's force to its two ends."""

    def energy(x, first, second):
        return np.sum((np.sqrt(np.sum((x[first] - x[second]) ** 2, axis=1) + 1e-3) - 1) ** 2)

    return tx.value_and_grad(energy), (normal(5000, 3), *numpy.random.default_rng(0).integers(0, 5000, (2, 40_000)))


def einsum(np, tx):
    def loss(p, x):
        hidden = np.tanh(np.einsum("bti,hid->bhtd", x, p[0]))
        return np.sum(np.einsum("bhtd,bhsd->bts", hidden, hidden * p[1]) ** 2)

    return tx.value_and_grad(loss), ((normal(4, 32, 16, scale=0.2), normal(16)), normal(8, 48, 32))


def cholesky(np, tx):
    """A Gaussian process's likelihood."""

    def loss(p, distances, y):
        factor = np.linalg.cholesky(np.exp(p[0] - np.exp(p[1]) * distances) + np.exp(p[2]) * numpy.eye(len(y)))
        return 0.5 * np.sum(np.linalg.solve(factor, y) ** 2) + np.sum(np.log(np.diag(factor)))

    return tx.value_and_grad(loss), (numpy.zeros(3), (normal(300)[:, None] - normal(300)) ** 2, normal(300, 1))


def solve(np, tx):
    """Ridge regression with a weight for each row, scored on other rows."""

    def loss(weights, x, y):
        fit = np.linalg.solve((x[:600].T * weights) @ x[:600] + numpy.eye(200), (x[:600].T * weights) @ y[:600])
        return np.sum((x[600:] @ fit - y[600:]) ** 2)

    return tx.value_and_grad(loss), (numpy.ones(600), normal(800, 200), normal(800, 4))


def chain(np, tx):
    """Many steps on arrays that are neither small nor large."""

    def loss(u):
        v = 0 * u
        for _ in range(40):
            v = 0.99 * v - 0.05 * (u + u * u * u)
            u = u + 0.05 * v / (1 + v * v)
        return np.sum(u * u)

    return tx.value_and_grad(loss), (normal(10_000),)


WORKLOADS = {build.__name__: build for build in (gather, springs, einsum, cholesky, solve, chain)}
EAGER = list(WORKLOADS)

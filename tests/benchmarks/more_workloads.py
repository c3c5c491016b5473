"""Programs of other kinds than those in workloads.py, in the same form and held to the same targets."""

import itertools

import numpy

WORKLOADS = {}
EAGER = []


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def normal(*shape, dtype="f8", scale=1.0):
    return (scale * numpy.random.default_rng([1, *shape]).normal(size=shape)).astype(dtype)


def log_sum_exp(np, x, axis):
    top = np.max(x, axis=axis, keepdims=True)
    return np.log(np.sum(np.exp(x - top), axis=axis)) + np.squeeze(top, axis)


@workload
def mixture(np, tx):
    def loss(p, x):
        logits, means, log_scales = p
        z = (x[:, None, :] - means) * np.exp(-log_scales)
        return -np.mean(log_sum_exp(np, logits - np.sum(0.5 * z * z + log_scales, axis=-1), -1))

    return tx.value_and_grad(loss), ((normal(11), normal(11, 6), normal(11, 6, scale=0.1)), normal(5003, 6))


@workload
def embedding(np, tx):
    def loss(table, words, contexts):
        scores = np.sum(table[words][:, None, :] * table[contexts], axis=-1)
        return np.mean(np.logaddexp(0, -scores[:, 0])) + np.mean(np.logaddexp(0, scores[:, 1:]))

    rng = numpy.random.default_rng(0)
    ids = rng.integers(0, 10_000, 2048), rng.integers(0, 10_000, (2048, 6))
    return tx.value_and_grad(loss), (normal(10_000, 48, dtype="f4", scale=0.2), *ids)


@workload
def stencil_3d(np, tx):
    def energy(u, source):
        inner = u[1:-1, 1:-1, 1:-1]
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        return np.sum((around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * inner + inner**3 - source) ** 2)

    return tx.value_and_grad(energy), (normal(61, 67, 71), normal(59, 65, 69))


@workload
def many_carries(np, tx):
    """A chain of 36 compartments, each a scalar of its own."""

    def loss(rates, inflow):
        def step(levels, x):
            flows = [x, *(rates[i] * level / (1 + level * level) for i, level in enumerate(levels))]
            levels = [level + 0.1 * (flows[i] - flows[i + 1]) for i, level in enumerate(levels)]
            return levels, flows[-1]

        return np.sum(tx.scan(step, [numpy.float64(0.1)] * 36, inflow)[1] ** 2)

    return tx.value_and_grad(loss), (1 + normal(36, scale=0.1), 0.2 + normal(1500, scale=0.05))


@workload
def simulations(np, tx):
    """The sensitivities of many driven pendulums."""

    def miss(p, drive):
        def step(state, force):
            angle, speed = state
            speed = speed + 0.02 * (force - p[0] * np.sin(angle) - p[1] * speed)
            return (angle + 0.02 * speed, speed), None

        return (tx.scan(step, (p[2], p[3]), drive)[0][0] - 1) ** 2

    return tx.vmap(tx.grad(miss), in_axes=(0, None)), (1 + normal(301, 4, scale=0.2), normal(400))


@workload
def hidden_markov(np, tx):
    def loss(p, observed):
        logits, means = p
        moves = logits - log_sum_exp(np, logits, 1)[:, None]

        def step(belief, y):
            return log_sum_exp(np, belief[:, None] + moves, 0) - 0.5 * (y - means) ** 2, None

        return -log_sum_exp(np, tx.scan(step, numpy.zeros(13), observed)[0], 0)

    return tx.value_and_grad(loss), ((normal(13, 13), normal(13)), normal(1000))


@workload
def odd_mlp(np, tx):
    def loss(layers, x, y):
        for w, b in layers:
            x = np.tanh(x @ w + b)
        return np.mean((x - y) ** 2)

    sizes = (37, 101, 53, 7)
    layers = [(normal(m, n, scale=m**-0.5), normal(n)) for m, n in itertools.pairwise(sizes)]
    return tx.value_and_grad(loss), (layers, normal(211, 37), normal(211, 7))


@workload
def small_gaussians(np, tx):
    """A likelihood with a 3 by 3 covariance of its own at each point."""

    def loss(roots, x):
        covariance = np.einsum("nik,njk->nij", roots, roots) + numpy.eye(3)
        factor = np.linalg.cholesky(covariance)
        z = np.linalg.solve(factor, x[..., None])
        return 0.5 * np.sum(z * z) + np.sum(np.log(np.diagonal(factor, axis1=1, axis2=2)))

    return tx.value_and_grad(loss), (normal(1009, 3, 3), normal(1009, 3))

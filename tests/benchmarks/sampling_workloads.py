"""Samplers that draw inside their compiled loops, in the form of workloads.py. `tx.random` is each library's module.

They use only the draws that both libraries make alike, so their results are compared too.
"""

import numpy

WORKLOADS = {}
EAGER = []
KEY = numpy.array([0, 7], numpy.uint32)


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def normal(*shape):
    return numpy.random.default_rng([2, *shape]).normal(size=shape)


def metropolis_chain(np, tx, steps):
    def log_density(x):
        return -0.5 * np.sum(x**2) - np.sum(np.log1p((x[1:] - x[:-1]) ** 2))

    def step(state, _):
        key, x, density = state
        key, move, accept = tx.random.split(key, 3)
        proposal = x + 0.4 * tx.random.normal(move, x.shape)
        proposed = log_density(proposal)
        taken = np.log(tx.random.uniform(accept)) < proposed - density
        x = np.where(taken, proposal, x)
        return (key, x, np.where(taken, proposed, density)), x

    return lambda key, x: tx.scan(step, (key, x, log_density(x)), None, length=steps)[1]


@workload
def metropolis(np, tx):
    return metropolis_chain(np, tx, 10_000), (KEY, normal(10))


@workload
def metropolis_chains(np, tx):
    chain = metropolis_chain(np, tx, 1000)
    return lambda key, xs: tx.vmap(chain)(tx.random.split(key, len(xs)), xs), (KEY, normal(64, 5))


@workload
def hamiltonian(np, tx):
    def run(key, w, x, y):
        def energy(w):
            return np.sum(np.logaddexp(0, -y * (x @ w))) + 0.5 * np.sum(w**2)

        def leapfrog(state, _):
            w, p = state
            p = p - 0.05 * tx.grad(energy)(w + 0.025 * p)
            return (w + 0.025 * (p + state[1]), p), None

        def step(w, key):
            kick, accept = tx.random.split(key)
            p = tx.random.normal(kick, w.shape)
            (v, q), _ = tx.scan(leapfrog, (w, p), None, length=10)
            gain = energy(w) - energy(v) + 0.5 * np.sum(p**2 - q**2)
            w = np.where(np.log(tx.random.uniform(accept)) < gain, v, w)
            return w, w

        return tx.scan(step, w, tx.random.split(key, 300))[1]

    return run, (KEY, numpy.zeros(8), normal(200, 8), numpy.sign(normal(200)))


@workload
def particle_filter(np, tx):
    """Stochastic volatility, with systematic resampling."""

    def run(key, returns, count=1000):
        def step(state, y):
            key, x = state
            key, move, resample = tx.random.split(key, 3)
            x = 0.95 * x + 0.3 * tx.random.normal(move, x.shape)
            sums = np.cumsum(np.exp(-0.5 * (x + y**2 * np.exp(-x))))
            marks = (numpy.arange(count) + tx.random.uniform(resample)) / count * sums[-1]
            return (key, x[np.searchsorted(sums, marks)]), np.log(sums[-1] / count)

        return tx.scan(step, (key, numpy.zeros(count)), returns)[1]

    return run, (KEY, normal(200))


@workload
def option_greeks(np, tx):
    """The slopes of an Asian option's price, through 2,000 simulated paths."""

    def price(parameters, key):
        def step(spot, key):
            shock = parameters[1] * 0.1 * tx.random.normal(key, spot.shape)
            spot = spot * np.exp(0.01 * (parameters[0] - parameters[1] ** 2 / 2) + shock)
            return spot, spot

        paths = tx.scan(step, numpy.ones(2000), tx.random.split(key, 100))[1]
        return np.mean(np.maximum(np.mean(paths, axis=0) - 1, 0))

    return tx.value_and_grad(price), (numpy.array([0.03, 0.2]), KEY)

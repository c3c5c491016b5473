"""More research programs, of other kinds than those of research.py and in its format."""

import runpy
from pathlib import Path

import numpy

_research = runpy.run_path(str(Path(__file__).with_name("research.py")))
kit, normal, uniform, integers, dense, mlp = map(
    _research.get, ["kit", "normal", "uniform", "integers", "dense", "mlp"]
)

WORKLOADS = {}
EAGER = []


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


@workload
def gp_600(np, tx):
    """The marginal likelihood of a Matérn process with a length scale for each input."""
    k = kit(np)

    def loss(p, x, y):
        z = x * np.exp(-p[:4])
        r = np.sqrt(3 * np.sum((z[:, None] - z[None]) ** 2, -1) + 1e-12)
        factor = np.linalg.cholesky(np.exp(p[4]) * (1 + r) * np.exp(-r) + np.exp(p[5]) * np.eye(len(y)))
        white = k.linalg.solve_triangular(factor, y, lower=True)
        return 0.5 * white @ white + np.sum(np.log(np.diag(factor)))

    return tx.value_and_grad(loss), (numpy.array([0.0, 0.1, 0.2, 0.3, 0.0, -2.0]), normal(600, 4), normal(600))


@workload
def sparse_gp(np, tx):
    """Titsias' bound with 100 inducing points, differentiated in their places."""
    k = kit(np)

    def kernel(a, b):
        return np.exp(-0.5 * (np.sum(a**2, 1)[:, None] + np.sum(b**2, 1) - 2 * a @ b.T))

    def loss(z, x, y):
        a = k.linalg.solve_triangular(np.linalg.cholesky(kernel(z, z) + 1e-3 * np.eye(100)), kernel(z, x), lower=True)
        b = np.eye(100) + 10 * a @ a.T
        c = a @ y
        return 0.5 * np.linalg.slogdet(b)[1] - 50 * c @ np.linalg.solve(b, c) - 5 * np.sum(a**2)

    return tx.value_and_grad(loss), (normal(100, 3), normal(2000, 3), normal(2000))


@workload
def kuramoto_sivashinsky(np, tx):
    """400 semi-implicit spectral steps on 128 points."""
    waves = numpy.arange(65) / 16.0

    def loss(u, target):
        def step(v, _):
            advection = -0.5j * waves * np.fft.rfft(np.fft.irfft(v) ** 2)
            return (v + 0.02 * advection) / (1 - 0.02 * (waves**2 - waves**4)), None

        return np.sum((np.fft.irfft(tx.scan(step, np.fft.rfft(u), None, length=400)[0]) - target) ** 2)

    return tx.value_and_grad(loss), (normal(128, scale=0.3), normal(128, seed=1))


@workload
def wave_packet(np, tx):
    """The split-step method on a 64 by 64 grid, differentiated in the potential."""
    waves = 2 * numpy.pi * numpy.fft.fftfreq(64)
    kinetic = numpy.exp(-0.05j * (waves[:, None] ** 2 + waves**2))

    def loss(potential, start, window):
        def step(psi, _):
            psi = psi * np.exp(-0.1j * (potential + np.abs(psi) ** 2))
            return np.fft.ifft2(kinetic * np.fft.fft2(psi)), None

        return np.sum(window * np.abs(tx.scan(step, start + 0j, None, length=40)[0]) ** 2)

    return tx.value_and_grad(loss), (normal(64, 64), normal(64, 64, scale=0.3, seed=1), uniform(64, 64))


@workload
def zero_inflated_counts(np, tx):
    """A negative binomial regression with extra zeros and an effect for each group."""
    k = kit(np)

    def loss(p, x, group, y):
        weights, effects, dispersion, inflation = p
        mean, r = np.exp(x @ weights + effects[group]), np.exp(dispersion)
        counts = k.special.gammaln(y + r) - k.special.gammaln(r) - k.special.gammaln(y + 1)
        counts = counts + r * np.log(r / (r + mean)) + k.special.xlogy(y, mean / (r + mean))
        counts = counts + k.special.log_ndtr(-x @ inflation)
        return -np.sum(np.where(y == 0, np.logaddexp(counts, k.special.log_ndtr(x @ inflation)), counts))

    p = normal(8, scale=0.2), normal(200, scale=0.2), numpy.array(0.5), normal(8, scale=0.2, seed=1)
    return tx.value_and_grad(loss), (p, normal(20_000, 8), integers(200, 20_000), integers(6, 20_000) * 1.0)


@workload
def ctc(np, tx):
    """Connectionist temporal classification: 16 utterances of 150 frames and 30 labels."""
    k = kit(np)

    def one(logits, labels):
        path = np.stack([0 * labels, labels], 1).reshape(-1)
        scores = k.nn.log_softmax(logits)[:, path]
        may_skip = np.concatenate([np.zeros(2, bool), (path[2:] != path[:-2]) & (path[2:] != 0)])

        def step(alpha, score):
            padded = np.concatenate([np.full(2, -1e4, "f4"), alpha])
            return score + np.logaddexp(np.logaddexp(alpha, padded[1:-1]), np.where(may_skip, padded[:-2], -1e4)), None

        return -tx.scan(step, np.where(np.arange(60) < 2, scores[0], -1e4), scores[1:])[0][-1]

    def loss(logits, labels):
        return np.mean(tx.vmap(one)(logits, labels))

    return tx.value_and_grad(loss), (normal(16, 150, 40, dtype="f4"), 1 + integers(39, 16, 30))


@workload
def levenberg_marquardt(np, tx):
    """30 damped Gauss-Newton steps that fit eight Gaussian peaks to 400 points."""
    k = kit(np)

    def fit(p, t, y):
        def residual(p):
            height, centre, width = p.reshape(3, 8)
            return np.exp(-(((t[:, None] - centre) / width) ** 2)) @ height - y

        def step(state, _):
            p, damping = state
            r, jacobian = residual(p), k.jacfwd(residual)(p)
            trial = p - np.linalg.solve(jacobian.T @ jacobian + damping * np.eye(24), jacobian.T @ r)
            better = np.sum(residual(trial) ** 2) < r @ r
            return (np.where(better, trial, p), np.where(better, 0.9, 2.0) * damping), r @ r

        return tx.scan(step, (p, np.asarray(10.0)), None, length=30)[1]

    t, centres = numpy.linspace(0, 8, 400), numpy.arange(8) + 0.5
    y = numpy.exp(-(((t[:, None] - centres) / 0.3) ** 2)) @ (1 + uniform(8)) + normal(400, scale=0.05)
    return fit, (numpy.concatenate([numpy.ones(8), centres + 0.1, numpy.full(8, 0.4)]), t, y)


@workload
def shampoo(np, tx):
    """Ten steps of an optimiser that preconditions with inverse fourth roots."""

    def inverse_root(m):
        values, vectors = np.linalg.eigh(m)
        return vectors * values**-0.25 @ vectors.T

    def train(w, x, y):
        def step(state, _):
            w, left, right = state
            g = tx.grad(lambda w: np.mean((np.tanh(x @ w) - y) ** 2))(w)
            left, right = left + g @ g.T, right + g.T @ g
            return (w - 0.1 * inverse_root(left) @ g @ inverse_root(right), left, right), None

        return tx.scan(step, (w, 1e-3 * np.eye(32), 1e-3 * np.eye(16)), None, length=10)[0][0]

    return train, (normal(32, 16, scale=0.2), normal(512, 32), uniform(512, 16))


@workload
def particle_filter(np, tx):
    """Stochastic volatility with 500 particles and systematic resampling, over 200 days."""
    k = kit(np)

    def loss(p, returns, noise, offsets):
        def step(h, day):
            y, z, u = day
            h = p[0] + p[1] * (h - p[0]) + p[2] * z
            logs = -0.5 * (h + y**2 * np.exp(-h))
            total = k.logsumexp(logs)
            ancestors = np.searchsorted(np.cumsum(np.exp(logs - total)), (u + np.arange(500)) / 500)
            return h[np.minimum(ancestors, 499)], total

        return -np.sum(tx.scan(step, np.zeros(500), (returns, noise, offsets))[1])

    return tx.value_and_grad(loss), (numpy.array([-0.3, 0.9, 0.3]), normal(200), normal(200, 500), uniform(200))


@workload
def spline_flow(np, tx):
    """Four coupling layers with piecewise linear splines of 16 bins."""
    k = kit(np)

    def loss(layers, x):
        total = 0.0
        for net in layers:
            kept, moved = x[:, :4], x[:, 4:]
            heights = k.nn.softmax(mlp(np, net, kept).reshape(-1, 4, 16))
            below = np.cumsum(heights, -1) - heights
            bins = np.clip(np.floor(16 * moved), 0, 15).astype(int)[..., None]
            height, start = (np.take_along_axis(a, bins, -1)[..., 0] for a in (heights, below))
            x = np.concatenate([start + height * (16 * moved - bins[..., 0]), kept], 1)
            total = total + np.sum(np.log(16 * height))
        return -total / len(x)

    return tx.value_and_grad(loss), ([dense([4, 64, 64]) for _ in range(4)], uniform(512, 8))

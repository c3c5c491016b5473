"""The programs on which funcgrad's speed is stated.

Each builder takes an array namespace `np` and a transform namespace `tx` (with `scan`, `grad`,
`vmap`, `hessian` and `value_and_grad`) and returns `(function, arguments)`, so one text runs on
funcgrad, JAX and autograd. The function returns derivatives; the runner adds `jit`.
"""

import itertools

import numpy

WORKLOADS = {}
EAGER = ["small_call", "small_ops", "rosenbrock", "logistic", "mlp", "attention", "n_body"]  # timed without jit too


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def normal(*shape, dtype="f8", scale=1.0):
    return (scale * numpy.random.default_rng([0, *shape]).normal(size=shape)).astype(dtype)


def mlp_loss(np, layers, x, onehot):
    for w, b in layers[:-1]:
        x = np.tanh(x @ w + b)
    z = x @ layers[-1][0] + layers[-1][1]
    z = z - np.max(z, axis=-1, keepdims=True)
    return -np.sum(onehot * (z - np.log(np.sum(np.exp(z), axis=-1, keepdims=True))))


def mlp_arguments(sizes, batch):
    layers = [
        (normal(m, n, dtype="f4", scale=m**-0.5), normal(n, dtype="f4", scale=0.1))
        for m, n in itertools.pairwise(sizes)
    ]
    onehot = numpy.eye(sizes[-1], dtype="f4")[numpy.arange(batch) % sizes[-1]]
    return layers, normal(batch, sizes[0], dtype="f4"), onehot


def rosenbrock_value(np, x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@workload
def small_call(np, tx):
    return tx.value_and_grad(lambda x: rosenbrock_value(np, x)), (normal(10),)


@workload
def small_ops(np, tx):
    def loss(x):
        for _ in range(50):
            x = x + 0.02 * (np.sin(x) - np.tanh(x) * np.cos(x))
        return np.sum(x) + np.sum(x * x)

    return tx.value_and_grad(loss), (normal(8),)


@workload
def rosenbrock(np, tx):
    return tx.value_and_grad(lambda x: rosenbrock_value(np, x)), (normal(1_000_000),)


@workload
def logistic(np, tx):
    def loss(w, x, y):
        return np.mean(np.logaddexp(0, -y * (x @ w))) + 1e-3 * np.sum(w * w)

    return tx.value_and_grad(loss), (normal(100, scale=0.1), normal(20_000, 100), numpy.sign(normal(20_000)))


@workload
def mlp(np, tx):
    return tx.value_and_grad(lambda *a: mlp_loss(np, *a)), mlp_arguments((784, 256, 256, 10), 128)


@workload
def per_example(np, tx):
    gradient = tx.grad(lambda *a: mlp_loss(np, *a))
    return tx.vmap(gradient, in_axes=(None, 0, 0)), mlp_arguments((32, 64, 10), 256)


@workload
def attention(np, tx):
    def loss(w, x):
        q, k, v = x @ w[0], x @ w[1], x @ w[2]
        scores = q @ np.swapaxes(k, -1, -2) / 8
        weights = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
        y = x + (weights / np.sum(weights, axis=-1, keepdims=True)) @ v
        y = y - np.mean(y, axis=-1, keepdims=True)
        return np.sum(x * y / np.sqrt(np.mean(y * y, axis=-1, keepdims=True) + 1e-5))

    return tx.value_and_grad(loss), (normal(3, 64, 64, dtype="f4", scale=0.125), normal(16, 128, 64, dtype="f4"))


@workload
def n_body(np, tx):
    def energy(x):
        r2 = np.sum((x[:, None, :] - x[None, :, :]) ** 2, axis=-1) + 0.5
        return np.sum(r2**-6 - r2**-3)

    return tx.value_and_grad(energy), (normal(512, 3, scale=3),)


@workload
def hessian(np, tx):
    def loss(w, x):
        return np.sum(np.log1p(np.exp(np.tanh(x * w) @ w)))

    return tx.hessian(loss), (normal(40, scale=0.3), normal(200, 40))


@workload
def garch(np, tx):
    def loss(p, returns):
        def step(variance, r):
            return p[0] + p[1] * r * r + p[2] * variance, np.log(variance) + r * r / variance

        return np.sum(tx.scan(step, numpy.float64(1), returns)[1])

    return tx.value_and_grad(loss), (numpy.array([0.1, 0.1, 0.8]), normal(5000))


@workload
def ode(np, tx):
    def loss(p, observed):
        def rate(u):
            return np.stack([u[0] * (p[0] - p[1] * u[1]), u[1] * (p[2] * u[0] - p[3])])

        def step(u, target, h=0.005):
            a = rate(u)
            b = rate(u + h / 2 * a)
            c = rate(u + h / 2 * b)
            d = rate(u + h * c)
            u = u + h / 6 * (a + 2 * b + 2 * c + d)
            return u, np.sum((u - target) ** 2)

        return np.sum(tx.scan(step, numpy.ones(2), observed)[1])

    return tx.value_and_grad(loss), (numpy.array([1.5, 1.0, 1.0, 3.0]), 2 + normal(2000, 2))


@workload
def kalman(np, tx):
    def loss(model, observed):
        a, c = model

        def step(belief, y):
            mean, cov = a @ belief[0], a @ belief[1] @ a.T + 0.1 * numpy.eye(4)
            s, error = c @ cov @ c.T + numpy.eye(2), y - c @ mean
            gain = np.linalg.solve(s, c @ cov).T
            cost = error @ np.linalg.solve(s, error) + np.linalg.slogdet(s)[1]
            return (mean + gain @ error, cov - gain @ c @ cov), cost

        return np.sum(tx.scan(step, (numpy.zeros(4), numpy.eye(4)), observed)[1])

    return tx.value_and_grad(loss), ((normal(4, 4, scale=0.3), normal(2, 4)), normal(1000, 2))


@workload
def heat(np, tx):
    def loss(conductivity, u):
        def step(u, _):
            around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
            return u + conductivity * (around - 4 * u), None

        return np.sum(tx.scan(step, u, None, length=100)[0] ** 2)

    return tx.value_and_grad(loss), (0.1 + normal(128, 128, scale=0.01), normal(128, 128))


@workload
def own_lstm(np, tx):
    """An LSTM as a researcher writes it with scan: the same sizes as the middle built-in row."""

    def sigmoid(x):
        return 0.5 * np.tanh(0.5 * x) + 0.5

    def loss(p, xs):
        def step(state, x):
            i, f, g, o = np.split(x @ p[0] + state[0] @ p[1] + p[2], 4, axis=-1)
            c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
            return (h, c), h

        zeros = numpy.zeros((32, 128), "f4")
        return np.sum(tx.scan(step, (zeros, zeros), xs)[1] ** 2)

    p = [normal(*shape, dtype="f4", scale=0.09) for shape in ((64, 512), (128, 512), (512,))]
    return tx.value_and_grad(loss), (p, normal(100, 32, 64, dtype="f4"))

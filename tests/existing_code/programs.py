"""Objectives written in ordinary NumPy and SciPy, with no thought of differentiation.

f, x0 = PROGRAMS[name]()     # f(x0) is a float; x0 is a float64 array or a tree of them
PROGRAMS[name].needs         # the idioms it uses that NumPy's protocols cannot see
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, special, stats

PROGRAMS = {}


def program(needs=()):
    def register(make):
        make.needs = tuple(needs)
        PROGRAMS[make.__name__] = make
        return make

    return register


@program()
def gp_marginal():
    """Negative log marginal likelihood of a Gaussian process with an ARD kernel."""
    rng = np.random.default_rng(0)
    n = 20
    X = rng.uniform(-2, 2, (n, 2))
    y = np.sin(X[:, 0]) * np.cos(X[:, 1]) + 0.1 * rng.standard_normal(n)

    def f(p):
        Z = X / np.exp(p["log_ell"])
        sq = np.sum((Z[:, None, :] - Z[None, :, :]) ** 2, axis=-1)
        K = np.exp(2 * p["log_sf"]) * np.exp(-0.5 * sq) + np.exp(2 * p["log_sn"]) * np.eye(n)
        L = np.linalg.cholesky(K)
        alpha = np.linalg.solve(L.T, np.linalg.solve(L, y))
        return 0.5 * y @ alpha + np.sum(np.log(np.diag(L))) + 0.5 * n * np.log(2 * np.pi)

    return f, {"log_ell": np.array([0.1, -0.2]), "log_sf": np.array(0.2), "log_sn": np.array(-1.2)}


@program()
def kalman():
    """Kalman filter negative log likelihood, skipping missing observations."""
    rng = np.random.default_rng(1)
    H = np.array([[1.0, 0.0], [0.5, 1.0]])
    ys = 0.5 * np.cumsum(rng.standard_normal((20, 2)), axis=0)
    ys[[4, 11]] = np.nan

    def f(params):
        F, log_q, log_r = params
        Q, R = np.diag(np.exp(log_q)), np.diag(np.exp(log_r))
        m, P = np.zeros(2), np.eye(2)
        nll = 0.0
        for y in ys:
            m = F @ m
            P = F @ P @ F.T + Q
            if np.isnan(y).any():
                continue
            v = y - H @ m
            S = H @ P @ H.T + R
            K = P @ H.T @ np.linalg.inv(S)
            m += K @ v
            P -= K @ S @ K.T
            nll += 0.5 * (np.linalg.slogdet(S)[1] + v @ np.linalg.solve(S, v))
        return nll

    return f, (np.array([[0.9, 0.1], [-0.1, 0.8]]), np.array([-1.0, -1.5]), np.array([-0.5, -0.8]))


@program()
def heat_2d():
    """Recover the initial temperature and the diffusivity of a plate from its final state."""
    rng = np.random.default_rng(3)
    target = rng.uniform(0, 1, (6, 6))

    def f(params):
        u0, kappa = params
        u = u0.copy()
        inner = u[1:-1, 1:-1]
        for _ in range(10):
            u[0, :] = 1.0
            u[-1, :] = u[-2, :]
            inner += kappa * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner)
        return np.mean((u - target) ** 2) + 0.01 * np.sum(np.diff(u0, axis=0) ** 2)

    return f, (rng.uniform(0, 1, (6, 6)), np.array(0.1))


@program()
def lennard_jones():
    """Lennard-Jones energy of eight atoms in a periodic box (minimum image, infinite diagonal)."""
    rng = np.random.default_rng(5)
    box = 3.1
    lattice = 1.2 * np.indices((2, 2, 2)).reshape(3, -1).T

    def f(pos):
        d = pos[:, None, :] - pos[None, :, :]
        d -= box * np.round(d / box)
        r = np.linalg.norm(d, axis=-1)
        np.fill_diagonal(r, np.inf)
        return 0.5 * np.sum(4 * (r**-12 - r**-6))

    return f, lattice + 0.04 * rng.standard_normal((8, 3))


@program()
def sinkhorn():
    """Entropic optimal transport cost between two point clouds, iterated to convergence."""
    rng = np.random.default_rng(7)
    Y = rng.normal(size=(6, 2))
    a, b = np.full(5, 1 / 5), np.full(6, 1 / 6)

    def f(X):
        C = np.sum(X**2, axis=1)[:, np.newaxis] + np.sum(Y**2, axis=1) - 2 * X @ Y.T
        K = np.exp(-C / 2.0)
        u, err = np.ones(5), 1.0
        while err > 1e-13:
            v = b / (K.T @ u)
            u_new = a / (K @ v)
            err = np.max(np.abs(u_new - u))
            u = u_new
        return np.sum(np.outer(u, v) * K * C)

    return f, rng.normal(size=(5, 2))


@program()
def attention_block():
    """Pre-norm causal two-head self-attention block with a GELU output."""
    rng = np.random.default_rng(8)
    T, D, heads = 5, 4, 2
    x, target = rng.normal(size=(T, D)), rng.normal(size=(T, D))

    def f(p):
        h = x + p["pos"]
        z = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)
        q, k, v = (m.reshape(T, heads, -1).transpose(1, 0, 2) for m in np.split(z @ p["qkv"], 3, axis=-1))
        scores = q @ k.swapaxes(-1, -2) / np.sqrt(D // heads)
        scores = np.where(np.tril(np.ones((T, T), dtype=bool)), scores, -np.inf)
        w = np.exp(scores - scores.max(axis=-1, keepdims=True))
        w = w / w.sum(axis=-1, keepdims=True)
        h = h + np.hstack(list(w @ v)) @ p["out"]
        return np.mean((0.5 * h * (1 + special.erf(h / np.sqrt(2))) - target) ** 2)

    return f, {
        "pos": 0.1 * rng.normal(size=(T, D)),
        "qkv": 0.5 * rng.normal(size=(D, 3 * D)),
        "out": 0.5 * rng.normal(size=(D, D)),
    }


@program()
def conv_net():
    """Two convolutions, ReLU, max pooling and a cross-entropy loss."""
    rng = np.random.default_rng(9)
    images, labels = rng.normal(size=(3, 1, 7, 7)), np.array([0, 2, 1])

    def conv(x, w):
        return np.einsum("nchwij,ocij->nohw", sliding_window_view(x, w.shape[2:], axis=(2, 3)), w)

    def f(params):
        w1, w2, dense = params
        h = np.maximum(conv(images, w1), 0)
        h = np.tanh(conv(h, w2))
        h = h.reshape(3, 2, 2, 2, 2, 2).max(axis=(3, 5))
        logits = h.reshape(len(h), -1) @ dense
        logp = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return -logp[np.arange(3), labels].mean()

    return f, [0.4 * rng.normal(size=(2, 1, 3, 3)), 0.4 * rng.normal(size=(2, 2, 2, 2)), 0.4 * rng.normal(size=(8, 3))]


@program()
def negative_binomial():
    """Zero-inflated negative-binomial regression."""
    rng = np.random.default_rng(11)
    X, y = rng.normal(size=(50, 3)), rng.negative_binomial(2, 0.5, 50)

    def f(theta):
        beta, r, pi = theta[:3], np.exp(theta[3]), special.expit(theta[4])
        mu = np.exp(X @ beta)
        ll = special.gammaln(y + r) - special.gammaln(r) - special.gammaln(y + 1)
        ll = ll + r * np.log(r / (r + mu)) + special.xlogy(y, mu / (r + mu)) + np.log1p(-pi)
        return -np.where(y == 0, np.logaddexp(np.log(pi), ll), ll).sum()

    return f, np.array([0.2, -0.1, 0.3, 0.5, -1.0])


@program()
def free_knot_spline():
    """Linear spline with free knots, a roughness penalty and an area constraint."""
    rng = np.random.default_rng(13)
    t = np.sort(rng.uniform(0, 1, 40))
    y = np.sin(2 * np.pi * t) + 0.1 * rng.standard_normal(40)

    def f(params):
        log_gaps, values = params
        knots = np.concatenate([[0.0], np.cumsum(np.exp(log_gaps))])
        knots = knots / knots[-1]
        resid = np.interp(t, knots, values) - y
        slopes = np.diff(values) / np.diff(knots)
        return resid @ resid + 1e-3 * np.sum(np.diff(slopes) ** 2) + np.trapezoid(values, knots) ** 2

    return f, (0.2 * rng.normal(size=6), rng.normal(size=7))


@program(needs=("array_of_scalars", "zeros_setitem"))
def lotka_volterra_rk4():
    """Fit the rates of a predator-prey model integrated by RK4."""
    rng = np.random.default_rng(15)
    steps, dt = 25, 0.1
    data = 1.0 + 0.3 * rng.standard_normal((steps + 1, 2))

    def rhs(state, theta):
        x, y = state
        a, b, c, d = theta
        return np.array([a * x - b * x * y, c * x * y - d * y])

    def f(theta):
        traj = np.zeros((steps + 1, 2))
        traj[0] = [1.5, 0.7]
        for i in range(steps):
            k1 = rhs(traj[i], theta)
            k2 = rhs(traj[i] + dt / 2 * k1, theta)
            k3 = rhs(traj[i] + dt / 2 * k2, theta)
            k4 = rhs(traj[i] + dt * k3, theta)
            traj[i + 1] = traj[i] + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return np.sum((traj - data) ** 2)

    return f, np.array([1.1, 0.9, 0.8, 1.2])


@program(needs=("zeros_setitem", "scipy_stats"))
def garch():
    """GARCH(1,1) negative log likelihood."""
    rng = np.random.default_rng(16)
    returns = 0.8 * rng.standard_t(6, 60)

    def f(theta):
        mu, omega, alpha, beta = theta
        if alpha + beta >= 1:
            return 1e10
        eps = returns - mu
        var = np.empty(len(eps))
        var[0] = np.var(eps)
        for t in range(1, len(eps)):
            var[t] = omega + alpha * eps[t - 1] ** 2 + beta * var[t - 1]
        return -stats.norm.logpdf(returns, loc=mu, scale=np.sqrt(var)).sum()

    return f, np.array([0.05, 0.1, 0.12, 0.75])


@program(needs=("scipy_linalg",))
def mixed_model_reml():
    """REML criterion of a linear mixed model with correlated random intercepts and slopes."""
    rng = np.random.default_rng(18)
    groups, per = 5, 4
    n = groups * per
    X = np.column_stack([np.ones(n), rng.normal(size=n)])
    Z = linalg.block_diag(*np.split(X, groups))
    y = X @ [1.0, 0.5] + Z @ rng.normal(size=2 * groups) + 0.3 * rng.normal(size=n)

    def f(p):
        L = np.tril(p["chol"])
        V = Z @ np.kron(np.eye(groups), L @ L.T) @ Z.T + np.exp(p["log_s2"]) * np.eye(n)
        factor = linalg.cho_factor(V, lower=True)
        XtViX = X.T @ linalg.cho_solve(factor, X)
        beta = np.linalg.solve(XtViX, X.T @ linalg.cho_solve(factor, y))
        r = y - X @ beta
        return 2 * np.log(np.diag(factor[0])).sum() + np.log(np.linalg.det(XtViX)) + r @ linalg.cho_solve(factor, r)

    return f, {"chol": np.array([[0.8, 0.0], [0.2, 0.6]]), "log_s2": np.array(-1.0)}


@program(needs=("zeros_setitem", "add_at"))
def truss_compliance():
    """Compliance of a plane truss under a tip load and its own weight."""
    rng = np.random.default_rng(19)
    bars = np.array([[0, 2], [1, 3], [2, 3], [0, 3], [1, 2], [2, 4], [3, 4]])
    nodes = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0], [2.0, 0.5]])
    free = np.arange(4, 10)

    def f(p):
        xy, area = p["xy"], p["area"]
        K = np.zeros((10, 10))
        lengths = np.linalg.norm(xy[bars[:, 1]] - xy[bars[:, 0]], axis=1)
        for e, (i, j) in enumerate(bars):
            c = (xy[j] - xy[i]) / lengths[e]
            b = np.concatenate([-c, c])
            dofs = [2 * i, 2 * i + 1, 2 * j, 2 * j + 1]
            K[np.ix_(dofs, dofs)] += 10 * area[e] / lengths[e] * np.outer(b, b)
        load = np.zeros(10)
        load[9] = -1.0
        np.add.at(load, 2 * bars.ravel() + 1, -0.05 * np.repeat(area * lengths, 2))
        u = np.linalg.solve(K[np.ix_(free, free)], load[free])
        return load[free] @ u

    return f, {"xy": nodes + 0.05 * rng.normal(size=(5, 2)), "area": rng.uniform(0.8, 1.2, 7)}


@program(needs=("const_dot", "scipy_logsumexp", "list_argument"))
def softmax_regression():
    """Multinomial logistic regression, averaged over mini-batches."""
    rng = np.random.default_rng(21)
    batches = [(rng.normal(size=(8, 4)), rng.integers(0, 3, 8)) for _ in range(3)]

    def f(p):
        losses = []
        for X, y in batches:
            logits = X.dot(p["W"]) + p["b"]
            losses.append(np.mean(special.logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]))
        return np.mean(losses) + 0.01 * np.sum(p["W"] ** 2)

    return f, {"W": 0.3 * rng.normal(size=(4, 3)), "b": 0.1 * rng.normal(size=3)}


@program(needs=("table_index",))
def image_registration():
    """Affine image registration with bilinear interpolation of a constant image."""
    rng = np.random.default_rng(23)
    image, template = rng.uniform(size=(12, 12)), rng.uniform(size=25)
    grid = np.mgrid[3:8, 3:8].reshape(2, -1).astype(float)

    def f(params):
        A, shift = params
        coords = A @ grid + shift[:, None]
        idx = np.floor(coords).astype(int)
        (i, j), (u, v) = idx, coords - idx
        warped = (
            (1 - u) * (1 - v) * image[i, j]
            + u * (1 - v) * image[i + 1, j]
            + (1 - u) * v * image[i, j + 1]
            + u * v * image[i + 1, j + 1]
        )
        return np.mean((warped - template) ** 2)

    return f, (np.eye(2) + 0.03 * rng.normal(size=(2, 2)), np.array([0.37, 0.41]))

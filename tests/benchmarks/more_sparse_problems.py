"""Four more kinds of problem for `sparse.py --problems`, in the form of `sparse_problems.py`."""

import numpy


def stencil_3d(np, n=36):
    """Nonlinear heat conduction in a cube, whose conductivity depends on the temperature."""

    def rates(x):
        u = x.reshape(n, n, n)
        k, inner, total = 1 + u**2, (slice(1, -1),) * 3, 0
        for axis in range(3):
            for shift in slice(2, None), slice(None, -2):
                near = (*inner[:axis], shift, *inner[axis + 1 :])
                total = total + (k[near] + k[inner]) * (u[near] - u[inner])
        return (total + np.exp(u[inner])).ravel()

    return rates, numpy.random.default_rng(0).uniform(0.5, 1.5, n**3)


def membrane(np, n=90):
    """The elastic energy of a triangle mesh in the plane, from a shuffled list of triangles."""
    rng, corner = numpy.random.default_rng(0), numpy.arange(n * n).reshape(n, n)[:-1, :-1].ravel()
    halves = (corner[:, None] + offsets for offsets in ([0, 1, n], [n + 1, n, 1]))
    a, b, c = rng.permutation(numpy.concatenate(list(halves))).T

    def energy(x):
        points = x.reshape(-1, 2)
        origin = points[a]
        u, v = points[b] - origin, points[c] - origin
        area = u[:, 0] * v[:, 1] - u[:, 1] * v[:, 0]
        return np.sum((np.sum(u * u, axis=1) + np.sum(v * v, axis=1)) / area + (area - 1) ** 2)

    rest = numpy.stack(numpy.divmod(numpy.arange(n * n), n)[::-1], 1)
    return energy, (rest + 0.05 * rng.normal(size=rest.shape)).ravel()


def groups(np, count=5000, observations=50_000):
    """Growth curves with a height and a rate for each group, and three parameters that all share."""
    rng = numpy.random.default_rng(0)
    group, time, seen = rng.integers(count, size=observations), *rng.uniform(0.5, 2, (2, observations))

    def residuals(x):
        height, rate = x[3 : 3 + count][group], x[3 + count :][group]
        return height / (1 + np.exp(x[0] - rate * time)) + x[1] * time + x[2] - seen

    return residuals, rng.uniform(0.5, 1.5, 3 + 2 * count)


def python_loop(np, n=3000):
    """A boundary value problem, written entry by entry."""

    def residuals(x):
        out = numpy.zeros(n - 2) if np is numpy else [0] * (n - 2)
        for i in range(1, n - 1):
            slope = (x[i + 1] - x[i - 1]) / 2
            out[i - 1] = x[i + 1] - 2 * x[i] + x[i - 1] + np.sin(x[i]) * slope**2
        return out if np is numpy else np.concatenate([entry.reshape(1) for entry in out])

    residuals.has_loops = True  # funcgrad takes it through `adapt`
    return residuals, numpy.random.default_rng(0).uniform(0.5, 1.5, n)


PROBLEMS = {f.__name__: f for f in (stencil_3d, membrane, groups, python_loop)}

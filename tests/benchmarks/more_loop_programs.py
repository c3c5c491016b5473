"""More loop code, in the format of loop_programs.py. Here data decides the order of the work and where it is stored."""

import math

import numpy as np


def lu_factor(A):
    """Overwrites A with its factors, and returns the order of the rows."""
    n = A.shape[0]
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(A[k:, k]))
        if A[p, k] == 0.0:
            raise ValueError("the matrix is singular")
        if p != k:
            row = A[k].copy()
            A[k] = A[p]
            A[p] = row
            order[k], order[p] = order[p], order[k]
        for i in range(k + 1, n):
            A[i, k] /= A[k, k]
            A[i, k + 1 :] -= A[i, k] * A[k, k + 1 :]
    return order


def pivoted_lu(matrix, b):
    """The log density of a linear flow, by Gaussian elimination with partial pivoting."""
    n = len(b)
    LU = matrix.copy()
    x = b[lu_factor(LU)]
    for i in range(1, n):
        x[i] -= np.dot(LU[i, :i], x[:i])
    log_det = 0.0
    for i in range(n - 1, -1, -1):
        x[i] = (x[i] - np.dot(LU[i, i + 1 :], x[i + 1 :])) / LU[i, i]
        log_det += math.log(abs(LU[i, i]))
    return 0.5 * np.sum(x**2) + log_det


def pivoted_lu_inputs(rng, n):
    return rng.normal(size=(n, n)) / math.sqrt(n) + 2 * rng.permutation(np.eye(n)), rng.normal(size=n)


def sift_down(heap, root, end):
    while 2 * root + 1 < end:
        child = 2 * root + 1
        if child + 1 < end and heap[child] < heap[child + 1]:
            child += 1
        if heap[root] >= heap[child]:
            return
        heap[root], heap[child] = heap[child], heap[root]
        root = child


def heapsort(samples, quantiles):
    """The Wasserstein distance of a sample from given quantiles."""
    a = samples.copy()
    n = len(a)
    for start in range(n // 2 - 1, -1, -1):
        sift_down(a, start, n)
    for end in range(n - 1, 0, -1):
        a[0], a[end] = a[end], a[0]
        sift_down(a, 0, end)
    distance = 0.0
    for value, wanted in zip(a, quantiles):  # noqa: B905 (Numba's zip takes no keyword)
        distance += (value - wanted) ** 2
    return distance / n


def heapsort_inputs(rng, n):
    return rng.normal(size=n), np.sort(rng.exponential(size=n))


def cell_list(points, box, radius):
    """The overlap energy of soft discs in a periodic box, with a linked list of the discs in each cell."""
    n = len(points)
    m = int(math.sqrt(n) / 2)
    width = box / m
    assert m >= 3 and width >= 2 * radius
    head = np.full((m, m), -1)
    following = np.empty(n, dtype=np.int64)
    for i in range(n):
        cx, cy = math.floor(points[i, 0] / width) % m, math.floor(points[i, 1] / width) % m
        following[i] = head[cx, cy]
        head[cx, cy] = i
    energy = 0.0
    for i, (x, y) in enumerate(points):
        cx, cy = int(x // width), int(y // width)
        for ox in (-1, 0, 1):
            for oy in (-1, 0, 1):
                j = head[(cx + ox) % m, (cy + oy) % m]
                while j > i:
                    dx, dy = x - points[j, 0], y - points[j, 1]
                    dx -= box * round(dx / box)
                    dy -= box * round(dy / box)
                    r = math.sqrt(dx * dx + dy * dy)
                    if r < 2 * radius:
                        energy += (1 - r / (2 * radius)) ** 2.5
                    j = following[j]
    return energy


def cell_list_inputs(rng, n):
    return rng.uniform(0, math.sqrt(n), (n, 2)), math.sqrt(n), 0.7


def element_stiffness(corners):
    (x0, y0), (x1, y1), (x2, y2) = corners[0], corners[1], corners[2]
    b = np.array([y1 - y2, y2 - y0, y0 - y1])
    c = np.array([x2 - x1, x0 - x2, x1 - x0])
    area = 0.5 * abs(b[0] * c[1] - b[1] * c[0])
    return (np.outer(b, b) + np.outer(c, c)) / (4 * area), area


def sparse_product(values, starts, columns, v):
    out = np.zeros_like(v)
    for row in range(len(v)):
        for k in range(starts[row], starts[row + 1]):
            out[row] += values[k] * v[columns[k]]
    return out


def finite_elements(nodes, triangles, fixed, starts, columns):
    """The compliance of a membrane, differentiated in its mesh: assembly into CSR form, then conjugate gradients."""
    values, load = np.zeros(len(columns)), np.zeros(len(nodes))
    for triangle in triangles:
        K, area = element_stiffness(nodes[triangle])
        for a, row in enumerate(triangle):
            if fixed[row]:
                continue
            load[row] += area / 3
            for b, column in enumerate(triangle):
                if not fixed[column]:
                    k = starts[row]
                    while columns[k] != column:
                        k += 1
                    values[k] += K[a, b]
    u, r, p = np.zeros_like(load), load.copy(), load.copy()
    rr = r @ r
    for _ in range(12):
        Ap = sparse_product(values, starts, columns, p)
        alpha = rr / (p @ Ap)
        u += alpha * p
        r -= alpha * Ap
        rr, previous = r @ r, rr
        if rr < 1e-20:
            break
        p = r + rr / previous * p
    return load @ u


def finite_elements_inputs(rng, side):
    grid = np.indices((side, side)).reshape(2, -1).T
    corners = np.flatnonzero(np.all(grid < side - 1, axis=1))[:, None]
    triangles = np.concatenate([corners + np.array(offsets) for offsets in ([0, side, 1], [1, side, side + 1])])
    rows, columns = np.divmod(np.unique(triangles[:, :, None] * side**2 + triangles[:, None, :]), side**2)
    fixed = np.any((grid == 0) | (grid == side - 1), axis=1)
    nodes = grid + rng.uniform(-0.2, 0.2, grid.shape)
    return nodes, triangles, fixed, np.searchsorted(rows, np.arange(side**2 + 1)), columns


def scene_distance(point, spheres):
    """To the nearest of some spheres and a wall behind them."""
    x, y, z = point
    nearest = 6.0 - z
    for cx, cy, cz, radius in spheres:
        nearest = min(nearest, math.sqrt((x - cx) ** 2 + (y - cy) ** 2 + (z - cz) ** 2) - radius)
    return nearest


def ray_marching(spheres, depths):
    """Fits spheres to a depth image, by sphere tracing."""
    height, width = depths.shape
    error = 0.0
    for row, column in np.ndindex(height, width):
        u, v = (column + 0.5) / width - 0.5, (row + 0.5) / height - 0.5
        norm = math.sqrt(u * u + v * v + 1)
        ray = (u / norm, v / norm, 1 / norm)
        t, steps = 0.0, 0
        while steps < 40:
            d = scene_distance((t * ray[0], t * ray[1], t * ray[2]), spheres)
            t += d
            if d < 1e-6:
                break
            steps += 1
        else:
            continue  # it grazes a surface
        error += (t - depths[row, column]) ** 2
    return error / depths.size


def ray_marching_inputs(rng, n):
    spheres = np.array([[-0.8, 0.3, 3.5, 0.7], [0.6, -0.4, 4.0, 0.9], [0.3, 0.9, 3.0, 0.4], [-0.9, -1.1, 4.5, 0.6]])
    return spheres, rng.uniform(3, 6, (n, n))


def spiking_network(weights, drive, duration):
    """Leaky integrate-and-fire neurons, advanced exactly from one spike to the next."""
    n = len(drive)
    potential, last_spike = np.linspace(0.0, 0.9, n), np.zeros(n)
    t, spikes, irregularity = 0.0, 0, 0.0
    while True:
        first, wait = -1, math.inf
        for i in range(n):
            if drive[i] > 1.0:
                until = math.log((drive[i] - potential[i]) / (drive[i] - 1.0))
                if until < wait:
                    first, wait = i, until
        if first < 0 or t + wait > duration:
            break
        t += wait
        potential += (drive - potential) * -math.expm1(-wait)
        potential -= weights[first]
        potential[first] = 0.0
        irregularity += (t - last_spike[first] - 1.0) ** 2
        last_spike[first] = t
        spikes += 1
    return irregularity / max(spikes, 1)


def spiking_network_inputs(rng, duration):
    return rng.uniform(0.0, 0.01, (16, 16)), np.linspace(0.9, 2.5, 16), float(duration)


def alignment(scores, first, second, gap):
    """Smith and Waterman's local alignment. The loss weighs each pair on the best path by its place."""
    n, m = len(first), len(second)
    H = np.zeros((n + 1, m + 1))
    move = np.zeros((n + 1, m + 1), dtype=np.int8)
    best, end = 0.0, (0, 0)
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            options = (H[i - 1, j - 1] + scores[first[i - 1], second[j - 1]], H[i - 1, j] - gap, H[i, j - 1] - gap)
            for k, option in enumerate(options):
                if option > H[i, j] + 1e-9:
                    H[i, j], move[i, j] = option, k + 1
            if H[i, j] > best:
                best, end = H[i, j], (i, j)
    i, j = end
    along, length = 0.0, 0
    while move[i, j]:
        if move[i, j] == 1:
            i, j = i - 1, j - 1
            along = 0.99 * along + math.tanh(scores[first[i], second[j]])
        elif move[i, j] == 2:
            i -= 1
        else:
            j -= 1
        length += 1
    return best / length + along


def alignment_inputs(rng, n):
    first = rng.integers(4, size=n)
    second = np.where(rng.random(n) < 0.2, rng.integers(4, size=n), first)[rng.random(n) < 0.9]
    return 2.5 * np.eye(4) - 1 + 0.2 * rng.normal(size=(4, 4)), first, second, 1.3


def barrier_option(model, noise, strike, barrier):
    """An up-and-out call on the average price, under Heston's model."""
    spot, v0, kappa, theta, xi, rho, rate = model
    paths, steps, _ = noise.shape
    dt = 1.0 / steps
    payoffs = np.zeros(paths)
    for path in range(paths):
        s, v, average = spot, v0, 0.0
        for z1, z2 in noise[path]:
            deviation = math.sqrt(v * dt) if v > 0 else 0.0
            s *= math.exp((rate - 0.5 * max(v, 0.0)) * dt + deviation * z1)
            v += kappa * (theta - v) * dt + xi * deviation * (rho * z1 + math.sqrt(1 - rho**2) * z2)
            if not 0 < s < barrier:
                break
            average += s / steps
        else:
            payoffs[path] = max(average - strike, 0.0)
    return math.exp(-rate) * payoffs.mean()


def barrier_option_inputs(rng, n):
    return np.array([100.0, 0.04, 2.0, 0.05, 0.25, -0.6, 0.03]), rng.normal(size=(n, max(12, n // 20), 2)), 98.0, 125.0


def minmod(a, b):
    if a * b <= 0:
        return 0.0
    return a if abs(a) < abs(b) else b


def hll_flux(left, right, g):
    (hl, ql), (hr, qr) = left, right
    ul, ur = ql / hl, qr / hr
    slow = min(ul - math.sqrt(g * hl), ur - math.sqrt(g * hr))
    fast = max(ul + math.sqrt(g * hl), ur + math.sqrt(g * hr))
    fl, fr = (ql, ql * ul + 0.5 * g * hl**2), (qr, qr * ur + 0.5 * g * hr**2)
    if slow >= 0:
        return fl
    elif fast <= 0:
        return fr
    mass = (fast * fl[0] - slow * fr[0] + slow * fast * (hr - hl)) / (fast - slow)
    momentum = (fast * fl[1] - slow * fr[1] + slow * fast * (qr - ql)) / (fast - slow)
    return mass, momentum


def shallow_water(depth, observed, end):
    """A dam break between two walls, by finite volumes with limited slopes and steps from the CFL condition."""
    n, g = len(depth), 9.81
    U = np.zeros((2, n + 2))
    h, q = U[0], U[1]
    h[1:-1] = depth
    slope, flux = np.zeros_like(U), np.empty((2, n + 1))
    t = 0.0
    while t < end:
        h[0], h[-1] = h[1], h[-2]
        q[0], q[-1] = -q[1], -q[-2]
        dt = min(0.4 / n / np.max(np.abs(q / h) + np.sqrt(g * h)), end - t)
        for k in range(2):
            for i in range(1, n + 1):
                slope[k, i] = 0.5 * minmod(U[k, i] - U[k, i - 1], U[k, i + 1] - U[k, i])
        for i in range(n + 1):
            left = h[i] + slope[0, i], q[i] + slope[1, i]
            right = h[i + 1] - slope[0, i + 1], q[i + 1] - slope[1, i + 1]
            flux[0, i], flux[1, i] = hll_flux(left, right, g)
        U[:, 1:-1] -= dt * n * (flux[:, 1:] - flux[:, :-1])
        t += dt
    return np.mean((h[1:-1] - observed) ** 2)


def shallow_water_inputs(rng, n):
    x = np.linspace(0, 1, n)
    return 1.3 - np.tanh(20 * (x - 0.4)) + 0.05 * rng.normal(size=n), rng.uniform(0.5, 2.0, n), 0.03 / math.sqrt(n / 60)


def k_means(points, seeds):
    """The inertia that Lloyd's algorithm reaches, differentiated in the points."""
    centres = points[seeds]
    labels = np.full(len(points), -1)
    for _ in range(8):
        changed = False
        sums, counts = np.zeros_like(centres), np.zeros(len(centres), dtype=np.int64)
        inertia = 0.0
        for i, point in enumerate(points):
            distances = np.empty(len(centres))
            for c, centre in enumerate(centres):
                distances[c] = np.sum((point - centre) ** 2)
            label = distances.argmin()
            changed = changed or label != labels[i]
            labels[i] = label
            sums[label] += point
            counts[label] += 1
            inertia += distances[label]
        if not changed:
            break
        for c, count in enumerate(counts):
            if count > 0:
                centres[c] = sums[c] / count
    return inertia


def k_means_inputs(rng, n):
    return rng.normal(size=(n, 3)), np.arange(5)


PROGRAMS = {
    "pivoted_lu": (pivoted_lu, pivoted_lu_inputs, 14, 200),
    "heapsort": (heapsort, heapsort_inputs, 50, 20_000),
    "cell_list": (cell_list, cell_list_inputs, 36, 6000),
    "finite_elements": (finite_elements, finite_elements_inputs, 5, 50),
    "ray_marching": (ray_marching, ray_marching_inputs, 3, 80),
    "spiking_network": (spiking_network, spiking_network_inputs, 3, 800),
    "alignment": (alignment, alignment_inputs, 16, 450),
    "barrier_option": (barrier_option, barrier_option_inputs, 12, 2000),
    "shallow_water": (shallow_water, shallow_water_inputs, 10, 900),
    "k_means": (k_means, k_means_inputs, 16, 1500),
}

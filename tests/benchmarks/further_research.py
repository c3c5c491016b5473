"""Research programs of yet other kinds, in the format of research.py."""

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
def quantum_circuit(np, tx):
    """The energy of 10 qubits after six layers of rotations and controlled phases."""
    bits = numpy.arange(1024)[:, None] >> numpy.arange(10) & 1
    entangling = (-1.0) ** numpy.sum(bits[:, 1:] * bits[:, :-1], 1)

    def energy(angles, levels):
        def layer(state, angles):
            for qubit in range(10):
                c, s, phase = np.cos(angles[qubit, 0]), np.sin(angles[qubit, 0]), np.exp(1j * angles[qubit, 1])
                gate = np.stack([np.stack([c / phase, -s / phase]), np.stack([s * phase, c * phase])])
                state = np.einsum("ab,ibj->iaj", gate, state.reshape(2**qubit, 2, -1))
            return state.reshape(-1) * entangling, None

        state = tx.scan(layer, np.ones(1024, complex) / 32, angles)[0]
        return np.sum(levels * np.abs(state) ** 2)

    return tx.value_and_grad(energy), (normal(6, 10, 2), normal(1024))


@workload
def ptychography(np, tx):
    """The misfit of 25 diffraction patterns of 32 x 32, from overlapping patches of a phase object."""
    corners = numpy.indices((5, 5)).reshape(2, -1, 1, 1) * 8
    rows, columns = corners + numpy.indices((32, 32))[:, None]

    def misfit(phase, probe, measured):
        waves = np.fft.fft2(probe * np.exp(1j * phase)[rows, columns])
        return np.mean((np.sqrt(waves.real**2 + waves.imag**2 + 1e-9) - measured) ** 2)

    return tx.value_and_grad(misfit), (normal(64, 64), uniform(32, 32), 20 * uniform(25, 32, 32))


@workload
def cox(np, tx):
    """The Hessian of the partial likelihood of 5,000 survival times with 12 covariates."""

    def loss(beta, x, times, observed):
        order = np.argsort(-times)
        risks = (x @ beta)[order]
        return -np.sum(observed[order] * (risks - np.log(np.cumsum(np.exp(risks)))))

    return tx.hessian(loss), (normal(12, scale=0.2), normal(5000, 12), uniform(5000), 1.0 * integers(2, 5000))


@workload
def radiance_field(np, tx):
    """Volume rendering of 256 rays with 32 samples each, through a network with a positional encoding."""
    k = kit(np)

    def loss(net, origins, directions, depths, colours):
        depths = np.sort(depths, -1)
        points = origins[:, None] + depths[..., None] * directions[:, None]
        angles = (points[..., None] * 2.0 ** np.arange(4)).reshape(256, 32, 12)
        out = mlp(np, net, np.concatenate([np.sin(angles), np.cos(angles)], -1))
        clear = np.exp(-k.nn.softplus(out[:, :-1, 3]) * np.diff(depths, axis=-1))
        reach = np.cumprod(np.concatenate([np.ones((256, 1)), clear[:, :-1]], -1), -1)
        image = np.sum((reach * (1 - clear))[..., None] * k.nn.sigmoid(out[:, :-1, :3]), 1)
        return np.mean((image - colours) ** 2)

    rays = normal(256, 3), normal(256, 3, seed=1), 4 * uniform(256, 32), uniform(256, 3)
    return tx.value_and_grad(loss), (dense([24, 64, 64, 4]), *rays)


@workload
def multistate(np, tx):
    """Panel data from a continuous-time Markov chain of five states, with a matrix exponential for each of 300 gaps."""
    k = kit(np)

    def loss(log_rates, gaps, before, after):
        rates = np.exp(log_rates) * (1 - np.eye(5))
        generator = rates - np.diag(rates.sum(1))
        return -np.sum(np.log(tx.vmap(lambda t, i, j: k.linalg.expm(t * generator)[i, j])(gaps, before, after)))

    return tx.value_and_grad(loss), (normal(5, 5), 0.1 + uniform(300), integers(5, 300), integers(5, 300, seed=1))

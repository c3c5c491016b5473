"""Wrap a SciPy solver as a primitive. One VJP rule gives it every transform, and one line tests that rule."""

import numpy as np
from scipy.optimize import brentq

import funcgrad as fg


@fg.primitive
def kepler(mean_anomaly, eccentricity):
    """The angle E that solves Kepler's equation, E - e sin(E) = M, for one M and one e."""

    def residual(angle):
        return angle - eccentricity * np.sin(angle) - mean_anomaly

    return brentq(residual, mean_anomaly - 1, mean_anomaly + 1, xtol=1e-15)


def kepler_vjp(g, angle, mean_anomaly, eccentricity):
    """Differentiate the equation, not the solver: (1 - e cos(E)) dE = dM + sin(E) de."""
    scaled = g / (1 - eccentricity * np.cos(angle))
    return scaled, scaled * np.sin(angle)


kepler.defvjp_all(kepler_vjp)


def main():
    anomalies, eccentricity = np.linspace(0, np.pi, 4), 0.5
    over_orbit = {"in_axes": (0, None)}
    print("E:      ", fg.vmap(kepler, **over_orbit)(anomalies, eccentricity).round(4))
    print("dE/dM:  ", fg.vmap(fg.grad(kepler), **over_orbit)(anomalies, eccentricity).round(4))
    print("d2E/dM2:", fg.vmap(fg.hessian(kepler), **over_orbit)(anomalies, eccentricity).round(4))

    fg.testing.check_vjp(kepler, fg.testing.arrays(()), fg.testing.arrays((), low=0.0, high=0.9))
    print("the rule agrees with finite differences")


if __name__ == "__main__":
    main()

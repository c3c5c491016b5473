"""Swing a pendulum upright with the least effort, by direct collocation and `trust-constr`.

The constraints' Jacobian and both Hessians are sparse. The duration is free, which makes one dense column.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import NonlinearConstraint, minimize

import funcgrad as fg

START, GOAL = np.array([0.0, 0.0]), np.array([np.pi, 0.0])  # the angle from hanging down, and the spin
FRICTION, PRICE_OF_TIME = 0.1, 0.5


def unpack(x):
    """The time step, and the state and the torque at each knot."""
    knots = x[1:].reshape(-1, 3)
    return x[0] / (len(knots) - 1), knots[:, :2], knots[:, 2]


def dynamics(state, torque):
    angle, spin = state.T
    return np.stack([spin, torque - np.sin(angle) - FRICTION * spin], axis=1)


def cost(x):
    step, _, torque = unpack(x)
    return np.trapezoid(torque**2, dx=step) + PRICE_OF_TIME * x[0]


def defects(x):
    """They are 0 if the path has the right ends, and obeys the dynamics by Hermite and Simpson's rule."""
    step, state, torque = unpack(x)
    rate = dynamics(state, torque)
    middle = (state[:-1] + state[1:]) / 2 + step / 8 * (rate[:-1] - rate[1:])
    middle_rate = dynamics(middle, (torque[:-1] + torque[1:]) / 2)
    gaps = np.diff(state, axis=0) - step / 6 * (rate[:-1] + 4 * middle_rate + rate[1:])
    return np.concatenate([state[0] - START, gaps.ravel(), state[-1] - GOAL])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few knots")
    parser.add_argument("--plot", default="trajectory.png", help="where to save the picture")
    options = parser.parse_args(argv)
    knots = 30 if options.quick else 200
    guess = np.append(6.0, np.linspace([*START, 0], [*GOAL, 0], knots))

    jacobian = fg.sparse_jacobian(defects)
    curvature = fg.sparse_hessian(lambda x, multipliers: multipliers @ defects(x))
    physics = NonlinearConstraint(defects, 0, 0, jacobian, curvature)
    derivatives = {"jac": fg.jit(fg.grad(cost)), "hess": fg.sparse_hessian(cost)}
    best = minimize(cost, guess, method="trust-constr", constraints=physics, **derivatives)
    print(f"duration: {best.x[0]:.3f}")
    print(f"cost: {best.fun:.4f}")
    print(f"largest defect: {abs(defects(best.x)).max():.1e}")
    print(f"colours of the Jacobian and the Hessian: {jacobian.colors} {curvature.colors}")

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    curves, picture = figure.subplots(1, 2)
    curves.plot(np.linspace(0, best.x[0], knots), best.x[1:].reshape(-1, 3), label=["angle", "spin", "torque"])
    curves.set(title="The swing", xlabel="time")
    curves.legend()
    picture.spy(jacobian.pattern(guess)[:40, :60], markersize=2)
    picture.set(title="The top left of the constraints' Jacobian")
    figure.savefig(options.plot, dpi=120)
    print(f"plot: {options.plot}")
    return best.x


if __name__ == "__main__":
    main()

"""The examples of sparse derivatives run, and reach the right answers."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

from examples import bundle_adjustment, trajectory
from tests.test_examples import numbers


def test_bundle_adjustment_leaves_only_the_noise(capsys):
    bundle_adjustment.main(["--quick"])
    output = capsys.readouterr().out
    assert_allclose(*numbers("noise, estimated and true", output), rtol=0.1)
    assert numbers("entries", output) == (8 + 3) * numbers("residuals and unknowns", output)[0]
    assert numbers("colours", output) == 2


def test_the_planned_torque_swings_the_pendulum_upright(capsys, tmp_path):
    x = trajectory.main(["--quick", "--plot", str(tmp_path / "swing.png")])
    assert_array_equal(numbers("colours of the Jacobian and the Hessian", capsys.readouterr().out), 7)
    assert (tmp_path / "swing.png").stat().st_size

    torque = trajectory.unpack(x)[2]
    times = np.linspace(0, x[0], len(torque))

    def rate(t, state):
        return trajectory.dynamics(state[None], np.interp([t], times, torque))[0]

    assert_allclose(solve_ivp(rate, (0, x[0]), trajectory.START, rtol=1e-8).y[:, -1], trajectory.GOAL, atol=1e-3)

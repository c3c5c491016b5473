"""Calibrate a catchment model that is written as a plain Python loop, with its branches and its `min`."""

import numpy as np
from scipy.optimize import minimize

import funcgrad as fg

NAMES = "melt rate", "soil capacity", "shape", "drainage"


def discharge(parameters, rain, temperature):
    """Daily flow out of a snow pack, a soil store and a reservoir, all in millimetres."""
    melt_rate, capacity, shape, drainage = parameters
    snow, soil, reservoir = 0.0, 0.5 * capacity, 10.0
    flow = np.zeros(len(rain))
    for day, water in enumerate(rain):
        if temperature[day] < 0:
            snow += water
            water = 0.0
        elif snow > 0:
            melt = min(snow, melt_rate * temperature[day])
            snow -= melt
            water += melt
        recharge = water * min(soil / capacity, 1.0) ** shape
        soil += water - recharge - max(0.2 * temperature[day], 0.0) * soil / capacity
        reservoir += recharge
        flow[day] = drainage * reservoir
        reservoir -= flow[day]
    return flow


def misfit(logarithms, rain, temperature, gauge):
    return np.mean((discharge(np.exp(logarithms), rain, temperature) - gauge) ** 2)


def main():
    rng, days = np.random.default_rng(0), np.arange(20 * 365)
    rain = rng.exponential(7, days.size) * (rng.random(days.size) < 0.4)
    temperature = 6 + 11 * np.sin(2 * np.pi * days / 365) + rng.normal(0, 3, days.size)
    truth = np.array([3.0, 140.0, 2.5, 0.08])
    gauge = discharge(truth, rain, temperature) + rng.normal(0, 0.2, days.size)

    objective = fg.jit(fg.value_and_grad(fg.adapt(misfit)))
    fit = minimize(objective, np.log([1.5, 80.0, 1.5, 0.2]), (rain, temperature, gauge), jac=True, method="L-BFGS-B")
    for name, fitted, true in zip(NAMES, np.exp(fit.x), truth, strict=True):
        print(f"{name}: {fitted:.4g} {true:.4g}")
    print(f"(fitted and true, after {fit.nfev} gradients through {days.size} days)")


if __name__ == "__main__":
    main()

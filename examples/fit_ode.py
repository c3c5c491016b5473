"""Fit a predator-prey model to noisy simulated counts with `scipy.optimize`, and get error bars from `hessian`."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

import funcgrad as fg

TRUTH = {"prey growth": 1.0, "predation": 0.1, "predator death": 1.5, "predator growth": 0.075}
GUESS, START = np.array([0.8, 0.12, 1.7, 0.06]), np.array([10.0, 5.0])
TIME_STEP, STEPS_PER_COUNT, NOISE = 0.05, 5, 0.1  # the noise is on the logarithm of a count


def lotka_volterra(populations, rates):
    (prey, predators), (a, b, c, d) = populations, rates
    return np.stack([prey * (a - b * predators), predators * (d * prey - c)])


def solve(rates, steps):
    """Both populations after each step of the classical Runge-Kutta method."""

    def step(y, _):
        k1 = lotka_volterra(y, rates)
        k2 = lotka_volterra(y + TIME_STEP / 2 * k1, rates)
        k3 = lotka_volterra(y + TIME_STEP / 2 * k2, rates)
        k4 = lotka_volterra(y + TIME_STEP * k3, rates)
        y = y + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return fg.scan(step, START, length=steps)[1]


def negative_log_likelihood(log_rates, counts):
    predicted = solve(np.exp(log_rates), len(counts) * STEPS_PER_COUNT)[::STEPS_PER_COUNT]
    return np.sum(np.log(predicted / counts) ** 2) / (2 * NOISE**2)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="fit_ode.png", help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="fit half as long a record")
    options = parser.parse_args(argv)

    steps = 120 if options.quick else 240
    exact = solve(np.array([*TRUTH.values()]), steps)[::STEPS_PER_COUNT]
    counts = exact * np.random.default_rng(0).lognormal(0, NOISE, exact.shape)

    fit = minimize(fg.value_and_grad(negative_log_likelihood), np.log(GUESS), (counts,), "L-BFGS-B", jac=True)
    rates, covariance = np.exp(fit.x), np.linalg.inv(fg.hessian(negative_log_likelihood)(fit.x, counts))
    errors = rates * np.sqrt(np.diag(covariance))  # the covariance is that of the logarithms
    for (name, truth), rate, error in zip(TRUTH.items(), rates, errors, strict=True):
        print(f"{name}: {rate:.4f} +- {error:.4f} (truly {truth})")

    figure, times = Figure(figsize=(8, 4), layout="constrained"), TIME_STEP * np.arange(1, steps + 1)
    axes = figure.subplots()
    for name, fitted, counted in zip(("prey", "predators"), solve(rates, steps).T, counts.T, strict=True):
        (line,) = axes.plot(times, fitted, label=f"{name}, fitted")
        axes.plot(times[::STEPS_PER_COUNT], counted, ".", color=line.get_color(), label=f"{name}, counted")
    axes.set(title="The Lotka-Volterra equations, fitted to noisy counts", xlabel="time", ylabel="population")
    figure.legend(loc="outside right upper")
    figure.savefig(options.plot, dpi=120)
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    main()

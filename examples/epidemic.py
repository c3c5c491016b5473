"""Fit an epidemic model to daily counts of cases, with error bars. The model is plain SciPy code.

The counts are simulated, so the true parameters are known. One of them is the day on which contacts fell: the
right-hand side jumps there, and the derivative follows the jump as it moves.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import funcgrad as fg

POPULATION, INCUBATION, INFECTIOUS = 1e6, 4.0, 5.0  # people, days and days
DAYS = np.arange(101.0)
NAMES = "reproduction number before", "reproduction number after", "day of the change", "first infected"
TRUTH, GUESS = np.array([2.6, 0.8, 42.5, 12.0]), np.array([2.0, 1.0, 35.0, 20.0])


def seir(t, y, before, after, change):
    susceptible, exposed, infected, _ = y
    reproduction = before if t < change else after
    infections = reproduction / INFECTIOUS * infected * susceptible / POPULATION
    onsets = exposed / INCUBATION
    return [-infections, infections - onsets, onsets - infected / INFECTIOUS, onsets]


def daily_cases(logs):
    *rates, first = np.exp(logs)
    start = [POPULATION - first, 0, first, 0]
    solution = solve_ivp(seir, (0, DAYS[-1]), start, t_eval=DAYS, args=rates, rtol=1e-9, atol=1e-9)
    return np.diff(solution.y[3])


def misfit(logs, counts):
    """The negative log-likelihood of Poisson counts, less its value at a perfect fit."""
    expected = daily_cases(logs)
    return np.sum(expected - counts - counts * np.log(expected / np.maximum(counts, 1)))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="epidemic.png", help="where to save the plot")
    options = parser.parse_args(argv)

    counts = np.random.default_rng(0).poisson(daily_cases(np.log(TRUTH)))
    objective = fg.jit(fg.value_and_grad(fg.adapt(misfit)))
    logs = minimize(objective, np.log(GUESS), args=(counts,), jac=True, method="L-BFGS-B").x
    covariance = np.linalg.inv(fg.hessian(fg.adapt(misfit))(logs, counts))
    estimates = np.exp(logs)
    print("estimate, standard error and truth")
    for name, *numbers in zip(NAMES, estimates, estimates * np.sqrt(np.diag(covariance)), TRUTH, strict=True):
        print(f"{name}:", *(f"{x:.4g}" for x in numbers))

    fitted, slopes = daily_cases(logs), fg.jacfwd(fg.adapt(daily_cases))(logs)
    spread = 2 * np.sqrt(np.sum(slopes @ covariance * slopes, 1))
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(DAYS[1:], counts, np.sqrt(counts), fmt=".", color="0.4", linewidth=0.6, label="counts")
    axes.plot(DAYS[1:], fitted, label="fitted model")
    axes.fill_between(DAYS[1:], fitted - spread, fitted + spread, alpha=0.4, label="two standard errors")
    axes.axvline(estimates[2], color="C3", linestyle=":", label="fitted day of the change")
    axes.set(title="An SEIR model fitted through solve_ivp", xlabel="day", ylabel="new cases")
    axes.legend()
    figure.savefig(options.plot, dpi=120)
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    main()

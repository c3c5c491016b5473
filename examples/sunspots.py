"""Forecast each year's sunspot number from the years before it, with a GRU and with a linear autoregression.

sunspots.csv holds the yearly numbers for 1700-2008, from the US National Geophysical Data Center, as statsmodels
ships them. They are in the public domain.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import funcgrad as fg
from funcgrad import nn, optim

FIRST_HELD_OUT, HIDDEN, LAGS = 1921, 8, 9


def forecast(model, series):
    """For each entry of `series`, a forecast of the next."""
    hidden, _ = model["cell"](series[:, None])
    return model["head"](hidden)[:, 0]


def fit_gru(series, steps):
    rng = np.random.default_rng(0)
    model = {"cell": nn.GRU.init(rng, 1, HIDDEN, np.float64), "head": nn.Linear.init(rng, HIDDEN, 1, np.float64)}
    # 220 numbers are soon learnt by heart. The decay and the steps were chosen by forecasting 1861-1920.
    optimizer = optim.adamw(optim.cosine_decay(0.02, steps), weight_decay=2.0)

    def loss(model):
        return np.mean((forecast(model, series[:-1]) - series[1:]) ** 2)

    def step(carry, _):
        model, state = carry
        updates, state = optimizer.update(fg.grad(loss)(model), state, model)
        return (optim.apply_updates(model, updates), state), None

    (model, _), _ = fg.scan(step, (model, optimizer.init(model)), length=steps)  # all of training is one native loop
    return model


def autoregression(series, split):
    """Forecasts of `series[split:]`, each from the `LAGS` entries before it, fitted to the entries before `split`."""
    past = np.lib.stride_tricks.sliding_window_view(series[:-1], LAGS)
    features = np.column_stack([past, np.ones(len(past))])
    weights, *_ = np.linalg.lstsq(features[: split - LAGS], series[LAGS:split])
    return features[split - LAGS :] @ weights


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="sunspots.png", help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    options = parser.parse_args(argv)

    years, counts = np.loadtxt(Path(__file__).with_name("sunspots.csv"), delimiter=",", skiprows=1, unpack=True)
    split = np.searchsorted(years, FIRST_HELD_OUT)
    roots = np.sqrt(counts)  # their noise is about as large in quiet years as in active ones; both models get them
    mean, spread = roots[:split].mean(), roots[:split].std()
    series = (roots - mean) / spread
    model = fit_gru(series[:split], steps=100 if options.quick else 200)
    forecasts = {"GRU": forecast(model, series[:-1])[split - 1 :], f"AR({LAGS})": autoregression(series, split)}

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(years[split:], counts[split:], color="0.85", label="observed")
    for name, scaled in forecasts.items():
        predicted = np.maximum(scaled * spread + mean, 0) ** 2
        error = np.sqrt(np.mean((predicted - counts[split:]) ** 2))
        print(f"held-out RMS error, {name}: {error:.1f}")
        axes.plot(years[split:], predicted, linewidth=1.2, label=f"{name}, RMS error {error:.1f}")
    axes.set(title="Sunspots, forecast a year ahead on held-out years", xlabel="year", ylabel="sunspot number")
    axes.legend(loc="upper left")
    figure.savefig(options.plot, dpi=120)
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    main()

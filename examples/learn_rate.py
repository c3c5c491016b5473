"""Learn a learning rate, by differentiating a validation loss through a whole run of training."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import funcgrad as fg
from funcgrad import nn, optim

FIRST_RATE, TRAINING_STEPS, FEATURES = 1e-3, 50, 30


def loss(layer, xs, ys):
    return np.mean((layer(xs) - ys) ** 2)


def loss_after_training(log_rate, layer, training, validation):
    """Too low a rate learns little in so few steps, and too high a one learns the training set's noise."""
    optimizer = optim.sgd(np.exp(log_rate), momentum=0.5)

    def step(carry, _):
        layer, state = carry
        updates, state = optimizer.update(fg.grad(loss)(layer, *training), state)
        return (optim.apply_updates(layer, updates), state), None

    (layer, _), _ = fg.scan(step, (layer, optimizer.init(layer)), length=TRAINING_STEPS)
    return loss(layer, *validation)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="learn_rate.png", help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="change the rate fewer times")
    options = parser.parse_args(argv)

    rng = np.random.default_rng(0)
    xs = rng.normal(size=(540, FEATURES))
    ys = xs @ rng.normal(0, 0.3, (FEATURES, 1)) + rng.normal(size=(540, 1))
    problem = nn.Linear.init(rng, FEATURES, 1, np.float64), (xs[:40], ys[:40]), (xs[40:], ys[40:])

    log_rate, tuner, path = np.log(FIRST_RATE), optim.sgd(0.5), []
    state, value_and_slope = tuner.init(log_rate), fg.jit(fg.value_and_grad(loss_after_training))
    for _ in range(15 if options.quick else 40):
        value, slope = value_and_slope(log_rate, *problem)
        path.append((np.exp(log_rate), value))
        update, state = tuner.update(slope, state)
        log_rate = optim.apply_updates(log_rate, update)

    grid = np.geomspace(FIRST_RATE / 2, 0.3, 200)
    losses = fg.vmap(lambda rate: loss_after_training(np.log(rate), *problem))(grid)
    results = {"first": path[0], "learnt": path[-1], "best of a grid": (grid[losses.argmin()], losses.min())}
    for name, (rate, value) in results.items():
        print(f"{name}: rate {rate:.4f}, validation loss {value:.3f}")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(grid, losses, color="0.6", label="every rate, by vmap")
    axes.semilogx(*np.transpose(path), "o", markersize=4, label="gradient descent on the rate")
    axes.semilogx(*path[-1], "*", markersize=14, label=f"learnt: {path[-1][0]:.4f}")
    axes.set(title="Learning a learning rate", xlabel="learning rate", ylabel="validation loss after training")
    axes.legend()
    figure.savefig(options.plot, dpi=120)
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    main()

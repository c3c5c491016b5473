"""A small convolutional network that tells rings, squares and crosses apart, wherever they lie in a noisy image."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import funcgrad as fg
from funcgrad import nn, optim

SHAPES, SIDE, BATCH = ["ring", "square", "cross"], 20, 64


def draw_batch(rng, count):
    """Images of shape (count, SIDE, SIDE, 1), and the index of the shape in each."""
    labels, radius = rng.integers(len(SHAPES), size=count), rng.uniform(4, 6, (count, 1, 1))
    y, x = abs(np.indices((SIDE, SIDE))[:, None] - rng.uniform(7, SIDE - 8, (2, count, 1, 1)))
    outer, inner = np.maximum(x, y), np.minimum(x, y)
    distances = np.stack([np.hypot(x, y) - radius, outer - radius, np.hypot(inner, np.maximum(outer - radius, 0))])
    images = np.exp(-(distances[labels, np.arange(count)] ** 2)) + rng.normal(0, 0.2, x.shape)
    return images[..., None].astype(np.float32), labels


def init_network(rng):
    return nn.Conv.init(rng, 1, 16, (3, 3)), nn.Conv.init(rng, 16, 32, (3, 3)), nn.Linear.init(rng, 32, len(SHAPES))


def scores(network, images, key=None):
    """With a key, some features are dropped, as in training."""
    first, second, read_out = network
    features = nn.relu(second(nn.max_pool(nn.relu(first(images)), 2))).max(axis=(1, 2))
    return read_out(features if key is None else nn.dropout(key, features, 0.1))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="convnet.png", help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    options = parser.parse_args(argv)

    rng, steps = np.random.default_rng(0), 150 if options.quick else 600
    network, optimizer = init_network(rng), optim.adam(optim.cosine_decay(0.01, steps))

    @fg.jit
    def step(network, state, key, images, labels):
        grads = fg.grad(lambda network: nn.cross_entropy(scores(network, images, key), labels))(network)
        updates, state = optimizer.update(grads, state)
        return optim.apply_updates(network, updates), state

    state, keys = optimizer.init(network), fg.random.split(fg.random.key(0), steps)
    for i in trange(steps, desc="training", unit="step"):
        network, state = step(network, state, keys[i], *draw_batch(rng, BATCH))

    images, labels = draw_batch(rng, 500)
    guesses = scores(network, images).argmax(-1)
    print(f"accuracy on new images: {np.mean(guesses == labels):.3f}")

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    figure.suptitle("New images, and what the network calls them")
    for axes, image, guess in zip(figure.subplots(2, 6).flat, images, guesses, strict=False):
        axes.imshow(image[..., 0], cmap="gray")
        axes.set(title=SHAPES[guess], xticks=[], yticks=[])
    figure.savefig(options.plot, dpi=120)
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    main()

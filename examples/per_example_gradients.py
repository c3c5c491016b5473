"""Find mislabelled examples by the size of their own gradients, which `vmap(grad(loss))` gives in one call."""

import numpy as np

import funcgrad as fg
from funcgrad import nn, optim


def loss(layer, x, label):
    """It serves one example, and a batch too."""
    return nn.cross_entropy(layer(x), label)


def main():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    xs = 6 * np.eye(3, 8)[labels] + rng.normal(size=(300, 8))
    mislabelled = np.sort(rng.choice(300, size=5, replace=False))
    labels[mislabelled] = (labels[mislabelled] + 1) % 3

    layer, optimizer = nn.Linear.init(rng, 8, 3, np.float64), optim.adam(0.05)
    state = optimizer.init(layer)
    for _ in range(100):
        updates, state = optimizer.update(fg.grad(loss)(layer, xs, labels), state)
        layer = optim.apply_updates(layer, updates)

    grads = fg.vmap(fg.grad(loss), in_axes=(None, 0, 0))(layer, xs, labels)
    norms = np.sqrt(np.sum(grads.w**2, axis=(1, 2)) + np.sum(grads.b**2, axis=1))
    print("one gradient per example:", grads)
    print("mislabelled:      ", mislabelled)
    print("largest gradients:", np.sort(np.argsort(norms)[-5:]))


if __name__ == "__main__":
    main()

"""A cell of your own: a layer-normalised LSTM, stacked and bidirectional, over sequences of unequal length.

It learns to tag each symbol that occurs elsewhere in its sequence too, which takes both directions.
"""

import argparse
from pathlib import Path

import attrs
import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import funcgrad as fg
from funcgrad import nn, optim

SYMBOLS, LONGEST, HIDDEN, BATCH = 8, 12, 32, 64


@attrs.frozen
class NormLSTM:
    from_input: nn.Linear
    from_hidden: nn.Linear
    gain: np.ndarray

    @classmethod
    def init(cls, rng, inputs):
        maps = (nn.Linear.init(rng, size, 4 * HIDDEN) for size in (inputs, HIDDEN))
        return cls(*maps, np.ones(4 * HIDDEN, np.float32))

    def step(self, state, inputs):
        (h, c), (x, live) = state, inputs
        i, f, g, o = np.split(nn.layer_norm(self.from_input(x) + self.from_hidden(h), self.gain), 4, axis=-1)
        new_c = nn.sigmoid(f + 1) * c + nn.sigmoid(i) * np.tanh(g)
        new_h = nn.sigmoid(o) * np.tanh(nn.layer_norm(new_c))
        # Padding leaves the state alone, so a reverse pass starts at each sequence's own end.
        return (np.where(live, new_h, h), np.where(live, new_c, c)), new_h

    def __call__(self, xs, live, reverse=False):
        zeros = np.zeros((xs.shape[1], HIDDEN), np.float32)
        return fg.scan(self.step, (zeros, zeros), (xs, live[..., None]), reverse=reverse)[1]


def init_tagger(rng, depth):
    sizes = [HIDDEN, *[2 * HIDDEN] * (depth - 1)]
    layers = [(NormLSTM.init(rng, size), NormLSTM.init(rng, size)) for size in sizes]
    return nn.Embedding.init(rng, SYMBOLS, HIDDEN), layers, nn.Linear.init(rng, 2 * HIDDEN, 2)


def scores(tagger, ids, live):
    embed, layers, read_out = tagger
    xs = embed(ids)
    for forward, backward in layers:
        xs = np.concatenate([forward(xs, live), backward(xs, live, reverse=True)], axis=-1)
    return read_out(xs)


def loss(tagger, ids, live, tags):
    losses = nn.cross_entropy(scores(tagger, ids, live), tags, reduction="none")
    return np.sum(np.where(live, losses, 0)) / np.sum(live)


def draw_batch(rng):
    """Symbols with time on the first axis, which of them are not padding, and their tags."""
    ids = rng.integers(SYMBOLS, size=(LONGEST, BATCH))
    live = np.arange(LONGEST)[:, None] < rng.integers(2, LONGEST + 1, size=BATCH)
    occurrences = np.sum((ids[:, None] == ids) & live, axis=1)
    return ids, live, (occurrences > 1).astype(int)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="own_cell.png", help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="train one layer, for fewer steps")
    options = parser.parse_args(argv)

    rng, (depth, steps) = np.random.default_rng(0), (1, 200) if options.quick else (2, 600)
    tagger, optimizer = init_tagger(rng, depth), optim.adam(optim.cosine_decay(0.01, steps))

    @fg.jit
    def step(tagger, state, batch):
        value, grads = fg.value_and_grad(loss)(tagger, *batch)
        updates, state = optimizer.update(grads, state)
        return optim.apply_updates(tagger, updates), state, value

    state, history = optimizer.init(tagger), np.zeros(steps)
    for i in trange(steps, desc="training", unit="step"):
        tagger, state, history[i] = step(tagger, state, draw_batch(rng))

    ids, live, tags = draw_batch(rng)
    print(f"accuracy of the commoner tag: {np.bincount(tags[live]).max() / live.sum():.3f}")
    print(f"accuracy on new sequences: {np.mean(scores(tagger, ids, live).argmax(-1) == tags, where=live):.3f}")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(history, linewidth=1)
    axes.set(title="A bidirectional, layer-normalised LSTM", xlabel="step", ylabel="loss on a new batch, nats per tag")
    axes.grid(alpha=0.3)
    figure.savefig(options.plot, dpi=120)
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    main()

"""Train the model of char_lstm.py across Dask workers, each of which keeps its own pieces of the text."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import char_lstm
import numpy as np
from distributed import Client
from tqdm import trange

import funcgrad as fg
from funcgrad import optim

SHARDS = 4
compiled_loss = fg.jit(char_lstm.loss)


def shard_loss(model, shard, step):
    """This shard's part of a batch. Seeded by the shard and the step, it is the same on any worker."""
    number, ids = shard
    windows = char_lstm.draw_windows(ids, np.random.default_rng([number, step]), char_lstm.BATCH)
    return compiled_loss(model, windows) / SHARDS


def train(model, ids, steps):
    loss_and_grads = fg.distributed.value_and_grad(shard_loss, enumerate(np.array_split(ids, SHARDS)))
    optimizer = char_lstm.make_optimizer(steps)
    state = optimizer.init(model)
    for step in (progress := trange(steps, desc="training", unit="step")):
        nats, grads = loss_and_grads(model, step)
        updates, state = optimizer.update(grads, state, model)
        model = optim.apply_updates(model, updates)
        progress.set_postfix_str(f"{nats / math.log(2):.2f} bits per character", refresh=False)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file (default: Python's own help topics)")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler (default: start a local cluster)")
    parser.add_argument("--quick", action="store_true", help="a few steps on the start of the text")
    options = parser.parse_args()

    text = char_lstm.read_text(options.text, "utf-8-sig") if options.text else "".join(topics.values())
    if len(text) < SHARDS * char_lstm.SHORTEST_TEXT:
        parser.error(f"{SHARDS} shards need at least {SHARDS * char_lstm.SHORTEST_TEXT} characters. Use a longer text.")
    alphabet, ids, split = char_lstm.prepare(text[: char_lstm.QUICK_TEXT] if options.quick else text)
    if options.scheduler:
        client = Client(options.scheduler)
        client.upload_file(char_lstm.__file__)  # this script travels by itself, but what it imports does not

    model = char_lstm.Model.init(np.random.default_rng(0), len(alphabet))
    model = train(model, ids[:split], steps=10 if options.quick else 200)
    print(f"held-out: {char_lstm.bits_per_character(model, ids[split - 1 :]):.2f} bits per character")


if __name__ == "__main__":
    main()

"""Train a character-level LSTM, then report how well it predicts the last tenth of the text."""

import argparse
import math
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import attrs
import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import funcgrad as fg
from funcgrad import nn, optim

EMBEDDING, HIDDEN, BATCH, WINDOW, RATE, MAX_NORM = 64, 128, 32, 100, 0.02, 1.0
STEPS, PASSES = 500, 8  # training stops at whichever comes first, since a short text is soon learnt by heart
SAVE_EVERY = 100
SHORTEST_TEXT = 2 * WINDOW
QUICK_TEXT = 4000


@attrs.frozen
class Model:
    embed: nn.Embedding
    cell: nn.LSTM
    read_out: nn.Linear

    @classmethod
    def init(cls, rng, symbols):
        return cls(
            nn.Embedding.init(rng, symbols, EMBEDDING),
            nn.LSTM.init(rng, EMBEDDING, HIDDEN),
            nn.Linear.init(rng, HIDDEN, symbols),
        )

    def __call__(self, ids, state=None):
        """Scores for the character after each of `ids`, whose first axis is time, and the last state."""
        hidden, state = self.cell(self.embed(ids), state)
        return self.read_out(hidden), state


def loss(model, windows):
    logits, _ = model(windows[:-1])
    return nn.cross_entropy(logits, windows[1:])


def schedule(steps):
    return optim.warmup(optim.cosine_decay(RATE, steps), steps // 20)


def make_optimizer(steps):
    return optim.chain(optim.clip_by_global_norm(MAX_NORM), optim.adam(schedule(steps)))


def make_step(optimizer):
    """The loss, its gradient, the clipping and the update, as one native function."""

    @fg.jit
    def step(model, state, windows):
        nats, grads = fg.value_and_grad(loss)(model, windows)
        updates, state = optimizer.update(grads, state, model)
        return optim.apply_updates(model, updates), state, nats

    return step


@attrs.define
class Run:
    """All that a checkpoint needs to carry on as if training had never stopped."""

    model: Model
    optimizer_state: tuple
    rng: np.random.Generator
    history: np.ndarray  # each step's loss, in bits per character
    done: int = 0

    @classmethod
    def init(cls, symbols, steps):
        rng = np.random.default_rng(0)
        model = Model.init(rng, symbols)
        return cls(model, make_optimizer(steps).init(model), rng, np.zeros(steps))


def draw_windows(ids, rng, count):
    return ids[rng.integers(len(ids) - WINDOW, size=count) + np.arange(WINDOW + 1)[:, None]]


def train(run, ids, checkpoint=None):
    steps = len(run.history)
    step = make_step(make_optimizer(steps))
    for i in (progress := trange(run.done, steps, initial=run.done, total=steps, desc="training", unit="step")):
        windows = draw_windows(ids, run.rng, BATCH)
        run.model, run.optimizer_state, nats = step(run.model, run.optimizer_state, windows)
        run.history[i], run.done = nats / math.log(2), i + 1
        progress.set_postfix_str(f"{run.history[i]:.2f} bits per character", refresh=False)
        if checkpoint and (run.done % SAVE_EVERY == 0 or run.done == steps):
            fg.save(checkpoint, run)


def bits_per_character(model, ids, piece=4096):
    """The mean loss on all but the first of `ids`, read as one sequence, a piece at a time to bound memory."""
    nats, state = 0.0, None
    for start in range(0, len(ids) - 1, piece):
        window = ids[start : start + piece + 1]
        logits, state = model(window[:-1], state)
        nats += float(nn.cross_entropy(logits, window[1:], reduction="sum"))
    return nats / (len(ids) - 1) / math.log(2)


def sample(model, prompt, rng, length=400, temperature=0.7):
    """The ids of `prompt`, followed by `length` more that the model draws one at a time."""
    ids = list(prompt)
    logits, state = model(prompt)
    for _ in range(length):
        ids.append(np.argmax(logits[-1] / temperature + rng.gumbel(size=logits.shape[-1])))
        logits, state = model(ids[-1:], state)
    return ids


def plot(history, held_out, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(history) + 1), history, linewidth=1, label="training batch")
    axes.axhline(held_out, color="C1", linestyle="--", label=f"held-out text, after training: {held_out:.2f}")
    axes.set(title="Character-level LSTM", xlabel="step", ylabel="bits per character", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def read_text(path, encoding):
    try:
        text = path.expanduser().read_text(encoding)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except (UnicodeError, LookupError) as error:
        sys.exit(f"Cannot decode {path}: {error}. Name its encoding, as in --encoding cp1252 (make: ENCODING=cp1252).")
    if len(text) < SHORTEST_TEXT:
        sys.exit(f"{path} has {len(text)} characters, and training needs at least {SHORTEST_TEXT}. Use a longer text.")
    return text


def prepare(text):
    """The alphabet, each character's place in it, and where the held-out tenth starts."""
    # The alphabet covers the whole text, so a character that training never sees is costly but possible.
    alphabet, ids = np.unique(np.fromiter(map(ord, text), np.int32), return_inverse=True)
    split = len(ids) - len(ids) // 10
    print(f"{len(ids):,} characters, {len(alphabet)} distinct; the last {len(ids) - split:,} are held out")
    return alphabet, ids, split


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: Python's own help topics)")
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's encoding (default: UTF-8)")
    parser.add_argument("--plot", type=Path, default="loss.png", help="where to save the plot (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help=f"use only the first {QUICK_TEXT:,} characters")
    parser.add_argument("--checkpoint", type=Path, help=f"a .safetensors file to save every {SAVE_EVERY} steps")
    parser.add_argument("--resume", action="store_true", help="carry on from the checkpoint")
    options = parser.parse_args(argv)
    if options.resume and not options.checkpoint:
        sys.exit("--resume needs the --checkpoint to resume from.")
    for path in filter(None, (options.plot, options.checkpoint)):
        if not path.parent.is_dir():
            sys.exit(f"Cannot save {path.name}: there is no folder {path.parent}.")

    text = read_text(options.text, options.encoding) if options.text else "".join(topics.values())
    text = text[:QUICK_TEXT] if options.quick else text
    alphabet, ids, split = prepare(text)

    run = Run.init(len(alphabet), steps=min(STEPS, math.ceil(PASSES * split / (BATCH * WINDOW))))
    try:
        if options.resume:
            run = fg.load(options.checkpoint, like=run)
        elif options.checkpoint:
            fg.save(options.checkpoint, run)  # a name that cannot be used shows now, not after training
    except (OSError, fg.errors.FuncgradError) as error:
        sys.exit(str(error))
    first, start = run.done, time.perf_counter()
    train(run, ids[:split], options.checkpoint)
    print(f"trained for {run.done - first} steps in {time.perf_counter() - start:.1f} s")

    written = "".join(map(chr, alphabet[sample(run.model, ids[:20], run.rng)]))
    print(f"\n--- sample ---\n{written}\n--------------\n")
    held_out = bits_per_character(run.model, ids[split - 1 :])
    plot(run.history, held_out, options.plot)
    print(f"loss plot: {options.plot}")
    print(f"held-out: {held_out:.2f} bits per character")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # the sample may hold characters that the terminal lacks
    main()

"""Training and storage at full size, each library in a process of its own and in alternating rounds.

training.py [step] [memory] [files]
"""

import argparse
import json
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

SYMBOLS = 103  # as in the demo's text


def character_model():
    """The example's names, a fresh run of it, and one batch."""
    example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "char_lstm.py")))
    windows = np.random.default_rng(0).integers(SYMBOLS, size=(example.WINDOW + 1, example.BATCH))
    return example, example.Run.init(SYMBOLS, example.STEPS), windows


def funcgrad_step():
    example, run, windows = character_model()
    compiled = example.make_step(example.make_optimizer(example.STEPS))

    def step():
        run.model, run.optimizer_state, nats = compiled(run.model, run.optimizer_state, windows)
        return float(nats)

    return step


def torch_step():
    """The same step from the same weights, with PyTorch's fused Adam."""
    import torch

    example, run, windows = character_model()
    embed, cell = torch.nn.Embedding(SYMBOLS, example.EMBEDDING), torch.nn.LSTM(example.EMBEDDING, example.HIDDEN)
    read_out, ours, windows = torch.nn.Linear(example.HIDDEN, SYMBOLS), run.model, torch.tensor(windows)
    cell.bias_hh_l0.requires_grad_(False).zero_()  # funcgrad's LSTM has one bias
    parameters = [embed.weight, cell.weight_ih_l0, cell.weight_hh_l0, cell.bias_ih_l0, read_out.weight, read_out.bias]
    weights = [ours.embed.table, ours.cell.w_ih.T, ours.cell.w_hh.T, ours.cell.bias, ours.read_out.w, ours.read_out.b]
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.data.copy_(torch.tensor(weight))
    optimizer = torch.optim.Adam(parameters, 1.0, fused=True)
    rates = example.schedule(example.STEPS)(np.arange(example.STEPS + 1)).tolist()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: rates[min(count, example.STEPS)])

    def step():
        optimizer.zero_grad()
        logits = read_out(cell(embed(windows[:-1]))[0])
        nats = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[1:].flatten())
        nats.backward()
        torch.nn.utils.clip_grad_norm_(parameters, example.MAX_NORM)
        optimizer.step()
        scheduler.step()
        return nats.item()

    return step


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def step_worker(library, repeats):
    step = funcgrad_step() if library == "funcgrad" else torch_step()
    losses = [step() for _ in range(10)]
    return {"losses": losses, "seconds": statistics.median(seconds(step) for _ in range(repeats))}


def memory_worker(steps):
    step, peaks = funcgrad_step(), []
    for _ in range(10):
        for _ in range(steps // 10):
            step()
        peaks.append(peak_megabytes())
    return peaks


def file_worker(library, action, path, megabytes):
    import safetensors.numpy

    from funcgrad import storage

    count = 16 if action == "save" else 0
    weights = {f"w{i}": np.full(megabytes * 2**14, i, np.float32) for i in range(count)}
    calls = {
        ("funcgrad", "save"): lambda: storage.save(path, weights),
        ("funcgrad", "load"): lambda: storage.load(path),
        ("safetensors", "save"): lambda: safetensors.numpy.save_file(weights, path),
        ("safetensors", "load"): lambda: safetensors.numpy.load_file(path),
    }
    before = peak_megabytes()
    return seconds(calls[library, action]), peak_megabytes() - before


def in_process(worker, *args):
    command = [sys.executable, __file__, "--worker", json.dumps([worker.__name__, *args])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def step(options):
    rounds = [
        [in_process(step_worker, library, options.repeats) for library in ("funcgrad", "torch")]
        for _ in range(options.rounds)
    ]
    np.testing.assert_allclose(*(result["losses"] for result in rounds[0]), rtol=1e-4)
    ours, theirs = (min(result["seconds"] for result in results) for results in zip(*rounds, strict=True))
    print(f"training step: {ours * 1e3:.2f} ms against PyTorch's {theirs * 1e3:.2f} ms, {theirs / ours:.2f}x as fast")


def memory(options):
    peaks = in_process(memory_worker, options.steps)
    print(f"peak resident MB after each tenth of {options.steps:,} steps:", *(f"{peak:.1f}" for peak in peaks))


def files(options):
    results = {action: {"funcgrad": [], "safetensors": []} for action in ("save", "load")}
    for library in ("funcgrad", "safetensors") * options.rounds:
        with tempfile.TemporaryDirectory() as folder:
            for action, by_library in results.items():
                path = f"{folder}/weights.safetensors"
                by_library[library].append(in_process(file_worker, library, action, path, options.megabytes))
    for action, by_library in results.items():
        (ours, our_peak), (theirs, their_peak) = map(min, by_library.values())
        print(
            f"{action} {options.megabytes:,} MB: {ours:.2f} s against the library's {theirs:.2f} s, ratio "
            f"{ours / theirs:.2f}; the peak grows by {our_peak:.0f} MB against {their_peak:.0f} MB"
        )


def main():
    parts = {part.__name__: part for part in (step, memory, files)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=60, help="timed steps in a round")
    parser.add_argument("--steps", type=int, default=2000, help="for memory")
    parser.add_argument("--megabytes", type=int, default=1024, help="for files")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        name, *args = options.worker
        print(json.dumps(globals()[name](*args)))
    else:
        for name in options.names:
            parts[name](options)


if __name__ == "__main__":
    main()

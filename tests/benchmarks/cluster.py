"""What a second worker gains, and what a call costs, on local clusters of one-thread workers."""

import statistics
import time

import numpy as np
from distributed import Client

import funcgrad as fg

SHARDS, SHARD_SECONDS, ROUNDS = 8, 0.2, 7


def cluster(workers):
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=workers, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=quiet)


def seconds(f, *args, calls):
    f(*args)  # which sends the function and compiles it
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        f(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def recurrence(w, x, steps):
    return np.sum(fg.scan(lambda h, _: (np.tanh(h @ w + x), None), x, length=steps, checkpoint=True)[0])


def trivial(w, x):
    return w @ x


def main():
    rng = np.random.default_rng(0)
    w, xs = rng.normal(size=(128, 128)) / 8, rng.normal(size=(SHARDS, 64, 128))
    with cluster(1) as single, cluster(2) as pair:
        g, h = (fg.distributed.value_and_grad(recurrence, xs, client) for client in (single, pair))
        steps = 100
        while (one := seconds(g, w, steps, calls=3)) < 1.2 * SHARDS * SHARD_SECONDS:
            steps = int(steps * 1.3 * SHARDS * SHARD_SECONDS / one)
        np.testing.assert_equal(h(w, steps), g(w, steps))
        # Taking turns gives both the same share of a machine whose speed drifts.
        turns = np.array([[seconds(f, w, steps, calls=1) for f in (g, h)] for _ in range(ROUNDS)])
        (one, two), ratios = np.median(turns, axis=0), turns[:, 0] / turns[:, 1]
        print(
            f"{SHARDS} shards of {one / SHARDS:.2f} s: one worker {one:.2f} s, two {two:.2f} s, {one / two:.2f}x "
            f"({ratios.min():.2f} to {ratios.max():.2f} in {ROUNDS} rounds)"
        )
    with cluster(2):
        for count in (10, 1000):
            start = time.perf_counter()
            g = fg.distributed.value_and_grad(trivial, np.ones((count, 3)))
            loading, call = time.perf_counter() - start, seconds(g, np.ones(3), calls=15)
            print(f"{count} trivial shards on two workers: {call * 1e3:.0f} ms a call, {loading:.2f} s to load")


if __name__ == "__main__":
    main()

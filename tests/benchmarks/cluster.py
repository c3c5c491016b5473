"""What a second worker gains, and what a call costs, on local clusters of one-thread workers."""

import statistics
import time

import numpy as np
from distributed import Client

import funcgrad as fg

SHARDS, SHARD_SECONDS = 8, 0.2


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
    with cluster(1):
        g, steps = fg.distributed.value_and_grad(recurrence, xs), 100
        while (one := seconds(g, w, steps, calls=3)) < 1.05 * SHARDS * SHARD_SECONDS:
            steps = int(steps * 1.15 * SHARDS * SHARD_SECONDS / one)
        expected = g(w, steps)
    with cluster(2):
        g = fg.distributed.value_and_grad(recurrence, xs)
        two = seconds(g, w, steps, calls=3)
        np.testing.assert_equal(g(w, steps), expected)
        print(f"{SHARDS} shards of {one / SHARDS:.2f} s: one worker {one:.2f} s, two {two:.2f} s, {one / two:.2f}x")
        for count in (10, 1000):
            start = time.perf_counter()
            g = fg.distributed.value_and_grad(trivial, np.ones((count, 3)))
            loading, call = time.perf_counter() - start, seconds(g, np.ones(3), calls=15)
            print(f"{count} trivial shards on two workers: {call * 1e3:.0f} ms a call, {loading:.2f} s to load")


if __name__ == "__main__":
    main()

"""A function that runs once in place of many times may count and log, but no effect of it may reach a result."""

import copy
import functools
import io
import itertools
import logging
import os
import random
import threading
import time

import numpy as np
import pandas as pd
import pytest

import funcgrad as fg
from funcgrad.errors import StateWarning, TracingError
from tests.transforms.checks import POINT, calls_made, close, raises_here

pytestmark = pytest.mark.filterwarnings("error::funcgrad.errors.FuncgradWarning")

# Each applies `f` to every entry of POINT.
REPEATING = {
    "jit": lambda f: np.array([*map(fg.jit(f), POINT)]),
    "vmap": lambda f: fg.vmap(f)(POINT),
    "scan": lambda f: fg.scan(lambda c, x: (c, f(x)), 0.0, POINT)[1],
    "scan under jit": lambda f: fg.jit(lambda xs: fg.scan(lambda c, x: (c, f(x)), 0.0, xs)[1])(POINT),
    "vmap under grad": lambda f: fg.value_and_grad(lambda xs: (0.0, fg.vmap(f)(xs)), has_aux=True)(POINT)[0][1],
    "adapted": lambda f: fg.vmap(fg.adapt(f))(POINT),
}
each_transform = pytest.mark.parametrize("run", REPEATING.values(), ids=REPEATING)
STEPS = 0


class Stateful:
    def __init__(self):
        self.steps, self.level, self.stats, self.log, self.rng, self.table = 0, 0.0, {"n": 0}, [], None, None
        self.buffer, self.large, self.queue = np.zeros(2), np.zeros(20_000), [*range(99)]
        self.ticks, self.file, self.seeds = itertools.count(), io.StringIO("1\n2\n3\n"), np.random.SeedSequence(0)
        self.many = [{"n": 0} for _ in range(2000)]

    def counter(self, x):
        self.steps += 1
        return x / self.steps

    def filter(self, x):
        self.level = 0.5 * self.level + x
        return self.level

    def entry(self, x):
        self.stats["n"] += 1
        return x * sum(self.stats.values())

    def length(self, x):
        self.log.append(None)
        return x * len(self.log)

    def array(self, x):
        self.buffer += 1
        return x * self.buffer[0]

    def large_array_by_an_alias(self, x):
        alias = self.large
        alias[5] += 1
        return x * alias.sum()

    def popped(self, x):
        return x + self.queue.pop()

    def iterator(self, x):
        return x + next(self.ticks)

    def lines_of_a_file(self, x):
        return x + float(self.file.readline())

    def new_attribute(self, x):
        self.seen = getattr(self, "seen", 0) + 1
        return x * self.seen

    def far_entry(self, x):
        last = self.many[len(self.many) - 1]
        last["n"] += 1
        return x * last["n"]

    def global_(self, x):
        global STEPS
        STEPS += 1
        return x * STEPS

    def clock(self, x):
        time.sleep(0.02)
        return x + time.time()


class Noisy(Stateful):
    cached = staticmethod(functools.cache(lambda: np.random.default_rng(0)))

    def made_on_first_use(self, x):
        self.rng = self.rng or np.random.default_rng(0)
        return x + self.rng.normal()

    def behind_a_cache(self, x):
        return x + self.cached().normal()

    def coin(self, x):
        return x + (self.cached().random() < 1e-9)

    def spawned(self, x):
        return x + np.random.default_rng(self.seeds.spawn(1)[0]).normal()

    def unseeded(self, x):
        return x + np.random.default_rng().normal()

    def unseeded_legacy(self, x):
        return x + np.random.RandomState().rand()

    def unseeded_python(self, x):
        return x + random.Random().random()

    def system(self, x):
        return x + random.SystemRandom().random()

    def in_a_library(self, x):
        return x + pd.Series(np.arange(1e5)).sample(1).iloc[0]


class Harmless(Stateful):
    def counts_and_logs(self, x):
        self.steps += 1
        self.stats["n"] = self.stats.get("n", 0) + 1
        self.log.append(f"step {self.steps}")
        self.last = x
        logging.getLogger(__name__).warning("step %d", self.steps)
        return 2 * x

    def fills_a_cache(self, x):
        if self.table is None:
            self.table = np.full(3, 2.0)
        return self.table[0] * x

    def uses_a_workspace(self, x):
        self.large[:] = 1e-4
        return np.round(self.large.sum()) * x

    def keeps_a_temporary(self, x):
        self.level = x + x
        return self.level

    def seeds_a_generator(self, x):
        return 2 * x + 0 * np.random.default_rng(0).normal()

    def seeds_a_legacy_generator(self, x):
        return 2 * x + 0 * np.random.RandomState(0).normal()

    def copies_a_generator(self, x):
        return 2 * x + 0 * copy.deepcopy(np.random.default_rng(0)).normal()

    def reports_now_and_then(self, x):
        self._report()
        if self.steps % 50 == 0:
            logging.getLogger(__name__).info("step %d", self.steps)
        return 2 * x

    def _report(self):
        self.steps += 1
        if self.steps % 100 == 0:
            print(self.steps)

    def builds_a_message(self, x):
        message = f"x is {x:.2f}"
        message += f", twice that is {2 * x}"
        logging.getLogger(__name__).debug(message)
        return 2 * x

    def times_itself(self, x):
        self.log.append((time.perf_counter(), os.getpid()))
        return 2 * x


def each_method(cls):
    return pytest.mark.parametrize("name", [name for name in vars(cls) if name[0] != "_" and name != "cached"])


@each_transform
@each_method(Stateful)
def test_state_that_reaches_the_result_is_refused(run, name):
    with raises_here(TracingError, "would freeze.*pass it in"):
        run(getattr(Stateful(), name))


@each_transform
@each_method(Noisy)
def test_a_draw_is_refused(run, name):
    with raises_here(TracingError, "drew random numbers"):
        run(getattr(Noisy(), name))


@each_transform
@each_method(Harmless)
def test_an_effect_that_does_not_reach_the_result_is_harmless(run, name):
    close(run(getattr(Harmless(), name)), 2 * POINT)


@each_transform
def test_a_plain_counter_or_log_costs_no_second_run(run):
    log, count, calls = [], [0], 0

    def f(x):
        nonlocal calls
        calls += 1
        count[0] += 1
        log.append(x)
        return x

    run(f)
    assert (len(log), count, calls) == (1, [1], 1)


def test_the_error_names_the_state():
    with pytest.raises(TracingError, match="changes `steps`"):
        fg.jit(Stateful().counter)(1.0)


def test_state_that_settles_is_followed_by_jit():
    first = True

    @fg.jit
    def f(x):
        nonlocal first
        scale, first = 1 if first else 2, False
        return scale * x

    assert [f(1.0) for _ in range(3)] == [1, 2, 2]


@each_transform
def test_what_two_runs_cannot_tell_gives_a_warning(run):
    model = Stateful()

    def schedule(x):
        model.steps += 1
        return x if model.steps < 100 else 0 * x

    with pytest.warns(StateWarning, match="`steps`"):
        run(schedule)
    with pytest.warns(StateWarning, match="unseeded"):
        run(lambda x: x + (np.random.default_rng().random() < 1e-12))


@each_transform
def test_state_whose_first_two_values_agree_gives_a_warning(run):
    model, rates, stack = Stateful(), itertools.cycle([1] * 9 + [2]), [2] + [1] * 9

    def through_a_variable(x):
        step = model.steps + 1
        model.steps = step
        return x * 0.5 ** (step // 9)

    for f, name in (
        (through_a_variable, "`steps`"),
        (lambda x: x * next(rates), "iterator"),
        (lambda x: x * stack.pop(), "`stack`"),
    ):
        with pytest.warns(StateWarning, match=name):
            run(f)


def test_a_count_of_a_loops_steps_that_is_used_afterwards_gives_a_warning():
    def mean(xs):
        count = 0

        def step(total, x):
            nonlocal count
            count += 1
            return total + x, None

        return fg.scan(step, 0.0, xs)[0] / count

    with pytest.warns(StateWarning, match="`count`"):
        fg.grad(mean)(POINT)


@each_transform
def test_another_threads_draws_are_not_blamed(run):
    model, go, done = Stateful(), threading.Semaphore(0), threading.Semaphore(0)
    model.rng, model.training = np.random.default_rng(0), False

    def draw():
        while go.acquire() and model.rng:
            np.random.rand(), random.random(), model.rng.normal()
            done.release()

    def f(x):
        go.release()
        done.acquire()
        if model.training:
            x = x + model.rng.normal()
        return 2 * x + 0 * np.random.default_rng(0).normal()

    threading.Thread(target=draw, daemon=True).start()
    close(run(f), 2 * POINT)
    model.training = True
    with pytest.raises(TracingError, match="drew random"):
        run(f)
    model.rng = None
    go.release()


@pytest.mark.parametrize("index", [lambda data, i: data[0], lambda data, i: data[i]])
def test_a_scan_costs_the_same_beside_many_records(index):
    def work(n):
        data = [{"x": np.ones(5), "y": 0.3} for _ in range(n)]
        run = lambda: fg.scan(lambda c, x: (c + x * index(data, 1)["y"], None), 0.0, POINT)  # noqa: E731
        run()
        return calls_made(run)

    assert work(10_000) < 2 * work(10)


def with_a_write(p, x, kind):
    h, model = np.zeros(3), Stateful()

    def writing(x):
        if kind == "array":
            h[0] = 9.0
        elif kind == "attribute":
            model.level = 9.0
        else:
            model.steps += 1
        return x

    return fg.cond(p, lambda x: x, writing, x) + h + model.level + model.steps


@pytest.mark.parametrize("kind", ["array", "attribute", "count"])
def test_writes_in_a_branch(kind):
    close(with_a_write(True, POINT, kind), POINT)
    close(with_a_write(False, POINT, kind), POINT + {"array": [9, 0, 0], "attribute": 9, "count": 1}[kind])
    for transform in (fg.jit, fg.vmap):
        with raises_here(TracingError, "whether or not it is taken"):
            transform(lambda x: with_a_write(np.sum(x) > 0, x, kind))(POINT)


def test_a_branch_may_fill_a_cached_property():
    class Model:
        @functools.cached_property
        def table(self):
            return np.arange(3.0)

        def __call__(self, x):
            return fg.cond(x > 0, lambda: x * self.table, lambda: np.zeros(3)) + self.table

    f = fg.jit(Model())
    close([f(-1.0), f(2.0)], [np.arange(3.0), 3 * np.arange(3.0)])


def test_a_branch_may_log_and_use_a_workspace():
    model = Harmless()

    def f(x):
        return fg.cond(x > 0, model.counts_and_logs, model.uses_a_workspace, x)

    assert [fg.jit(f)(x) for x in (1.0, -1.0)] == [2, -2]

"""`distributed.value_and_grad` on a real cluster of two processes on the loopback address."""

import gc
import importlib
import linecache
import logging
import os
import random
import re
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask.sizeof
import distributed
import numpy as np
import psutil
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import funcgrad as fg
from funcgrad import nn
from funcgrad.compiler.ir import host
from funcgrad.distributed import shards as placement
from funcgrad.distributed import value_and_grad

W = np.array([0.5, -1.0, 2.0])
SCALE = 1.0


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "silence_logs": logging.CRITICAL}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),  # Dask leaves its workers' settings in it
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),  # or a slow restart loses the worker
        dask.config.set({"distributed.admin.low-level-log-length": 1}),
        distributed.LocalCluster(2, threads_per_worker=1, **options) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2, timeout=120)
        yield client


def data(count, rows=4):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(rows, 3)), rng.normal(size=rows)) for _ in range(count)]


def squares(w, shard):
    x, y = shard
    return np.sum((x @ w - y) ** 2)


def assert_least_squares(result, shards, scale=1):
    x, y = (np.concatenate(parts) for parts in zip(*shards, strict=True))
    assert_allclose(result[0], scale * np.sum((x @ W - y) ** 2))
    assert_allclose(result[1], scale * 2 * x.T @ (x @ W - y))


def record(path, value=None):
    """Note in a file that this process has been here."""
    with open(path, "a") as file:
        print(os.getpid(), file=file)
    return value


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def kill(client, address):
    psutil.Process(client.run(os.getpid)[address]).kill()
    until(lambda: address not in client.nthreads())


def cell(monkeypatch, source):
    """Run code as a notebook does: in `__main__`, with its lines in memory only."""
    name, namespace = f"<cell {abs(hash(source))}>", {"__name__": "__main__", "np": np, "fg": fg, "record": record}
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(keepends=True), name))
    exec(compile(source, name, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("count", [1, 7, 1000])
def test_the_sum_over_plain_shards(client, count):
    shards = data(count)
    assert_least_squares(value_and_grad(squares, iter(shards))(W), shards)


def test_futures_and_delayed_values_as_shards_and_as_leaves(client):
    a, b, c, d, e = shards = data(5)
    given = [
        client.scatter([a])[0],
        client.submit(tuple, b),
        dask.delayed(tuple)(c),
        (dask.delayed(np.copy)(d[0]), d[1]),
        (client.scatter(e[0]), dask.delayed(e[1])),
    ]
    for copies in (1, 9):  # a task for each shard, and then for several
        assert_least_squares(value_and_grad(squares, given * copies, client)(W), shards * copies)


def test_a_shards_number_is_not_taken_for_a_key(client):
    shards = data(3)
    assert_least_squares(value_and_grad(squares, client.scatter(dict(enumerate(shards))).values())(W), shards)


def test_layers_dtypes_and_further_arguments(client):
    def f(layers, x, factor, *, mode):
        return factor * getattr(np, mode)(layers["free"](x) + layers["frozen"](x))

    layer, xs = nn.Linear(np.ones((2, 3), np.float32)), np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    g = value_and_grad(f, xs)
    for factor, mode, scale in ((2.0, "sum", 2), (2.0, "mean", 0.5), (3.0, "mean", 0.75)):
        value, gradient = g({"free": layer, "frozen": nn.freeze(layer)}, factor, mode=mode)
        assert value == scale * 4 * xs.sum() and value.dtype == gradient["free"].w.dtype == np.float32
        assert_array_equal(gradient["free"].w, [scale * xs.sum((0, 1))] * 2)
        assert not np.any(gradient["frozen"].w) and gradient["free"].w.flags.writeable


def test_the_bits_are_those_of_one_tree_however_the_work_is_split(client, monkeypatch):
    def pairwise(x):
        half = 1 << (len(x) - 1).bit_length() - 1 if len(x) > 1 else 0
        return pairwise(x[:half]) + pairwise(x[half:]) if half else x[0]

    rng = np.random.default_rng(0)
    xs = rng.normal(size=(45, 50)) * 10.0 ** rng.integers(-8, 8, (45, 50))
    assert not np.array_equal(pairwise(xs), sum(xs))
    g = value_and_grad(lambda w, x: w @ x, xs)
    for workers, per_thread in ((1, 1), (2, 1), (1, 8), (2, 8), (2, 64)):
        threads = dict([*distributed.Client.nthreads(client).items()][:workers])
        monkeypatch.setattr(client, "nthreads", lambda threads=threads: threads)
        monkeypatch.setattr(placement, "_BLOCKS_PER_THREAD", per_thread)
        assert_array_equal(g(np.ones(50))[1], pairwise(xs))


def test_the_bits_do_not_depend_on_whether_a_shard_has_travelled(client):
    def strided():
        return np.random.default_rng(0).normal(size=(300, 400))[:, ::2].T

    here, there = client.nthreads()
    stayed = client.submit(strided, workers=here)
    travelled = client.submit(lambda x: x, stayed, workers=there)
    gradients = [value_and_grad(lambda w, x: w @ x.sum(0), [x])(np.ones(300))[1] for x in (travelled, stayed)]
    assert_array_equal(*gradients)
    assert_allclose(gradients[0], strided().sum(0))


def test_writes_on_either_side_change_nothing(client):
    def overwriting(w, shard):
        for x in (*shard, w):
            x *= 2
        loss = squares(w / 2, shard) / 4
        shard.clear()
        return loss

    shards, w = [[*shard] for shard in data(4, rows=150_000)], W.copy()
    g = value_and_grad(overwriting, [*shards[:3], dask.delayed(list)(shards[3])])
    for x, _ in shards:
        x[:] = np.nan
    for _ in range(2):
        assert_least_squares(g(w), data(4, rows=150_000))
    assert_array_equal(w, W)


def test_shards_are_loaded_once_and_only_parameters_travel(client, tmp_path):
    def incoming(dask_worker):
        return sum(entry["total"] for entry in dask_worker.transfer_incoming_log)

    def f(w, x):
        return w[0] * x.sum()

    loads = [dask.delayed(record)(tmp_path / "loads", np.full(200_000, float(i))) for i in range(8)]
    g, w = value_and_grad(f, loads), np.ones(100_000)
    client.run(lambda dask_worker: setattr(dask_worker, "transfer_incoming_log", []))
    for _ in range(3):
        assert g(w)[0] == 28 * 200_000
    pids = (tmp_path / "loads").read_text().split()
    assert sorted(map(pids.count, set(pids))) == [4, 4]
    # In each call the parameters go from one worker to the other, and one partial sum comes back.
    assert sum(client.run(incoming).values()) < 3 * 2.1 * w.nbytes


def funcgrad_objects():
    gc.collect()
    return sum(str(type(x).__module__).startswith("funcgrad") for x in gc.get_objects())


def test_nothing_grows_over_many_calls(client, cluster):
    def census(calls):
        for i in range(calls):
            g(W + i, np.zeros(10_000))
        until(lambda: len(cluster.scheduler.tasks) == 5)  # the shards and the function
        groups = sum(len(span.groups) for span in cluster.scheduler.extensions["spans"].spans.values())
        return np.array([len(client.futures), groups, funcgrad_objects(), *client.run(funcgrad_objects).values()])

    g = value_and_grad(fg.jit(lambda w, shard, _: squares(w, shard)), data(4))
    before = census(2)
    assert np.all(census(15) - before < 5)
    g = None
    until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values()))


NOTEBOOK = """
import dataclasses, math
SCALE, POWER = np.ones(1), 2

@fg.primitive
def power(x):
    return np.asarray(x) ** POWER
power.defvjp(lambda g, out, x: 2 * g * x)

@dataclasses.dataclass
class Model:
    w: np.ndarray
    activation: object = lambda x: x

    def residuals(self, x, y):
        out = np.zeros(len(y))
        out[:] = self.activation(x @ self.w - y)
        return out

@fg.jit
@fg.adapt
def loss(model, shard):
    record(TRACES)
    return SCALE[0] * np.sum(power(model.residuals(*shard)))
"""


def test_a_notebook_function_compiles_once_a_worker_and_never_goes_stale(client, monkeypatch, tmp_path):
    names, shards = cell(monkeypatch, NOTEBOOK), data(6)
    names["TRACES"] = tmp_path / "traces"
    g = value_and_grad(names["loss"], shards)
    for _ in range(3):
        value, gradient = g(names["Model"](W))
        assert_least_squares((value, gradient.w), shards)
        client.amm.run_once()  # which drops spare copies of results
    pids = names["TRACES"].read_text().split()
    assert len(pids) == len(set(pids)) == 2
    names["SCALE"][0] = 3
    value, gradient = g(names["Model"](W))
    assert_least_squares((value, gradient.w), shards, scale=3)
    names["POWER"] = 0
    assert g(names["Model"](W))[0] == 3 * 6 * 4


class Settings:
    scale = _private = 1.0

    def factor(self):
        return self.scale * self._private


LOCK = threading.Lock()


def scaled(w, shard):
    with LOCK:
        return SCALE * Settings().factor() * squares(w, shard)


def test_the_variables_of_an_imported_module_are_the_clients(client, monkeypatch):
    shards = data(4)
    g = value_and_grad(scaled, shards)
    for of_module, of_class in ((2.0, 1.0), (2.0, 5.0), (1.0, 1.0), (2.0, 1.0)):
        monkeypatch.setitem(globals(), "SCALE", of_module)
        monkeypatch.setattr(Settings, "scale", of_class)
        assert_least_squares(g(W), shards, scale=of_module * of_class)


@pytest.mark.parametrize(
    ("holder", "name", "source", "scale"),
    [
        (Settings, "_private", "3.0", 3),
        (Settings, "factor", "lambda self: 5.0", 5),
        (sys.modules[__name__], "squares", "lambda w, shard: 7 * np.sum((shard[0] @ w - shard[1]) ** 2)", 7),
    ],
)
def test_a_patch_reaches_the_workers_and_so_does_its_removal(client, monkeypatch, holder, name, source, scale):
    g = value_and_grad(scaled, shards := data(4))
    with monkeypatch.context() as patch:
        patch.setattr(holder, name, cell(patch, f"value = {source}")["value"])
        assert_least_squares(g(W), shards, scale)
    assert_least_squares(g(W), shards)
    assert_least_squares(value_and_grad(squares, shards)(W), shards)


def test_a_module_that_is_edited_and_uploaded_again(client, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    for factor in (2, 30):
        (tmp_path / "edited.py").write_text(f"def f(w, x):\n    return {factor} * w * x")
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("edited"))
        client.upload_file(module.__file__)
        assert value_and_grad(module.f, [1.0, 2.0])(1.0) == (3 * factor, 3 * factor)


@contextmanager
def threaded_worker(client, cluster):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--nthreads", "3"]
    options = ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen([*command, *options], env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}) as third:
        try:
            client.wait_for_workers(3, timeout=120)
            yield third
        finally:
            third.kill()
    until(lambda: len(client.nthreads()) == 2)


def test_the_threads_of_one_worker_compile_once(client, cluster, tmp_path):
    @fg.jit
    def f(w, shard):
        record(tmp_path / "traces")
        return squares(w, shard)

    with threaded_worker(client, cluster) as third:
        assert_least_squares(value_and_grad(f, data(10))(W), data(10))
    assert (tmp_path / "traces").read_text().split().count(str(third.pid)) == 1


def slowly_scaled(w, shard):
    record(shard[0])
    time.sleep(0.5)
    return SCALE * w


def test_a_later_call_does_not_change_the_variables_of_a_running_one(client, cluster, monkeypatch, tmp_path):
    others, path = set(client.nthreads()), tmp_path / "started"
    with threaded_worker(client, cluster), ThreadPoolExecutor() as pool:
        heavy = client.scatter([(path, np.ones(1 << 20))], workers=[*client.nthreads().keys() - others])
        g = value_and_grad(slowly_scaled, heavy, client)
        first = pool.submit(g, 1.0)
        until(path.exists)
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        assert (g(1.0), first.result()) == ((2, 2), (1, 1))


def test_each_task_uses_one_core(client):
    def f(w, x):
        return w * np.sum(fg.jit(np.exp)(np.full(1 << 20, x))) * host.current().threads

    def pools():
        return [t for t in threading.enumerate() if t.name == "funcgrad worker"], os.environ["OPENBLAS_NUM_THREADS"]

    assert value_and_grad(f, [0.0, 0.0])(1.0) == (2**21, 2**21)
    assert [*client.run(pools).values()] == [([], "1")] * 2


def test_blas_is_limited_where_no_nanny_did_it(client):
    client.run(lambda: threadpoolctl.threadpool_limits(2) and None)
    g = value_and_grad(lambda w, _: w * max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()), [0, 0])
    assert g(1.0) == (2, 2)


FAILING = """
class Refusal(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")

def f(w, number, fault):
    if number == 37 and fault == "own":
        raise Refusal("shard", "bad")
    if number == 37 and fault == "index":
        return w[3]
    return float(w[0]) if number == 37 and fault else w[0]
"""


def test_an_error_comes_back_as_itself_with_its_shard(client, monkeypatch):
    names = cell(monkeypatch, FAILING)
    g = value_and_grad(names["f"], range(50))
    for fault, kind in (("own", names["Refusal"]), ("index", IndexError), ("float", fg.errors.ConversionError)):
        with pytest.raises(kind, match="in shard 37") as caught:
            g(W, fault)
        assert caught.type is kind and names["f"].__code__.co_filename in "".join(traceback.format_tb(caught.tb))
    assert caught.value.source.line == 11 and "return float(w[0]) if" in str(caught.value)
    assert g(W, "")[0] == 25


def test_an_error_in_loading_names_its_shard(client, tmp_path):
    with pytest.raises(FileNotFoundError, match="while loading shard 1"):
        value_and_grad(squares, [*data(1), dask.delayed(np.load)(tmp_path / "absent.npy")])


def test_drawing_from_a_shared_generator_raises_and_a_seed_works(client):
    rng = np.random.default_rng(0)
    for draw in (lambda: rng.random(), lambda: np.random.rand()):
        with pytest.raises(fg.errors.TracingError, match="Pass a seed"):
            value_and_grad(lambda w, _, draw=draw: w * draw(), [0, 1])(1.0)
    g = value_and_grad(lambda w, i, seed: w * np.random.default_rng([seed, i]).random(), [0, 1])
    assert g(1.0, 5)[1] == sum(np.random.default_rng([5, i]).random() for i in (0, 1))


def test_dasks_own_draws_are_not_blamed_on_a_function():
    def f(x):
        dask.sizeof.sizeof(list(range(100)))  # which samples, as on a worker's other threads
        return x * np.random.default_rng(0).random()

    def imports(x):
        import random

        return x * random.random()

    assert fg.jit(f)(1.0) == np.random.default_rng(0).random()
    for draws in (imports, lambda x: x * random.random(), lambda x, draw=random.gauss: x * draw()):
        with pytest.raises(fg.errors.TracingError, match="drew random numbers"):
            fg.jit(draws)(1.0)


def test_wrong_arguments(client):
    g = value_and_grad(squares, data(2))
    for call, message in [
        (lambda: value_and_grad(squares, []), "no shards"),
        (lambda: value_and_grad(squares, {"x": W}), "one item per shard"),
        (lambda: value_and_grad(1.0, [W]), "needs a function"),
        (lambda: g(np.arange(3)), "has no derivative"),
        (lambda: value_and_grad(np.multiply, [W])(W), "(?s)scalar loss.*in shard 0"),
        (lambda: fg.grad(lambda w: g(w)[0])(W), "no transform can follow"),
    ]:
        with pytest.raises(fg.errors.FuncgradError, match=message):
            call()
    client.close()
    for call in (lambda: g(W), lambda: value_and_grad(squares, [W], client)):
        with pytest.raises(fg.errors.ArgumentError, match="client is closed"):
            call()


def test_a_worker_that_is_killed_between_calls(client):
    shards, victim = data(40), min(client.nthreads())
    g = value_and_grad(squares, [*shards[:10], *map(dask.delayed(tuple), shards[10:])])
    scattered = value_and_grad(squares, [shards[0], *client.scatter(shards[1:2], workers=victim)])
    before = g(W)
    client.amm.run_once()
    kill(client, victim)
    assert_least_squares(before, shards)
    assert_array_equal(np.hstack(g(W)), np.hstack(before))
    with pytest.raises(fg.errors.FuncgradError, match=r"shard 1 is lost.*scattered"):
        scattered(W)
    client.wait_for_workers(2, timeout=120)
    assert_array_equal(np.hstack(g(W)), np.hstack(before))


def kill_once(path, pid=None):
    try:
        Path(path).unlink()
    except FileNotFoundError:
        return
    psutil.Process(pid).kill()


def test_a_worker_that_is_killed_during_a_call(client, tmp_path):
    def f(w, shard):
        if shard[1][0] == shards[2][1][0]:
            kill_once(tmp_path / "fuse")
        return squares(w, shard)

    shards = data(12)
    g, workers = value_and_grad(f, shards), client.nthreads()
    before = g(W)
    (tmp_path / "fuse").touch()
    assert_array_equal(np.hstack(g(W)), np.hstack(before))
    assert client.nthreads() != workers


def test_scattered_shards_that_are_lost_during_a_call(client, tmp_path):
    def f(w, shard):
        kill_once(tmp_path / "fuse", pid)  # at the first shard, before Dask can have copied the rest elsewhere
        return squares(w, shard)

    victim, pid = client.run(os.getpid).popitem()
    (tmp_path / "fuse").touch()
    with pytest.raises(fg.errors.FuncgradError, match=r"shard \d+ is lost"):
        value_and_grad(f, client.scatter(data(12), workers=victim))(W)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


def test_a_script_with_no_client_starts_a_cluster_and_says_so(tmp_path):
    script = """
import dask.system, funcgrad as fg
dask.system.CPU_COUNT = 1

@fg.jit
def f(w, x):
    return x * w**2

if __name__ == "__main__":
    for _ in range(2):
        print(*fg.distributed.value_and_grad(f, [1.0, 2.0])(3.0))
"""
    (tmp_path / "script.py").write_text(script)
    done = python(tmp_path / "script.py")
    assert (done.returncode, done.stdout.split()) == (0, ["27.0", "18.0"] * 2), done.stderr
    assert done.stderr.count("a local cluster") == 1


def test_the_example_learns(client):
    example = Path(__file__).parents[1] / "examples" / "char_lstm_cluster.py"
    done = python(example, "--quick", "--scheduler", client.scheduler.address)
    assert done.returncode == 0, done.stderr
    symbols, bits = re.search(r"(?s)(\d+) distinct.*held-out: (\S+) bits", done.stdout).groups()
    assert float(bits) < np.log2(int(symbols)) - 1


def test_without_dask_the_error_names_the_extra():
    done = python("-c", "import sys, funcgrad; sys.modules['distributed'] = None; funcgrad.distributed")
    assert "its `distributed` extra" in done.stderr

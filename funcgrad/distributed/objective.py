"""`value_and_grad` on a cluster: the graph of one call, and what can go wrong with it."""

import functools
import logging
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, Future, get_client, wait

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, FuncgradError, TracingError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import Array, Tree
from funcgrad.distributed import tasks
from funcgrad.distributed.parcels import Parcel, pack_code, with_forward_rules
from funcgrad.distributed.shards import blocks, holds_future, load, placing
from funcgrad.transforms import boundary
from funcgrad.transforms.wrappers import require_function
from funcgrad.watching.reads import reachable

_NAME = "distributed.value_and_grad"
_FAN_IN = 4  # a power of two, so that each task sums a subtree


def _current_client() -> Client:
    with suppress(ValueError):
        return get_client()
    logging.getLogger("funcgrad").warning(
        "funcgrad: there is no Dask client, so a local cluster of %d workers is starting.", CPU_COUNT
    )
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # None would still take port 8787
    with dask.config.set({"distributed.admin.low-level-log-length": 10}):  # those logs hold past calls' parameters
        return Client(n_workers=CPU_COUNT, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=quiet)


def _check_open(client: Client) -> None:
    if client.status in ("closing", "closed"):
        raise ArgumentError(f"{_NAME}: the Dask client is closed. Open another, and call {_NAME} again with it.")


class _Code:
    """The function and its arguments' structure, on the cluster. Sent once, so that both keep their identity there."""

    def __init__(self, client: Client, f: Callable[..., Any], treedef: tree.TreeDef) -> None:
        structure = tree.unflatten(treedef, [0] * treedef.num_leaves)
        # Dask keeps a record of each group of tasks for good. This task keeps one group open for all calls.
        key = "funcgrad", uuid.uuid4().hex
        with placing({}):
            self.future = client.submit(Parcel(pack_code(f, structure)).open, key=key)
        reads = reachable(*with_forward_rules(f, structure))
        reads.finish()
        self.treedef, self.watch = treedef, reads.places.watch()


class _Objective:
    """What `value_and_grad` returns. Its shards leave the cluster when it is dropped."""

    def __init__(self, f: Callable[..., Any], shards: list[Tree], client: Client) -> None:
        self._function, self._client = f, client
        self._code: _Code | None = None
        self._placed_by_user = [*map(holds_future, shards)]
        self._shards = load(client, shards)
        with suppress(CancelledError):
            wait(self._shards)  # until then, a write into an array that a delayed value holds might still count
        self._check_shards()

    def __call__(self, params: Tree, /, *args: Any, **kwargs: Any) -> tuple[Array, Tree]:
        leaves, treedef = tree.flatten((params, args, kwargs))
        if any(map(is_traced, leaves)):
            raise TracingError(f"{_NAME} runs in other processes, which no transform can follow. Call it outside.")
        params_def = boundary.differentiable(params, f"{_NAME}: the parameters")[1]
        _check_open(self._client)
        self._check_shards()
        code = self._code
        if code is None or code.treedef != treedef or code.watch.changed() or code.future.cancelled():
            code = self._code = _Code(self._client, self._function, treedef)
        try:
            value, *gradient = boundary.fresh(self._result(self._submit(code.future, leaves)))
        except Exception:
            _check_open(self._client)
            self._check_shards()
            raise
        return value, tree.unflatten(params_def, gradient)

    def _result(self, future: Future) -> list[Array]:
        """Wait, watching the shards too, so that no call depends on Dask to pass on the loss of scattered data."""
        while not future.done():
            try:
                wait([future], timeout=1)
            except TimeoutError:
                _check_open(self._client)
                self._check_shards()
        return future.result()

    def _submit(self, code: Future, leaves: list[Any]) -> Future:
        token, homes = uuid.uuid4().hex, {}
        graph: dict[Any, tuple[Any, ...]] = {}

        def task(home: list[str], *call: Any) -> Any:
            key = "funcgrad", token, len(graph)
            graph[key], homes[key] = call, home
            return key

        runs = blocks(len(self._shards), self._client.nthreads())
        # As a task's result, the parameters go to each worker once. Scattered, they would be lost with a worker.
        arguments, level = task(runs[0][1], Parcel(leaves).open), []
        for run, home in runs:
            stays = len(run) == 1 and self._placed_by_user[run.start]
            shards = self._shards[run.start : run.stop]
            work = functools.partial(tasks.sum_over_shards, first=run.start)  # a bare number could be a future's key
            level.append(task([] if stays else home, work, code, arguments, *shards))
        while len(level) > 1:
            groups = (level[i : i + _FAN_IN] for i in range(0, len(level), _FAN_IN))
            level = [task([], tasks.sum_of, *group) if len(group) > 1 else group[0] for group in groups]
        with placing(homes):
            return self._client.get(graph, level, sync=False)[0]

    def _check_shards(self) -> None:
        for number, future in enumerate(self._shards):
            if future.status == "error":
                error = future.exception().with_traceback(future.traceback())
                error.add_note(f"  while loading shard {number}")
                raise error
            if future.status == "cancelled":
                raise FuncgradError(
                    f"{_NAME}: shard {number} is lost, and Dask cannot make it again. Either it was scattered to a "
                    "worker that has gone, or it was cancelled, or the cluster was restarted. Call "
                    f"{_NAME} again; shards that are arrays or delayed values survive the loss of a worker."
                ) from None


def value_and_grad(
    f: Callable[..., Any], shards: Iterable[Tree], client: Client | None = None
) -> Callable[..., tuple[Array, Tree]]:
    """A function of `params` that gives the sum of `f(params, shard)` over the shards, and its gradient.

    It takes further arguments too, which `f` gets after the shard, and which are not differentiated. The sum has
    the same bits wherever the shards are, and survives the loss of a worker.

    Args:
        f: returns a scalar. It is sent once, and again when something that it can reach has changed.
        shards: trees of arrays, Dask futures and delayed values. They are loaded now, and stay on the workers.
        client: by default the current one. If there is none, a local cluster is started.
    """
    require_function(f, _NAME)
    if isinstance(shards, Mapping | str) or not isinstance(shards, Iterable):
        raise ArgumentError(f"{_NAME}: shards is a {type(shards).__name__}. Pass a list with one item per shard.")
    if not (shards := list(shards)):
        raise ArgumentError(f"{_NAME}: there are no shards to sum over. Pass at least one.")
    client = _current_client() if client is None else client
    _check_open(client)
    return _Objective(f, shards, client)

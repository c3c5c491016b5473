"""Putting shards on the workers, as tasks, so that Dask makes them again when a worker is lost."""

import bisect
import itertools
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask
from dask.delayed import Delayed, delayed
from distributed import Client, Future, futures_of

from funcgrad.core import tree
from funcgrad.core.types import Tree
from funcgrad.distributed.parcels import Parcel

_BLOCKS_PER_THREAD = 8  # at most. More would share the work more evenly, but each is a task for the scheduler


def blocks(count: int, threads: dict[str, int]) -> list[tuple[range, list[str]]]:
    """Runs of 2**k shards, each with the worker that should have it, if the cluster has any yet.

    Neighbours share a worker, so that few partial sums cross the network.
    """
    workers = sorted(threads)
    ends = list(itertools.accumulate(map(threads.__getitem__, workers))) or [1]
    size = 1 << ((count - 1) // (ends[-1] * _BLOCKS_PER_THREAD)).bit_length()
    runs = [range(start, min(start + size, count)) for start in range(0, count, size)]
    places = (bisect.bisect(ends, (run.start + len(run) / 2) * ends[-1] / count) for run in runs)
    return [(run, workers[place : place + 1]) for run, place in zip(runs, places, strict=True)]


@contextmanager
def placing(homes: dict[Any, list[str]]) -> Iterator[None]:
    """Tasks that are submitted here run at their homes, unless those are gone or overworked."""
    anywhere_by_default = defaultdict(list, homes).__getitem__
    with (
        dask.annotate(workers=anywhere_by_default, allow_other_workers=True),
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}),  # data is in it on purpose
    ):
        yield


def _is_remote(x: Any) -> bool:
    return isinstance(x, Future) or dask.is_dask_collection(x)


def holds_future(shard: Tree) -> bool:
    return any(isinstance(x, Future) for x in tree.leaves(shard, _is_remote))


class _Gap:
    """The place of a future or a delayed value in a shard."""


def _assemble(parcel: Parcel, *values: Any) -> Tree:
    if not values:
        return parcel.open()
    remaining = iter(values)
    return tree.map(lambda x: next(remaining) if isinstance(x, _Gap) else x, parcel.open())


def _task(shard: Tree, key: tuple[str, str, int]) -> tuple[Delayed, list[Any]]:
    """What makes a shard, and the keys of the tasks that should run where it is used."""
    remote = [x for x in tree.leaves(shard, _is_remote) if _is_remote(x)]
    if remote:
        shard = tree.map(lambda x: _Gap() if _is_remote(x) else x, shard, is_leaf=_is_remote)
    task = delayed(_assemble)(Parcel(shard), *remote, dask_key_name=key)
    return task, [key, *(x.key for x in remote if isinstance(x, Delayed))]


def load(client: Client, shards: Sequence[Tree]) -> list[Future]:
    """A future for each shard."""
    token, tasks = uuid.uuid4().hex, {}
    homes: dict[Any, list[str]] = {}
    for run, home in blocks(len(shards), client.nthreads()):
        for i in run:
            if not isinstance(shard := shards[i], Future):
                tasks[i], keys = (
                    (shard, [shard.key]) if isinstance(shard, Delayed) else _task(shard, ("funcgrad-shard", token, i))
                )
                homes |= dict.fromkeys(keys, [] if holds_future(shard) else home)
    with placing(homes):
        loading = client.persist(list(tasks.values()), optimize_graph=False) if tasks else []
    futures = {future.key: future for future in futures_of(loading)}
    return [futures[tasks[i].key] if i in tasks else shard for i, shard in enumerate(shards)]

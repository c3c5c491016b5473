"""What runs on the workers."""

import copy
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from funcgrad.compiler.ir import host
from funcgrad.core import tree
from funcgrad.core.errors import TracingError
from funcgrad.core.types import Array, Tree
from funcgrad.distributed.parcels import apply_settings, undo_patches, unpack_code
from funcgrad.transforms.reverse import value_and_grad
from funcgrad.watching.generators import numpy_state
from funcgrad.watching.reads import reachable

_turn = threading.Condition()
_running: list[bytes] = []  # the code of each task that is under way


def total(terms: Iterable[list[Array]]) -> list[Array]:
    """The sum in a binary tree: 0 + 1, 2 + 3, then those two, and so on.

    An aligned run of 2**k terms is a subtree, so summing such runs first gives the same bits.
    """

    def add(left: list[Array], right: list[Array]) -> list[Array]:
        return [*map(np.add, left, right)]

    sums: list[list[Array]] = []
    for count, term in enumerate(terms, 1):
        while count % 2 == 0:
            term, count = add(sums.pop(), term), count // 2
        sums.append(term)
    return functools.reduce(lambda right, left: add(left, right), reversed(sums))


class _Function:
    """The user's function as one worker process has it, with all that it has compiled."""

    def __init__(self, code: bytes) -> None:
        (self.f, structure), self.settings, self.is_remote = unpack_code(code)
        self.treedef = tree.flatten(structure)[1]
        self.first_call, self.has_run = threading.Lock(), False

    def terms(self, leaves: Sequence[Any], first: int, shards: Sequence[Tree]) -> Iterator[list[Array]]:
        for number, shard in enumerate(shards, first):
            try:
                with nullcontext() if self.has_run else self.first_call:  # or each thread would compile
                    term = self._term(leaves, shard)
                    self.has_run = True
            except Exception as error:
                error.add_note(f"  in shard {number}")
                raise
            yield term

    def _term(self, leaves: Sequence[Any], shard: Tree) -> list[Array]:
        params, args, kwargs = tree.unflatten(self.treedef, leaves)
        # `f` may write into any of its arguments, and `value_and_grad` copies the first.
        # Between workers Dask keeps only C or Fortran order, and the order of a sum follows the layout.
        copies = {id(x): x.copy("A") for x in tree.leaves(shard) if type(x) is np.ndarray and not x.dtype.hasobject}
        shard, args, kwargs = copy.deepcopy((shard, args, kwargs), copies)
        value, gradient = value_and_grad(lambda params: self.f(params, shard, *args, **kwargs))(params)
        return [value, *tree.leaves(gradient)]


@functools.lru_cache(maxsize=8)  # not a task's result, whose copies Dask drops between calls
def _unpacked(code: bytes) -> _Function:
    return _Function(code)


@functools.lru_cache(maxsize=1)
def _activated(code: bytes) -> _Function:
    undo_patches()
    function = _unpacked(code)
    if function.is_remote:  # in the client's own process, both are the user's to set
        apply_settings(function.settings)
        threadpool_limits(1)
    return function


@contextmanager
def _using(code: bytes) -> Iterator[_Function]:
    """A process has one set of modules, so its threads run one function at a time."""
    with _turn:
        _turn.wait_for(lambda: not _running or code in _running)
        try:
            function = _activated(code)
        except BaseException:
            _activated.cache_clear()  # the last function's settings are no longer in place
            raise
        _running.append(code)
    try:
        yield function
    finally:
        with _turn:
            _running.remove(code)
            _turn.notify_all()


def sum_over_shards(code: bytes, leaves: Sequence[Any], *shards: Tree, first: int) -> list[Array]:
    """The value and then the gradient's leaves, summed over the shards from number `first`."""
    # Dask runs a task on each of a worker's cores. A fixed count also keeps the order of a kernel's sums.
    with _using(code) as function, host.targeting(threads=1):
        state, generators = numpy_state(), reachable(function.f).generators
        result = total(function.terms(leaves, first, shards))
    if state != numpy_state() or generators.drawn():
        raise TracingError(
            "the function drew from a random generator of which each worker has its own copy, so the result would "
            "depend on where the shards are. Pass a seed as an argument, and make a generator from it in the function."
        )
    return result


def sum_of(*terms: list[Array]) -> list[Array]:
    return total(terms)

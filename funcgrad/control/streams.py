"""The generators that a staged call draws from. Each one's state enters the graph as a constant, and ends as a result.

In between it lives in a handle, which the journal carries through loops and branches as it does any array. The
generator itself is not touched until the graph has run.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np

from funcgrad.core import journal
from funcgrad.core.errors import TracingError
from funcgrad.core.graph import Var
from funcgrad.core.scopes import Setting, running
from funcgrad.core.tracer import ArrayTracer, capturing, is_traced, snapshot
from funcgrad.core.types import Array, type_of
from funcgrad.numpy.arrays import views
from funcgrad.ops import bit_generators, casts
from funcgrad.transforms import effects
from funcgrad.transforms.batching import Batch
from funcgrad.transforms.staging import Stage

_current: ContextVar["Streams | None"] = ContextVar("streams", default=None)
_EXPOSING = {"bit_generator", "_bit_generator"}  # code that names these may save a state, and restore it unseen


class Link(NamedTuple):
    """Ties a constant of a graph, and one of its last results, to a bit generator."""

    bits: Any
    position: int  # among the constants
    outer: bool  # whether it is older than the call, and so starts each one in another state


class _Stream(NamedTuple):
    link: Link
    handle: ArrayTracer
    first: Var
    untouched: bytes  # the state that the generator itself must keep

    def is_unused(self) -> bool:
        """As it is again after a block that could not be staged."""
        return self.handle.payload is self.first

    def state(self) -> ArrayTracer:
        if type(self.handle.owner) is Batch and self.handle.owner.finished:
            self.handle.rebind(_unbatched(self.handle))
        return self.handle


def _unbatched(state: Array) -> Array:
    """`jacfwd` batches its directions, and a loop may hand back a copy of the state for each."""
    index: tuple[int, ...] = ()
    while is_traced(state) and type(state.owner) is Batch:
        state, index = state.value, (*index, 0)
    with capturing(None):
        return snapshot(state[index]) if index else state


class Streams:
    """Those of one run of a function on `stage`. `originals` has the bit generators that stand-ins replace, by id."""

    def __init__(self, stage: Stage, originals: Mapping[int, Any]) -> None:
        self._stage, self._originals, self._reads = stage, originals, effects.reading.get()
        self._enclosing = _reaching(running.get()[:-1])
        self._open: dict[int, _Stream] = {}
        self.exposed: dict[int, Any] = {}  # the bit generators that were copied or assigned a state

    def is_outer(self, bits: Any) -> bool:
        if self._reads is not None and self._reads.generators.holds(bits):
            return True
        return self._enclosing is not None and self._enclosing.must_follow(bits)

    def must_follow(self, bits: Any) -> bool:
        """Whether the generator's own state is not the one that a draw would have at run time."""
        return (id(bits) in self._open and not self._open[id(bits)].is_unused()) or self.is_outer(bits)

    def drew(self) -> bool:
        """Whether a generator that outlives the call has been drawn from."""
        return any(stream.link.outer and not stream.is_unused() for stream in self._open.values())

    def handle(self, bits: Any) -> ArrayTracer:
        stream, now = self._open.get(id(bits)), bit_generators.packed(bits)
        if stream is None or (stream.untouched != now.tobytes() and not self.must_follow(bits)):
            stream = self._open[id(bits)] = self._opened(bits, now)
        if stream.untouched != now.tobytes():
            self._refuse_mixing()
        return stream.state()

    def _opened(self, bits: Any, now: np.ndarray) -> _Stream:
        stage, var, outer = self._stage, Var(of := type_of(now)), self.is_outer(bits)
        if not outer and (record := journal.rolling.get()):
            record.used = True  # its draws could have been plain
        state = now
        if outer:
            original = self._originals.get(id(bits), bits)
            state = _state_within(self._enclosing, running.get()[: running.get().index(stage)], original)
        link, stage.closure[var] = Link(bits, len(stage.closure), outer), state
        # Guards take a constant to be watched, so they must meet the result of a node.
        (first,) = stage.record_node(casts.attach, [var], {})
        handle = ArrayTracer(stage, None, first, of.shape, of.dtype)
        handle.born = stage.level  # type: ignore[assignment]  # before any block that is open now
        return _Stream(link, handle, first, now.tobytes())

    def close(self) -> tuple[tuple[Link, ...], list[Array]]:
        """The links, and the last state of each."""
        used = [stream for stream in self._open.values() if not stream.is_unused()]
        if any(stream.untouched != bit_generators.packed(stream.link.bits).tobytes() for stream in used):
            self._refuse_mixing()
        followed = {*self._originals, *(id(stream.link.bits) for stream in used)}
        codes = self._reads.codes.values() if self._reads and followed else ()
        if not followed.isdisjoint(self.exposed) or any(_EXPOSING.intersection(code.co_names) for code in codes):
            raise TracingError(
                f"the function copies a random generator or reaches for its state, which {self._stage.name} has only "
                "at run time. Do that outside the function, or draw the noise outside and pass it in."
            )
        if self._enclosing:
            self._enclosing.exposed |= self.exposed
        return tuple(stream.link for stream in used), [stream.state() for stream in used]

    def _refuse_mixing(self) -> NoReturn:
        raise TracingError(
            f"the function drew random numbers under {self._stage.name} both in adapted code and in a way that cannot "
            "be compiled, from one generator. Draw the noise outside and pass it in as an argument."
        )


def following(streams: Streams | None) -> Setting:
    return Setting(_current, streams)


def _reaching(traces: Sequence[Any]) -> Streams | None:
    if (streams := _current.get()) is None or streams._stage not in traces:
        return None
    inner = traces[traces.index(streams._stage) + 1 :]
    return streams if all(trace.undoes_writes for trace in _repeating(inner)) else None


def _repeating(traces: Sequence[Any]) -> list[Any]:
    """The traces that run code once in place of many times."""
    return [trace for trace in traces if trace.stages or trace.runs_users_code]


def current() -> Streams | None:
    """The streams that a draw here can join. There are none within `vmap` or the body of a `scan`."""
    streams = _reaching(running.get())
    return streams if streams and streams._reads is effects.reading.get() else None


def expose(bits: Any) -> None:
    """Python is about to read or set the state of a bit generator."""
    journal.refuse_in_block("it copies a random generator, or sets its state")
    if streams := _current.get():
        streams.exposed[id(bits)] = bits


def _state_within(streams: Streams | None, traces: Sequence[Any], bits: Any) -> Array:
    if streams:
        return snapshot(streams.handle(bits))
    if once := _repeating(traces):
        effects.refuse_draws(once[-1].name)
    return bit_generators.packed(bits)


def state_of(bits: Any) -> Array:
    """The state that a call which starts now begins with."""
    return _state_within(current(), running.get(), bits)


def advance(links: Sequence[Link], consts: Sequence[Array], results: Sequence[Array]) -> bool:
    """Give each generator its state after a call, which ends `results`. It fails if one was drawn from meanwhile."""
    streams, last = current(), results[len(results) - len(links) :]
    for link, state in zip(links, last, strict=True):
        if link.outer and streams:
            views.write(streams.handle(link.bits), state)
        elif not is_traced(state := _unbatched(state)):
            with link.bits.lock:
                if link.outer and bit_generators.packed(link.bits).tobytes() != consts[link.position].tobytes():
                    return False
                bit_generators.restore(link.bits, state)
        elif link.outer:
            effects.refuse_draws(state.owner.name)
    return True

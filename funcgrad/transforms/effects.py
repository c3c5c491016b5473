"""Checking that a function may be traced once in place of many runs: a second run must give the same result.

Most functions clearly change nothing that they read. Any other is run twice, and the two results are compared.
"""

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, TypeVar

from funcgrad.core.errors import FuncgradError, StateWarning, TracingError, TracingWarning, warn
from funcgrad.core.graph import muted
from funcgrad.core.journal import rolled_if_possible, rolling
from funcgrad.core.scopes import Setting, running
from funcgrad.core.tracer import sealing
from funcgrad.core.types import Array
from funcgrad.transforms.numbering import Numbering
from funcgrad.watching import bytecode
from funcgrad.watching.bytecode import CELL, DECIDE, UPDATE, WRITE, Use
from funcgrad.watching.generators import global_states
from funcgrad.watching.observer import Observer
from funcgrad.watching.places import ABSENT, Place, Watch
from funcgrad.watching.reads import Reads
from funcgrad.watching.spelling import Spelling

T = TypeVar("T")

_LIMIT = 256  # the most objects to inspect. Past that, running the function again is cheaper
_COIN_FLIPS = 8  # reruns of a function with an unseeded generator. If all agree, it only gets a warning

# The functions inside a second run were checked in the first, and checking again would double the work at each level.
_rerunning: ContextVar[bool] = ContextVar("rerunning", default=False)
reading: ContextVar[Reads | None] = ContextVar("reading", default=None)  # those of the innermost run


# The `Reads.course` hashes of functions that call libraries, and were observed to change nothing that they read.
_harmless: set[int] = set()


def glance(*roots: Any) -> Reads:
    """What some functions may read and write, as far as that is quick to tell without running them."""
    return Reads(roots, guessing=True, limit=_LIMIT)


class Run(Generic[T]):
    """One run of `call`, with what it read and changed. Its lines are observed, unless `reads` is a guess."""

    def __init__(self, transform: str, call: Callable[[], T], reads: Reads) -> None:
        self.transform, self.reads = transform, reads
        before = global_states()
        observer = None if reads.guessing else Observer(reads)
        spelling = Spelling(truthful=_rerunning.get())
        with sealing(transform), spelling, Setting(reading, reads), observer or nullcontext():
            self.result = call()
        self.spelled, self.rolled = spelling.source, getattr(rolling.get(), "used", False)
        reads.finish()
        self.changes = reads.places.changes()
        self.entropy = observer is not None and observer.entropy
        self.unseeded = observer is not None and observer.unseeded
        self.blind = observer is not None and reads.guessing and not reads.is_exact()
        self.drew = reads.generators.drawn()
        self.global_draw = before != global_states()
        self.second: Run[T] | None = None
        self.repeatable = True

    def state(self) -> list[Place]:
        """The places that the run both read and changed."""
        return [place for key, place in self.changes.items() if self.reads.places.is_read(key)]

    def watches(self) -> list[Watch]:
        """A `Watch` for each state of the places in which the result is valid. With none, it holds for one call."""
        if self.reads.unwatchable:
            return []
        if (second := self.second) is None:
            return [self.reads.places.watch(self.changes)] * self.repeatable
        # Places that change at every run, such as a counter, are not watched: both runs gave the same result.
        settled = second.reads.places.watch(second.changes)
        # If it only fills a workspace, accept the state before the first run too. Otherwise two traces that fill
        # it differently would keep invalidating each other.
        read = filter(self.reads.places.is_read, self.changes)
        only_fills = not second.state() and all(name == "contents" for _, name in read)
        return [settled, self.reads.places.watch()] if only_fills else [settled]

    def may_differ(self) -> bool:
        """Whether a second run could give another result."""
        reads = self.reads
        skipped = reads.truncated and (reads.writes or bool(reads.generators))
        return self.entropy or self.blind or reads.hidden_state or skipped or bool(self.state())


def run_once(
    transform: str,
    call: Callable[[], T],
    roots: Sequence[Any],
    summary: Callable[[Numbering, T], Hashable],
    *,
    repeats: Callable[[T], bool] = lambda _: True,
    watched: bool = False,
    precise: bool = False,
    follows_draws: bool = False,
) -> Run[T]:
    """Run `call`, and raise if it draws random numbers, or has state that changes its result.

    `roots` are the objects to search for state. `summary` turns a result into a key, by which two runs are compared.
    `repeats(result)` says whether the result stands for several runs; if not, state is allowed.

    With `watched`, everything that it reads is recorded, and state that stops changing by the second run is allowed.
    Such a result is valid for this call only, and has no watches. With `precise` too, only lines that ran count.
    With `follows_draws`, `call` asks `reading` which generators are older than it.
    """
    return rolled_if_possible(
        lambda: _checked(transform, call, roots, summary, repeats, watched, precise, follows_draws)
    )


def _checked(
    transform: str,
    call: Callable[[], T],
    roots: Sequence[Any],
    summary: Callable[[Numbering, T], Hashable],
    repeats: Callable[[T], bool],
    watched: bool,
    precise: bool,
    follows_draws: bool,
) -> Run[T]:
    limit = math.inf if watched else _LIMIT
    if _rerunning.get() and not watched:
        return Run(transform, call, glance(*roots) if follows_draws else glance())
    guess = glance(*roots)
    course = guess.course() if guess.libraries else None
    if watched:  # observing takes about three times as long as tracing, but a guess may watch more than is read
        suffices = guess.is_exact() and not guess.large_arrays and not precise
    else:
        suffices = guess.is_exact() or (course in _harmless and not (guess.truncated or guess.makes_generators))
    run = Run(transform, call, guess if suffices else Reads(roots, guessing=False, limit=limit))
    drew = run.drew or run.global_draw
    # If another thread may have drawn, the second run decides.
    if drew and threading.active_count() == 1:
        refuse_draws(transform)
    may_differ = run.may_differ()
    if course is not None and not (drew or may_differ or run.reads.generators or run.reads.makes_generators):
        if len(_harmless) > 4096:
            _harmless.clear()
        _harmless.add(course)
    if not drew and not run.spelled and not (may_differ and repeats(run.result)):
        return run
    numbering = Numbering()
    expected = summary(numbering, run.result)
    for _ in range(_COIN_FLIPS):
        second = _rerun(run, call, roots, limit)
        same = summary(numbering, second.result) == expected
        if second.drew or (not same and (drew or second.entropy or second.global_draw)):
            refuse_draws(transform)
        if not same and run.spelled:
            _refuse_text(run)
        if not same and watched and not second.may_differ():
            run.repeatable = False
            return run
        if not same:
            _refuse_state(transform, second.state() or run.state())
        if not second.unseeded:
            break
    else:
        warn(
            StateWarning,
            f"the function makes an unseeded random generator under {transform}, which runs it once. If a draw can "
            "reach the result, it will be repeated. Draw the noise outside and pass it in as an argument, or pass in "
            "a key and draw with fg.random.",
        )
    if run.spelled:
        warn(TracingWarning, f"{_PLACEHOLDER.format(transform)}. If the result depends on it, {_NO_TEXT}.", run.spelled)
    counters = [*filter(_is_deciding_counter, second.state())]
    if counters or _takes_from_iterator(second.reads):
        what = _names(counters) if counters else "an iterator"
        warn(
            StateWarning,
            f"the function changes {what} each time it runs and also uses it, but {transform} runs it "
            f"once. The first two values give one result. If a later one may not, {_PASS_IT}.",
        )
    run.second = second
    return run


def _is_deciding_counter(place: Place) -> bool:
    """Whether a place is a counter or a queue that carries over between runs, and may affect what a run does."""
    deciding = [use for use in place.uses if use.mode & DECIDE]
    consumed = any(use.path[-1:] in (("pop",), ("popleft",), ("popitem",)) for use in deciding)
    counts = type(place.before) is int and type(now := place.read()) is int and abs(now - place.before) == 1
    return consumed or (bool(deciding) and (bool(place.mode & UPDATE) or counts))


def _takes_from_iterator(reads: Reads) -> bool:
    uses = (use for line in reads.lines for use in line.globals)
    return reads.iterators and any(use.name == "next" and use.mode & DECIDE for use in uses)


def _rerun(run: Run[T], call: Callable[[], T], roots: Sequence[Any], limit: float) -> Run[T]:
    try:
        with Setting(_rerunning, True), Setting(muted, True):
            return Run(run.transform, call, Reads(roots, guessing=False, limit=limit))
    except Exception as error:
        if run.spelled:
            _refuse_text(run)
        _refuse_state(run.transform, run.state(), None if isinstance(error, FuncgradError) else error)


def values(numbering: Numbering, arrays: Iterable[Array]) -> Hashable:
    """The summary of a result that is a list of arrays."""
    return tuple(map(numbering.value, arrays))


_PASS_IT = "pass it in as an argument and return its new value (in a loop, as part of the carry)"
_PLACEHOLDER = "a traced value was turned into text, which under {} is a placeholder"
_NO_TEXT = "make the value a static argument of jit, use a Python loop, or index an array with it"


def _names(places: Iterable[Place]) -> str:
    names = sorted({use.name.removeprefix(CELL) for place in places for use in place.uses} - {""})
    return ", ".join(f"`{name}`" for name in names[:3]) or "an object"


def refuse_draws(transform: str) -> NoReturn:
    raise TracingError(
        f"the function drew random numbers under {transform}, which runs it once and would repeat the same draw. "
        "Draw the noise outside and pass it in as an argument, or pass in a key and draw with fg.random."
    )


def _refuse_text(run: Run[Any]) -> NoReturn:
    raise TracingError(
        f"{_PLACEHOLDER.format(run.transform)}, and the result depends on it. To repair that, {_NO_TEXT}.", run.spelled
    )


def _refuse_state(transform: str, places: Sequence[Place], cause: Exception | None = None) -> NoReturn:
    what = f"changes {_names(places)}" if places else "uses an iterator, the clock or other hidden state"
    raise TracingError(
        f"the function {what}, so a second run does not give the same result, and {transform} would freeze the first. "
        f"Take that state out of the function: {_PASS_IT}."
    ) from cause


def _uses_outside(runs: Iterable[Run[Any]]) -> list[Use]:
    """The reads that may steer the functions of the enclosing transforms, outside the code of these runs."""
    inside = {key for run in runs for key in run.reads.codes}
    outer = glance(*(trace.function for trace in running.get()))
    codes = (code for key, code in outer.codes.items() if key not in inside)
    # Any class that is reached brings its `__repr__` and `__eq__` along, which read every field.
    named = (code for code in codes if code.co_name == "__call__" or not code.co_name.startswith("__"))
    lines = (line for code in named for line in bytecode.lines(code).values())
    return [use for line in lines for use in line.globals | line.members if use.mode & DECIDE]


def _seen_outside(places: Iterable[Place], runs: Iterable[Run[Any]]) -> list[Place]:
    outside = _uses_outside(runs) if (places := list(places)) else []
    return [place for place in places if any(own.overlaps(use) for own in place.uses for use in outside)]


def warn_of_lost_counts(run: Run[Any]) -> None:
    """Warn if a loop's body updates a counter or a log that the code around it reads: it is updated only once."""
    if lost := _seen_outside((place for place in run.changes.values() if place.mode & UPDATE), [run]):
        warn(
            StateWarning,
            f"the body of {run.transform} updates {_names(lost)}, which the code around it uses. That happens once, "
            "and not at each step. Make it part of the carry.",
        )


def refuse_conditional_writes(run: Run[Any], other: Run[Any], untaken: bool = False) -> None:
    """Raise if other code can see a branch's writes to plain objects, which happen even if it is not taken."""
    written = [use for line in other.reads.lines for use in line.globals | line.members if use.mode & WRITE]
    seen = []
    called = {code.co_name for code in run.reads.codes.values()}
    for place in run.changes.values():
        if place.before is ABSENT and not place.mode & WRITE and any(use.name in called for use in place.uses):
            continue  # a `cached_property`, which any later reader would fill in the same way
        both_write = any(own.overlaps(use) for own in place.uses for use in written)
        nameless = not any(use.name for use in place.uses)  # as through a default or a partial's argument
        if nameless or (untaken and place.mode & WRITE) or _seen_outside([place], [run, other][: 1 + both_write]):
            seen.append(place)
    if seen:
        raise TracingError(
            f"a branch of cond writes into {_names(seen)}, which would happen whether or not it is taken. Pass that in "
            "as an operand, and return it from both branches."
        )
